"""A learning rate for each row."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.cases import make_row_state
from wikikg_scale.kernels import cpu
from wikikg_scale.tables.optimiser import RowOptimiser
from wikikg_scale.training.config import ResolvedOptimiserConfig
from wikikg_scale.training.schedule import LearningRateSchedule
from wikikg_scale.training.step_counter import StepCounter

GAINS = torch.tensor([7.0, 1.0, 2.5, 1.0, 7.0, 2.5])
STEP_COUNT = 30


def train_rows(use_momentum, configure_optimiser):
    """Return the weights after steps with seeded gradients, duplicated rows and padding."""
    torch.manual_seed(0)
    step_counter = StepCounter(torch.device("cpu"))
    schedule = LearningRateSchedule(ResolvedOptimiserConfig(rate=0.01), [(0, STEP_COUNT)])
    optimiser = configure_optimiser(RowOptimiser(cpu, schedule.build_optimiser_params(step_counter), use_momentum))
    state = make_row_state(torch.randn(len(GAINS), 8), adam=use_momentum)
    for _ in range(STEP_COUNT):
        order = cpu.sort_indices(torch.randint(-1, len(GAINS), (4,)))
        optimiser.catch_up(state, order)
        optimiser.update(state, order, torch.randn(4, 8))
        step_counter.increment()
    return state.weights


@pytest.mark.parametrize("use_momentum", [False, True])
@pytest.mark.parametrize("gain", [1.0, 2.5, 7.0])
def test_row_with_gain_moves_as_under_scaled_learning_rate(use_momentum, gain):
    actual = train_rows(use_momentum, lambda optimiser: replace(optimiser, row_gains=GAINS))
    expected = train_rows(use_momentum, lambda optimiser: optimiser.scale_learning_rate(gain))
    torch.testing.assert_close(actual[gain == GAINS], expected[gain == GAINS])
