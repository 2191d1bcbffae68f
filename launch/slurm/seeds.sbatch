#!/bin/bash
# Train ten seeds into RUNS/seed-0 to RUNS/seed-9, for `wikikg-scale summarise RUNS/seed-*`.
#   sbatch --gpus-per-node 1 --cpus-per-task 4 --mem 32G launch/slurm/seeds.sbatch RUNS \
#       --config configs/wikikg2/best.yaml
#SBATCH --job-name=wikikg-scale
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --array=0-9
set -euo pipefail

# shellcheck source=launch/slurm/job.sh
source "${WIKIKG_SCALE_HOME:-$SLURM_SUBMIT_DIR}/launch/slurm/job.sh"
train_job "${1:?The first argument must be RUNS, the parent directory of the runs.}/seed-$SLURM_ARRAY_TASK_ID" "${@:2}" --seed "$SLURM_ARRAY_TASK_ID"
