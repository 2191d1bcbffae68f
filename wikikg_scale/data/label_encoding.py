"""Dictionary-encode labels incrementally, so that a file's text is never in memory all at once."""

from concurrent.futures import Executor, Future
from typing import NamedTuple

import numpy as np
import pyarrow as pa

MIN_BATCH_BYTES = 16 << 20
MIN_THREADED_BYTES = 1 << 20
"""A smaller batch is encoded in the calling thread, as a worker thread would not pay for its overhead."""


class EncodedColumn(NamedTuple):
    """A dictionary-encoded column: its unique `labels` in order of first occurrence, and the int32 id of each cell."""

    labels: pa.Array
    ids: np.ndarray


def encode_columns(*columns: pa.Array) -> EncodedColumn:
    """Dictionary-encode the concatenation of `columns`."""
    encoded = pa.chunked_array(columns).dictionary_encode()
    if len(encoded) == 0:
        return EncodedColumn(columns[0], np.empty(0, np.int32))
    return EncodedColumn(encoded.chunks[-1].dictionary, np.concatenate([chunk.indices for chunk in encoded.chunks]))


def concat_encoded(first: EncodedColumn, second: EncodedColumn) -> EncodedColumn:
    """Concatenate two encoded columns. The result equals the encoding of their concatenated cells."""
    labels, ids = encode_columns(first.labels, second.labels)
    return EncodedColumn(labels, np.concatenate([first.ids, ids[len(first.labels) :][second.ids]]))


class LabelEncoder:
    """Encodes one text column in batches, on a thread of `pool`, while the caller reads further cells.

    Arrow cannot extend an existing hash table, so each batch rehashes all the labels seen so far. A batch is made
    several times as large as those labels, which bounds both the rehashing overhead and the buffered text.
    """

    def __init__(self, pool: Executor) -> None:
        self._pool = pool
        self._labels = pa.array([], pa.large_string())
        self._ids = [np.empty(0, np.int32)]
        self._pending: list[pa.Array] = []
        self._pending_bytes = 0
        self._future: Future[None] | None = None

    @property
    def nbytes(self) -> int:
        """The size of the text in memory: the unique labels and the pending cells."""
        return self._labels.nbytes + self._pending_bytes

    def add_cells(self, cells: pa.ChunkedArray) -> None:
        self._pending += cells.chunks
        self._pending_bytes += cells.nbytes
        if self._pending_bytes > max(MIN_BATCH_BYTES, 3 * self._labels.nbytes):
            self.submit_batch()

    def submit_batch(self) -> None:
        """Wait for the previous batch, then start encoding the pending cells."""
        self._wait_for_batch()
        if self._pending_bytes < MIN_THREADED_BYTES:
            self._encode_batch(self._pending)
        else:
            try:
                self._future = self._pool.submit(self._encode_batch, self._pending)
            except RuntimeError as error:  # Raised when the thread's stack cannot be allocated.
                raise MemoryError from error
        self._pending = []
        self._pending_bytes = 0

    def finish_encoding(self) -> EncodedColumn:
        """Encode any pending cells, and return the whole column."""
        if self._pending:
            self.submit_batch()
        self._wait_for_batch()
        return EncodedColumn(self._labels, np.concatenate(self._ids))

    def _wait_for_batch(self) -> None:
        if self._future:
            self._future.result()

    def _encode_batch(self, cells: list[pa.Array]) -> None:
        known_count = len(self._labels)
        self._labels, ids = encode_columns(self._labels, *cells)
        self._ids.append(ids[known_count:].copy())
