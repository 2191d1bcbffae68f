# Train on every GPU of this node, with the repository root as the working directory:
#   USER_ID=$(id -u):$(id -g) docker compose -f docker/compose.yaml run --rm train --out RUN \
#       --config configs/wikikg2/transerr-8gpu.yaml
# That recipe is for eight GPUs; configs/wikikg2/transerr.yaml is for one.
name: wikikg-scale
services:
  train:
    image: wikikg-scale
    build:
      context: ..
      dockerfile: docker/Dockerfile
    entrypoint: [torchrun, --standalone, --nproc-per-node, gpu, /opt/wikikg-scale/launch/train.py]
    user: "${USER_ID:?Set USER_ID to your uid:gid, so that the runs belong to you}"
    init: true
    stop_grace_period: 1m # torchrun gives the ranks 30 s to save
    shm_size: 16gb # NCCL's ranks communicate through /dev/shm, and Docker's default of 64 MB is too small
    ulimits:
      memlock: -1
    volumes:
      - ..:/workspace
      - cache:/home/wikikg/.cache
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]
volumes:
  cache:
