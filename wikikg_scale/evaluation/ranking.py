"""Compute the target's rank under the ogb and filtered protocols. Tied candidates get their mean rank."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from wikikg_scale.graph.filter_index import FilterIndex
from wikikg_scale.graph.prepared import NEGATIVES_PER_SIDE
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation
from wikikg_scale.kernels.interface import Scores, Spans
from wikikg_scale.kernels.memory import to_read_only_tensor
from wikikg_scale.kernels.topk import TopK, TopKAccumulator
from wikikg_scale.retrieval.grouping import group_by_relation
from wikikg_scale.retrieval.scorer import SCORE_CHUNK_SIZE, Queries, Scorer

NEGATIVE_LIST_CHUNK_SIZE = 1 << 15
"""A chunk of negative lists takes 66 MB, so the first one loads quickly and several fit in memory."""
PREFETCH_THREADS = {"cpu": 1, "cuda": 4}
"""By device type. A GPU scores negatives faster than one thread can read them."""

NegativesLoader = Callable[[np.ndarray], np.ndarray]
"""Maps row indices [n] to their negatives [n, 500]."""


@cache
def load_ogb_evaluator() -> Any:
    """Return OGB's evaluator. The import is made without OGB's online version check and its DGL loader."""
    blocked_modules = [name for name in ("outdated", "ogb.linkproppred.dataset_dgl") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(blocked_modules))  # type: ignore[arg-type]
    try:
        from ogb.linkproppred import Evaluator
    finally:
        for name in blocked_modules:
            del sys.modules[name]
    return Evaluator("ogbl-wikikg2")


def _prefetch_chunks(load: NegativesLoader, chunks: list[np.ndarray], thread_count: int) -> Iterator[np.ndarray]:
    """Yield `load(chunk)` for each chunk in order, while threads load the next `thread_count` chunks."""
    with ThreadPoolExecutor(thread_count) as pool:
        futures = deque(pool.submit(load, chunk) for chunk in chunks[:thread_count])
        for chunk in chunks[thread_count:]:
            futures.append(pool.submit(load, chunk))
            yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _to_device(scorer: Scorer, array: np.ndarray) -> Tensor:
    """Move `array` to the scorer's device as int64. Casting after the copy halves the transfer of an int32 array."""
    return to_read_only_tensor(np.ascontiguousarray(array), scorer.world.device).long()


def score_negative_lists(
    scorer: Scorer, triples: Triples, side: Side, rows: np.ndarray, load_negatives: NegativesLoader
) -> Iterator[tuple[np.ndarray, Tensor, Scores]]:
    """Yield bounded chunks of `rows`, each with its negatives [chunk, 500] and the target and negative scores."""
    device = scorer.world.device
    chunk_size = min(max(SCORE_CHUNK_SIZE[device.type] // NEGATIVES_PER_SIDE, 1), NEGATIVE_LIST_CHUNK_SIZE)
    chunks = np.array_split(rows, -(-len(rows) // chunk_size))
    negative_lists = _prefetch_chunks(load_negatives, chunks, PREFETCH_THREADS[device.type])
    for chunk, host_negatives in zip(chunks, negative_lists, strict=True):
        batch = triples.take(chunk)
        negatives = _to_device(scorer, host_negatives)
        query_entities, targets = (_to_device(scorer, ids)[:, None] for ids in batch.get_query_and_target(side))
        queries = scorer.encode_queries(
            _to_device(scorer, get_directed_relation(batch.relation, side)), query_entities, targets
        )
        yield chunk, negatives, scorer.score_candidates(queries, negatives)


def rank_with_ogb_evaluator(positive: Tensor, negative: Tensor) -> Tensor:
    """Return float64 [n]: the ranks of the scores `positive` [n] among `negative` [n, C], by OGB's evaluator."""
    result = load_ogb_evaluator().eval({"y_pred_pos": positive, "y_pred_neg": negative})
    # The evaluator returns float32 reciprocal ranks. Every rank is a multiple of 0.5, so rounding recovers it.
    return (2 / result["mrr_list"].double()).round() / 2


def compute_ogb_ranks(
    scorer: Scorer, triples: Triples, side: Side, rows: np.ndarray, load_negatives: NegativesLoader
) -> Tensor:
    """Return float64 [rows]: each target's rank among its 500 negatives. Each process ranks a subset of the rows."""
    world = scorer.world
    ranks = []
    local_rows = slice(world.rank, None, world.size)
    for chunk, _, scores in score_negative_lists(scorer, triples, side, rows, load_negatives):
        ranks.append(torch.zeros(len(chunk), dtype=torch.float64, device=world.device))
        ranks[-1][local_rows] = rank_with_ogb_evaluator(scores.positive[local_rows, 0], scores.negative[local_rows, 0])
    return world.all_reduce_sum(torch.cat(ranks))


def compute_filtered_ranks(
    scorer: Scorer, filter_index: FilterIndex, triples: Triples, side: Side, candidate_ids: Tensor | None = None
) -> Tensor:
    """Return float64 [triples]: each target's filtered rank among the sorted `candidate_ids`, or all entities."""
    return scan_candidates(
        scorer, filter_index, triples, side, candidate_ids, TopNegativesRequest(0, filter_index)
    ).ranks


class TopNegativesRequest(NamedTuple):
    """How many of each query's top negatives a scan returns, and which targets are excluded from them."""

    k: int
    filter_index: FilterIndex  # must be a subset of the filter index that the ranks use


class ScanResult(NamedTuple):
    """The result of scoring every candidate for each triple."""

    ranks: Tensor  # float64 [triples]
    target_scores: np.ndarray  # [triples]; zeros if no negatives were requested
    top_negatives: TopK


def scan_candidates(
    scorer: Scorer,
    filter_index: FilterIndex,
    triples: Triples,
    side: Side,
    candidate_ids: Tensor | None,
    request: TopNegativesRequest,
) -> ScanResult:
    """Compute filtered ranks and collect each triple's top negatives, in one scan of the candidates."""
    world = scorer.world
    directed_relations = get_directed_relation(triples.relation, side)
    query_entities, targets = triples.get_query_and_target(side)
    row_count = triples.size + 1  # the extra row absorbs writes to the padding index -1
    doubled_counts = torch.zeros(row_count, dtype=torch.int64, device=world.device)  # 2 x higher scores + ties
    target_scores = np.zeros(row_count)
    local_top = TopK.make_empty(row_count, request.k)
    filters = [request.filter_index]
    if request.filter_index.targets is not filter_index.targets:
        filters.append(filter_index)
    spans = [
        (to_read_only_tensor(index.targets, world.device), index.get_spans(directed_relations, query_entities))
        for index in filters
    ]

    def gather_padded(columns: tuple[np.ndarray, ...], rows: np.ndarray) -> list[Tensor]:
        return [_to_device(scorer, np.where(rows >= 0, column[rows], -1)) for column in columns]

    def scan_local_shard(queries: Queries, rows: np.ndarray) -> None:
        topk_filter, *rank_filters = (Spans(ids, *gather_padded(bounds, rows)) for ids, bounds in spans)
        accumulator = TopKAccumulator(rows.size, request.k, queries.pair_rows)
        device_rows = _to_device(scorer, rows)
        for block_ids, scores in scorer.scan_entities(queries, candidate_ids):
            scorer.kernels.mask_known_targets(scores.negative, block_ids, topk_filter)
            if request.k:
                accumulator.add(scores.negative.flatten(0, 1), block_ids[0])
            for rank_filter in rank_filters:
                scorer.kernels.mask_known_targets(scores.negative, block_ids, rank_filter)
            doubled_counts[device_rows] += scorer.kernels.count_higher_scores(scores)
        if request.k:
            target_scores[rows] = scorer.score_targets(queries).cpu().numpy()
            local_top.ids[rows.ravel()], local_top.scores[rows.ravel()] = accumulator.get_result()

    for rows in group_by_relation(directed_relations):
        group_relations = _to_device(scorer, directed_relations[rows[:, 0]])
        queries = scorer.encode_queries(group_relations, *gather_padded((query_entities, targets), rows))
        world.run_and_gather(partial(scan_local_shard, queries, rows))
    ids, scores = (np.hstack(shards)[:-1] for shards in zip(*world.all_gather_object(local_top), strict=True))
    ranks = 1 + world.all_reduce_sum(doubled_counts)[:-1].double() / 2
    return ScanResult(ranks, target_scores[:-1], TopK.from_candidates(ids, scores, request.k))
