"""The entity embeddings of a checkpoint, memory-mapped on first use."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from wikikg_scale.checkpoint.reader import EMBEDDINGS_ARRAY, Checkpoint
from wikikg_scale.tables.vectors import RowBlock, StoredVectors, Vectors


def iterate_shards(checkpoint: Checkpoint, name: str, ids: Tensor | None = None) -> Iterator[RowBlock]:
    """Memory-map the shards of the array `name` one at a time. A shard is unmapped when its block is released.

    Args:
        ids: If given, shards that contain none of these rows are skipped.
    """
    for shard in checkpoint.arrays[name]:
        if ids is None or ((ids >= shard.first_row) & (ids < shard.first_row + shard.row_count)).any():
            yield from replace(checkpoint, arrays={name: [shard]}).map_array(name)


@dataclass
class MappedEmbeddings:
    """Lazily loaded entity embeddings. A CPU reads the mapped pages; a GPU gets a copy."""

    checkpoint: Checkpoint
    device: torch.device
    _stored: list[RowBlock] = field(default_factory=list)

    def iter_blocks(self) -> Iterator[RowBlock]:
        if not self._stored:
            self._stored = [
                RowBlock(x.first_row, x.rows.to(self.device)) for x in iterate_shards(self.checkpoint, EMBEDDINGS_ARRAY)
            ]
        return iter(self._stored)

    def take(self, ids: Tensor) -> Tensor:
        return StoredVectors(list(self.iter_blocks())).take(ids)


def stream_blocks(embeddings: Vectors) -> Iterator[RowBlock]:
    """Iterate over `embeddings` once, in blocks of bounded size, without leaving mapped pages resident."""
    blocks = (
        iterate_shards(embeddings.checkpoint, EMBEDDINGS_ARRAY)
        if isinstance(embeddings, MappedEmbeddings)
        else embeddings.iter_blocks()
    )
    return (chunk for block in blocks for chunk in block.iter_chunks())
