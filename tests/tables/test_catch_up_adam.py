"""Catch-up Adam against torch.optim.Adam, which updates every row on every step."""

import numpy as np
import pytest
import torch

from tests.kernels.cases import make_row_state
from wikikg_scale.kernels import cpu
from wikikg_scale.tables.optimiser import RowOptimiser, make_identity_order
from wikikg_scale.training.config import ResolvedOptimiserConfig
from wikikg_scale.training.schedule import LearningRateSchedule
from wikikg_scale.training.step_counter import StepCounter

ROW_COUNT, EMBEDDING_DIM = 400, 8


def compute_max_error(schedule_name, steps, scale, use_catch_up=True):
    """Return the maximum over the steps of the distance from dense Adam's weights, relative to their change."""
    torch.manual_seed(0)
    schedule = LearningRateSchedule(ResolvedOptimiserConfig(rate=1e-3, schedule=schedule_name), [(0, steps)])
    step_counter = StepCounter(torch.device("cpu"))
    optimiser, learning_rates = (
        RowOptimiser(cpu, schedule.build_optimiser_params(step_counter), use_momentum=True),
        schedule.compute_learning_rates(),
    )
    state, dense = (
        make_row_state(torch.zeros(ROW_COUNT, EMBEDDING_DIM), adam=True),
        torch.zeros(ROW_COUNT, EMBEDDING_DIM, requires_grad=True),
    )
    errors = []
    for step, learning_rate in enumerate(learning_rates):
        if step == 0 or (schedule_name == "drops" and learning_rate < learning_rates[step - 1]):
            adam = torch.optim.Adam([dense])  # TransERR's authors create a new optimiser at each learning-rate drop
        adam.param_groups[0]["lr"] = learning_rate
        index, grad_slots = torch.randint(ROW_COUNT, (10,)), torch.randn(10, EMBEDDING_DIM) * scale
        dense.grad = torch.zeros_like(dense).index_add(0, index, grad_slots)
        adam.step()
        order = cpu.sort_indices(index)
        if use_catch_up:
            optimiser.catch_up(state, order)
        optimiser.update(state, order, grad_slots)
        step_counter.increment()
        caught_up = state._replace(weights=state.weights.clone())
        if use_catch_up:
            optimiser.catch_up(caught_up, make_identity_order(ROW_COUNT, index.device))
        errors.append(float((caught_up.weights - dense.detach()).norm() / dense.detach().norm()))
    return np.max(errors)  # unlike the built-in `max`, it propagates NaN


@pytest.mark.parametrize("schedule", ["drops", "linear"])
@pytest.mark.parametrize("scale", [1, 1e-6, 1e-7, 3e-8, 1e-8, 3e-9, 1e-10])
def test_sparsely_updated_rows_follow_dense_adam_within_2_percent(schedule, scale):
    assert compute_max_error(schedule, 240, scale) < 0.02


def test_gradients_far_above_epsilon_match_dense_adam_up_to_rounding():
    assert compute_max_error("drops", 240, 1) < 1e-4


def test_error_is_large_without_catch_up():
    assert compute_max_error("drops", 240, 1, use_catch_up=False) > 0.5


@pytest.mark.parametrize("schedule", ["drops", "linear", "constant"])
@pytest.mark.parametrize("completed_steps", [10, 70, 100])
def test_extended_schedule_keeps_past_rates_and_continues_as_new_schedule(schedule, completed_steps):
    config = ResolvedOptimiserConfig(rate=3e-3, schedule=schedule)
    original, extended = (
        LearningRateSchedule(config, [(0, 100)]).compute_learning_rates(),
        LearningRateSchedule(config, [(0, 100), (completed_steps, 300)]).compute_learning_rates(),
    )
    assert len(extended) == 300 and np.array_equal(extended[:completed_steps], original[:completed_steps])
    assert np.array_equal(
        extended[completed_steps:], LearningRateSchedule(config, [(0, 300)]).compute_learning_rates()[completed_steps:]
    )
