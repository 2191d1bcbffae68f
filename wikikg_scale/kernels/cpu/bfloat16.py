"""Convert SIMD vectors to and from bfloat16, which the kernels represent as uint16."""

from typing import Any

from llvmlite import ir
from numba import types

from wikikg_scale.kernels.cpu.simd import LANES, VectorType, intrinsic

_INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)


@intrinsic
def from_bfloat16(typing_context: Any, vector: Any) -> Any:
    """Convert a bfloat16 `vector` to float32. Any other type is returned unchanged."""
    if vector.dtype != types.uint16:
        return vector(vector), lambda context, builder, signature, x: x[0]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = builder.shl(builder.zext(values[0], _INT32_VECTOR), _INT32_VECTOR([16] * LANES))
        return builder.bitcast(words, ir.VectorType(ir.FloatType(), LANES))

    return VectorType(types.float32)(vector), generate


@intrinsic
def to_pointer_dtype(typing_context: Any, like: Any, vector: Any) -> Any:
    """Round `vector` to bfloat16, with ties to even, if `like` points to that type. Otherwise return it unchanged."""
    if like.dtype != types.uint16:
        return vector(like, vector), lambda context, builder, signature, x: x[1]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = builder.bitcast(values[1], _INT32_VECTOR)
        shift = _INT32_VECTOR([16] * LANES)
        is_odd = builder.and_(builder.lshr(words, shift), _INT32_VECTOR([1] * LANES))
        rounded = builder.add(builder.add(words, is_odd), _INT32_VECTOR([0x7FFF] * LANES))
        return builder.trunc(builder.lshr(rounded, shift), ir.VectorType(ir.IntType(16), LANES))

    return VectorType(types.uint16)(like, vector), generate
