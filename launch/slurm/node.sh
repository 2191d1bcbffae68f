#!/bin/bash
# node.sh FIRST_NODE NODE=ADDRESS,... [OPTION...]: run torchrun on one node, with one rank per GPU. Started by job.sh.
set -euo pipefail

declare -A node_addresses
IFS=, read -ra nodes <<<"$2"
for node in "${nodes[@]}"; do node_addresses[${node%%=*}]=${node#*=}; done

first_address=${node_addresses[$1]:-$SLURM_LAUNCH_NODE_IPADDR} # srun runs on the first node
local_address=${node_addresses[$SLURMD_NODENAME]:-}
if [[ -z $local_address ]]; then
    # This node's address on the route to the first node. Connecting a UDP socket sends no packet.
    local_address=$(python -c 'import socket, sys
probe = socket.socket(type=socket.SOCK_DGRAM)
probe.connect((sys.argv[1], 1))
print(probe.getsockname()[0])' "$first_address")
    # Slurm reaches the first node over loopback if its hostname resolves to that. The other nodes need the name.
    if [[ $local_address == 127.* && $SLURM_JOB_NUM_NODES -gt 1 ]]; then local_address=$(uname -n); fi
fi

is_host=0
[[ $SLURMD_NODENAME == "$1" ]] && is_host=1
endpoint=$first_address:$((20000 + SLURM_JOB_ID % 10000))
# 30 minutes, because a node may have to import an image first. Also, a torchrun agent that misses its heartbeats, as
# in a suspended job, is dropped from the rendezvous and would not be notified of a restart.
timeouts=read_timeout=1800,join_timeout=1800,keep_alive_max_attempt=360
shift 2

# Preemption signals every process of the step. torchrun must ignore that, so the save gets the whole grace time.
trap 'touch "$WIKIKG_SCALE_STOP_FILE"' USR1 TERM
(
    trap '' USR1 TERM
    exec torchrun --signals-to-handle SIGINT --max-restarts "${MAX_RESTARTS:-2}" \
        --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}" \
        --rdzv-backend c10d --rdzv-endpoint "$endpoint" --rdzv-id "$SLURM_JOB_ID" \
        --rdzv-conf "is_host=$is_host,$timeouts" \
        --local-addr "$local_address" \
        -- "$(dirname "$0")/../train.py" "$@"
) &
torchrun_pid=$!
while kill -0 "$torchrun_pid" 2>/dev/null; do wait "$torchrun_pid" || true; done # a signal interrupts `wait`
wait "$torchrun_pid"
