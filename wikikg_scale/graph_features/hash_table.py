"""A hash table with separate chaining, for compiled code that allocates nothing."""

from typing import Any, NamedTuple

import numpy as np

from wikikg_scale.kernels.jit import compile_subroutine

FIBONACCI_MULTIPLIER = -0x61C8864680B583EB
"""2^64 divided by the golden ratio, as an int64. The high bits of `key * multiplier` depend on every bit of the key."""


class HashTable(NamedTuple):
    """An index over `entries`, a record array with the fields `key` and `next`. Keys may repeat.

    The caller fills an entry, and then calls `insert_entry`. Call `clear_table` before first use.
    """

    buckets: Any  # int32, a power of two in length: the first entry of each chain, or -1
    entries: Any

    @staticmethod
    def allocate(capacity: int, entry_dtype: np.dtype) -> "HashTable":
        return HashTable(np.empty(1 << capacity.bit_length(), np.int32), np.empty(capacity, entry_dtype))


@compile_subroutine
def clear_table(table: HashTable) -> None:
    for bucket in range(len(table.buckets)):
        table.buckets[bucket] = -1


@compile_subroutine
def _compute_bucket(table: HashTable, key: int) -> int:
    return (key * FIBONACCI_MULTIPLIER >> 32) & (len(table.buckets) - 1)


@compile_subroutine
def insert_entry(table: HashTable, index: int) -> None:
    """Insert `entries[index]` at the front of its key's chain."""
    entry = table.entries[index]
    bucket = _compute_bucket(table, entry.key)
    entry.next = table.buckets[bucket]
    table.buckets[bucket] = index


@compile_subroutine
def _search_chain(table: HashTable, index: int, key: int) -> int:
    while index >= 0 and table.entries[index].key != key:
        index = table.entries[index].next
    return index


@compile_subroutine
def find_entry(table: HashTable, key: int) -> int:
    """Return the index of the most recently inserted entry with `key`, or -1."""
    return _search_chain(table, table.buckets[_compute_bucket(table, key)], key)


@compile_subroutine
def find_next_entry(table: HashTable, index: int) -> int:
    """Return the index of the next entry with the same key as `entries[index]`, or -1."""
    return _search_chain(table, table.entries[index].next, table.entries[index].key)
