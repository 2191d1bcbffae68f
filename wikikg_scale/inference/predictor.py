"""Predict and score by label, with Arrow tables as results."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.filter_index import FilterIndex
from wikikg_scale.graph.known_triples import KnownTriples
from wikikg_scale.graph.labels import Vocabulary, get_triple_columns, to_label_array
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side, Triples, get_directed_relation
from wikikg_scale.inference.prediction import Predictions, predict_entities, predict_relations, score_triples
from wikikg_scale.kernels.form import Form, Metric, Operator
from wikikg_scale.kernels.topk import TopK
from wikikg_scale.queries.options import Choice
from wikikg_scale.queries.reader import PLACEHOLDER_ID, LabelledQueries
from wikikg_scale.queries.unknown_labels import UnknownLabelTracker
from wikikg_scale.reranking.pipeline import RerankingPipeline
from wikikg_scale.reranking.shortlists import ShortlistContext
from wikikg_scale.retrieval.embedding_scorer import EmbeddingScorer
from wikikg_scale.retrieval.scorer import Scorer
from wikikg_scale.retrieval.search import SearchFunction, SearchRequest, search_exact
from wikikg_scale.scores.fused import FusedScoreBackend
from wikikg_scale.scores.layout import RelationLayout
from wikikg_scale.scores.score import Score, make_query_operands

CANDIDATE_CHUNK_SIZE = 1 << 20
"""The maximum number of candidates held in memory, over all the queries of a chunk."""
COSINE = Score(
    ("unused",), Form(Operator.IDENTITY, Operator.IDENTITY, Metric.DOT, True), lambda x: make_query_operands(x, x)
)


class Predictor:
    """Serves queries in one process. An entity that the model has no embedding for is never predicted.

    Args:
        scorer: It must hold the whole embedding table.
        weights_checksum: The cache key of the approximate search index.
        load_pipeline: Returns the reranking pipeline, if any. It is called only by queries that use the reranker.
        describe_missing_reranker: Returns the advice for a run without one.
        compute_probabilities: Returns the unconditional probability of each triple, or NaN if it has none.
    """

    def __init__(
        self,
        graph: Graph,
        scorer: EmbeddingScorer,
        weights_checksum: str,
        load_pipeline: Callable[[], RerankingPipeline | None],
        describe_missing_reranker: Callable[[], str] = str,
        compute_probabilities: Callable[[Triples], np.ndarray] = lambda triples: np.full(triples.size, np.nan),
    ) -> None:
        self.graph, self.scorer = graph, scorer
        self.weights_checksum = weights_checksum
        self.load_pipeline = load_pipeline
        self.describe_missing_reranker = describe_missing_reranker
        self.compute_probabilities = compute_probabilities
        self.entities = Vocabulary.for_entities(graph)
        self.relations = Vocabulary.for_relations(graph)
        self.known_triples = KnownTriples(graph)

    def require_pipeline(self) -> RerankingPipeline:
        if pipeline := self.load_pipeline():
            return pipeline
        raise UserError(f"This run has no reranker. {self.describe_missing_reranker()}")

    def predict(self, blocks: Iterable[LabelledQueries], options: Choice) -> Iterator[pa.Table]:
        """Yield tables of bounded size, in query order, with the columns query, rank, head, relation, tail, score."""
        unknown_labels = UnknownLabelTracker(options.skip_unknown)
        is_candidate = self._build_candidate_mask(options.among, unknown_labels)
        relation_count = int(np.count_nonzero(self.relations.is_trained))
        entity_count = int(np.count_nonzero(is_candidate & self.entities.is_trained))
        options = replace(options, k=min(options.k, max(entity_count, relation_count)))
        pipeline = self._select_pipeline(options)
        for block in blocks:
            rows, queries = block.encode_queries(self.entities, self.relations, unknown_labels)
            candidates_per_query = options.k + (sum(pipeline.sizes) if pipeline else 0)
            if (queries.relation == PLACEHOLDER_ID).any():
                require(
                    not options.has_entity_options,
                    "among, among_answers, keep_self and approximate have no effect on a query for the relation.",
                )
                candidates_per_query += relation_count
            chunk_size = max(CANDIDATE_CHUNK_SIZE // candidates_per_query, 1)
            for start in range(0, max(queries.size, 1), chunk_size):
                chunk = queries.take(slice(start, start + chunk_size))
                predictions = self._predict_chunk(chunk, options, is_candidate)
                yield self._build_prediction_table(block.first_index + rows[start:], chunk, predictions, options)
        unknown_labels.log_summary()

    def score(self, blocks: Iterable[LabelledQueries], options: Choice) -> Iterator[pa.Table]:
        """Yield each triple with its score, its unconditional probability and the split that contains it."""
        pipeline = self._select_pipeline(options)
        unknown_labels = UnknownLabelTracker(options.skip_unknown)
        for block in blocks:
            _, triples = block.encode_triples(self.entities, self.relations, unknown_labels)
            probabilities = self.compute_probabilities(triples) if pipeline else np.ones(triples.size)
            table = pa.table(
                {
                    **get_triple_columns(self.entities, self.relations, triples),
                    "score": score_triples(self.scorer, triples),
                    **({"probability": pa.array(probabilities, from_pandas=True)} if pipeline else {}),
                    "known": self.known_triples.find_splits(triples),
                }
            )
            yield table.filter(np.nan_to_num(probabilities) >= (options.min_probability or 0))
        unknown_labels.log_summary()

    def explain(self, block: LabelledQueries, k: int) -> pa.Table:
        """Return the top `k` reasons for the one triple in `block`, as `Explainer.build_table` formats them."""
        from wikikg_scale.inference.explanation import Explainer

        require(len(block.head) == 1, f"explain takes one triple; got {len(block.head)}.")
        explainer = Explainer(self.graph, self.require_pipeline())
        _, triple = block.encode_triples(self.entities, self.relations, UnknownLabelTracker(skip=False))
        [score] = score_triples(self.scorer, triple)
        head, relation, tail = (int(column[0]) for column in triple)
        return explainer.build_table(explainer.find_reasons(head, relation, tail, float(score), k))

    def find_nearest(self, labels: Any, options: Choice) -> pa.Table:
        """Return each entity's k nearest neighbours by cosine similarity: rank, entity, neighbour, similarity."""
        query_entities = self.entities.find_trained_ids(to_label_array(labels))
        is_candidate = self._build_candidate_mask(options.among, UnknownLabelTracker(skip=False))
        is_candidate &= self.entities.is_trained
        layout = RelationLayout(COSINE, self.scorer.score_backend.layout.embedding_dim)
        backend = FusedScoreBackend(layout, self.scorer.kernels, self.scorer.world.device)
        scorer = replace(
            self.scorer,
            score_backend=backend,
            relation_embeddings=self.scorer.relation_embeddings.new_zeros(1, 1, layout.embedding_dim),
        )
        directed_relations = np.zeros_like(query_entities)
        empty_filter = self.known_triples.get_filter_index((), directed_relations, query_entities)
        k = min(options.k, len(is_candidate))
        search = SearchRequest(directed_relations, query_entities, is_candidate, empty_filter, k)
        ids, similarities, _ = predict_entities(scorer, None, search, search_exact, options.keep_self)
        rows, columns = np.nonzero(similarities > -np.inf)
        return pa.table(
            {
                "rank": columns + 1,
                **self.entities.get_columns("entity", query_entities[rows]),
                **self.entities.get_columns("neighbour", ids[rows, columns]),
                "similarity": similarities[rows, columns],
            }
        )

    def get_embeddings(self, labels: Any) -> np.ndarray:
        """Return float32 [labels, embedding_dim]."""
        ids = torch.from_numpy(self.entities.find_trained_ids(to_label_array(labels)))
        return self.scorer.entity_embeddings.take(ids.to(self.scorer.world.device)).float().cpu().numpy()

    def _select_pipeline(self, options: Choice) -> RerankingPipeline | None:
        if options.min_probability is not None:
            return self.require_pipeline()
        return self.load_pipeline() if options.evidence else None

    def _build_candidate_mask(self, labels: Any, unknown_labels: UnknownLabelTracker) -> np.ndarray:
        """Return bool [entities]: the entities in `labels`, or all if that is None. Some may be untrained."""
        if labels is None:
            return np.ones(self.graph.num_entities, bool)
        ids = unknown_labels.find_ids(
            self.entities, to_label_array(labels), lambda row: f"Candidate {row + 1}", allow_untrained=True
        )
        is_candidate = np.zeros(self.graph.num_entities, bool)
        is_candidate[ids[ids >= 0]] = True
        require(
            (is_candidate & self.entities.is_trained).any(),
            "None of the candidates is in a training triple, so none can be predicted.",
        )
        return is_candidate

    def _predict_chunk(self, queries: Triples, options: Choice, is_candidate: np.ndarray) -> Predictions:
        """Predict the missing id of each of `queries`."""
        predictions = Predictions.make_empty(queries.size, options.k)
        if len(rows := np.flatnonzero(queries.relation == PLACEHOLDER_ID)):
            predictions.assign_rows(rows, self._predict_relations(queries.take(rows), options))
        if len(rows := np.flatnonzero(queries.relation != PLACEHOLDER_ID)):
            predictions.assign_rows(rows, self._predict_entities(queries.take(rows), options, is_candidate))
        return predictions

    def _predict_entities(self, queries: Triples, options: Choice, is_candidate: np.ndarray) -> Predictions:
        """Search once for each distinct query."""
        sides = np.where(queries.tail == PLACEHOLDER_ID, Side.TAIL, Side.HEAD)
        keys = get_directed_relation(queries.relation, sides) << 32 | np.maximum(queries.head, queries.tail)
        distinct_keys, inverse = np.unique(keys, return_inverse=True)
        directed_relations, query_entities = np.divmod(distinct_keys, 1 << 32)
        filter_index = self._build_filter(directed_relations, query_entities, options)
        search = SearchRequest(directed_relations, query_entities, is_candidate, filter_index, options.k)
        pipeline = self._select_pipeline(options)
        find_top_k = self._search_approximately if options.approximate else search_exact
        kept_targets = None
        if pipeline and options.keep_known:
            index_splits = partial(
                self.known_triples.get_filter_index,
                directed_relations=directed_relations,
                query_entities=query_entities,
            )
            kept_targets = index_splits(("train", "valid")), index_splits(("test",))
        predictions = Predictions.make_empty(len(distinct_keys), options.k)
        for rows, group in self._group_by_candidates(search, options):
            is_trained = self.entities.is_trained
            context = ShortlistContext(group.is_allowed & ~is_trained, kept_targets)
            request = group._replace(is_allowed=group.is_allowed & is_trained)
            result = predict_entities(self.scorer, pipeline, request, find_top_k, options.keep_self, context)
            predictions.assign_rows(rows, result)
        return Predictions(*(values[inverse] for values in predictions))

    def _group_by_candidates(
        self, search: SearchRequest, options: Choice
    ) -> Iterator[tuple[np.ndarray, SearchRequest]]:
        """Yield the rows of the queries that have the same candidates, with their search."""
        if not options.among_answers:
            yield np.arange(len(search.directed_relations)), search
            return
        for relation in np.unique(search.directed_relations).tolist():
            rows = np.flatnonzero(search.directed_relations == relation)
            is_candidate = search.is_allowed & self.known_triples.mark_relation_targets(relation)
            yield (
                rows,
                SearchRequest(
                    search.directed_relations[rows],
                    search.query_entities[rows],
                    is_candidate,
                    search.filter_index,
                    search.k,
                ),
            )

    def _predict_relations(self, queries: Triples, options: Choice) -> Predictions:
        relations = np.flatnonzero(self.relations.is_trained)
        count = len(relations)
        triples = Triples(queries.head.repeat(count), np.tile(relations, queries.size), queries.tail.repeat(count))
        tail_queries = get_directed_relation(triples.relation, Side.TAIL), triples.head
        is_filtered = self._build_filter(*tail_queries, options).contains(*tail_queries, triples.tail[:, None])
        pipeline = self._select_pipeline(options)
        probabilities = self.compute_probabilities(triples) if pipeline else np.ones(triples.size)
        rerank = pipeline is not None and not pipeline.is_identity
        return predict_relations(self.scorer, triples, probabilities, is_filtered.reshape(-1, count), rerank)

    def _build_filter(self, relations: np.ndarray, query_entities: np.ndarray, options: Choice) -> FilterIndex:
        """Index the targets to exclude for queries with these directed `relations` and `query_entities`."""
        return self.known_triples.get_filter_index(() if options.keep_known else SPLITS, relations, query_entities)

    @cached_property
    def _approximate_search(self) -> SearchFunction:
        from wikikg_scale.retrieval.approximate import ApproximateSearch  # faiss is slow to import

        return ApproximateSearch.open(self.graph, self.scorer, self.weights_checksum)

    def _search_approximately(self, scorer: Scorer, search: SearchRequest) -> TopK:
        """Open the index on first use, so that a mistyped label is rejected before the index is built."""
        return self._approximate_search(scorer, search)

    def _build_prediction_table(
        self, query_numbers: np.ndarray, queries: Triples, predictions: Predictions, options: Choice
    ) -> pa.Table:
        is_probable = np.nan_to_num(predictions.probabilities) >= (options.min_probability or 0)
        is_output = (predictions.scores > -np.inf) & is_probable
        probabilities = pa.array(predictions.probabilities[is_output], from_pandas=True)  # NaN becomes null
        rows, columns = np.nonzero(is_output)
        triples = Triples(
            *(np.where(ids == PLACEHOLDER_ID, predictions.ids[is_output], ids) for ids in queries.take(rows))
        )
        return pa.table(
            {
                "query": query_numbers[rows],
                "rank": columns + 1,
                **get_triple_columns(self.entities, self.relations, triples),
                "score": predictions.scores[is_output],
                **({"probability": probabilities} if self._select_pipeline(options) else {}),
                **({"known": self.known_triples.find_splits(triples)} if options.keep_known else {}),
            }
        )
