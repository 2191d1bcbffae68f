"""Compute each group's operands from the parts of its relation, and backpropagate to those parts."""

from typing import Any

import torch
from numba import prange
from torch import Tensor

from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.simd import (
    LANES,
    Pointer,
    Vector,
    add_to,
    fill_zeros,
    get_pointer,
    inline,
    kernel,
    load,
    splat,
    sqrt,
    store,
    subroutine,
)
from wikikg_scale.kernels.form import CONSTANT_PART, SQRT_EPSILON
from wikikg_scale.kernels.interface import Operands, OperandSpec


@inline
def _compute_inverse_moduli(x: Pointer, k: int, block_size: int, dim: int) -> Vector:
    """Compute 1 / modulus of the elements whose real components start at column `k`."""
    square = splat(x, SQRT_EPSILON)
    for index in range(k, dim, block_size):
        square = square + load(x, index, block_size - k) * load(x, index, block_size - k)
    return 1 / sqrt(square)


@inline
def _get_signed_factor(term: Any, is_real_part: bool) -> int:
    _, factor, _, conjugate = term
    return -factor if conjugate and not is_real_part else factor


@subroutine
def _make_operand(term: Any, block_size: int, parts: Any, out: Pointer) -> None:
    part, factor, unit, _ = term
    dim = parts.shape[1]
    if part == CONSTANT_PART:
        for k in range(0, dim, LANES):
            store(out, k, dim - k, splat(out, factor))
        return
    x = get_pointer(parts[part])
    for k in range(0, block_size, LANES):
        scale = _compute_inverse_moduli(x, k, block_size, dim) if unit else splat(x, 1)
        for index in range(k, dim, block_size):
            value = load(x, index, block_size - k) * scale * _get_signed_factor(term, index == k)
            store(out, index, block_size - k, value)


@subroutine
def _add_gradient(term: Any, block_size: int, parts: Any, gradient: Pointer, out: Any) -> None:
    part, _, unit, _ = term
    if part == CONSTANT_PART:
        return
    dim = parts.shape[1]
    x, dx = get_pointer(parts[part]), get_pointer(out[part])
    for k in range(0, block_size, LANES):
        lane_count = block_size - k
        scale = _compute_inverse_moduli(x, k, block_size, dim) if unit else splat(x, 1)
        projection = splat(x, 0)  # the gradient's radial component, which normalisation removes
        for index in range(k, dim if unit else 0, block_size):
            signed = load(gradient, index, lane_count) * _get_signed_factor(term, index == k)
            projection = projection + signed * load(x, index, lane_count) * scale
        for index in range(k, dim, block_size):
            signed = load(gradient, index, lane_count) * _get_signed_factor(term, index == k)
            add_to(dx, index, lane_count, (signed - load(x, index, lane_count) * scale * projection) * scale)


@kernel
def _make_operands(terms: Any, block_size: int, relations: Any, relation: Any, side: Any, out: Any) -> None:
    for group in prange(len(relation)):
        for operand in range(len(out)):
            _make_operand(
                terms[side[group], operand], block_size, relations[relation[group]], get_pointer(out[operand, group])
            )


@subroutine
def _backpropagate_group(terms: Any, block_size: int, parts: Any, gradients: Any, group: int, out: Any) -> None:
    fill_zeros(get_pointer(out), out.size)
    for operand in range(len(gradients)):
        _add_gradient(terms[operand], block_size, parts, get_pointer(gradients[operand][group]), out)


@kernel
def _make_operands_backward(
    terms: Any, block_size: int, relations: Any, relation: Any, side: Any, gradients: Any, out: Any
) -> None:
    for group in prange(len(relation)):
        _backpropagate_group(terms[side[group]], block_size, relations[relation[group]], gradients, group, out[group])


def _prepare_arguments(spec: OperandSpec, relations: Tensor, relation: Tensor, side: Tensor) -> tuple[Any, ...]:
    block_size = relations.shape[2] // spec.number_type.block_count
    return view_as_array(spec.terms), block_size, view_as_array(relations), view_as_array(relation), view_as_array(side)


def make_operands(spec: OperandSpec, relations: Tensor, relation: Tensor, side: Tensor) -> Operands:
    out = relations.new_empty(len(Operands._fields), len(relation), relations.shape[2])
    _make_operands(*_prepare_arguments(spec, relations, relation, side), view_as_array(out))
    return Operands(*out.unbind())


def make_operands_backward(
    spec: OperandSpec, relations: Tensor, relation: Tensor, side: Tensor, gradient: Operands
) -> Tensor:
    out = torch.empty(len(relation), *relations.shape[1:], dtype=relations.dtype)
    _make_operands_backward(
        *_prepare_arguments(spec, relations, relation, side), tuple(map(view_as_array, gradient)), view_as_array(out)
    )
    return out
