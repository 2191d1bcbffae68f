"""Formulas under `torch.compile`: when they are compiled, their results, and the fallback to uncompiled code."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

from tests.scores.test_contract import CPU, FORMULAS, assert_matches_formula
from wikikg_scale.kernels import cpu
from wikikg_scale.kernels.interface import QueryGroups
from wikikg_scale.scores.backends import create_score_backend
from wikikg_scale.scores.catalogue import SCORES
from wikikg_scale.scores.compiled_formula import CompiledFormula
from wikikg_scale.scores.formula import MIN_COMPILED_ELEMENTS
from wikikg_scale.scores.layout import RelationLayout
from wikikg_scale.scores.score import Score

EMBEDDING_DIM = 64
SCORES_PER_CALL = 2 * 5 * 40


def compute_scores(backend, embeddings):
    """Score the entities 0 to 39 for five queries on each side, whose target is entity 0."""
    layout = backend.layout
    relations = torch.randn(1, layout.row_count, layout.column_count, generator=torch.Generator().manual_seed(1))
    operands = backend.compute_operands(relations, torch.zeros(2, dtype=torch.int64), torch.arange(2))
    query_entities, targets = torch.arange(10).view(2, 5), torch.zeros(2, 5, dtype=torch.int64)
    candidate_ids = torch.arange(40).repeat(2, 1)
    return backend.compute_scores(QueryGroups(operands, embeddings, query_entities, targets, embeddings, candidate_ids))


def make_embeddings():
    return torch.randn(40, EMBEDDING_DIM, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("score_count", "expected"),
    [(None, [False, False, True]), (1, [False, False, False]), (3 * SCORES_PER_CALL, [True, True, True])],
)
def test_compiles_by_declared_work_or_else_by_completed_work(monkeypatch, score_count, expected):
    monkeypatch.setitem(MIN_COMPILED_ELEMENTS, "cpu", 3 * SCORES_PER_CALL * EMBEDDING_DIM)
    compiled_functions = []
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled_functions.append(function) or function)
    backend = create_score_backend(RelationLayout(SCORES["interht"], EMBEDDING_DIM), cpu, CPU, score_count)
    for is_compiled in expected:
        compute_scores(backend, make_embeddings())
        assert len(compiled_functions) == is_compiled


def test_untraceable_formula_runs_uncompiled(caplog):
    def formula(head, translation, tail):
        sign = 1 if head.sum() > 0 else -1
        return sign * (head + translation - tail).abs().sum(-1)

    inputs = [torch.rand(shape, requires_grad=True) for shape in [(2, 3, 4), (2, 5, 4), (2, 4)]]
    compiled = CompiledFormula(formula)
    actual = compiled(*inputs)
    expected = formula(inputs[0][:, :, None], inputs[2][:, None, None], inputs[1][:, None])
    assert compiled.has_failed and "runs uncompiled" in caplog.text
    assert_close(actual, expected)
    assert_close(torch.autograd.grad(actual.sum(), inputs), torch.autograd.grad(expected.sum(), inputs))


@pytest.mark.slow
def test_formula_runs_uncompiled_without_cpp_compiler(monkeypatch, caplog):
    monkeypatch.setitem(MIN_COMPILED_ELEMENTS, "cpu", 0)
    with torch._inductor.config.patch({"cpp.cxx": (None, "/nonexistent/g++"), "force_disable_caches": True}):
        assert_matches_formula(FORMULAS["trans"], SCORES["trans"], cpu, (5, 3, 7, 12), False)
    assert "runs uncompiled" in caplog.text


@pytest.mark.slow
def test_two_graphs_match_published_formula_at_every_shape(monkeypatch, caplog):
    monkeypatch.setitem(MIN_COMPILED_ELEMENTS, "cpu", 0)
    initial_graph_count = counters["stats"]["unique_graphs"]
    for shape in [(1, 1, 1, 12), (5, 3, 7, 12), (2, 1, 17, 12), (4, 2, 2, 12)]:
        for inverse in (False, True):
            assert_matches_formula(FORMULAS["interht"], SCORES["interht"], cpu, shape, inverse)
    assert counters["stats"]["unique_graphs"] - initial_graph_count == 2
    assert "runs uncompiled" not in caplog.text


@pytest.mark.slow
def test_compiled_formula_ties_distinct_embeddings_with_equal_scores(monkeypatch):
    def formula(head, translation, tail):  # ignores the last column
        return -(head + translation - tail)[..., :-1].abs().sum(-1)

    monkeypatch.setitem(MIN_COMPILED_ELEMENTS, "cpu", 0)
    embeddings = make_embeddings()
    embeddings[20:, :-1] = embeddings[0, :-1]
    backend = create_score_backend(RelationLayout(Score(["translation"], formula=formula), EMBEDDING_DIM), cpu, CPU)
    scores = compute_scores(backend, embeddings)
    assert backend.is_compiled
    is_tie = scores.negative == scores.positive[..., None]
    assert is_tie[..., 20:].all() and not is_tie[..., 1:20].any()
