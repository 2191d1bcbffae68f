"""The self-test's comparison with the reference, run on CPU backends with injected faults."""

from types import SimpleNamespace

import pytest
import torch

from tests.building import CPU_RUNTIME, build_small_config
from tests.gpu.cases import BATCH_SHARING
from wikikg_scale.diagnostics.reference_comparison import find_mismatch
from wikikg_scale.diagnostics.self_test_config import derive_self_test_settings
from wikikg_scale.kernels import reference
from wikikg_scale.training.step import MAX_SLOTS_PER_BLOCK

TABLE = {"runtime.dtype": "float32", "optimiser.rule": "adam"}
ATTENTION = TABLE | {"model.encoder": "attention", "attention.precision": "bfloat16"}
BY_EDGES = ATTENTION | {"attention.similar_by": "edges", "attention.hide": 1.0, "attention.feed_forward": 24}
MATMUL = TABLE | BATCH_SHARING | {"model.precision": "bfloat16"}
ONE_RESERVED = ATTENTION | {"attention.reserved": 0.001}


@pytest.fixture(autouse=True)
def short_blocks(monkeypatch):
    monkeypatch.setitem(MAX_SLOTS_PER_BLOCK, "cpu", 500)


def run_self_test(graph, settings, runtime=CPU_RUNTIME):
    return find_mismatch(derive_self_test_settings(build_small_config(graph, settings), graph), runtime)


def inject_faults(faults):
    """Return a runtime with the reference kernels, except for those that `faults` replaces by name."""
    return CPU_RUNTIME._replace(kernels=SimpleNamespace(**vars(reference) | faults))


def make_faulty_adam(corrupt_gradient):
    def update_rows(state, order, gradient, params):
        reference.apply_adam_update(state, order, corrupt_gradient(gradient.clone()), params)

    return {reference.apply_adam_update.__name__: update_rows}


def make_faulty_kernel(kernel, corrupt_result):
    """Wrap a reference kernel, so that it returns `corrupt_result(result, *arguments)`."""
    return {kernel.__name__: lambda *arguments: corrupt_result(kernel(*arguments), *arguments)}


def zero_last_column(gradient):
    gradient[:, -1] = 0
    return gradient


def halve_gate_gradient(gradients, *_):
    """Corrupt only the gates' gradient, which exists only with `similar_by=edges`."""
    _, grad_tables = gradients
    if grad_tables.gates is not None:
        grad_tables.gates.mul_(0.5)
    return gradients


@pytest.mark.parametrize(
    "settings",
    [TABLE, ATTENTION, BY_EDGES, ONE_RESERVED, MATMUL],
    ids=["table", "attention", "by-edges", "one-reserved", "matrix-product"],
)
def test_kernels_that_differ_only_in_rounding_pass(small_graph, settings):
    assert run_self_test(small_graph, settings) is None


@pytest.mark.parametrize(
    ("settings", "faults"),
    [
        pytest.param(TABLE, make_faulty_adam(lambda gradient: 1.02 * gradient), id="scale"),
        pytest.param(TABLE, make_faulty_adam(lambda gradient: torch.nan * gradient), id="nan"),
        pytest.param(TABLE | {"model.width": 128}, make_faulty_adam(zero_last_column), id="column"),
        pytest.param(TABLE, {reference.apply_adam_catch_up.__name__: lambda *_: None}, id="catch-up"),
        pytest.param(
            TABLE, make_faulty_kernel(reference.count_higher_scores, lambda counts, _: counts + 2), id="ranking"
        ),
        pytest.param(
            TABLE,
            make_faulty_kernel(reference.count_higher_scores, lambda counts, x: counts + (x.negative.shape[2] > 2048)),
            id="ranking-many-candidates",
        ),
        pytest.param(ATTENTION, make_faulty_kernel(reference.compose_embeddings, lambda x, *_: 0.95 * x), id="encoder"),
        pytest.param(MATMUL, make_faulty_kernel(reference.make_operands_backward, lambda x, *_: 0.95 * x), id="matmul"),
    ],
)
def test_faulty_kernel_is_detected(small_graph, settings, faults):
    assert "differs from the reference" in run_self_test(small_graph, settings, inject_faults(faults))


def test_fault_in_similar_by_edges_branch_is_detected_only_if_run_uses_it(small_graph):
    runtime = inject_faults(make_faulty_kernel(reference.compose_embeddings_backward, halve_gate_gradient))
    assert "`encoder.pooling.gates." in run_self_test(small_graph, BY_EDGES, runtime)
    assert run_self_test(small_graph, BY_EDGES | {"attention.similar_by": "graph"}, runtime) is None


@pytest.mark.parametrize(("noise", "passes"), [(1e-9, True), (1e-4, False)])
def test_zero_gradient_tolerates_only_rounding_error(small_graph, noise, passes):
    def perturb_logit_gradient(gradients, *_):
        _, grad_tables = gradients
        grad_tables.scores.add_(noise)
        return gradients

    runtime = inject_faults(make_faulty_kernel(reference.compose_embeddings_backward, perturb_logit_gradient))
    assert (run_self_test(small_graph, ONE_RESERVED, runtime) is None) == passes


def test_mismatch_for_only_one_seed_is_attributed_to_rounding(small_graph):
    signs = iter([-1])
    runtime = inject_faults(make_faulty_adam(lambda gradient: next(signs, 1) * gradient))
    assert run_self_test(small_graph, TABLE, runtime) is None


def test_self_test_passes_inside_inference_mode(small_graph):
    with torch.inference_mode():
        assert run_self_test(small_graph, ATTENTION, inject_faults({})) is None
