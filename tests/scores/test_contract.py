"""Every score against its published formula, implemented independently here with complex numbers in float64."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.kernels.cases import BACKENDS, make_spans
from wikikg_scale.encoders.encoder import Lookup
from wikikg_scale.graph.triples import get_relation_id, get_side
from wikikg_scale.kernels import cpu, gpu, reference
from wikikg_scale.kernels.form import Form, Metric, Operator
from wikikg_scale.kernels.interface import NormRegulariser, QueryGroups
from wikikg_scale.losses import LossSettings, compute_softmax_loss
from wikikg_scale.sampling.sampler import Batch
from wikikg_scale.scores.backends import create_score_backend
from wikikg_scale.scores.catalogue import SCORES
from wikikg_scale.scores.formula import MAX_CHUNK_ELEMENTS
from wikikg_scale.scores.layout import RelationLayout
from wikikg_scale.scores.score import Score, translation_between
from wikikg_scale.scores.tracing import trace_operands
from wikikg_scale.training.objective import Objective


def as_complex(x):
    return torch.complex(*x.chunk(2, -1))


def as_quaternion(x):
    """Represent a + bi + cj + dk as a 2x2 complex matrix, so that the matrix product is the Hamilton product."""
    a, b, c, d = x.chunk(4, -1)
    z, w = torch.complex(a, b), torch.complex(c, d)
    return torch.stack([z, w, -w.conj(), z.conj()], -1).unflatten(-1, (2, 2))


def get_quaternion_components(q):
    return torch.view_as_real(q[..., 0, :]).flatten(-3)


def as_unit_quaternion(x):
    q = as_quaternion(x)
    return q / q[..., :1, :].norm(dim=-1, keepdim=True)


def compute_negative_l1(x):
    return -x.abs().sum(-1)


def make_quaternion_transerr(to_rotation):
    def score_triples(h, t, w_h, r, w_t):
        q = as_quaternion
        return compute_negative_l1(get_quaternion_components(q(h) @ to_rotation(w_h) + q(r) - q(t) @ to_rotation(w_t)))

    return score_triples


def make_complex_transerr(to_rotation):
    def score_triples(h, t, w_h, r, w_t):
        c = as_complex
        return compute_negative_l1(
            torch.view_as_real(c(h) * to_rotation(c(w_h)) + c(r) - c(t) * to_rotation(c(w_t))).flatten(-2)
        )

    return score_triples


def normalise_l2(x):
    return x / x.norm(dim=-1, keepdim=True)


FORMULAS = {
    "transerr": make_quaternion_transerr(as_unit_quaternion),
    "transerr-unnormalised": make_quaternion_transerr(as_quaternion),
    "transerr-complex": make_complex_transerr(torch.sgn),
    "transerr-complex-unnormalised": make_complex_transerr(lambda x: x),
    "transe": lambda h, t, r: compute_negative_l1(h + r - t),
    "rotate": lambda h, t, r: compute_negative_l1(
        as_complex(h) * torch.exp(1j * as_complex(r).angle()) - as_complex(t)
    ),
    "pairre": lambda h, t, r_h, r_t: compute_negative_l1(normalise_l2(h) * r_h - normalise_l2(t) * r_t),
    "triplere": lambda h, t, r_h, r, r_t: compute_negative_l1(normalise_l2(h) * r_h + r - normalise_l2(t) * r_t),
    "distmult": lambda h, t, r: (h * r * t).sum(-1),
    "complex": lambda h, t, r: (as_complex(h) * as_complex(r) * as_complex(t).conj()).real.sum(-1),
    "quate": lambda h, t, r: (
        get_quaternion_components(as_quaternion(h) @ as_unit_quaternion(r))
        * get_quaternion_components(as_quaternion(t))
    ).sum(-1),
}


def split_main_and_auxiliary(entity):
    main, auxiliary = entity.chunk(2, -1)
    return normalise_l2(main), normalise_l2(auxiliary) + 1


def score_interht(h, t, r):
    (h, h_a), (t, t_a) = split_main_and_auxiliary(h), split_main_and_auxiliary(t)
    return compute_negative_l1(h * t_a - t * h_a + r)


def score_trans(h, t, r_h, r, r_t):
    (h, h_a), (t, t_a) = split_main_and_auxiliary(h), split_main_and_auxiliary(t)
    return compute_negative_l1(h * t_a - t * h_a + r_h * h + r + r_t * t)


FORMULAS |= {
    "interht": score_interht,
    "trans": score_trans,
    "rescal": lambda h, t, m: (h[..., :, None] * m * t[..., None, :]).sum((-2, -1)),
}
FUSED_SCORES = [name for name, score in SCORES.items() if score.form]
CPU = torch.device("cpu")


def assert_matches_formula(published, score, kernels, shape, inverse):
    """Compare the scores of both sides, and the gradients of a softmax loss, with those of `published`."""
    group_count, query_count, candidate_count, embedding_dim = shape
    layout = RelationLayout(score, embedding_dim, inverse)
    torch.manual_seed(0)
    rows = torch.randn(11, embedding_dim, dtype=torch.float64, requires_grad=True)
    relations = torch.randn(3, layout.row_count, layout.column_count, dtype=torch.float64, requires_grad=True)
    edge_type = torch.arange(group_count) * 5 % 6
    relation, side = get_relation_id(edge_type), get_side(edge_type)
    query_entity = torch.randint(3, (group_count, query_count))
    target, negatives = (torch.randint(3, 11, (group_count, n)) for n in (query_count, candidate_count))

    candidates = rows[torch.cat([target[..., None], negatives[:, None].expand(-1, query_count, -1)], 2)]
    query_rows, parts = rows[query_entity][:, :, None], layout.split_parts(relations[relation][:, None, None])
    tails = published(query_rows, candidates, *parts[: len(score.parts)])
    heads = published(*((query_rows, candidates) if inverse else (candidates, query_rows)), *parts[-len(score.parts) :])
    expected = heads.where(side[:, None, None] == 1, tails)

    score_backend = create_score_backend(layout, kernels, CPU)
    operands = score_backend.compute_operands(relations.detach(), relation, side)
    actual = score_backend.compute_scores(
        QueryGroups(operands, rows.detach(), query_entity, target, rows.detach(), negatives)
    )
    assert_close(torch.cat([actual.positive[..., None], actual.negative], 2), expected, rtol=1e-12, atol=1e-12)

    weight, log_weight = (
        torch.randn(group_count, query_count).double() * 200,
        torch.randn(group_count, candidate_count).double(),
    )
    logits = 0.02 * expected + torch.nn.functional.pad(log_weight, (1, 0))[:, None]
    loss = -(weight * logits.log_softmax(-1)[..., 0]).sum()
    slots = torch.cat([x.flatten() for x in (query_entity, target, negatives)])
    batch = Batch(relation, side, slots, weight, log_weight, *[None] * 6)
    objective = Objective(score_backend, kernels, compute_softmax_loss, LossSettings(0, 0.02), NormRegulariser())
    empty_filter = make_spans(group_count, query_count, 0, 1)[0]
    result = objective(batch, empty_filter, Lookup(rows, slots, None), relations.detach())
    grad_rows = torch.zeros_like(rows).index_add(0, slots, result.grad_entities)
    grad_relations = torch.zeros_like(relations).index_add(0, relation, result.grad_relations)
    assert_close((grad_rows, grad_relations), torch.autograd.grad(loss, (rows, relations)), rtol=1e-10, atol=1e-10)
    assert_close(result.losses.sum(), loss)


def iter_backend_cases():
    """Yield zero_ids of backend and shape. Triton's interpreter is slow, so it gets one small shape."""
    for backend in [*BACKENDS, pytest.param(reference, id="reference")]:
        shapes = [(2, 3, 5, 8)] if backend.values[0] is gpu else [(2, 1, 17, 4), (7, 5, 3, 68), (4, 9, 21, 200)]
        yield from (pytest.param(*backend.values, x, id=f"{backend.id}-{x}", marks=backend.marks) for x in shapes)


with_and_without_inverse = pytest.mark.parametrize("inverse", [False, True], ids=["no-inverse", "inverse"])


@pytest.mark.parametrize("name", FUSED_SCORES)
@pytest.mark.parametrize(("kernels", "shape"), list(iter_backend_cases()))
@with_and_without_inverse
def test_fused_kernels_match_published_formula(name, kernels, shape, inverse):
    assert trace_operands(SCORES[name], inverse)
    assert_matches_formula(FORMULAS[name], SCORES[name], kernels, shape, inverse)


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("max_chunk_elements", [50, 1000, 10**6])
@with_and_without_inverse
def test_formula_backend_matches_published_formula_at_any_chunk_size(monkeypatch, name, max_chunk_elements, inverse):
    monkeypatch.setitem(MAX_CHUNK_ELEMENTS, "cpu", max_chunk_elements)
    formula_only = replace(SCORES[name], form=None, operands=None)
    assert_matches_formula(FORMULAS[name], formula_only, cpu, (5, 3, 7, 12), inverse)


@pytest.mark.parametrize(
    ("transform_scale", "is_traced"),
    [(lambda x: -x, True), (torch.tanh, False), (lambda x: x.clamp(-0.5, 0.5), False), (lambda x: 2 * x, False)],
)
@with_and_without_inverse
def test_untraceable_operands_fall_back_to_pytorch(transform_scale, is_traced, inverse):
    def make_operands(scale, translation):
        return translation_between(transform_scale(scale), translation, torch.ones_like(scale))

    score = Score(("scale", "translation"), Form(Operator.DIAGONAL, Operator.DIAGONAL, Metric.L1), make_operands)
    assert bool(trace_operands(score, inverse)) == is_traced
    assert_matches_formula(
        lambda h, t, w, b: compute_negative_l1(h * transform_scale(w) + b - t), score, cpu, (4, 3, 5, 20), inverse
    )


def test_identity_initialises_multiplicative_parts_regardless_of_name():
    score = replace(SCORES["transerr"], parts=("translation", "rotation", "other"))
    initial = RelationLayout(score, 8, inverse=True).compute_initial_weights(torch.zeros(1, 6, 8), 0.5)
    identity = [0.5, 0.5] + [0] * 6
    assert initial[0].tolist() == [identity, [0] * 8, identity] * 2


def test_formula_backend_ties_candidate_with_identical_target():
    torch.manual_seed(0)
    layout, rows = RelationLayout(SCORES["rescal"], 64), torch.randn(1, 64).repeat(300, 1)
    score_backend, zero_ids = create_score_backend(layout, cpu, CPU), torch.zeros(2, 40, dtype=torch.int64)
    operands = score_backend.compute_operands(torch.randn(1, 64, 64), zero_ids[:, 0], torch.arange(2))
    actual = score_backend.compute_scores(
        QueryGroups(operands, rows, zero_ids, zero_ids, rows, torch.arange(300).repeat(2, 1))
    )
    assert (actual.negative == actual.positive[..., None]).all()
