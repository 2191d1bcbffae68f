"""The counter-based random functions of `hashing`, in one launch each.

In PyTorch, `hash_counters` takes about a dozen launches and `permute_indices` about six hundred.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels import hashing
from wikikg_scale.kernels.gpu.tiles import choose_tile

GOLDEN_GAMMA, MIX_MULTIPLIER1, MIX_MULTIPLIER2 = (
    tl.constexpr(x % 2**64) for x in (hashing.GOLDEN_GAMMA, hashing.MIX_MULTIPLIER1, hashing.MIX_MULTIPLIER2)
)
SHUFFLE_ROUNDS = tl.constexpr(hashing.SHUFFLE_ROUNDS)
BLOCK_SIZE = 512


@triton.jit
def compute_hash(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    x = (counter.to(tl.uint64) * GOLDEN_GAMMA) ^ key.to(tl.uint64)
    x = (x ^ (x >> 30)) * MIX_MULTIPLIER1
    x = (x ^ (x >> 27)) * MIX_MULTIPLIER2
    return (x ^ (x >> 31)) & (2**63 - 1)


@triton.jit(do_not_specialize=["key", "size"])
def _fill_uniform(
    key: tl.int64, ids: tl.tensor, size: tl.tensor, scale: tl.float64, out: tl.tensor,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row_key = compute_hash(key, tl.load(ids + row, row < size, other=0))
    centred = (compute_hash(row_key, columns) >> 39).to(tl.int32) * 2 - (2**24 - 1)
    value = centred.to(out.dtype.element_ty) * tl.full((), scale, out.dtype.element_ty)
    tl.store(out + row * DIM + columns, value, (row < size) & (columns < DIM))


@triton.jit(do_not_specialize=["key", "count"])
def _hash_counters(
    key: tl.int64, counter: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    tl.store(
        out + index, compute_hash(key, tl.load(counter + index, index < count, other=0)).to(tl.int64), index < count
    )


@triton.jit(do_not_specialize=["count"])
def _permute_indices(
    keys: tl.tensor, positions: tl.tensor, sizes: tl.tensor, out: tl.tensor, count: tl.tensor, BLOCK_SIZE: tl.constexpr
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    key, size = tl.load(keys + index, index < count, other=0), tl.load(sizes + index, index < count, other=1)
    position = tl.load(positions + index, index < count, other=0)
    for round_index in range(SHUFFLE_ROUNDS):
        round_key = compute_hash(tl.full((BLOCK_SIZE,), 0, tl.int64) + round_index, key).to(tl.int64)
        partner = (((round_key >> 31) * size) >> 32) - position
        partner = tl.where(partner < 0, partner + size, partner)
        swap = compute_hash(round_key, tl.maximum(position, partner)).to(tl.int64) & 1
        position = tl.where(swap == 1, partner, position)
    tl.store(out + index, position, index < count)


def hash_counters(key: int, counter: Tensor) -> Tensor:
    counter = counter.contiguous()
    out = torch.empty_like(counter)
    _hash_counters[(triton.cdiv(out.numel(), BLOCK_SIZE),)](key, counter, out, out.numel(), BLOCK_SIZE=BLOCK_SIZE)
    return out


def permute_indices(key: Tensor, position: Tensor, size: Tensor) -> Tensor:
    out = torch.empty_like(position)
    _permute_indices[(triton.cdiv(out.numel(), BLOCK_SIZE),)](
        key, position, size, out, out.numel(), BLOCK_SIZE=BLOCK_SIZE
    )
    return out


def fill_uniform(key: int, ids: Tensor, bound: float, out: Tensor) -> None:
    size, embedding_dim = out.shape
    tile = choose_tile(out, min(embedding_dim, 256), 8, warps=4)
    _fill_uniform[triton.cdiv(size, tile.rows), triton.cdiv(embedding_dim, tile.columns)](
        key, ids, size, bound / 2**24, out, DIM=embedding_dim, **tile.options
    )
