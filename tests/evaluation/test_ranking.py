from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.building import build_small_train_step, build_test_scorer, get_all_embeddings
from tests.scores.test_contract import FORMULAS
from wikikg_scale.errors import DivergedError
from wikikg_scale.evaluation.metrics import compute_rank_metrics, compute_split_ranks, sample_validation_rows
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.negatives import load_evaluation_negatives
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.triples import Side
from wikikg_scale.retrieval import grouping
from wikikg_scale.retrieval import scorer as scorer_module
from wikikg_scale.tables import vectors
from wikikg_scale.tables.vectors import RowBlock, StoredVectors


def compute_test_ranks(scorer, graph, protocol):
    return compute_split_ranks(scorer, graph, protocol, "test", np.arange(graph.triples("test").size))


def replace_embeddings(scorer, embeddings):
    return replace(scorer, entity_embeddings=StoredVectors([RowBlock(0, embeddings)]))


def compute_reference_ranks(graph, embeddings, relations, protocol):
    known_triples = {x for split in SPLITS for x in zip(*(c.tolist() for c in graph.triples(split)), strict=True)}
    for side in Side:
        for i, (h, r, t) in enumerate(zip(*(c.tolist() for c in graph.triples("test")), strict=True)):
            triples = [(h, r, x) if side == Side.TAIL else (x, r, t) for x in range(len(embeddings))]
            ids = torch.tensor(triples)
            scores = (
                FORMULAS["transerr"](embeddings[ids[:, 0]], embeddings[ids[:, 2]], *relations[r])
                .detach()
                .numpy()
                .round(11)
            )
            sampled = load_evaluation_negatives(graph, "test", side, np.array([i]))[0]
            negative_scores = scores[sampled if protocol == "ogb" else [x not in known_triples for x in triples]]
            target_score = scores[t if side == Side.TAIL else h]
            yield 1 + (negative_scores > target_score).sum() + (negative_scores == target_score).sum() / 2


@pytest.mark.parametrize("protocol", ["ogb", "filtered"])
@pytest.mark.parametrize("tied", [False, True])
def test_chunked_ranks_during_training_match_brute_force(small_graph, protocol, tied, monkeypatch):
    monkeypatch.setattr(vectors, "BLOCK_BYTES", 3000)
    monkeypatch.setitem(scorer_module.SCORE_CHUNK_SIZE, "cpu", 2000)
    monkeypatch.setattr(grouping, "MAX_GROUP_SIZE", 4)
    monkeypatch.setattr(grouping, "QUERY_CHUNK_SIZE", 8)
    train_step = build_small_train_step(small_graph, {"optimiser.rule": "adam", "optimiser.rate": 0.05})
    for step in range(1, 6):
        train_step.step(step)
    scorer, embeddings = build_test_scorer(train_step), get_all_embeddings(train_step.model.encoder)
    if tied:
        embeddings = embeddings[torch.arange(len(embeddings)) % 9]
        scorer = replace_embeddings(scorer, embeddings)
    expected = list(compute_reference_ranks(small_graph, embeddings, scorer.relation_embeddings, protocol))
    assert compute_test_ranks(scorer, small_graph, protocol).flatten().tolist() == expected


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_constant_scores_give_the_mean_rank_of_501_candidates(small_graph, dtype):
    train_step = build_small_train_step(small_graph, {"runtime.dtype": dtype, "model.width": 200})
    embeddings = get_all_embeddings(train_step.model.encoder)[:1].repeat(small_graph.num_entities, 1)
    metrics = compute_rank_metrics(
        compute_test_ranks(replace_embeddings(build_test_scorer(train_step), embeddings), small_graph, "ogb")
    )
    assert metrics == pytest.approx({"mrr": 1 / 251, "mr": 251, "hits@1": 0, "hits@3": 0, "hits@10": 0, "triples": 30})


@pytest.mark.parametrize("protocol", ["ogb", "filtered"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_score_raises_diverged_error(small_graph, protocol, value):
    train_step = build_small_train_step(small_graph)
    embeddings = get_all_embeddings(train_step.model.encoder)
    embeddings[50, 3] = value
    with pytest.raises(DivergedError, match="not finite"):
        compute_test_ranks(replace_embeddings(build_test_scorer(train_step), embeddings), small_graph, protocol)


def test_validation_sample_is_deterministic_and_bounded_by_cost(small_graph, monkeypatch):
    sample = sample_validation_rows(Task(small_graph), "filtered", 20, 12)
    assert len(set(sample)) == 20 and np.array_equal(
        sample, sample_validation_rows(Task(small_graph), "filtered", 20, 12)
    )
    monkeypatch.setattr("wikikg_scale.evaluation.metrics.MIN_VALIDATION_TRIPLES", 5)
    assert [len(sample_validation_rows(Task(small_graph), x, 20, 10**9)) for x in ("filtered", "ogb")] == [5, 20]
