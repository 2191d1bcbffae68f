"""Find the most probable triples that a graph lacks, among the proposals for its incomplete queries."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from wikikg_scale.curation.missing_link_prior import MissingLinkPrior
from wikikg_scale.curation.probability import PROPOSALS_PER_QUERY, ProbabilityModel, ScoredTriples
from wikikg_scale.curation.ranking import QUERY_CHUNK_SIZE, DirectedTriples, select_top_k
from wikikg_scale.machine.progress import report_progress

log = logging.getLogger("wikikg_scale")

MAX_QUERIES = 500_000
"""The queries with the highest missing rates are searched."""


@dataclass(frozen=True)
class Discoverer:
    """Searches the graph of `model`. A query is identified by its key, `directed_relation << 32 | query_entity`.

    Attributes:
        prior: The missing rates given the known triples, which are never candidates. It selects the queries and the
            candidates, and does not affect a probability.
    """

    model: ProbabilityModel
    prior: MissingLinkPrior

    def find_likely_triples(self, relations: np.ndarray, k: int) -> tuple[DirectedTriples, np.ndarray]:
        """Return at most `k` new triples of `relations`, with their log-odds."""
        query_keys = self.select_queries(relations, max(MAX_QUERIES, k))
        log.info("Searching the %s queries that are most likely to have a missing target.", f"{len(query_keys):,}")

        def classify_relations() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            chunks = (
                (x.triples, self.model.compute_logits(x)) for x in self.score_proposals(query_keys) if len(x.scores)
            )
            for relation, group in groupby(chunks, lambda chunk: int(chunk[0].directed_relations[0])):
                triple_chunks, logit_chunks = zip(*group, strict=True)
                triples, logits = DirectedTriples.concatenate(triple_chunks), np.concatenate(logit_chunks)
                rows = self._select_consistent_rows(relation, triples, logits)
                query_indices = np.searchsorted(query_keys, _pack_keys(relation, triples.query_entities[rows]))
                yield _pack_keys(query_indices, triples.targets[rows]), logits[rows]

        ids, top_logits = select_top_k(classify_relations(), min(k, len(query_keys) * PROPOSALS_PER_QUERY))
        top_query_indices, targets = _unpack_keys(ids)
        return DirectedTriples(*_unpack_keys(query_keys[top_query_indices]), targets), top_logits

    def select_queries(self, relations: np.ndarray, max_count: int) -> np.ndarray:
        """Return the sorted keys of the queries of `relations` that have the highest missing rates."""
        max_count = min(max_count, len(relations) * self.prior.entity_count)
        query_keys, _ = select_top_k(self._iterate_incomplete_queries(relations), max_count)
        return np.sort(query_keys)

    def score_proposals(self, query_keys: np.ndarray) -> Iterator[ScoredTriples]:
        """Yield the proposals for the sorted `query_keys`, in bounded chunks."""
        directed_relations, query_entities = _unpack_keys(query_keys)
        relations, starts = np.unique(directed_relations, return_index=True)
        with report_progress(len(query_keys), "queries") as advance:
            for relation, entities in zip(relations.tolist(), np.split(query_entities, starts[1:]), strict=False):
                is_complete = self.prior.find_complete_entities(relation ^ 1)
                for chunk in np.array_split(entities, -(-len(entities) // QUERY_CHUNK_SIZE)):
                    yield self._score_chunk(relation, chunk, is_complete)
                    advance(len(chunk))

    def _iterate_incomplete_queries(self, relations: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the keys and the missing rates of the queries that may miss a target, one relation at a time."""
        is_trained = self.model.featuriser.pipeline.degrees > 0
        for relation in self.model.featuriser.directions[relations].tolist():
            rates = self.prior.compute_missing_rates(relation)
            entities = np.flatnonzero((rates > 0) & is_trained & ~self.prior.find_complete_entities(relation))
            yield _pack_keys(relation, entities), rates[entities]

    def _score_chunk(self, relation: int, query_entities: np.ndarray, is_complete: np.ndarray) -> ScoredTriples:
        """Retrieve by graph search alone, since a scan of all entities for every query would be too slow."""
        relations = np.full(len(query_entities), relation)
        ids = self.model.featuriser.propose_targets(relations, query_entities)
        is_known = self.prior.filter_index.contains(relations, query_entities, ids)
        is_excluded = is_known | is_complete[ids] | (ids == query_entities[:, None])
        return self.model.featuriser.featurise(relations, query_entities, np.where(is_excluded, -1, ids))

    def _select_consistent_rows(self, relation: int, triples: DirectedTriples, logits: np.ndarray) -> np.ndarray:
        """Return the rows to keep: in each direction that is functional, only the best triple of each entity."""
        order = np.argsort(-logits, kind="stable")
        is_kept = np.ones(len(order), bool)
        for direction, entities in ((relation, triples.query_entities), (relation ^ 1, triples.targets)):
            if self.prior.is_functional(direction):
                is_best = np.zeros_like(is_kept)
                is_best[order[np.unique(entities[order], return_index=True)[1]]] = True
                is_kept &= is_best
        return np.flatnonzero(is_kept)


def _pack_keys(high: np.ndarray | int, low: np.ndarray) -> np.ndarray:
    return high << 32 | low


def _unpack_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.divmod(keys, 1 << 32)
