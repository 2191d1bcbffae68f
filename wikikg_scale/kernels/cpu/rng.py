"""The counter-based random functions of `hashing`, applied to arrays."""

from typing import Any

import torch
from numba import prange
from torch import Tensor

from wikikg_scale.kernels import hashing
from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.simd import kernel, subroutine

BLOCK_SIZE = 512


@kernel
def _hash_counters(key: int, counter: Any, out: Any) -> None:
    for i in prange(len(out)):
        out[i] = hashing.hash_counters(key, counter[i])


@subroutine
def _permute_block(key: Any, position: Any, size: Any) -> None:
    """Permute `position` in place. The loop over rounds is outermost, so that the inner loop vectorises."""
    for round_index in range(hashing.SHUFFLE_ROUNDS):
        for i in range(len(position)):
            position[i] = hashing.apply_swap_or_not_round(key[i], position[i], size[i], round_index)


@kernel
def _permute_indices(key: Any, position: Any, size: Any) -> None:
    for block in prange(-(-len(position) // BLOCK_SIZE)):
        start, stop = block * BLOCK_SIZE, (block + 1) * BLOCK_SIZE
        _permute_block(key[start:stop], position[start:stop], size[start:stop])


@kernel
def _fill_uniform(key: int, ids: Any, scale: Any, out: Any) -> None:
    for i in prange(len(out)):
        row_key = hashing.hash_counters(key, ids[i])
        row = out[i]
        for column in range(len(row)):
            row[column] = row.dtype.type(hashing.draw_centred_integer(row_key, column)) * scale


def hash_counters(key: int, counter: Tensor) -> Tensor:
    out = torch.empty_like(counter)
    _hash_counters(key, view_as_array(counter).reshape(-1), view_as_array(out).reshape(-1))
    return out


def permute_indices(key: Tensor, position: Tensor, size: Tensor) -> Tensor:
    out = position.clone()
    _permute_indices(*(view_as_array(x).reshape(-1) for x in (key, out, size)))
    return out


def fill_uniform(key: int, ids: Tensor, bound: float, out: Tensor) -> None:
    _fill_uniform(key, view_as_array(ids), view_as_array(out).dtype.type(bound / 2**24), view_as_array(out))
