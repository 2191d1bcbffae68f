"""Triples as id arrays, with vectorised sorting, membership tests and degree counts."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class Side(IntEnum):
    """The side of a triple that is predicted. The lower-case names appear in stored results and file names."""

    TAIL = 0
    HEAD = 1


def get_directed_relation(relation: Any, side: Any) -> Any:
    """Combine a relation id and a side into one id, for ints, arrays or tensors.

    A directed relation is also called an edge type, as the label of an edge from a query entity to its target.
    A relation's two directed ids are consecutive, so `id ^ 1` is the opposite direction.
    """
    return 2 * relation + (int(side) if isinstance(side, Side) else side)  # NumPy would promote int32 for an enum


def get_relation_id(directed_relations: Any) -> Any:
    """Return the relation id of each directed relation."""
    return directed_relations >> 1


def get_side(directed_relations: Any) -> Any:
    """Return the `Side` value of each directed relation."""
    return directed_relations & 1


class Triples(NamedTuple):
    """Triples as three int32 [size] arrays of ids. The field names are also the column names of a split's file."""

    head: np.ndarray
    relation: np.ndarray
    tail: np.ndarray

    @property
    def size(self) -> int:
        return len(self.head)

    def take(self, rows: np.ndarray | slice) -> "Triples":
        """Select triples by an index array, a boolean mask or a slice."""
        return Triples(self.head[rows], self.relation[rows], self.tail[rows])

    def compute_relation_offsets(self, num_relations: int) -> np.ndarray:
        """Return int64 [num_relations + 1]: each relation's first row. The triples must be sorted by relation."""
        return np.searchsorted(self.relation, np.arange(num_relations + 1, dtype=np.int32))

    def get_query_and_target(self, side: Side) -> tuple[np.ndarray, np.ndarray]:
        """Return the query entities and the targets for predicting `side`: (head, tail) for `Side.TAIL`."""
        return (self.head, self.tail) if side == Side.TAIL else (self.tail, self.head)

    @staticmethod
    def concatenate(*parts: "Triples") -> "Triples":
        return Triples(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))


def mark_run_starts(sorted_values: np.ndarray) -> np.ndarray:
    """Return bool [n], true at the first element of each run of equal values."""
    is_start = np.ones(len(sorted_values), bool)
    np.not_equal(sorted_values[1:], sorted_values[:-1], out=is_start[1:])
    return is_start


def sort_by_relation(triples: Triples) -> Triples:
    """Stably sort `triples` by relation. Triples that are already sorted are returned without a copy."""
    relation = triples.relation
    if (relation[1:] >= relation[:-1]).all():
        return triples
    sort_keys = relation.astype(np.min_scalar_type(relation.max()))  # NumPy radix-sorts keys of up to 16 bits
    return triples.take(np.argsort(sort_keys, kind="stable"))


def compute_triple_keys(triples: Triples) -> np.ndarray:
    """Return int64 [size] keys that are equal exactly for equal triples. Keys from two calls are not comparable."""
    head_count, relation_count, tail_count = (int(column.max(initial=0)) + 1 for column in triples)
    keys = triples.head.astype(np.int64)
    keys *= relation_count
    keys += triples.relation
    if head_count * relation_count * tail_count >= 2**63:
        keys = np.unique(keys, return_inverse=True)[1]
    keys *= tail_count
    keys += triples.tail
    return keys


def isin_hashed(keys: np.ndarray, key_set: np.ndarray) -> np.ndarray:
    """Compute `np.isin(keys, key_set)` with a hash table, which is much faster when `key_set` is the smaller."""
    return pc.is_in(pa.array(keys), pa.array(key_set)).to_numpy(zero_copy_only=False)


def isin_triples(triples: Triples, triple_set: Triples) -> np.ndarray:
    """Return bool [triples]: whether each triple is in `triple_set`."""
    keys = compute_triple_keys(Triples.concatenate(triples, triple_set))
    return isin_hashed(keys[: triples.size], keys[triples.size :])


def isin_large_triples(triples: Triples, triple_set: Triples) -> np.ndarray:
    """Compute `isin_triples` for a `triple_set` much larger than `triples`, hashing only the smaller input."""
    return isin_triples(triples, triple_set.take(isin_triples(triple_set, triples)))


def mark_first_occurrences(triples: Triples) -> np.ndarray:
    """Return bool [size], false for each duplicate of an earlier triple."""
    keys = compute_triple_keys(triples)
    sorted_keys = np.sort(keys)
    # A sort is many times faster than a stable argsort, so only the duplicated triples are argsorted.
    duplicated_rows = np.flatnonzero(isin_hashed(keys, sorted_keys[~mark_run_starts(sorted_keys)]))
    is_first = np.ones(triples.size, bool)
    is_first[duplicated_rows] = False
    is_first[duplicated_rows[np.unique(keys[duplicated_rows], return_index=True)[1]]] = True
    return is_first


def compute_degrees(triples: Triples, num_entities: int) -> np.ndarray:
    """Return int32 [num_entities]: how many times each entity occurs as a head or a tail."""
    degree = np.zeros(num_entities, np.int32)
    for column in (triples.head, triples.tail):
        np.add.at(degree, column, np.int32(1))
    return degree
