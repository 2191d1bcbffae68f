"""Choose tile sizes from shapes alone, because autotuning at run time would synchronise with the device."""

from typing import NamedTuple

import triton
from torch import Tensor

WARP_SIZE = 32


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int

    @property
    def options(self) -> dict[str, int]:
        """The launch keywords. `num_stages` is 1 because pipelining these gather loops would only cost registers."""
        return {"ROWS": self.rows, "COLUMNS": self.columns, "num_warps": self.warps, "num_stages": 1}


def choose_tile(like: Tensor, columns: int, register_count: int, block_count: int = 1, warps: int = 1) -> Tile:
    """Choose a tile of at least `columns` columns in each of `block_count` blocks, for the dtype of `like`.

    The tile occupies about `register_count` registers per thread. Wide rows get more warps, so that a thread holds at
    most 8 elements of a row up to a dimension of 4,096.
    """
    columns = triton.next_power_of_2(columns)
    warps = min(max(warps, block_count * columns // (8 * WARP_SIZE)), 16)
    words_per_row = block_count * columns * max(like.element_size() // 4, 1)
    return Tile(min(max(register_count * warps * WARP_SIZE // words_per_row, 1), WARP_SIZE * warps), columns, warps)
