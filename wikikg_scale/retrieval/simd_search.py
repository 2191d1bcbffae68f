"""Run the CPU's SIMD top-k kernel over the embedding table of an `EmbeddingScorer`."""

import numpy as np
import torch
from numba import get_num_threads

from wikikg_scale.errors import DivergedError
from wikikg_scale.graph.triples import mark_run_starts
from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.topk_simd import QueryBatch, get_scratch_shape, scan_topk
from wikikg_scale.kernels.interface import Spans
from wikikg_scale.kernels.topk import TopK
from wikikg_scale.retrieval.embedding_scorer import DIVERGED_MESSAGE, EmbeddingScorer
from wikikg_scale.scores.fused import FusedScoreBackend


def find_topk_ids(
    scorer: EmbeddingScorer,
    directed_relations: np.ndarray,
    query_entities: np.ndarray,
    candidate_ids: np.ndarray,
    filtered: Spans,
    k: int,
) -> np.ndarray:
    """Return the ids [queries, k] of each query's best candidates, padded with -1. The score must be a fused one.

    Args:
        directed_relations: [queries], sorted.
        query_entities: [queries].
        candidate_ids: The sorted ids to score.
        filtered: The ids that each query must not return.
    """
    assert isinstance(scorer.score_backend, FusedScoreBackend)
    spec = scorer.score_backend.form
    queries, operands = map(view_as_array, scorer.transform_queries(directed_relations, query_entities))
    group_starts = np.flatnonzero(mark_run_starts(directed_relations))
    groups = np.append(group_starts, len(directed_relations)), operands[group_starts], queries
    batch = QueryBatch(
        int(spec.candidate_operator), int(spec.metric), spec.unit_rows, *groups, *map(view_as_array, filtered)
    )
    thread_count = get_num_threads()
    scores = np.full((thread_count, len(query_entities), k), -np.inf, queries.dtype)
    ids = np.full(scores.shape, -1)
    scratch = view_as_array(scorer.relation_embeddings.new_zeros(thread_count, *get_scratch_shape(queries.shape[1])))
    for block in scorer.entity_embeddings.iter_blocks():
        ids_in_range = candidate_ids[slice(*np.searchsorted(candidate_ids, [block.ids.start, block.ids.stop]))]
        row_indices = block.find_indices(torch.from_numpy(ids_in_range)).numpy()
        row_indices = row_indices[row_indices >= 0]
        block_ids = block.first_row + block.stride * row_indices
        if not np.isfinite(scan_topk(batch, view_as_array(block.rows), row_indices, block_ids, scratch, scores, ids)):
            raise DivergedError(DIVERGED_MESSAGE)
    return TopK.from_candidates(np.concatenate(ids, 1), np.concatenate(scores, 1), k).ids
