"""Find inverse triples, such as (a, parent, b) and (b, child, a). Holding out only one of a pair leaks it.

A relation s is an inverse of r if most triples (h, r, t) have a matching (t, s, h). A symmetric relation is its own
inverse.
"""

from typing import NamedTuple

import numpy as np

from wikikg_scale.graph.triples import Triples, isin_hashed, mark_run_starts

MIN_INVERSE_FRACTION = 0.8
"""The fraction of a relation's triples that must have a match. It is below 1 because graphs are incomplete: in a
Wikidata subgraph of half a million entities, 86% of the `spouse` triples have their inverse."""


class InverseGroups(NamedTuple):
    """Groups of mutually inverse triples, each of which must stay within one split. Most groups are singletons.

    Attributes:
        representative: int [triples], the lowest row index in each triple's group.
        relation_pairs: int [pairs, 2], each relation that has an inverse, and that inverse.
    """

    representative: np.ndarray
    relation_pairs: np.ndarray

    def expand_mask(self, mask: np.ndarray) -> np.ndarray:
        """Extend the bool [triples] `mask` to every triple in the same group as a selected triple."""
        is_group_selected = np.zeros(len(self.representative), bool)
        is_group_selected[self.representative[mask]] = True
        return is_group_selected[self.representative]


def find_inverse_groups(triples: Triples, known_pairs: np.ndarray | None = None) -> InverseGroups:
    """Group each of the distinct `triples` with its inverses, under the detected relation pairs and `known_pairs`."""
    rows, reverse_rows = _find_reversed_pairs(triples)
    num_relations = int(triples.relation.max(initial=0)) + 1
    pair_keys = triples.relation[rows].astype(np.int64) * num_relations + triples.relation[reverse_rows]
    keys, match_counts = np.unique(pair_keys, return_counts=True)
    edge_counts = np.bincount(triples.relation[triples.head != triples.tail], minlength=num_relations)
    keys = keys[(match_counts >= MIN_INVERSE_FRACTION * edge_counts[keys // num_relations]) & (match_counts > 1)]
    keys = keys if known_pairs is None else np.union1d(keys, known_pairs @ [num_relations, 1])
    is_inverse = isin_hashed(pair_keys, keys)
    representative = _label_components(triples.size, rows[is_inverse], reverse_rows[is_inverse])
    return InverseGroups(representative, np.stack(np.divmod(keys, num_relations), 1))


def _find_reversed_pairs(triples: Triples) -> tuple[np.ndarray, np.ndarray]:
    """Return the row indices of every ordered pair of triples (h, r, t) and (t, s, h), for any relations r and s."""
    keys = np.minimum(triples.head, triples.tail).astype(np.int64) << 32 | np.maximum(triples.head, triples.tail)
    sorted_keys = np.sort(keys)
    # sort is many times faster than argsort, so argsort only the entity pairs that occur more than once.
    rows = np.flatnonzero(isin_hashed(keys, sorted_keys[~mark_run_starts(sorted_keys)]))
    forward = rows[triples.head[rows] < triples.tail[rows]]
    backward = rows[triples.head[rows] > triples.tail[rows]]
    forward = forward[np.argsort(keys[forward])]
    backward = backward[np.argsort(keys[backward])]
    starts, stops = (np.searchsorted(keys[backward], keys[forward], side) for side in ("left", "right"))
    counts = stops - starts
    offsets = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    forward = np.repeat(forward, counts)
    backward = backward[np.repeat(starts, counts) + offsets]
    return np.concatenate([forward, backward]), np.concatenate([backward, forward])


def _label_components(row_count: int, rows: np.ndarray, inverse_rows: np.ndarray) -> np.ndarray:
    """Return the lowest row index in each row's connected component, where `rows[i]` is linked to `inverse_rows[i]`."""
    representative = np.arange(row_count)
    while len(rows) and (representative[rows] != representative[inverse_rows]).any():
        lowest = np.minimum(representative[rows], representative[inverse_rows])
        np.minimum.at(representative, rows, lowest)
        np.minimum.at(representative, inverse_rows, lowest)
    return representative
