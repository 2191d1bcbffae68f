"""The arguments that every trainable component is built with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from wikikg_scale.distributed.sharding import ids_of
from wikikg_scale.distributed.world import World
from wikikg_scale.kernels.hashing import derive_stream_key
from wikikg_scale.kernels.interface import Kernels


@dataclass(frozen=True)
class BuildContext:
    """The process group, the kernels, and the dtype, dimension and initialisation of embeddings."""

    world: World
    kernels: Kernels
    dtype: torch.dtype
    seed: int
    width: int  # the embedding dimension, `model.width`
    init_bound: float  # embeddings are initialised uniformly within +-init_bound
    slot_count: int  # the number of entity ids in one rank's part of a batch

    def create_uniform(self, stream_name: str, row_count: int, column_count: int, bound: float) -> Tensor:
        """Create a [row_count, column_count] tensor, initialised by `fill_uniform`."""
        out = torch.empty(row_count, column_count, dtype=self.dtype, device=self.world.device)
        self.fill_uniform(stream_name, range(row_count), bound, out)
        return out

    def fill_uniform(self, stream_name: str, row_ids: range, bound: float, out: Tensor) -> None:
        """Fill `out` [len(row_ids), d] uniformly within +-bound.

        A row depends only on the seed, `stream_name` and its id, and not on the world size or the device.
        """
        self.kernels.fill_uniform(
            derive_stream_key(self.seed, "initial", stream_name), ids_of(row_ids, out.device), bound, out
        )
