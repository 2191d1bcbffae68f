"""Trace `Score.operands` symbolically, to find out whether a kernel can compute the operands.

One kernel computes them all if each operand is a part or a constant, optionally normalised, conjugated or negated.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from wikikg_scale.kernels.algebra import conjugate, unit
from wikikg_scale.kernels.form import CONSTANT_PART, OperandTerm, Operator
from wikikg_scale.scores.score import Score


class OperandTrace(NamedTuple):
    """The expression of each of the three operands, for predicting tails and for predicting heads."""

    tail_terms: list[OperandTerm]
    head_terms: list[OperandTerm]
    algebra: Operator  # the algebra (real, complex or quaternion) in which parts are normalised and conjugated


@dataclass(frozen=True)
class _Symbol:
    """A placeholder for a tensor. An operation that is not handled here raises TypeError or AttributeError."""

    term: OperandTerm
    algebras: set[Operator]  # those in which a part has been normalised or conjugated; shared by a trace's symbols

    def __neg__(self) -> "_Symbol":
        return _Symbol(self.term._replace(factor=-self.term.factor), self.algebras)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: tuple[Any, ...], kwargs: Any = None
    ) -> Any:
        symbol, *other_args = args
        if kwargs or not isinstance(symbol, cls):
            return NotImplemented
        if function in (torch.zeros_like, torch.ones_like):
            return cls(OperandTerm(CONSTANT_PART, factor=int(function is torch.ones_like)), symbol.algebras)
        if function not in (unit, conjugate) or symbol.term.part == CONSTANT_PART:
            return NotImplemented
        symbol.algebras.update(other_args)
        if function is unit:
            return cls(symbol.term._replace(unit=True), symbol.algebras)
        return cls(symbol.term._replace(conjugate=not symbol.term.conjugate), symbol.algebras)


def trace_operands(score: Score, inverse: bool) -> OperandTrace | None:
    """Trace `score.operands`. Return None if no kernel can compute them, so that PyTorch and autograd must."""
    assert score.operands is not None
    algebras: set[Operator] = set()
    part_count = len(score.parts)
    symbols = [_Symbol(OperandTerm(part), algebras) for part in range(2 * part_count)]
    try:
        tail_operands, head_operands = score.operands(*symbols[:part_count])
        if inverse:
            head_operands, _ = score.operands(*symbols[part_count:])
        sides: list[Any] = [tail_operands, head_operands]
        tail_terms, head_terms = ([symbol.term for symbol in side] for side in sides)
    except (TypeError, AttributeError):
        return None
    if len(algebras) > 1:
        return None
    return OperandTrace(tail_terms, head_terms, max(algebras, default=Operator.DIAGONAL))
