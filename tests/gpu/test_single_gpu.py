"""Single-process training and evaluation on a GPU."""

import numpy as np
import pytest
import torch

from tests.building import CPU_RUNTIME, build_small_train_step, build_test_scorer
from tests.gpu.cases import CASES, TABLE_CASES, TRITON_RUNTIME, assert_close_float64, train_and_snapshot
from wikikg_scale.evaluation.metrics import compute_split_ranks
from wikikg_scale.training.step import MAX_SLOTS_PER_BLOCK

pytestmark = pytest.mark.gpu
STEPS = range(1, 9)


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setitem(MAX_SLOTS_PER_BLOCK, "cuda", 500)


@pytest.mark.parametrize("case", TABLE_CASES)
def test_cuda_graph_steps_match_eager_steps(small_graph, case):
    replayed, eager = (
        build_small_train_step(small_graph, TABLE_CASES[case] | {"runtime.cuda_graph": x}, TRITON_RUNTIME)
        for x in (True, False)
    )
    assert replayed.graph_runner and not eager.graph_runner
    assert_close_float64(train_and_snapshot(replayed, STEPS), train_and_snapshot(eager, STEPS))


@pytest.mark.parametrize("case", TABLE_CASES)
def test_cuda_graph_steps_never_synchronise_with_host(small_graph, case):
    train_step = build_small_train_step(small_graph, TABLE_CASES[case], TRITON_RUNTIME)
    train_step.step(1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in STEPS[1:]:
            train_step.step(step)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert int(train_step.step_counter) == len(STEPS)


@pytest.mark.parametrize("case", CASES)
def test_gpu_weights_and_ranks_match_cpu(small_graph, case):
    gpu, cpu = (build_small_train_step(small_graph, CASES[case], runtime) for runtime in (TRITON_RUNTIME, CPU_RUNTIME))
    assert_close_float64(train_and_snapshot(gpu, STEPS), train_and_snapshot(cpu, STEPS))
    rows = np.arange(small_graph.triples("test").size)
    for protocol in ("ogb", "filtered"):
        assert_close_float64(
            *(compute_split_ranks(build_test_scorer(x), small_graph, protocol, "test", rows) for x in (gpu, cpu))
        )


@pytest.mark.parametrize(("case", "key"), [("attention", "attention.precision"), ("matrix-product", "model.precision")])
def test_bfloat16_matmuls_keep_float32_weights_and_similar_loss(small_graph, case, key):
    settings = CASES[case] | {"runtime.dtype": "float32"}
    bfloat16, float32 = (
        train_and_snapshot(build_small_train_step(small_graph, settings | {key: x}, TRITON_RUNTIME), STEPS[:5])
        for x in ("bfloat16", "full")
    )
    assert {x.dtype for name, x in bfloat16.items() if name.endswith(".weights")} == {torch.float32}
    assert bfloat16["loss"] != float32["loss"] and bfloat16["loss"] == pytest.approx(float32["loss"], rel=0.01)
