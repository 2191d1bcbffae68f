"""Fit the classifier of missing triples on a case-control sample of all possible triples, and cache it.

The positives are the triples that the reranker is fitted on. Any other triple outside the training split may be drawn
as an unlabelled example, with a known probability, so the result holds for any triple and not only for proposals.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from wikikg_scale.curation.classifier import Examples, TripleClassifier, fit_classifier
from wikikg_scale.curation.missing_link_prior import MIN_MISSING_RATE, MissingLinkPrior
from wikikg_scale.curation.probability import ProbabilityModel, ScoredTriples, TripleFeaturiser
from wikikg_scale.curation.ranking import QUERY_CHUNK_SIZE, DirectedTriples, choose_directions, get_relation_spans
from wikikg_scale.graph.filter_index import FilterIndex, build_filter_index
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples, get_relation_id
from wikikg_scale.graph_features.adjacency import EdgeStore
from wikikg_scale.inference.loaded_run import LoadedRun
from wikikg_scale.machine.progress import report_progress
from wikikg_scale.retrieval.scorer import Scorer
from wikikg_scale.storage.checksums import compute_json_checksum

log = logging.getLogger("wikikg_scale")

FORMAT_VERSION = 2
"""Part of the cache key. Increase it when the classifier's inputs or its fitting change."""
MIN_POSITIVES, MAX_POSITIVES = 20, 20_000
QUERIES_PER_POSITIVE = 8
MIN_QUERIES, MAX_QUERIES = 2000, 40_000
UNIFORM_QUERY_WEIGHT = 0.15
"""The total weight that is spread evenly over all queries, relative to the sum of their missing rates."""
FREQUENT_TARGET_COUNT = 3
"""The number of targets drawn for each query from the relation's triples, besides one from all entities."""
SELF_LOOP_RATE = 0.1
EPOCH_COUNT = 24
"""Most examples are easy negatives. With fewer epochs, the probabilities near 1/2 are too low."""


def load_probability_model(run: LoadedRun, scorer: Scorer) -> ProbabilityModel | None:
    """Return the model of a run that has a reranker, or None if too few of its fitting triples are supported.

    The classifier is fitted on first use, and then cached.
    """
    source_run, reranker = run.source_run, run.stored_reranker
    assert reranker is not None
    graph = source_run.graph
    directions = choose_directions(EdgeStore.from_graph(graph), np.arange(graph.num_relations), source_run.task.sides)
    # The reranker's checksum depends on the embeddings, the task and the fitting triples.
    key = compute_json_checksum({"reranker": reranker.checksum, "seed": run.config.seed})
    name = f"triple-classifier-v{FORMAT_VERSION}-{key}"
    arrays = graph.load_derived_arrays(name, lambda: _fit_run_classifier(source_run, directions))
    if not arrays:
        return None
    classifier = TripleClassifier.from_arrays(arrays, graph.num_relations)
    return ProbabilityModel(_build_featuriser(run, run.graph, scorer, directions), classifier)


def _build_featuriser(run: LoadedRun, graph: Graph, scorer: Scorer, directions: np.ndarray) -> TripleFeaturiser:
    """Return a featuriser over the training split of `graph`, which has the ids of `run`."""
    assert run.pipeline is not None
    context = run.pipeline.feature_context._replace(store=EdgeStore.from_graph(graph))
    pipeline = replace(run.pipeline, feature_context=context)
    return TripleFeaturiser(pipeline, scorer, run.task, MissingLinkPrior.load(graph, ("train",)), directions)


def _fit_run_classifier(run: LoadedRun, directions: np.ndarray) -> dict[str, np.ndarray]:
    """Return the state of a classifier over the graph that the embedding model was trained on, or an empty dict.

    Of the test split, only the size is used.
    """
    log.info("Fitting the probability of a triple. It is cached for later commands.")
    graph, seed = run.graph, run.config.seed
    featuriser = _build_featuriser(run, run.training_graph, run.build_scorer(mapped=True), directions)
    triples, rows = run.select_fitting_triples()
    rows = rows[featuriser.mark_supported(triples.take(rows))]
    if len(rows) < MIN_POSITIVES:
        return {}
    missing_count = sum(int(featuriser.mark_supported(graph.triples(split)).sum()) for split in ("valid", "test"))
    missing_count += len(rows) if run.config.evidence.hold_back else 0
    rng = np.random.default_rng(seed)
    positives = triples.take(rng.permutation(rows)[:MAX_POSITIVES])
    query_count = int(np.clip(QUERIES_PER_POSITIVE * positives.size, MIN_QUERIES, MAX_QUERIES))
    examples = CaseControlSampler(featuriser, query_count, rng).build_examples(positives)
    label_rate = positives.size / missing_count
    return fit_classifier(examples, graph.num_relations, seed, EPOCH_COUNT, label_rate, calibrate=True).to_arrays()


@dataclass(frozen=True)
class CaseControlSampler:
    """Draws about `query_count` queries, mostly by missing rate, and for each its proposals and some random targets."""

    featuriser: TripleFeaturiser
    query_count: int
    rng: np.random.Generator

    def build_examples(self, positives: Triples) -> Examples:
        """Return examples for all of `positives`, and for a sample of the other triples outside the training split."""
        graph = self.featuriser.task.graph
        positive_index = build_filter_index([positives], graph.num_entities, graph.num_relations)
        triples = self.featuriser.orient_triples(positives)
        triples = triples.take(triples.argsort_by_query())
        relations, query_entities = self._sample_queries()
        parts = []
        with report_progress(positives.size + len(relations), "queries") as advance:
            for rows in _split_rows(positives.size):
                parts.append(self._build_positives(triples.take(rows)))
                advance(len(parts[-1].labels))
            for rows in _split_rows(len(relations)):
                parts.append(self._build_unlabelled(relations[rows], query_entities[rows], positive_index))
                advance(len(relations[rows]))
        return Examples.concatenate(parts)

    def _build_positives(self, triples: DirectedTriples) -> Examples:
        scored = self.featuriser.featurise(*triples[:2], triples.targets[:, None])
        proposed_ids = self.featuriser.propose_targets(*scored.triples[:2])
        return self._to_examples(scored, (proposed_ids == scored.triples.targets[:, None]).any(1), label=True)

    def _build_unlabelled(self, relations: np.ndarray, query_entities: np.ndarray, positives: FilterIndex) -> Examples:
        proposed_ids = self.featuriser.propose_targets(relations, query_entities)
        ids = np.sort(np.hstack([proposed_ids, self._sample_targets(relations, query_entities)]))
        is_excluded = np.diff(ids, prepend=-1) == 0
        for index in (self.featuriser.prior.filter_index, positives):
            is_excluded |= index.contains(relations, query_entities, ids)
        scored = self.featuriser.featurise(relations, query_entities, np.where(is_excluded, -1, ids))
        triples = scored.triples
        rows = np.searchsorted(
            relations << 32 | query_entities, triples.directed_relations << 32 | triples.query_entities
        )
        return self._to_examples(scored, (proposed_ids[rows] == triples.targets[:, None]).any(1), label=False)

    def _to_examples(self, scored: ScoredTriples, is_proposed: np.ndarray, label: bool) -> Examples:
        prior = self.featuriser.prior
        relations, query_entities, _ = scored.triples
        begin, end = prior.filter_index.get_spans(relations, query_entities)
        weights = _compute_query_weights(prior.compute_query_rates(relations, query_entities), end > begin)
        target_rates = np.where(is_proposed, 1, self._compute_target_sampling_rates(scored.triples))
        sampling_rates = self._compute_query_sampling_rates(weights) * target_rates
        return Examples(scored.inputs, get_relation_id(relations), np.full(len(relations), label), sampling_rates)

    def _sample_queries(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the directed relations and the entities of the sampled queries, sorted."""
        keys = []
        for relation, weights in self._iterate_query_weights():
            is_sampled = self.rng.random(len(weights)) < self._compute_query_sampling_rates(weights)
            keys.append(relation << 32 | np.flatnonzero(is_sampled))
        return np.divmod(np.concatenate(keys), 1 << 32)

    def _iterate_query_weights(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each directed relation with the weights [entities] of its queries."""
        prior = self.featuriser.prior
        for relation in self._directed_relations.tolist():
            has_target = np.zeros(prior.entity_count, bool)
            has_target[prior.get_query_entities(relation)] = True
            yield relation, _compute_query_weights(prior.compute_missing_rates(relation), has_target)

    @cached_property
    def _directed_relations(self) -> np.ndarray:
        return self.featuriser.directions[self.featuriser.relation_ids]

    @cached_property
    def _total_query_weight(self) -> float:
        return sum(float(weights.sum(dtype=np.float64)) for _, weights in self._iterate_query_weights())

    def _compute_query_sampling_rates(self, weights: np.ndarray) -> np.ndarray:
        uniform_share = UNIFORM_QUERY_WEIGHT / (len(self._directed_relations) * self.featuriser.prior.entity_count)
        shares = (weights / self._total_query_weight + uniform_share) / (1 + UNIFORM_QUERY_WEIGHT)
        return np.minimum(self.query_count * shares, 1)

    def _sample_targets(self, relations: np.ndarray, query_entities: np.ndarray) -> np.ndarray:
        """Return ids [Q, n], padded with -1: targets of the relation's triples, any entity, and the query entity."""
        index, count = self.featuriser.prior.filter_index, len(relations)
        begin, end = get_relation_spans(index, relations)
        offsets = self.rng.integers(begin, np.maximum(end, begin + 1), (FREQUENT_TARGET_COUNT, count))
        frequent_ids = np.where(offsets < end, index.targets.take(offsets, mode="clip"), -1)
        self_ids = np.where(self.rng.random(count) < SELF_LOOP_RATE, query_entities, -1)
        return np.column_stack([*frequent_ids, self.rng.integers(index.num_entities, size=count), self_ids])

    def _compute_target_sampling_rates(self, triples: DirectedTriples) -> np.ndarray:
        """Return the probability [n] that `_sample_targets` draws each triple's target for its query."""
        index = self.featuriser.prior.filter_index
        relations, query_entities, targets = triples
        begin, end = get_relation_spans(index, relations)
        target_begin, target_end = index.get_spans(relations ^ 1, targets)
        frequencies = (target_end - target_begin) / np.maximum(end - begin, 1)
        miss_rates = (1 - frequencies) ** FREQUENT_TARGET_COUNT * (1 - 1 / index.num_entities)
        return 1 - miss_rates * (1 - SELF_LOOP_RATE * (targets == query_entities))


def _compute_query_weights(missing_rates: np.ndarray, has_target: np.ndarray) -> np.ndarray:
    """A complete query of a functional relation gets a weight too, so that second targets are among the examples."""
    return np.maximum(missing_rates, np.float32(MIN_MISSING_RATE) * has_target)


def _split_rows(row_count: int) -> Iterator[slice]:
    return (slice(start, start + QUERY_CHUNK_SIZE) for start in range(0, row_count, QUERY_CHUNK_SIZE))
