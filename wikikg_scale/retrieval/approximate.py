"""Approximate top-k search: retrieve a shortlist for each query from a faiss index, and score it exactly."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import faiss
import numpy as np
import torch

from wikikg_scale.graph.known_triples import KnownTriples
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side, get_directed_relation, get_side
from wikikg_scale.kernels.topk import TopK, TopKAccumulator
from wikikg_scale.machine.parallel import map_in_threads
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.retrieval.index import FaissIndex, compute_query_points, require_indexable_score
from wikikg_scale.retrieval.membership import isin_rowwise
from wikikg_scale.retrieval.scorer import Scorer
from wikikg_scale.retrieval.search import SearchRequest, limit_torch_threads, search_exact

log = logging.getLogger("wikikg_scale")

FORMAT_VERSION = 2
TARGET_RECALL = 0.95
MIN_INDEXED_CANDIDATES = 4096
"""With fewer candidates, scoring them all takes no longer than one index lookup."""
RESCORING_COST = 16
"""Retrieving and scoring one shortlisted candidate takes at least as long as scanning this many in exact search."""
MIN_SHORTLIST_SIZE = 200
SHORTLIST_SIZE_PER_RESULT = 4
BASE_NPROBE = 24
"""The number of inverted lists that calibration starts from, for a shortlist of MIN_SHORTLIST_SIZE."""
MIN_CALIBRATION_K = 16
CALIBRATION_QUERY_COUNT = 512
HELD_OUT_QUERY_COUNT = 256
CANDIDATE_CHUNK_SIZE = 1 << 20
LOOKUP_CHUNK_SIZE = 256


class IndexParameters(NamedTuple):
    """The number of inverted lists that a lookup probes, and the number of candidates that it returns."""

    nprobe: int
    shortlist_size: int


@dataclass(frozen=True)
class ApproximateSearch:
    """Top-k search with a faiss index, callable like `search_exact`.

    It measures recall to choose the `IndexParameters`, and searches exactly if none of them reach TARGET_RECALL.

    Attributes:
        indexed_scorer: The embeddings from which `index` is built.
    """

    graph: Graph
    indexed_scorer: EmbeddingScorer
    weights_checksum: str
    _parameters_by_k: dict[int, IndexParameters | None] = field(default_factory=dict)

    @staticmethod
    def open(graph: Graph, scorer: EmbeddingScorer, weights_checksum: str) -> "ApproximateSearch":
        """Raise `UserError` if the score cannot be indexed."""
        require_indexable_score(scorer)
        return ApproximateSearch(graph, scorer, weights_checksum)

    @cached_property
    def index(self) -> FaissIndex:
        """The index of the trained entities. It is built unless the cache has it."""

        def build_arrays() -> dict[str, np.ndarray]:
            is_trained = self.graph.degree > 0
            log.info("Building the index of %s entities. It is cached for these weights.", f"{is_trained.sum():,}")
            return {"index": FaissIndex.build(self.indexed_scorer, is_trained).to_bytes()}

        return FaissIndex.from_bytes(self._load_cached_arrays("index", build_arrays)["index"])

    def __call__(self, scorer: Scorer, request: SearchRequest) -> TopK:
        """Return the top k by `scorer`."""
        parameters = self._select_parameters(request)
        return self._search_index(scorer, request, parameters) if parameters else search_exact(scorer, request)

    def _select_parameters(self, request: SearchRequest) -> IndexParameters | None:
        """Return the parameters for `request`, or None if it must be searched exactly."""
        query_count, candidate_count = len(request.query_entities), np.count_nonzero(request.is_allowed)
        if candidate_count < max(MIN_INDEXED_CANDIDATES, RESCORING_COST * SHORTLIST_SIZE_PER_RESULT * request.k):
            return None
        if candidate_count >= np.count_nonzero(self.graph.degree):
            k = max(MIN_CALIBRATION_K, 1 << (request.k - 1).bit_length())
            if k not in self._parameters_by_k:
                self._parameters_by_k[k] = self._load_parameters(k)
            return self._parameters_by_k[k]
        # Recall depends on the candidate set, so a restricted request is calibrated on a sample of its own queries.
        if query_count < 4 * CALIBRATION_QUERY_COUNT:
            return None
        return self._calibrate(
            request.take(np.random.default_rng(0).permutation(query_count)[:CALIBRATION_QUERY_COUNT])
        )

    def _load_parameters(self, k: int) -> IndexParameters | None:
        """Return the cached parameters for the top `k` of all entities, calibrating them first if necessary."""

        def build_arrays() -> dict[str, np.ndarray]:
            rng = np.random.default_rng(0)
            parameters = self._calibrate(_sample_training_queries(self.graph, CALIBRATION_QUERY_COUNT, k, rng))
            if not parameters:
                return {"parameters": np.zeros(2, np.int64)}
            held_out = _sample_training_queries(self.graph, HELD_OUT_QUERY_COUNT, k, rng)
            recalls = self._measure_recalls(held_out, search_exact(self.indexed_scorer, held_out), parameters)
            return {"parameters": np.array(parameters), "recall": np.array([side.mean() for side in recalls])}

        stored = self._load_cached_arrays(f"top{k}-index-parameters", build_arrays)
        if "recall" not in stored:
            log.info("Using exact search: the index cannot reach a recall@%d of %s in less time.", k, TARGET_RECALL)
            return None
        message = "Probing %d lists for %d candidates. Held-out recall@%d is %.3f for tails and %.3f for heads."
        log.info(message, *stored["parameters"], k, *stored["recall"])
        return IndexParameters(*stored["parameters"].tolist())

    def _load_cached_arrays(self, name: str, build: Callable[[], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        key = f"{name}-v{FORMAT_VERSION}-faiss{faiss.__version__}-{self.weights_checksum}"
        return self.graph.load_derived_arrays(key, build)

    def _calibrate(self, sample: SearchRequest) -> IndexParameters | None:
        """Return parameters that reach TARGET_RECALL on each side of `sample`, or None if exact search is cheaper.

        Each iteration doubles either `nprobe` or `shortlist_size`, whichever gives the higher recall.
        """
        expected = search_exact(self.indexed_scorer, sample)
        candidate_count = np.count_nonzero(sample.is_allowed)

        def compute_recall_bound(parameters: IndexParameters) -> float:
            """Return the lower of the sides' mean recalls, less two standard errors."""
            recalls = self._measure_recalls(sample, expected, parameters)
            return min(side.mean() - 2 * side.std() / math.sqrt(len(side)) for side in recalls if len(side))

        size = max(MIN_SHORTLIST_SIZE, SHORTLIST_SIZE_PER_RESULT * sample.k)
        nprobe = math.ceil(BASE_NPROBE * size / MIN_SHORTLIST_SIZE * self.index.size / candidate_count)
        options = [IndexParameters(min(nprobe, self.index.list_count), size)]
        while options := [x for x in options if RESCORING_COST * x.shortlist_size <= candidate_count]:
            recall_bound, best = max((compute_recall_bound(x), x) for x in options)
            if recall_bound >= TARGET_RECALL:
                return best
            options = [best._replace(shortlist_size=2 * best.shortlist_size)]
            if best.nprobe < self.index.list_count:
                options.append(best._replace(nprobe=min(2 * best.nprobe, self.index.list_count)))
        return None

    def _measure_recalls(self, request: SearchRequest, expected: TopK, parameters: IndexParameters) -> list[np.ndarray]:
        """Return, for the queries of each side, the fraction of each one's `expected` top k that the index finds."""
        actual = self._search_index(self.indexed_scorer, request, parameters)
        recalls = isin_rowwise(expected.ids, actual.ids).mean(1)
        return [recalls[get_side(request.directed_relations) == side] for side in Side]

    def _search_index(self, scorer: Scorer, request: SearchRequest, parameters: IndexParameters) -> TopK:
        """Return the top k of each query's shortlist. A query with fewer than k results is searched exactly."""
        result = TopK.make_empty(len(request.query_entities), request.k)
        chunk_size = max(CANDIDATE_CHUNK_SIZE // parameters.shortlist_size, 1)
        for start in range(0, len(request.query_entities), chunk_size):
            rows = np.arange(start, min(start + chunk_size, len(request.query_entities)))
            chunk = request.take(rows)
            shortlists = self._retrieve_shortlists(chunk, *parameters)
            result.ids[rows], result.scores[rows] = _score_shortlists(scorer, chunk, shortlists)
        incomplete_rows = np.flatnonzero(result.scores[:, -1] == -np.inf)
        result.ids[incomplete_rows], result.scores[incomplete_rows] = search_exact(
            scorer, request.take(incomplete_rows)
        )
        return result

    def _retrieve_shortlists(self, request: SearchRequest, nprobe: int, size: int) -> np.ndarray:
        """Return [queries, size] allowed entity ids, padded with -1."""
        index = self.index
        points = compute_query_points(self.indexed_scorer, request.directed_relations, request.query_entities)
        is_restricted = np.count_nonzero(request.is_allowed) < index.size
        begin, end = request.filter_index.get_spans(request.directed_relations, request.query_entities)
        has_many_filtered = end - begin > size // 2
        shortlists = np.empty((len(points), size), np.int64)

        def search_rows(rows: np.ndarray) -> None:
            shortlists[rows] = index.search(points[rows], size, nprobe, request.is_allowed if is_restricted else None)

        def search_row_with_filter(row: int) -> None:
            """Filter inside the index, for a query whose filtered targets could fill its shortlist."""
            filtered_ids = request.filter_index.targets[begin[row] : end[row]]
            is_allowed = request.is_allowed.copy()
            is_allowed[filtered_ids] = False
            extra_nprobe = 2 * len(filtered_ids) / index.mean_list_size
            shortlists[row] = index.search(points[[row]], size, nprobe + extra_nprobe, is_allowed)

        rows = np.flatnonzero(~has_many_filtered)
        map_in_threads(search_rows, [rows[i : i + LOOKUP_CHUNK_SIZE] for i in range(0, len(rows), LOOKUP_CHUNK_SIZE)])
        map_in_threads(search_row_with_filter, np.flatnonzero(has_many_filtered).tolist())
        return shortlists


def _score_shortlists(scorer: Scorer, request: SearchRequest, shortlists: np.ndarray) -> TopK:
    """Return the top k of each query's shortlist by exact score, excluding its filtered targets."""
    device = scorer.world.device
    directed_relations, query_entities, ids = (
        torch.tensor(array, dtype=torch.int64, device=device)
        for array in (request.directed_relations, request.query_entities, shortlists)
    )
    with limit_torch_threads(scorer):
        queries = scorer.encode_queries(directed_relations, query_entities[:, None], query_entities[:, None])
        scores = scorer.score_candidates(queries, ids).negative
        scorer.kernels.mask_known_targets(
            scores, ids, request.get_filter_spans(np.arange(len(shortlists))[:, None], device)
        )
        accumulator = TopKAccumulator(len(shortlists), request.k, scores)
        accumulator.add(scores[:, 0].masked_fill_(ids < 0, -torch.inf), ids)
    return accumulator.get_result()


def _sample_training_queries(graph: Graph, query_count: int, k: int, rng: np.random.Generator) -> SearchRequest:
    """Return a request for the tail and head queries of random training triples, with all known targets filtered."""
    train = graph.triples("train")
    triples = train.take(rng.integers(train.size, size=query_count // len(Side)))
    directed_relations = np.concatenate([get_directed_relation(triples.relation, side) for side in Side])
    query_entities = np.concatenate([triples.get_query_and_target(side)[0] for side in Side])
    filter_index = KnownTriples(graph).get_filter_index(SPLITS, directed_relations, query_entities)
    return SearchRequest(directed_relations, query_entities, graph.degree > 0, filter_index, k)
