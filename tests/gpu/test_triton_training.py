"""Training with the Triton kernels (interpreted if there is no GPU), compared with the numba kernels."""

import pytest

from tests.building import build_small_graph, build_small_train_step
from tests.gpu.cases import CASES, DEVICE, TRITON_RUNTIME, assert_close_float64, train_and_snapshot
from wikikg_scale.training.step import MAX_SLOTS_PER_BLOCK

pytestmark = [pytest.mark.gpu] if DEVICE.type == "cuda" else []
TINY_SETTINGS = {"sampling.batch": 4, "sampling.negatives": 2, "model.width": 8, "train.steps": 3, "attention.k": 2}


@pytest.fixture(scope="module")
def tiny_graph(tmp_path_factory):
    """A graph small enough for Triton's interpreter, which takes milliseconds per row."""
    return build_small_graph(tmp_path_factory.mktemp("tiny"), num_entities=13, num_relations=2, num_train_triples=30)


@pytest.mark.parametrize("case", CASES)
def test_triton_training_matches_numba_training(tiny_graph, monkeypatch, case):
    monkeypatch.setitem(MAX_SLOTS_PER_BLOCK, "cpu", 64)
    settings = CASES[case] | TINY_SETTINGS | {"attention.layers": 1}
    reference, initial = (
        build_small_train_step(tiny_graph, settings),
        train_and_snapshot(build_small_train_step(tiny_graph, settings), []),
    )
    steps = range(1, 3 if case == "attention" else 4)
    actual = train_and_snapshot(build_small_train_step(tiny_graph, settings, TRITON_RUNTIME), steps)
    assert_close_float64(actual, train_and_snapshot(reference, steps))
    assert all((actual[name] - initial[name]).abs().max() > 1e-4 for name in ("table.weights", "relations.weights"))
