#!/bin/bash
# Train on the GPUs of one node. docs/clusters.md has the details.
#   sbatch --gpus-per-node 8 --cpus-per-task 32 --mem 64G launch/slurm/one-node.sbatch RUN \
#       --config configs/wikikg2/transerr-8gpu.yaml
#SBATCH --job-name=wikikg-scale
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# shellcheck source=launch/slurm/job.sh
source "${WIKIKG_SCALE_HOME:-$SLURM_SUBMIT_DIR}/launch/slurm/job.sh"
train_job "$@"
