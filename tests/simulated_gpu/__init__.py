"""A CUDA GPU simulated on the CPU. See docs/gpu.md for its scope and limitations.

    def run_rank():  # runs in each rank's own process, where torch.cuda and NCCL are patched
        train_step = ...
        with count_operations() as counts:
            train_step.step(3)
        return counts

    for counts in run_on_simulated_gpus(2, run_rank):
        assert len(counts.launches) <= 25 and not counts.host_syncs

Anything that would cause an error, a deadlock or a data race on a real GPU raises `Violation` and fails the test.
"""

from tests.simulated_gpu.counts import count_operations
from tests.simulated_gpu.processes import run_on_simulated_gpus
from tests.simulated_gpu.violations import Violation

__all__ = ["Violation", "count_operations", "run_on_simulated_gpus"]
