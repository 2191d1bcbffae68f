"""The entry point of `wikikg-scale train` for torchrun:

torchrun --nproc-per-node 8 launch/train.py --config configs/wikikg2/transerr-8gpu.yaml
"""

import sys

from wikikg_scale.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
