"""A torchrun worker that trains each `(settings, last_step)` pair of a JSON file."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from wikikg_scale.config.parsing import load_settings
from wikikg_scale.orchestration.train import train
from wikikg_scale.training.step import TrainStep


class SimulatedCrash(Exception):
    """Aborts training without saving a checkpoint."""


def train_until(settings, last_step=None):
    """Train, and simulate a crash after `last_step` if it is given."""
    original_step = TrainStep.step

    def step_or_crash(self, step):
        if last_step is not None and step > last_step:
            raise SimulatedCrash
        original_step(self, step)

    with patch.object(TrainStep, "step", step_or_crash), suppress(SimulatedCrash):
        train(load_settings(settings=settings))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in json.loads(Path(sys.argv[1]).read_text()):
        train_until(*case)
    dist.destroy_process_group()
