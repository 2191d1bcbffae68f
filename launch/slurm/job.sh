# shellcheck shell=bash
# Functions shared by the templates: start torchrun on each node, forward a stop request, and requeue the job.

# A template may set these before it calls train_job.
container=()                           # srun options, or a wrapper command for node.sh
scripts=$(dirname "${BASH_SOURCE[0]}") # the path of this directory on the nodes or in their containers

# train_job RUN [OPTION...]: train into the directory RUN, with the options of `wikikg-scale train`.
train_job() {
    if [[ $# -eq 0 || $1 == -* ]]; then
        echo "usage: sbatch [SLURM OPTION...] TEMPLATE RUN [TRAIN OPTION...]" >&2
        return 2
    fi
    local run=$1 attempt=$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0} exit_code=0 stop_requested=no srun_pid
    shift
    mkdir -p "$run"
    # Request a stop through a file, because torchrun kills the ranks 30 s after it forwards a signal.
    WIKIKG_SCALE_STOP_FILE=$(realpath "$run")/.stop-$attempt
    export WIKIKG_SCALE_STOP_FILE
    trap 'touch "$WIKIKG_SCALE_STOP_FILE"' USR1 TERM

    # Each node's name and address, from Slurm's configuration: a hostname may resolve to 127.0.0.1, or not at all.
    # The list is empty where PrivateData=nodes hides them.
    local addresses
    addresses=$({ scontrol --oneliner show node "$SLURM_JOB_NODELIST" 2>/dev/null || true; } |
        sed -n 's/^NodeName=\([^ ]*\).* NodeAddr=\([^ ]*\).*/\1=\2/p' | paste -sd,)
    srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --kill-on-bad-exit=1 \
        ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} "${container[@]}" \
        bash "$scripts/node.sh" "$SLURMD_NODENAME" "$addresses" "$@" --out "$run" &
    srun_pid=$!
    while kill -0 "$srun_pid" 2>/dev/null; do wait "$srun_pid" || true; done # a signal interrupts `wait`
    wait "$srun_pid" || exit_code=$?

    [[ -e $WIKIKG_SCALE_STOP_FILE ]] && stop_requested=yes
    rm -f "$WIKIKG_SCALE_STOP_FILE"
    case $(read_state "$run" "$attempt"),$stop_requested in
        finished,*) return 0 ;;
        failed,*) return 1 ;;
        *,yes) requeue_job ;;
        *) return "$exit_code" ;;
    esac
}

# read_state RUN ATTEMPT: print the state in status.json, unless another job or attempt wrote the file.
read_state() {
    if grep -qsF "\"job\": \"$2\"" "$1/status.json"; then
        sed -n 's/^ *"state": "\([a-z]*\)".*/\1/p' "$1/status.json"
    fi
}

requeue_job() {
    # Include the task id, because the job id of an array's last task refers to the whole array.
    local job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
    if [[ $(squeue --noheader --jobs="$job" --format=%T) != RUNNING ]]; then
        echo "Not requeueing job $job, because Slurm is terminating it." >&2
        return 1
    elif ((${SLURM_RESTART_COUNT:-0} >= ${MAX_REQUEUES:-100})); then
        echo "Job $job has been requeued ${SLURM_RESTART_COUNT:-0} times. Submit it again, with a longer --time." >&2
        return 1
    fi
    echo "Requeueing job $job." >&2
    scontrol requeue "$job"
}
