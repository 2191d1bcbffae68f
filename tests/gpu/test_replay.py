"""Training steps on packed plan buffers, on the CPU. tests/simulated_gpu covers graph capture and replay."""

import pytest
from torch.testing import assert_close

from tests.building import build_small_train_step
from tests.gpu.cases import TABLE_CASES, train_and_snapshot
from wikikg_scale.training import cuda_graph
from wikikg_scale.training.step import MAX_SLOTS_PER_BLOCK


def capture_without_graph(function):
    """Fake CUDA graph capture: a replay calls `function` again on the same buffers."""
    function()
    return function


@pytest.mark.parametrize("case", TABLE_CASES)
@pytest.mark.parametrize("first_step", [1, 5])
def test_packed_plans_match_eager_steps_bitwise_across_blocks(small_graph, monkeypatch, case, first_step):
    monkeypatch.setitem(MAX_SLOTS_PER_BLOCK, "cpu", 500)
    monkeypatch.setattr(cuda_graph, "capture_graph", capture_without_graph)
    eager, packed = (
        build_small_train_step(small_graph, TABLE_CASES[case]),
        build_small_train_step(small_graph, TABLE_CASES[case]),
    )
    packed.graph_runner = cuda_graph.CudaGraphRunner()
    assert 1 < packed.steps_per_block < 10
    assert_close(
        train_and_snapshot(packed, range(first_step, 21)),
        train_and_snapshot(eager, range(first_step, 21)),
        rtol=0,
        atol=0,
    )
