"""Compute `multiply(entities, operand, operator) + offset` and its gradients, with no intermediate tensors.

Autograd through `algebra.multiply` makes twice as many passes over memory. Every tensor has shape [n, d].
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from wikikg_scale.kernels.algebra import multiply
from wikikg_scale.kernels.form import Operator

Term = tuple[int, int, int, int]
"""`(i, j, k, sign)` adds `sign * left[i] * right[j]` to `out[k]`. The indices select blocks of real components."""


def _derive_terms(operator: Operator) -> list[Term]:
    """Derive the multiplication table of `operator` from the products of its basis elements."""
    basis = torch.eye(operator.block_count, device="cpu")
    table = multiply(basis[:, None], basis, operator)
    return [(i, j, k, int(table[i, j, k])) for i, j, k in table.nonzero().tolist()]


_TERMS = {operator: _derive_terms(operator) for operator in Operator if operator != Operator.IDENTITY}


def transform_queries(operator: Operator, entities: Tensor, operand: Tensor, offset: Tensor) -> Tensor:
    if operator == Operator.IDENTITY:
        return entities + offset
    out = torch.empty_like(entities)
    _sum_terms(_TERMS[operator], operator.block_count, entities, operand, offset, out)
    return out


def transform_queries_backward(
    operator: Operator, entities: Tensor, operand: Tensor, gradient: Tensor, grad_entities: Tensor, grad_operand: Tensor
) -> None:
    """Backpropagate `gradient`, which is also the offset's, into `grad_entities` and `grad_operand`."""
    if operator == Operator.IDENTITY:
        grad_entities.copy_(gradient)
        grad_operand.zero_()
        return
    terms, block_count, zeros = _TERMS[operator], operator.block_count, gradient.new_zeros(gradient.shape[1])
    _sum_terms([(k, j, i, sign) for i, j, k, sign in terms], block_count, gradient, operand, zeros, grad_entities)
    _sum_terms([(i, k, j, sign) for i, j, k, sign in terms], block_count, entities, gradient, zeros, grad_operand)


def _sum_terms(
    terms: Iterable[Term], block_count: int, left: Tensor, right: Tensor, initial: Tensor, out: Tensor
) -> None:
    """Write `initial` plus the sum of `terms` to `out`."""
    left_blocks, right_blocks, sums, out_blocks = (list(x.chunk(block_count, -1)) for x in (left, right, initial, out))
    for i, j, k, sign in terms:
        sums[k] = torch.addcmul(sums[k], left_blocks[i], right_blocks[j], value=sign, out=out_blocks[k])
