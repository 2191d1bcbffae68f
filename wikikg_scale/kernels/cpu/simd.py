"""Explicit SIMD vectors and raw pointers for numba.

A quaternion block of 50 floats is too short for LLVM's loop vectoriser, which spends most of its time in scalar
remainder loops. A `Vector` is 8 or 16 lanes of portable LLVM IR, which compiles to AVX-512, AVX2 or NEON, and the end
of a row is handled by a masked load. Pointers have no reference counts. Only `reduce_sum` allows reassociation, so
equal inputs give bitwise equal results at any position in a batch.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import models, overload, register_model

from wikikg_scale.kernels.jit import INLINE_OPTIONS, SUBROUTINE_OPTIONS, compile_cached

AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
"""Whether the CPU has AVX-512, whose registers hold 32 `Vector`s. Those of AVX2 and NEON hold 16."""
LANES = 16 if AVX512 else 8
FLOATS_PER_CACHE_LINE = 16
"""The number of float32 values in a cache line."""
Pointer = Any
Vector = Any
_I32 = ir.IntType(32)

intrinsic: Callable[..., Any] = extending.intrinsic
inline: Callable[..., Any] = njit(**INLINE_OPTIONS)
subroutine: Callable[..., Any] = njit(**SUBROUTINE_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a multi-threaded entry point, cached on disk."""
    return compile_cached(function, parallel=True, error_model="numpy")


class VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), LANES))


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any, **options: Any) -> Any:
    function_type = ir.FunctionType(return_type, [x.type for x in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args, **options)


def _get_type_suffix(vector: Any) -> str:
    return f"v{LANES}{vector.element.intrinsic_name}"


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    undefined = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, _I32(0))
    return builder.shuffle_vector(first_lane, undefined, ir.VectorType(_I32, LANES)(None))


def _emit_lane_mask(builder: Any, count: Any) -> Any:
    lanes = ir.VectorType(_I32, LANES)(list(range(LANES)))
    return builder.icmp_signed("<", lanes, _emit_broadcast(builder, builder.trunc(count, _I32)))


def _define_lanewise(emit: Callable[..., Any], *arguments: Any) -> Any:
    """Return the signature and code generator of a lanewise operation. Scalar arguments are broadcast."""
    vector = next(x for x in arguments if isinstance(x, VectorType))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = [
            x if value_type == vector else _emit_broadcast(builder, context.cast(builder, x, value_type, vector.dtype))
            for x, value_type in zip(values, signature.args, strict=True)
        ]
        return emit(builder, *lanes)

    return vector(*arguments), generate


def _make_llvm_emitter(name: str) -> Callable[..., Any]:
    return lambda builder, *x: _emit_call(builder, f"llvm.{name}.{_get_type_suffix(x[0].type)}", x[0].type, *x)


def _define_unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing_context, x: _define_lanewise(emit, x))


def _define_binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing_context, x, y: _define_lanewise(emit, x, y))


def _define_select(comparison: str) -> Any:
    def emit(builder: Any, x: Any, y: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(comparison, x, y), then, otherwise)

    return intrinsic(lambda typing_context, x, y, then, otherwise: _define_lanewise(emit, x, y, then, otherwise))


def _define_operator(symbol: Any, instruction: str) -> None:
    apply = _define_binary(lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"]))

    @overload(symbol, jit_options=INLINE_OPTIONS, strict=False)
    def resolve_overload(x: Any, y: Any) -> Callable[..., Any] | None:
        return (lambda x, y: apply(x, y)) if VectorType in (type(x), type(y)) else None


for _symbol, _instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_operator(getattr(operator, _symbol), _instruction)

absolute = _define_unary(_make_llvm_emitter("fabs"))
sqrt = _define_unary(_make_llvm_emitter("sqrt"))
round_to_nearest = _define_unary(_make_llvm_emitter("rint"))
exact_exp = _define_unary(_make_llvm_emitter("exp"))
exact_log = _define_unary(_make_llvm_emitter("log"))
negate = _define_unary(lambda builder, x: builder.fneg(x))
copysign = _define_binary(_make_llvm_emitter("copysign"))
multiply_add = intrinsic(lambda typing_context, x, y, z: _define_lanewise(_make_llvm_emitter("fmuladd"), x, y, z))
select_if_less = _define_select("<")
select_if_equal = _define_select("==")


@intrinsic
def approximate_rsqrt(typing_context: Any, vector: Any) -> Any:
    """Compute 1 / sqrt(x): to 14 bits for float32 under AVX-512, which is much faster than dividing; else exactly."""

    def emit(builder: Any, x: Any) -> Any:
        if AVX512 and vector.dtype == types.float32:
            return _emit_call(builder, "llvm.x86.avx512.rsqrt14.ps.512", x.type, x, x, ir.IntType(16)(-1))
        return builder.fdiv(x.type([1.0] * LANES), _make_llvm_emitter("sqrt")(builder, x))

    return _define_lanewise(emit, vector)


@intrinsic
def compute_power_of_two(typing_context: Any, exponent: Any) -> Any:
    """Compute 2^exponent for float32 lanes that hold integers from -126 to 127."""

    def emit(builder: Any, x: Any) -> Any:
        integers = ir.VectorType(_I32, LANES)
        biased = builder.add(builder.fptosi(x, integers), integers([127] * LANES))
        return builder.bitcast(builder.shl(biased, integers([23] * LANES)), x.type)

    return _define_lanewise(emit, exponent)


@intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value_type = values[0].type
        name = f"llvm.vector.reduce.fadd.{_get_type_suffix(value_type)}"
        return _emit_call(builder, name, value_type.element, value_type.element(-0.0), values[0], fastmath=["reassoc"])

    return vector.dtype(vector), generate


@intrinsic
def store_sums(typing_context: Any, out: Any, vectors: Any) -> Any:
    """Store the sums of four `vectors` in `out[:4]`.

    All four are added in the same order, in a third of the instructions of separate reductions.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def fold(x: Any, y: Any, size: int, lanes: int = LANES) -> Any:
            """Add the two halves of each segment of `2 * size` lanes, first of `x` and then of `y`."""
            low = [i for i in range(2 * lanes) if not i & size]
            halves = ([i + shift for i in low] for shift in (0, size))
            return builder.fadd(*(builder.shuffle_vector(x, y, ir.VectorType(_I32, lanes)(half)) for half in halves))

        a, b, c, d = cgutils.unpack_tuple(builder, values[1])
        size = LANES // 4
        sums = fold(fold(a, b, 2 * size), fold(c, d, 2 * size), size)
        while size > 1:
            size //= 2
            sums = fold(sums, sums, size, 4 * size)
        builder.store(sums, builder.bitcast(values[0], sums.type.as_pointer()), align=4)

    return types.void(out, vectors), generate


@intrinsic
def reduce_max(typing_context: Any, vector: Any) -> Any:
    """Return the maximum over the lanes, which must not be NaN."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value_type = values[0].type
        name = f"llvm.vector.reduce.fmax.{_get_type_suffix(value_type)}"
        return _emit_call(builder, name, value_type.element, values[0], fastmath=["nnan"])

    return vector.dtype(vector), generate


@intrinsic
def extract_first_lane(typing_context: Any, vector: Any) -> Any:
    return vector.dtype(vector), lambda context, builder, signature, x: builder.extract_element(x[0], _I32(0))


@intrinsic
def splat(typing_context: Any, like: Any, value: Any) -> Any:
    """Broadcast `value` to every lane, with the element type of the pointer or vector `like`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_broadcast(builder, context.cast(builder, values[1], signature.args[1], like.dtype))

    return VectorType(like.dtype)(like, value), generate


@intrinsic
def blend_lanes(typing_context: Any, vector: Any, count: Any, filler: Any) -> Any:
    """Take the first `count` lanes from `vector` and the rest from `filler`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.select(_emit_lane_mask(builder, values[1]), values[0], values[2])

    return vector(vector, types.int64, vector), generate


@intrinsic
def get_pointer(typing_context: Any, array: Any) -> Any:
    """Return a pointer to the first element of `array`. The caller must keep the array alive."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), generate


@intrinsic
def advance(typing_context: Any, base: Any, offset: Any) -> Any:
    return base(base, types.int64), lambda context, builder, signature, x: builder.gep(x[0], [x[1]])


@intrinsic
def get_address(typing_context: Any, base: Any) -> Any:
    return types.int64(base), lambda context, builder, signature, x: builder.ptrtoint(x[0], ir.IntType(64))


def _get_alignment(base: Any) -> int:
    return min(base.dtype.bitwidth // 8, 4)


def _emit_vector_address(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    value_type = context.get_value_type(VectorType(signature.args[0].dtype))
    return builder.bitcast(builder.gep(values[0], [values[1]]), value_type.as_pointer()), value_type


@intrinsic
def load(typing_context: Any, base: Any, offset: Any, count: Any) -> Any:
    """Load up to `count` lanes from `base[offset:]`, padded with zeros. `count = LANES` gives an unmasked load."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, value_type = _emit_vector_address(context, builder, signature, values)
        mask = _emit_lane_mask(builder, values[2])
        return _emit_call(
            builder, f"llvm.masked.load.{_get_type_suffix(value_type)}.p0", value_type, address,
            _I32(_get_alignment(base)), mask, value_type(None),
        )  # fmt: skip

    return VectorType(base.dtype)(base, types.int64, types.int64), generate


@intrinsic
def store(typing_context: Any, base: Any, offset: Any, count: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, value_type = _emit_vector_address(context, builder, signature, values)
        # Masked stores are slow without AVX-512, so use one only at the end of a row.
        with builder.if_else(builder.icmp_signed(">=", values[2], values[2].type(LANES))) as (full, partial):
            with full:
                builder.store(values[3], address, align=_get_alignment(base))
            with partial:
                name = f"llvm.masked.store.{_get_type_suffix(value_type)}.p0"
                mask = _emit_lane_mask(builder, values[2])
                _emit_call(builder, name, ir.VoidType(), values[3], address, _I32(_get_alignment(base)), mask)

    return types.void(base, types.int64, types.int64, VectorType(base.dtype)), generate


def _define_prefetch(for_write: bool) -> Any:
    @intrinsic
    def prefetch_address(typing_context: Any, byte_address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            line = builder.inttoptr(values[0], cgutils.voidptr_t)
            _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(int(for_write)), _I32(2), _I32(1))

        return types.void(types.int64), generate

    return prefetch_address


prefetch_line, _prefetch_line_for_write = _define_prefetch(False), _define_prefetch(True)


@intrinsic
def fetch_and_increment(typing_context: Any, counter: Any) -> Any:
    """Atomically increment the int64 at `counter`, and return its previous value."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


@inline
def prefetch(row: Pointer, length: int, for_write: bool = False) -> None:
    """Prefetch `row[:length]`. With `for_write`, also invalidate it in the other cores' caches."""
    for k in range(0, length + FLOATS_PER_CACHE_LINE - 1, FLOATS_PER_CACHE_LINE):
        if for_write:
            _prefetch_line_for_write(get_address(advance(row, min(k, length - 1))))
        else:
            prefetch_line(get_address(advance(row, min(k, length - 1))))


@inline
def add_to(base: Pointer, offset: int, count: int, vector: Vector) -> None:
    store(base, offset, count, load(base, offset, count) + vector)


@inline
def fill_zeros(row: Pointer, length: int) -> None:
    for k in range(0, length, LANES):
        store(row, k, length - k, splat(row, 0))


@inline
def copy_row(source: Pointer, destination: Pointer, length: int) -> None:
    for k in range(0, length, LANES):
        store(destination, k, length - k, load(source, k, length - k))


@inline
def dot(x: Pointer, y: Pointer, length: int) -> float:
    sums = splat(x, 0)
    for k in range(0, length, LANES):
        sums = sums + load(x, k, length - k) * load(y, k, length - k)
    return reduce_sum(sums)
