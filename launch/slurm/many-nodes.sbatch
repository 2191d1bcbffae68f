#!/bin/bash
# Train one model on several nodes. RUN must be on a file system that they share.
#   sbatch --nodes 2 --gpus-per-node 4 --cpus-per-task 16 --mem 64G launch/slurm/many-nodes.sbatch RUN \
#       --config configs/wikikg2/transerr-8gpu.yaml
#SBATCH --job-name=wikikg-scale
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# shellcheck source=launch/slurm/job.sh
source "${WIKIKG_SCALE_HOME:-$SLURM_SUBMIT_DIR}/launch/slurm/job.sh"
train_job "$@"
