"""A single faiss index of the untransformed entity embeddings, which serves every relation.

An indexable score either rotates the candidates, which preserves Euclidean distances, or is a dot product. In both
cases the conjugate of the relation's operator can be applied to the query instead, leaving the candidates unchanged.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import faiss
import numpy as np
import torch
from torch import Tensor

from wikikg_scale.checkpoint.mapped import stream_blocks
from wikikg_scale.errors import require
from wikikg_scale.graph.triples import get_relation_id, get_side
from wikikg_scale.kernels.algebra import conjugate, multiply, unit
from wikikg_scale.kernels.form import Form, Metric, Operator
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.scores.fused import FusedScoreBackend

TRAINING_POINTS_PER_LIST = 48
KMEANS_ITERATIONS = 6
SUBVECTOR_DIM = 2
"""Product quantisation encodes each subvector in four bits."""


def require_indexable_score(scorer: EmbeddingScorer) -> Form:
    """Return the fused specification of the score. Raise UserError if a single index cannot serve every relation."""
    backend = scorer.score_backend
    require(
        isinstance(backend, FusedScoreBackend) and _can_move_operator_to_query(backend, scorer.relation_embeddings),
        "Approximate search does not support this run's score. It requires a fused dot product, or a distance whose "
        "relations only rotate the candidates. Omit --approximate.",
    )
    assert isinstance(backend, FusedScoreBackend)
    return backend.form


def _can_move_operator_to_query(backend: FusedScoreBackend, relations: Tensor) -> bool:
    spec = backend.form
    if spec.unit_rows:
        return False
    if spec.metric == Metric.DOT or spec.candidate_operator == Operator.IDENTITY:
        return True
    directed_relations = torch.arange(2 * len(relations), device=relations.device)
    operands = backend.compute_operands(
        relations, get_relation_id(directed_relations), get_side(directed_relations)
    ).candidate
    return torch.allclose(operands, unit(operands, spec.candidate_operator), atol=1e-3)


def compute_query_points(
    scorer: EmbeddingScorer, directed_relations: np.ndarray, query_entities: np.ndarray
) -> np.ndarray:
    """Return float32 [queries, padded d]: the points whose neighbours in the index are the queries' best candidates."""
    assert isinstance(scorer.score_backend, FusedScoreBackend)
    spec = scorer.score_backend.form
    queries, operands = scorer.transform_queries(directed_relations, query_entities)
    conjugates = conjugate(operands, spec.candidate_operator)
    return _to_padded_points(multiply(queries, conjugates, spec.candidate_operator))


def _to_padded_points(rows: Tensor) -> np.ndarray:
    """Convert `rows` to float32, zero-padded to a multiple of SUBVECTOR_DIM columns."""
    return torch.nn.functional.pad(rows.float(), (0, -rows.shape[1] % SUBVECTOR_DIM)).cpu().numpy()


@contextmanager
def _set_faiss_threads(thread_count: int) -> Iterator[None]:
    previous_count = faiss.omp_get_max_threads()
    faiss.omp_set_num_threads(thread_count)
    try:
        yield
    finally:
        faiss.omp_set_num_threads(previous_count)


class FaissIndex:
    """An inverted-file index with product quantisation (IVF-PQ)."""

    def __init__(self, index: faiss.IndexIVF) -> None:
        self._index = index
        self.size = index.ntotal
        self.list_count = index.nlist
        self.mean_list_size = index.ntotal / index.nlist

    @staticmethod
    def build(scorer: EmbeddingScorer, is_indexed: np.ndarray) -> "FaissIndex":
        """Index the embeddings of the entities in the mask `is_indexed` [entities]."""
        ids = np.flatnonzero(is_indexed)
        list_count = 2 ** round(math.log2(len(ids)) / 2 + 0.5)
        sample = np.sort(np.random.default_rng(0).permutation(ids)[: TRAINING_POINTS_PER_LIST * list_count])
        points = _to_padded_points(scorer.entity_embeddings.take(torch.from_numpy(sample).to(scorer.world.device)))
        dim = points.shape[1]
        metric = faiss.METRIC_INNER_PRODUCT if require_indexable_score(scorer).metric == Metric.DOT else faiss.METRIC_L2
        index = faiss.index_factory(dim, f"IVF{list_count},PQ{dim // SUBVECTOR_DIM}x4fs", metric)
        index.cp.niter = KMEANS_ITERATIONS
        index.cp.min_points_per_centroid = index.pq.cp.min_points_per_centroid = 1  # suppresses a warning from faiss
        with _set_faiss_threads(torch.get_num_threads()):
            index.train(points)
            for block in stream_blocks(scorer.entity_embeddings):
                block_ids = np.arange(block.ids.start, block.ids.stop, block.ids.step)
                index.add_with_ids(
                    _to_padded_points(block.rows)[is_indexed[block_ids]], block_ids[is_indexed[block_ids]]
                )
        return FaissIndex(index)

    @staticmethod
    def from_bytes(serialised: np.ndarray) -> "FaissIndex":
        return FaissIndex(faiss.deserialize_index(serialised))

    def to_bytes(self) -> np.ndarray:
        return faiss.serialize_index(self._index)

    def search(self, points: np.ndarray, k: int, nprobe: float, is_allowed: np.ndarray | None) -> np.ndarray:
        """Return [points, k] ids from the `nprobe` nearest inverted lists, padded with -1. It runs single-threaded."""
        parameters = faiss.SearchParametersIVF(nprobe=min(math.ceil(nprobe), self.list_count))
        if is_allowed is not None:
            # faiss holds no reference to the bitmap or the selector, so both must stay bound during the search.
            bitmap = np.packbits(is_allowed, bitorder="little")
            selector = faiss.IDSelectorBitmap(bitmap)
            parameters.sel = selector
        with _set_faiss_threads(1):
            return self._index.search(points, k, params=parameters)[1]
