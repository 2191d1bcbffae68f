"""The definition of a score function: a relation's parameters, a formula, and optionally a form for fused kernels."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from wikikg_scale.errors import require
from wikikg_scale.kernels.form import Form, Metric
from wikikg_scale.kernels.interface import Operands

SideOperands = tuple[Operands, Operands]
"""The operands for predicting tails, and the operands for predicting heads."""


@dataclass(frozen=True)
class Part:
    """One parameter tensor of a relation. In `Score.parts`, a string stands for a Part with these defaults.

    Attributes:
        name: The part's name in an export.
        shape: Maps the embedding dimension, `model.width`, to the part's shape. By default a vector of that dimension.
        initial: `initial(noise, identity)` returns the initial values. `noise` [relations, *shape] is uniform within
            +-`model.initial`, and `identity` is `model.identity`. The default is `noise`, plus `identity` times the
            multiplicative identity if the fused kernels multiply entities by the part.
    """

    name: str
    shape: Callable[[int], tuple[int, ...]] = lambda embedding_dim: (embedding_dim,)
    initial: Callable[[Tensor, float], Tensor] | None = None


@dataclass(frozen=True)
class Score:
    """A score function; higher means more plausible. It needs a `formula`, or a `form` with `operands`, or both.

    Attributes:
        parts: A relation's parameters, in the order in which `formula` and `operands` take them.
        form: The operators and the metric with which the fused kernels compute the score.
        operands: `operands(*parts)` maps the parts, each [n, d], to the kernels' operands for both sides.
        formula: `formula(head, *parts, tail)` returns the scores. `head` and `tail` are [..., d], a part is
            [..., *shape], and the leading axes broadcast.
        width_multiple: `model.width` must be a multiple of this, in addition to what `form` requires.
        defaults: Default settings for runs with this score, such as `{"optimiser.rate": 0.01}`.
    """

    parts: Sequence[str | Part]
    form: Form | None = None
    operands: Callable[..., SideOperands] | None = None
    formula: Callable[..., Tensor] | None = None
    width_multiple: int = 1
    defaults: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self.parts, "Score.parts is empty. A Score needs at least one part.")
        require((self.form is None) == (self.operands is None), "Score.form and Score.operands must be given together.")
        require(self.formula or self.form, "A Score needs a `formula`, or a `form` and its `operands`.")

    @property
    def component_count(self) -> int:
        """The number of real components of each element under `form`: 1 (real), 2 (complex) or 4 (quaternion)."""
        if self.form is None:
            return 1
        metric_components = 2 if self.form.metric == Metric.MODULUS else 1
        return max(self.form.query_operator.block_count, self.form.candidate_operator.block_count, metric_components)

    @property
    def width_divisor(self) -> int:
        """The number that `model.width` must be a multiple of."""
        return math.lcm(self.component_count, self.width_multiple)


def translation_between(head: Tensor, offset: Tensor, tail: Tensor) -> SideOperands:
    """Make the operands for the distance from `h * head + offset` to `t * tail`, for entity embeddings h and t."""
    return Operands(head, offset, tail), Operands(tail, -offset, head)


def make_query_operands(forward: Tensor, backward: Tensor) -> SideOperands:
    """Make the operands for a score that transforms only the query entity.

    The score of `h * forward` against `t` must equal the score of `t * backward` against `h`.
    """
    zeros = torch.zeros_like(forward)
    return Operands(forward, zeros, zeros), Operands(backward, zeros, zeros)
