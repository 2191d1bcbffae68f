"""Ranks and rank-based metrics for a split, or for triples that the caller supplies."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from wikikg_scale.evaluation.config import EvaluationProtocol
from wikikg_scale.evaluation.ranking import compute_filtered_ranks, compute_ogb_ranks
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.filter_index import FilterIndex, build_partial_filter_index, load_filter_index
from wikikg_scale.graph.negatives import draw_negatives, load_evaluation_negatives
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation
from wikikg_scale.retrieval.scorer import Scorer

MAX_VALIDATION_COST = 2 * 10**11
"""The limit on queries x candidates x embedding_dim for one filtered validation: a second or two on a laptop."""
MIN_VALIDATION_TRIPLES = 200


def compute_split_ranks(
    scorer: Scorer, graph: Graph, protocol: EvaluationProtocol, split: str, rows: np.ndarray, task: Task | None = None
) -> Tensor:
    """Return the targets' ranks, float64 [sides, rows] on the CPU, for `rows` of `split`.

    The rows must be included in `task`. The default task has two sides: tail prediction, then head prediction.
    """
    task = task or Task(graph)
    triples = graph.triples(split)
    if protocol == "ogb":
        return _rank_sides_ogb(scorer, partial(load_evaluation_negatives, graph, split), triples, rows, task)
    return _rank_sides_filtered(scorer, load_filter_index(graph, SPLITS), triples.take(rows), task)


def compute_triple_ranks(
    scorer: Scorer, protocol: EvaluationProtocol, triples: Triples, rows: np.ndarray, task: Task
) -> Tensor:
    """Like `compute_split_ranks`, for `triples` that need not be in the graph. All of them join the filter index."""
    filter_index = build_partial_filter_index(task.graph, triples)
    if protocol == "ogb":
        load_negatives = partial(draw_negatives, filter_index, triples, task.graph.seed, "test")
        return _rank_sides_ogb(scorer, load_negatives, triples, rows, task)
    return _rank_sides_filtered(scorer, filter_index, triples.take(rows), task)


def _rank_sides_ogb(
    scorer: Scorer,
    load_negatives: Callable[[Side, np.ndarray], np.ndarray],
    triples: Triples,
    rows: np.ndarray,
    task: Task,
) -> Tensor:
    ranks = torch.empty(len(task.sides), len(rows), dtype=torch.float64)
    for side_index, side in enumerate(task.sides if len(rows) else ()):
        ranks[side_index] = compute_ogb_ranks(scorer, triples, side, rows, partial(load_negatives, side)).cpu()
    return ranks


def _rank_sides_filtered(scorer: Scorer, filter_index: FilterIndex, triples: Triples, task: Task) -> Tensor:
    ranks = torch.empty(len(task.sides), triples.size, dtype=torch.float64)
    for side_index, side in enumerate(task.sides if triples.size else ()):
        for rows, ids in task.group_by_candidates(get_directed_relation(triples.relation, side)):
            candidate_ids = None if ids is None else torch.tensor(ids, device=scorer.world.device)
            group_ranks = compute_filtered_ranks(scorer, filter_index, triples.take(rows), side, candidate_ids)
            ranks[side_index, rows] = group_ranks.cpu()
    return ranks


def compute_rank_metrics(ranks: Tensor) -> dict[str, float]:
    """Return the MRR, mean rank and Hits@k of `ranks` [sides, triples], and the number of triples."""
    values = ranks.numpy()
    hits = {f"hits@{k}": float((values <= k).mean()) for k in (1, 3, 10)}
    return {"mrr": float((1 / values).mean()), "mr": float(values.mean()), **hits, "triples": ranks.shape[-1]}


def compute_rank_metrics_with_seen(ranks: Tensor, is_seen: np.ndarray) -> dict[str, Any]:
    """Like `compute_rank_metrics`. If `is_seen` selects a proper subset, add its metrics as `seen_entities`."""
    seen_metrics = (
        {"seen_entities": compute_rank_metrics(ranks[:, is_seen])} if is_seen.any() and not is_seen.all() else {}
    )
    return {**compute_rank_metrics(ranks), **seen_metrics}


def sample_validation_rows(task: Task, protocol: EvaluationProtocol, max_size: int, embedding_dim: int) -> np.ndarray:
    """Sample the validation rows to rank during training. The sample is the same for every training seed.

    Under the filtered protocol, `max_size` is reduced to stay within MAX_VALIDATION_COST.
    """
    graph = task.graph
    rows = np.flatnonzero(task.mark_included(graph.triples("valid")))
    if protocol == "filtered":
        candidate_count = graph.num_entities if task.candidate_ids is None else len(task.candidate_ids)
        cost_per_triple = len(task.sides) * candidate_count * embedding_dim
        max_size = min(max_size, max(MAX_VALIDATION_COST // cost_per_triple, MIN_VALIDATION_TRIPLES))
    return rows[np.sort(np.random.default_rng(graph.seed).choice(len(rows), min(len(rows), max_size), replace=False))]


def mark_seen_triples(graph: Graph, triples: Triples) -> np.ndarray:
    """Return bool [triples]: whether both entities of each triple occur in the training split."""
    return (graph.degree[triples.head] > 0) & (graph.degree[triples.tail] > 0)
