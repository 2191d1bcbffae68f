"""The entity embeddings at inference, from any encoder: a read-only sharded table, accessed in blocks of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

BLOCK_BYTES = 1 << 27
"""The maximum size of a block of rows that is copied, sent or written at a time."""


class RowBlock(NamedTuple):
    """The rows of a table whose ids are `first_row`, `first_row + stride`, and so on."""

    first_row: int
    rows: Tensor
    stride: int = 1

    @property
    def ids(self) -> range:
        return range(self.first_row, self.first_row + len(self.rows) * self.stride, self.stride)

    def iter_chunks(self) -> Iterator["RowBlock"]:
        """Split the block into views of at most BLOCK_BYTES."""
        chunk_size = get_max_block_rows(self.rows)
        for start in range(0, len(self.rows), chunk_size):
            yield RowBlock(self.ids[start], self.rows[start : start + chunk_size], self.stride)

    def find_indices(self, ids: Tensor) -> Tensor:
        """Return the index in `rows` of each id, or -1 for an id that is not in the block."""
        offset = ids - self.first_row
        index = offset // self.stride
        return index.where((offset >= 0) & (index < len(self.rows)) & (index * self.stride == offset), -1)


def get_max_block_rows(rows: Tensor) -> int:
    """Return how many rows with the shape and dtype of those of `rows` fit in BLOCK_BYTES, at least 1."""
    return max(BLOCK_BYTES // max(rows.shape[1:].numel() * rows.element_size(), 1), 1)


class Vectors(Protocol):
    """This rank's shard of an embedding table. Each row is on exactly one rank."""

    def iter_blocks(self) -> Iterator[RowBlock]:
        """Iterate over the shard in order of row id."""

    def take(self, ids: Tensor) -> Tensor:
        """Return a copy [len(ids), d] of the rows with these ids, with zeros for rows on other ranks."""


@dataclass(frozen=True)
class StoredVectors:
    """Embeddings that are materialised in memory or in memory-mapped files."""

    row_blocks: list[RowBlock]  # at least one, which may be empty

    def iter_blocks(self) -> Iterator[RowBlock]:
        return iter(self.row_blocks)

    def take(self, ids: Tensor) -> Tensor:
        out = self.row_blocks[0].rows.new_zeros(len(ids), self.row_blocks[0].rows.shape[1])
        for block in self.row_blocks:
            indices = block.find_indices(ids)
            in_block = (indices >= 0).nonzero()[:, 0]
            out.index_copy_(0, in_block, block.rows.index_select(0, indices[in_block]))
        return out
