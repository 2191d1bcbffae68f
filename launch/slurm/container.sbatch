#!/bin/bash
# Train in the image of docker/Dockerfile, on any number of nodes, under Apptainer or Pyxis.
#   sbatch --gpus-per-node 8 --cpus-per-task 32 --mem 64G launch/slurm/container.sbatch apptainer IMAGE RUN \
#       --config configs/wikikg2/transerr-8gpu.yaml
# The submission directory, RUN and the cache are mounted in the container.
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
usage="usage: sbatch [SLURM OPTION...] container.sbatch apptainer|pyxis IMAGE RUN [TRAIN OPTION...]"
engine=${1:?$usage} image=${2:?$usage} run=$(realpath -m -- "${3:?$usage}")
WIKIKG_SCALE_CACHE=$(realpath -m -- "${WIKIKG_SCALE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/wikikg-scale}")
export WIKIKG_SCALE_CACHE
mkdir -p "$WIKIKG_SCALE_CACHE"
mounts="$PWD:$PWD,$run:$run,$WIKIKG_SCALE_CACHE:$WIKIKG_SCALE_CACHE"

scripts=/opt/wikikg-scale/launch/slurm
case $engine in
    apptainer) container=(apptainer exec ${SLURM_GPUS_ON_NODE:+--nv} --bind "$mounts" --pwd "$PWD" "$image") ;;
    pyxis) container=(--container-image="$image" --container-mounts="$mounts" --container-workdir="$PWD" --container-writable) ;;
    *) echo "$usage" >&2 && exit 2 ;;
esac
train_job "$run" "${@:4}"
