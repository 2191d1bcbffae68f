"""Small training configurations, and helpers to compare their results across backends and devices."""

import torch
import torch.distributed as dist
from torch.testing import assert_close

from tests.training.ranks_worker import train_until
from wikikg_scale.distributed.world import World
from wikikg_scale.kernels import gpu
from wikikg_scale.machine.runtime import Runtime
from wikikg_scale.training.state import get_state_arrays
from wikikg_scale.training.step import MAX_SLOTS_PER_BLOCK

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TRITON_RUNTIME = Runtime(World(DEVICE), gpu)
"""Triton kernels on a GPU if one is available, otherwise under Triton's interpreter."""

# Adam is invariant to gradient scale, which would hide scaling bugs. A large epsilon makes it behave like SGD.
SGD_LIKE_SETTINGS = {"optimiser.epsilon": 1.0, "optimiser.rate": 0.5}
BATCH_SHARING = {"model.score": "complex", "sampling.shared_by": "batch", "sampling.group": 1}
TABLE_CASES = {
    "per-triple-negatives": {
        **SGD_LIKE_SETTINGS,
        "sampling.group": 1,
        "sampling.sides": "alternate",
        "sampling.filter_known": False,
        "optimiser.rule": "adam",
        "optimiser.schedule": "drops",
        "evaluation.protocol": "ogb",
    },
    "shared-negatives": {"loss.penalty": 0.4, "loss.n3": 0.1, "loss.l2": 0.05, "sampling.typed": 0.5},
    "matrix-product": SGD_LIKE_SETTINGS
    | BATCH_SHARING
    | {"loss.n3": 0.1, "sampling.negatives": 20, "sampling.typed": 0.5},
}
ATTENTION_CASE = {
    **SGD_LIKE_SETTINGS,
    "model.encoder": "attention",
    "attention.reserved": 0.13,
    "attention.neighbours": 3,
    "attention.dropout": 0.2,
    "attention.hide": 0.5,
    "attention.fingerprint": 0.1,
}
CASES = {**TABLE_CASES, "attention": ATTENTION_CASE}


def run_with_short_blocks(function, *arguments):
    """Call `function` on this rank with blocks of a few planned steps, instead of about a thousand on a GPU."""
    MAX_SLOTS_PER_BLOCK["cuda"] = 500
    return function(*arguments)


def train_and_snapshot(train_step, steps):
    """Run `steps`, then return the loss, the triple count and a CPU copy of every checkpoint array."""
    for step in steps:
        train_step.step(step)
    loss, triple_count = train_step.pop_totals()
    return {
        "loss": loss,
        "triples": triple_count,
        **{name: array.rows.cpu().clone() for name, array in get_state_arrays(train_step).items()},
    }


def run_training_jobs(backend, jobs):
    """Initialise this rank's process group and run each (settings, last step) pair in `jobs`."""
    dist.init_process_group(backend)
    for job in jobs:
        train_until(*job)
    dist.destroy_process_group()


def assert_close_float64(actual, expected):
    """Compare up to float64 rounding: on a GPU, PyTorch accumulates relation gradients with atomic adds."""
    assert_close(actual, expected, rtol=1e-8, atol=1e-9)
