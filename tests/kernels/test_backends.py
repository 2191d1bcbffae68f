"""Compare the numba and Triton backends with the PyTorch reference."""

from itertools import product

import pytest
import torch
from torch.testing import assert_close

from tests.kernels.cases import (
    BACKENDS,
    FORMS,
    compute_defined_outputs,
    get_valid_slot_mask,
    make_groups,
    make_loss_inputs,
    make_optimiser_params,
    make_row_state,
    make_spans,
)
from wikikg_scale.kernels import cpu, gpu, reference
from wikikg_scale.kernels.cpu.prefetching import PREFETCH_MIN_TABLE_SIZE
from wikikg_scale.kernels.form import Form, Metric, Operator
from wikikg_scale.kernels.interface import (
    Gradients,
    LossInputs,
    NormRegulariser,
    Operands,
    QueryGroups,
    Scores,
    Spans,
)
from wikikg_scale.kernels.unfused import compute_loss_by_autograd
from wikikg_scale.losses import LossSettings, compute_adversarial_loss, compute_softmax_loss

TOLERANCE = {torch.float64: {"rtol": 1e-11, "atol": 1e-11}, torch.float32: {"rtol": 2e-5, "atol": 2e-4}}


@pytest.fixture(params=BACKENDS)
def kernels(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["float32", "float64"])
def dtype(request):
    return request.param


def generate_score_cases():
    """Yield every case for compiled backends. The slow Triton interpreter alternates between the two dtypes."""
    shapes = [(1, 1, 1, 4), (5, 1, 37, 200), (3, 7, 19, 68), (2, 33, 64, 128)]
    for backend, dtype, form, shape in product(BACKENDS, TOLERANCE, FORMS, shapes):
        alternating_dtype = [torch.float32, torch.float64][(FORMS.index(form) + shapes.index(shape)) % 2]
        is_selected = (
            dtype == alternating_dtype if shape[1] < 33 else dtype == torch.float32 and form in (FORMS[0], FORMS[4])
        )
        if is_selected or backend.values[0] is not gpu:
            name = "-".join([backend.id, str(dtype)[6:], str(shape), *(x.name for x in form[:3])])
            yield pytest.param(*backend.values, dtype, form, shape, id=name, marks=backend.marks)


@pytest.mark.parametrize(("kernels", "dtype", "form", "shape"), list(generate_score_cases()))
def test_scores_and_gradients_match_reference(kernels, dtype, form, shape):
    groups = make_groups(*shape, dtype)
    assert_close(kernels.compute_scores(form, groups), reference.compute_scores(form, groups), **TOLERANCE[dtype])
    loss_inputs = make_loss_inputs(groups)
    is_approximate = kernels is cpu and dtype == torch.float32 and form.metric == Metric.MODULUS  # rsqrt to 14 bits
    tolerance = {"rtol": 1e-4, "atol": 4e-3} if is_approximate else TOLERANCE[dtype]
    assert_close(*(compute_defined_outputs(k, form, groups, loss_inputs) for k in (kernels, reference)), **tolerance)


@pytest.mark.parametrize("softmax", [False, True])
@pytest.mark.parametrize("form", [FORMS[0], FORMS[3]], ids=["l1", "modulus"])
def test_prefetching_from_large_table_does_not_change_results(form, softmax):
    """A group has more rows than the prefetch queue can hold."""
    small = make_groups(5, 300, 700, 8, torch.float64)._replace(first_row=0)
    small = small._replace(candidate_ids=small.candidate_ids % 30 - 1)
    large = small._replace(
        candidate_embeddings=torch.cat(
            [small.candidate_embeddings, small.candidate_embeddings.new_zeros(PREFETCH_MIN_TABLE_SIZE // 8, 8)]
        )
    )
    loss_inputs = make_loss_inputs(small, softmax)
    assert_close(
        compute_defined_outputs(cpu, form, large, loss_inputs),
        compute_defined_outputs(cpu, form, small, loss_inputs),
        rtol=0,
        atol=0,
    )


def test_scores_match_reference_across_candidate_chunks(kernels):
    groups = make_groups(2, 3, 9001, 8, torch.float32)
    assert_close(kernels.compute_scores(FORMS[0], groups), reference.compute_scores(FORMS[0], groups))


@pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(x.name for x in form[:3]))
@pytest.mark.parametrize("query_count", [1, 17])
def test_candidate_equal_to_target_ties_exactly(kernels, form, query_count, monkeypatch):
    # A GPU sums every entry of `tl.dot` in the same order. The interpreter calls BLAS, which does not.
    monkeypatch.setattr("numpy.matmul", lambda a, b, dtype: sum(a[:, k, None] * b[k] for k in range(len(b))))
    groups = make_groups(3, query_count, 21, 200, torch.float32)
    groups = groups._replace(
        pair_embeddings=groups.pair_embeddings[:1].repeat(13, 1),
        candidate_embeddings=groups.pair_embeddings[:1].repeat(40, 1),
    )
    scores = kernels.compute_scores(form, groups._replace(first_row=0))
    assert torch.equal(scores.negative, scores.positive[..., None].expand_as(scores.negative))


def compute_loss_for_scores(kernels, objective, scores, weight, log_prior):
    """Run `compute_loss_and_gradients` on embeddings whose dot products equal `scores`.

    Each query is a one-hot vector. A score of -inf becomes a known target.
    """
    (group_count, query_count, candidate_count), is_known = scores.negative.shape, scores.negative == -torch.inf
    unit_vectors = torch.eye(query_count, dtype=weight.dtype)
    query_entity = torch.arange(query_count).repeat(group_count, 1)
    pair_embeddings = torch.cat([unit_vectors, scores.positive.diag_embed().flatten(0, 1)])
    candidate_embeddings = scores.negative.masked_fill(is_known, 0).mT.flatten(0, 1).contiguous()
    target = torch.arange(group_count * query_count).view(group_count, -1) + query_count
    ids = torch.arange(len(candidate_embeddings)).view(group_count, -1)
    groups = QueryGroups(
        Operands(*unit_vectors.new_zeros(3, group_count, query_count)),
        pair_embeddings,
        query_entity,
        target,
        candidate_embeddings,
        ids,
    )
    ends = is_known.sum(2).flatten().cumsum(0).view(group_count, -1)
    spans = Spans(ids[:, None].expand(-1, query_count, candidate_count)[is_known].int(), ends - is_known.sum(2), ends)
    form = Form(Operator.IDENTITY, Operator.IDENTITY, Metric.DOT)
    losses, gradients = kernels.compute_loss_and_gradients(
        form, groups, LossInputs(*objective, ids, spans, weight, log_prior)
    )
    grad_targets, grad_candidates = gradients.slots[group_count * query_count :].split(
        [group_count * query_count, len(candidate_embeddings)]
    )
    return losses, Scores(
        grad_targets.sum(1).view(group_count, -1), grad_candidates.view(group_count, candidate_count, -1).mT
    )


@pytest.mark.parametrize(
    "objective",
    [
        (compute_adversarial_loss, LossSettings(6, 2)),
        (compute_adversarial_loss, LossSettings(3, 0)),
        (compute_softmax_loss, LossSettings(0, 0.7)),
    ],
)
@pytest.mark.parametrize("candidate_count", [1, 16, 37])
def test_loss_matches_autograd_with_masked_and_extreme_scores(kernels, dtype, objective, candidate_count):
    torch.manual_seed(0)
    scores = Scores(torch.randn(4, 3, dtype=dtype) * 4 - 5, torch.randn(4, 3, candidate_count, dtype=dtype) * 4 - 5)
    scores.negative[torch.rand(4, 3, candidate_count) < 0.2] = -torch.inf
    scores.negative[0, 0], scores.negative[1, 1, 0], scores.positive[2, 2] = -torch.inf, 300, -400
    weights = torch.rand(4, 3, dtype=dtype), torch.randn(4, candidate_count, dtype=dtype)
    tolerance = TOLERANCE[dtype] if dtype == torch.float64 else {"rtol": 1e-5, "atol": 1e-6}
    expected = compute_loss_by_autograd(LossInputs(*objective, None, None, *weights), scores)
    assert_close(compute_loss_for_scores(kernels, objective, scores, *weights), expected, **tolerance)


@pytest.mark.parametrize("loss", [compute_adversarial_loss, compute_softmax_loss])
@pytest.mark.parametrize("score_index", [0, 1], ids=["positive", "negative"])
def test_nan_score_propagates_to_loss(kernels, loss, score_index):
    scores = Scores(torch.zeros(1, 1), torch.zeros(1, 1, 20))
    scores[score_index].view(-1)[-1] = torch.nan
    assert (
        compute_loss_for_scores(kernels, (loss, LossSettings(1, 1)), scores, torch.ones(1, 1), torch.zeros(1, 20))[0]
        .isnan()
        .all()
    )


@pytest.mark.parametrize(("block_count", "embedding_dim"), [(1, 37), (2, 200), (4, 4)])
def test_regularisation_matches_reference_with_padding_and_zero_embedding(kernels, dtype, block_count, embedding_dim):
    groups = make_groups(3, 21, 2, embedding_dim, dtype)
    groups.pair_embeddings[3] = 0
    weight = torch.rand(3, 21, dtype=dtype) * (groups.query_entity >= 0)

    def apply_regulariser(backend):
        torch.manual_seed(1)
        losses, operands = torch.randn_like(weight), Operands(*torch.randn(3, 3, embedding_dim, dtype=dtype))
        gradients = Gradients(operands, torch.randn(3 * 44, embedding_dim, dtype=dtype))
        backend.add_regularisation(NormRegulariser(0.3, 0.07, block_count), groups, weight, losses, gradients)
        return losses, gradients

    assert_close(apply_regulariser(kernels), apply_regulariser(reference), **TOLERANCE[dtype])


@pytest.mark.parametrize("query_count", [1, 5])
def test_score_backward_matches_reference_and_appends_extra_rows(kernels, dtype, query_count):
    groups = make_groups(3, query_count, 19, 20, dtype)
    gradient = Scores(torch.randn(3, query_count, dtype=dtype), torch.randn(3, query_count, 19, dtype=dtype))
    actual, expected = (x.compute_scores_backward(FORMS[0], groups, gradient, 7) for x in (kernels, reference))
    is_valid = get_valid_slot_mask(groups)
    assert len(actual.slots) == len(is_valid) + 7
    assert_close(*((*x.operands, x.slots[:-7][is_valid]) for x in (actual, expected)), **TOLERANCE[dtype])


def test_segment_sum_matches_reference_with_padding_and_empty_rows(kernels, dtype):
    torch.manual_seed(0)
    order, slot_gradients = reference.sort_indices(torch.randint(-1, 4, (150,)) * 2), torch.randn(155, 21, dtype=dtype)
    assert_close(
        kernels.sum_rows(9, order, slot_gradients), reference.sum_rows(9, order, slot_gradients), **TOLERANCE[dtype]
    )


@pytest.mark.parametrize(("candidate_count", "max_length"), [(3, 300), (40, 400), (50, 4), (700, 90)])
def test_masking_covers_exactly_the_known_targets(kernels, candidate_count, max_length):
    torch.manual_seed(0)
    candidate_ids = torch.randint(400, (4, candidate_count))
    spans, lists = make_spans(4, 5, max_length, 400)
    spans = spans._replace(begin=spans.begin.clone(), end=spans.end.clone())
    for duplicate, original in ((3, 0), (4, 0), (7, 6)):  # queries with the same query entity share a span
        lists[duplicate] = lists[original]
        for bound in spans[1:]:
            bound.view(-1)[duplicate] = bound.view(-1)[original].clone()
    expected = torch.stack([torch.isin(candidate_ids[i // 5], torch.from_numpy(x)) for i, x in enumerate(lists)])
    for backend in (kernels, reference):
        negative = torch.zeros(4, 5, candidate_count)
        backend.mask_known_targets(negative, candidate_ids, spans)
        assert expected.any() and torch.equal(negative.isinf().view(20, candidate_count), expected)


def test_higher_score_count_matches_reference_with_ties(kernels):
    torch.manual_seed(0)
    scores = Scores(torch.randint(5, (3, 4)).float(), torch.randint(5, (3, 4, 1301)).float())
    assert torch.equal(kernels.count_higher_scores(scores), reference.count_higher_scores(scores))


@pytest.mark.parametrize("update", ["apply_adam_update", "apply_row_wise_update"])
@pytest.mark.parametrize("embedding_dim", [1, 37])
def test_optimiser_matches_reference_with_repeated_rows_padding_and_reset(kernels, dtype, update, embedding_dim):
    torch.manual_seed(0)
    weights = torch.randn(60, embedding_dim, dtype=dtype)
    states = {backend: make_row_state(weights, update == "apply_adam_update") for backend in (kernels, reference)}
    params = make_optimiser_params([0.1] * 4 + [0.02] * 3, resets=[4], learning_rate_scale=0.5, weight_decay=0.01)
    for step in range(7):
        indices = torch.cat([torch.randint(-1, 60, (25,)), torch.full((600 * (step % 2),), 7)])
        slot_gradients = torch.randn(len(indices), embedding_dim, dtype=dtype).masked_fill(
            indices[:, None] < 0, torch.nan
        )
        for backend, state in states.items():
            order = backend.sort_indices(indices)
            if update == "apply_adam_update":
                backend.apply_adam_catch_up(state, order, params)
            getattr(backend, update)(state, order, slot_gradients, params)
        params.completed_steps.add_(1)
    assert_close(states[kernels], states[reference], **TOLERANCE[dtype])


def test_random_draws_match_reference_bitwise(kernels, dtype):
    counter = torch.arange(1000) * 7919**3
    key = reference.hash_counters(2**62 + 5, counter)
    assert torch.equal(kernels.hash_counters(2**62 + 5, counter), key)
    size = key % (2**31 - 1) + 1
    assert torch.equal(
        kernels.permute_indices(key, counter % size, size), reference.permute_indices(key, counter % size, size)
    )
    actual, expected = torch.empty(2, 1000, 21, dtype=dtype)
    kernels.fill_uniform(3, counter, 0.3, actual)
    reference.fill_uniform(3, counter, 0.3, expected)
    assert torch.equal(actual, expected)
