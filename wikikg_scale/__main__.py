"""Entry point of `python -m wikikg_scale` and `torchrun -m wikikg_scale`."""

import sys

from wikikg_scale.cli import main

if __name__ == "__main__":
    sys.exit(main())
