"""Counter-based random numbers: each draw is a pure function of a key and a counter.

The functions use only integer operators, so the same code runs on int64 tensors and, compiled by numba, on scalars.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload, register_jitable

# SplitMix64's constants (Steele, Lea and Flood, 2014) as signed integers.
GOLDEN_GAMMA = 0x9E3779B97F4A7C15 - 2**64
MIX_MULTIPLIER1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_MULTIPLIER2 = 0x94D049BB133111EB - 2**64
SHUFFLE_ROUNDS = 16


def derive_stream_key(seed: int, *purpose: object) -> int:
    """Derive the key of an independent random stream from `seed` and the labels in `purpose`."""
    digest = hashlib.blake2b(repr((seed, *purpose)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def _multiply_wrapping(a: Any, b: Any) -> Any:
    return a * b


@overload(_multiply_wrapping, strict=False)
def _overload_multiply_wrapping(a: Any, b: Any) -> Callable[..., Any]:
    # Signed overflow is undefined behaviour in compiled code, so multiply as unsigned.
    return lambda a, b: np.int64(np.uint64(a) * np.uint64(b))


@register_jitable(forceinline=True)
def hash_counters(key: Any, counter: Any) -> Any:
    """Hash `key` and `counter` to 63 random bits. The masks turn arithmetic shifts into logical shifts."""
    x = _multiply_wrapping(counter, GOLDEN_GAMMA) ^ key
    x = _multiply_wrapping(x ^ ((x >> 30) & (2**34 - 1)), MIX_MULTIPLIER1)
    x = _multiply_wrapping(x ^ ((x >> 27) & (2**37 - 1)), MIX_MULTIPLIER2)
    return (x ^ ((x >> 31) & (2**33 - 1))) & (2**63 - 1)


@register_jitable(forceinline=True)
def draw_centred_integer(row_key: Any, column: Any) -> Any:
    """Draw an odd integer in (-2^24, 2^24), a range that float32 represents exactly."""
    return (hash_counters(row_key, column) >> 39) * 2 - (2**24 - 1)


@register_jitable(forceinline=True)
def apply_swap_or_not_round(key: Any, position: Any, size: Any, round_index: int) -> Any:
    """Apply one round of `permute_indices`: pair `position` with a partner, and swap the two with probability 1/2."""
    round_key = hash_counters(round_index, key)
    partner = (((round_key >> 31) * size) >> 32) - position
    partner = partner + size * (partner < 0)
    distance = partner - position
    return position + distance * (hash_counters(round_key, position + distance * (distance > 0)) & 1)


def permute_indices(key: Any, position: Any, size: Any) -> Any:
    """Map `position` through a pseudorandom permutation of `range(size)`, where `size` < 2^31.

    Uses the swap-or-not shuffle (Hoang, Morris and Rogaway, 2012), which is an exact permutation for any size and needs
    no table and no branch.
    """
    for round_index in range(SHUFFLE_ROUNDS):
        position = apply_swap_or_not_round(key, position, size, round_index)
    return position
