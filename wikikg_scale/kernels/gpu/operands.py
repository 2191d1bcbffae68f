"""Compute each group's operands from the parts of its relation, and backpropagate to them, in one launch each."""

import triton
import triton.language as tl
from torch import Tensor

from wikikg_scale.kernels import form
from wikikg_scale.kernels.gpu.formulas import add, load, rsqrt, scale, store, zero_invalid
from wikikg_scale.kernels.interface import Operands, OperandSpec

CONSTANT_PART = tl.constexpr(form.CONSTANT_PART)
TERM_FIELD_COUNT = tl.constexpr(len(form.OperandTerm._fields))
OPERAND_COUNT = tl.constexpr(len(Operands._fields))
MAX_COLUMNS = 128


@triton.jit
def _load_term(terms: tl.tensor, side: tl.tensor, OPERAND: tl.constexpr) -> tl.tuple:
    """Load a `form.OperandTerm`, with each field as a tensor [1]."""
    term = terms + (side * OPERAND_COUNT + OPERAND) * TERM_FIELD_COUNT + tl.arange(0, 1)
    return tl.load(term), tl.load(term + 1).to(tl.int32), tl.load(term + 2) != 0, tl.load(term + 3) != 0


@triton.jit
def _dot_components(x: tl.tuple, y: tl.tuple) -> tl.tensor:
    """Compute the dot product over the components of each complex number or quaternion."""
    total = x[0] * y[0]
    for i in tl.static_range(1, len(x)):
        total += x[i] * y[i]
    return total


@triton.jit
def _apply_signed_factor(x: tl.tuple, factor: tl.tensor, conjugate: tl.tensor) -> tl.tuple:
    y = (x[0] * factor,)  # type: tl.tuple
    for i in tl.static_range(1, len(x)):
        y += (x[i] * tl.where(conjugate, -factor, factor),)
    return y


@triton.jit
def _make_operands(
    terms: tl.tensor, relations: tl.tensor, relation: tl.tensor, side: tl.tensor,
    query: tl.tensor, offset: tl.tensor, candidate: tl.tensor,
    PART_COUNT: tl.constexpr, DIM: tl.constexpr, BLOCK_COUNT: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Launch with one program per group and range of columns."""
    group = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    parts = relations + tl.load(relation + group) * (PART_COUNT * DIM)
    outputs = query, offset, candidate
    for operand in tl.static_range(OPERAND_COUNT):
        part, factor, unit, conjugate = _load_term(terms, tl.load(side + group), operand)
        x = load(parts + part * DIM, columns, part != CONSTANT_PART, DIM, BLOCK_COUNT)
        x = scale(x, tl.where(unit, rsqrt(_dot_components(x, x)), 1))
        constant = tl.where(part == CONSTANT_PART, factor, 0)
        y = add(_apply_signed_factor(x, factor, conjugate), (constant,) * BLOCK_COUNT)
        store(outputs[operand] + group * DIM, columns, True, y, DIM)


@triton.jit
def _make_operands_backward(
    terms: tl.tensor, relations: tl.tensor, relation: tl.tensor, side: tl.tensor,
    query: tl.tensor, offset: tl.tensor, candidate: tl.tensor, out: tl.tensor,
    PART_COUNT: tl.constexpr, DIM: tl.constexpr, BLOCK_COUNT: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Launch with one program per group, range of columns and relation part."""
    group = tl.program_id(0).to(tl.int64)
    part_index = tl.program_id(2)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    x = load(relations + (tl.load(relation + group) * PART_COUNT + part_index) * DIM, columns, True, DIM, BLOCK_COUNT)
    inverse_modulus = rsqrt(_dot_components(x, x))
    direction = scale(x, inverse_modulus)
    gradients = query, offset, candidate
    total = (tl.full((COLUMNS,), 0, out.dtype.element_ty),) * BLOCK_COUNT
    for operand in tl.static_range(OPERAND_COUNT):
        part, factor, unit, conjugate = _load_term(terms, tl.load(side + group), operand)
        dy = load(gradients[operand] + group * DIM, columns, part == part_index, DIM, BLOCK_COUNT)
        dy = _apply_signed_factor(dy, factor, conjugate)
        radial_correction = zero_invalid(scale(direction, -_dot_components(direction, dy)), unit)
        total = add(total, scale(add(dy, radial_correction), tl.where(unit, inverse_modulus, 1)))
    store(out + (group * PART_COUNT + part_index) * DIM, columns, True, total, DIM)


def _plan_launch(spec: OperandSpec, relations: Tensor) -> tuple[int, dict[str, int]]:
    """Return the number of programs that cover one embedding, and the launch keywords."""
    _, part_count, embedding_dim = relations.shape
    block_count = spec.number_type.block_count
    columns = min(triton.next_power_of_2(embedding_dim // block_count), MAX_COLUMNS)
    options = {
        "PART_COUNT": part_count,
        "DIM": embedding_dim,
        "BLOCK_COUNT": block_count,
        "COLUMNS": columns,
        "num_warps": 1,
    }
    return triton.cdiv(embedding_dim // block_count, columns), options


def make_operands(spec: OperandSpec, relations: Tensor, relation: Tensor, side: Tensor) -> Operands:
    operands = Operands(*(relations.new_empty(len(relation), relations.shape[2]) for _ in Operands._fields))
    program_count, options = _plan_launch(spec, relations)
    _make_operands[len(relation), program_count](spec.terms, relations, relation, side, *operands, **options)
    return operands


def make_operands_backward(
    spec: OperandSpec, relations: Tensor, relation: Tensor, side: Tensor, gradient: Operands
) -> Tensor:
    out = relations.new_empty(len(relation), *relations.shape[1:])
    program_count, options = _plan_launch(spec, relations)
    grid = len(relation), program_count, relations.shape[1]
    _make_operands_backward[grid](spec.terms, relations, relation, side, *gradient, out, **options)
    return out
