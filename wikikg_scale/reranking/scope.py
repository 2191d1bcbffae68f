"""Decide which relations a reranker applies to, from the triples that it is fitted on.

It reorders the queries of the task's relations that occur in the fitting set, and only those get a probability. On a
graph with many rare relations, the fitting set misses some by chance. Cross-validation treats a relation that has a
single fitting triple in just the same way, so such relations show whether reordering helps the missed ones.
"""

from typing import NamedTuple

import numpy as np

from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.triples import Triples, get_directed_relation

MIN_SINGLE_TRIPLE_RELATIONS = 20
"""With fewer, the fitting set says too little about relations that it lacks."""
MAX_EXPECTED_TRIPLES = 5
"""A relation is not missed by chance if a uniform sample would contain more of its triples."""


class RelationScope(NamedTuple):
    """Two lists of directed relations."""

    fitted: list[int]  # reordered, with a probability
    missed: list[int]  # reordered, without a probability

    @staticmethod
    def from_fitting_set(task: Task, triples: Triples) -> "RelationScope":
        graph, relations = task.graph, task.relation_ids
        counts = np.bincount(triples.relation, minlength=graph.num_relations)[relations]
        train_counts = np.diff(graph.triples("train").compute_relation_offsets(graph.num_relations))[relations]
        is_missed = (counts == 0) & (train_counts * triples.size <= MAX_EXPECTED_TRIPLES * train_counts.sum())
        is_missed &= np.count_nonzero(counts == 1) >= MIN_SINGLE_TRIPLE_RELATIONS

        def list_directed_relations(mask: np.ndarray) -> list[int]:
            return np.unique([get_directed_relation(relations[mask], side) for side in task.sides]).tolist()

        return RelationScope(list_directed_relations(counts > 0), list_directed_relations(is_missed))
