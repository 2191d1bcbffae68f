"""Assignment of table rows to ranks, and reassembly of the shards in id order."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from wikikg_scale.distributed.world import World


class Sharding(NamedTuple):
    """Round-robin sharding: global row i is local row `i // world_size` of rank `i % world_size`.

    Ids follow the order of the source file, so contiguous shards would put all high-degree entities on one rank.
    """

    row_count: int
    world_size: int

    def get_shard_ids(self, rank: int) -> range:
        """Return the global ids of the rows in the shard of `rank`."""
        return range(self.row_count)[rank :: self.world_size]

    @property
    def max_shard_size(self) -> int:
        """The row count of the largest shard."""
        return len(self.get_shard_ids(0))


def get_contiguous_shard(row_count: int, world: World) -> range:
    """Return this rank's contiguous range of rows, for a read-only table on disk, where contiguity minimises I/O."""
    return range(row_count * world.rank // world.size, row_count * (world.rank + 1) // world.size)


def ids_of(rows: range, device: torch.device) -> Tensor:
    """Convert a range of row ids to an int64 tensor on `device`."""
    return rows.start + rows.step * torch.arange(len(rows), device=device)


def gather_contiguous_blocks(
    world: World, sharding: Sharding, read_rows: Callable[[slice], Tensor], chunk_size: int
) -> Iterator[tuple[int, Tensor]]:
    """Reassemble round-robin shards into blocks of consecutive rows, and yield (first row id, block).

    Each block is yielded on one rank. Every rank must exhaust the iterator, because it runs collectives.

    Args:
        read_rows: Returns a slice of this rank's shard.
        chunk_size: The number of local rows that each rank reads per round. A round produces one block per rank.
    """
    world_size = world.size
    split_size = -(
        -min(chunk_size, sharding.max_shard_size) // world_size
    )  # the rows that each rank contributes to a block
    for start in range(0, sharding.max_shard_size, split_size * world_size):
        block = read_rows(slice(start, start + split_size * world_size))
        if world_size > 1:
            outgoing = pad(block, (0, 0) * (block.dim() - 1) + (0, split_size * world_size - len(block)))
            incoming = torch.empty_like(outgoing)
            dist.all_to_all_single(incoming, outgoing, group=world.group)
            block = incoming.unflatten(0, (world_size, split_size)).transpose(0, 1).flatten(0, 1)
        first_row = (start + world.rank * split_size) * world_size
        if first_row < sharding.row_count:
            yield first_row, block[: sharding.row_count - first_row]
