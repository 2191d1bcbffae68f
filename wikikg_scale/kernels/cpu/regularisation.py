"""L2 and N3 regularisation with its gradient, in one pass over each embedding."""

from typing import Any

import numpy as np
from numba import prange
from torch import Tensor

from wikikg_scale.kernels.cpu.arrays import view_as_array
from wikikg_scale.kernels.cpu.simd import LANES, add_to, get_pointer, kernel, load, reduce_sum, splat, sqrt, subroutine
from wikikg_scale.kernels.interface import Gradients, NormRegulariser, QueryGroups


@subroutine
def _penalise_embedding(regulariser: Any, weight: float, embedding: Any, out: Any) -> float:
    """Return the penalty of `embedding`, and add `weight` times its gradient to `out`."""
    l2, n3, block_count = regulariser
    x, gradient = get_pointer(embedding), get_pointer(out)
    dim = len(embedding)
    block_size = dim // block_count
    sums = splat(x, 0)
    for k in range(0, block_size, LANES):
        lane_count = block_size - k
        square = splat(x, 0)
        for index in range(k, dim, block_size):
            square = square + load(x, index, lane_count) * load(x, index, lane_count)
        modulus = sqrt(square)
        sums = sums + square * (modulus * n3 + l2)
        gradient_scale = modulus * (3 * n3 * weight) + 2 * l2 * weight
        for index in range(k, dim, block_size):
            add_to(gradient, index, lane_count, load(x, index, lane_count) * gradient_scale)
    return reduce_sum(sums)


@subroutine
def _penalise_group(regulariser: Any, group: int, operands: Any, operand_gradients: Any, arrays: Any) -> None:
    embeddings, query_entity, target, grad_slots, weight, losses = arrays
    operand_penalty = 0.0
    for i in range(len(operands)):
        operand_penalty += _penalise_embedding(
            regulariser, weight[group].sum(), operands[i][group], operand_gradients[i][group]
        )
    for q in range(query_entity.shape[1]):
        if query_entity[group, q] >= 0:
            slot = group * query_entity.shape[1] + q
            query_entity_penalty = _penalise_embedding(
                regulariser, weight[group, q], embeddings[query_entity[group, q]], grad_slots[slot]
            )
            target_penalty = _penalise_embedding(
                regulariser, weight[group, q], embeddings[target[group, q]], grad_slots[query_entity.size + slot]
            )
            losses[group, q] += weight[group, q] * (operand_penalty + query_entity_penalty + target_penalty)


@kernel
def _add_regularisation(regulariser: Any, operands: Any, operand_gradients: Any, arrays: Any) -> None:
    for group in prange(len(operands[0])):
        _penalise_group(regulariser, np.int64(group), operands, operand_gradients, arrays)


def add_regularisation(
    regulariser: NormRegulariser, groups: QueryGroups, weight: Tensor, losses: Tensor, gradients: Gradients
) -> None:
    tensors = groups.pair_embeddings, groups.query_entity, groups.target, gradients.slots, weight, losses
    _add_regularisation(
        (float(regulariser.l2), float(regulariser.n3), regulariser.block_count),
        tuple(map(view_as_array, groups.operands)),
        tuple(map(view_as_array, gradients.operands)),
        tuple(map(view_as_array, tensors)),
    )
