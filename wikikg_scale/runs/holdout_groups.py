"""Infer which triples a given split holds out together, so that the reranker's holdout can be drawn in the same way.

A split may separate any two triples (WN18RR), keep a triple with its inverses (the importer's random split), or
keep all triples between two entities together (FB15k-237). A reranker learns that property of its fitting set.
"""

import numpy as np

from wikikg_scale.data.inverse_triples import InverseGroups, find_inverse_groups
from wikikg_scale.graph.triples import Triples, isin_hashed, mark_run_starts

MAX_SEPARATED_FRACTION = 0.2
"""A split keeps groups together if it separates less than this fraction of the number expected by chance."""


def infer_split_groups(train: Triples, valid: Triples) -> InverseGroups:
    """Return the coarsest groups of the distinct triples `train` that the split into `train` and `valid` respects."""
    triples = Triples.concatenate(train, valid)
    by_pair, by_inverse = _group_by_entity_pair(triples), find_inverse_groups(triples).representative
    pair_count, expected_pair_count = _count_separated(by_pair, train, valid)
    inverse_count, expected_inverse_count = _count_separated(by_inverse, train, valid)
    # Adding 1 keeps a small validation split, whose counts may be 0 by chance, from selecting any grouping.
    if pair_count + 1 < MAX_SEPARATED_FRACTION * (expected_pair_count - expected_inverse_count):
        representative = by_pair
    elif inverse_count + 1 < MAX_SEPARATED_FRACTION * expected_inverse_count:
        representative = by_inverse
    else:
        representative = np.arange(triples.size)
    return InverseGroups(representative[: train.size], np.empty((0, 2)))


def _group_by_entity_pair(triples: Triples) -> np.ndarray:
    """Return int [triples]: the first row that links the same two entities, in either direction."""
    keys = np.minimum(triples.head, triples.tail).astype(np.int64) << 32 | np.maximum(triples.head, triples.tail)
    sorted_keys = np.sort(keys)
    rows = np.flatnonzero(isin_hashed(keys, sorted_keys[~mark_run_starts(sorted_keys)]))
    _, first_indices, inverse = np.unique(keys[rows], return_index=True, return_inverse=True)
    representative = np.arange(triples.size)
    representative[rows] = rows[first_indices[inverse]]
    return representative


def _count_separated(representative: np.ndarray, train: Triples, valid: Triples) -> tuple[int, float]:
    """Count the validation triples whose group has a training triple, and the number expected of a uniform sample.

    Args:
        representative: [train.size + valid.size], the first row of each triple's group.
    """
    train_groups, valid_groups = np.split(representative, [train.size])
    is_grouped = np.bincount(train_groups)[train_groups] > 1
    relation_count = int(valid.relation.max()) + 1
    grouped_counts = np.bincount(train.relation[is_grouped], minlength=relation_count)
    grouped_fractions = grouped_counts[valid.relation] / np.bincount(train.relation, minlength=relation_count)[
        valid.relation
    ].clip(1)
    return int(np.count_nonzero(valid_groups < train.size)), float(grouped_fractions.sum())
