"""Build the schedule table that the optimiser kernels read from a sequence of learning rates."""

import numpy as np
import torch
from numba import njit
from torch import Tensor

from wikikg_scale.kernels.interface import ScheduleColumn


@njit(cache=True)
def _compute_discounted_suffix_sums(terms: np.ndarray, ratio: float, reset_step: np.ndarray) -> np.ndarray:
    """Compute `sums[t]`, the sum of `ratio^j * terms[t + j]` over all j >= 1 that share the `reset_step` of t."""
    sums = np.zeros_like(terms)
    for t in range(len(terms) - 2, -1, -1):
        if reset_step[t + 1] == reset_step[t]:
            sums[t] = ratio * (terms[t + 1] + sums[t + 1])
    return sums


def build_schedule_table(learning_rates: np.ndarray, resets: list[int], beta1: float, beta2: float) -> Tensor:
    """Build `OptimiserParams.schedule` from the `learning_rates` of steps 1, 2, ...

    The moments are reset after each step in `resets`.

    If a row gets no gradient from step s to step t, dense Adam would still move it, by a series in beta1 / sqrt(beta2).
    That series is the suffix sum from s minus the discounted suffix sum from t, so catching up costs two table lookups
    for any schedule and any number of skipped steps.
    """
    step = np.arange(len(learning_rates) + 1)
    reset_steps = np.array([0, *sorted(resets)])
    reset_step = reset_steps[np.maximum(np.searchsorted(reset_steps, step) - 1, 0)]
    table = np.empty((len(step), len(ScheduleColumn)))
    table[:, ScheduleColumn.LEARNING_RATE] = np.append(0, learning_rates)
    table[:, ScheduleColumn.RESET_STEP] = reset_step
    table[:, ScheduleColumn.BETA1_POWER] = beta1**step
    table[:, ScheduleColumn.BETA2_POWER] = np.maximum(beta2**step, 1e-300)
    age = np.maximum(step - reset_step, 1)
    table[:, ScheduleColumn.BIAS_CORRECTION1] = 1 - table[age, ScheduleColumn.BETA1_POWER]
    table[:, ScheduleColumn.BIAS_CORRECTION2] = 1 - table[age, ScheduleColumn.BETA2_POWER]
    step_size = table[:, ScheduleColumn.LEARNING_RATE] / table[:, ScheduleColumn.BIAS_CORRECTION1]
    table[:, ScheduleColumn.DRIFT] = _compute_discounted_suffix_sums(
        step_size * table[:, ScheduleColumn.BIAS_CORRECTION2] ** 0.5, beta1 / beta2**0.5, reset_step
    )
    table[:, ScheduleColumn.DRIFT_EPSILON] = _compute_discounted_suffix_sums(step_size, beta1, reset_step)
    return torch.from_numpy(table)
