"""The memory layout and the initialisation of a relation's parameters."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from wikikg_scale.errors import require
from wikikg_scale.scores.score import Part, Score


@dataclass(frozen=True)
class RelationLayout:
    """Describes the relation table [R, row_count, column_count], which stores each relation's parts contiguously.

    If every part is a vector of the embedding dimension, each row is one part. With `inverse`, a second set of parts
    follows the first. It predicts heads as the tails of the inverse relation.
    """

    score: Score
    embedding_dim: int
    inverse: bool = False

    def __post_init__(self) -> None:
        all_vectors = all(shape == (self.embedding_dim,) for shape in self.part_shapes)
        require(
            all_vectors or not self.score.form,
            f"Every part of a Score with a `form` must have shape ({self.embedding_dim},), got {self.part_shapes}.",
        )

    @cached_property
    def parts(self) -> list[Part]:
        """The score's parts, without the inverse set."""
        return [Part(part) if isinstance(part, str) else part for part in self.score.parts]

    @property
    def part_set_count(self) -> int:
        return 2 if self.inverse else 1

    @property
    def part_names(self) -> list[str]:
        """The names of all parts in storage order, including the inverse set."""
        return [prefix + part.name for prefix in ("", "inverse_")[: self.part_set_count] for part in self.parts]

    @cached_property
    def part_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of all parts in storage order, including the inverse set."""
        return [tuple(part.shape(self.embedding_dim)) for part in self.parts] * self.part_set_count

    @property
    def parameter_count(self) -> int:
        """The number of parameters of one relation."""
        return sum(map(math.prod, self.part_shapes))

    @cached_property
    def column_count(self) -> int:
        return math.gcd(self.embedding_dim, *map(math.prod, self.part_shapes))

    @property
    def row_count(self) -> int:
        return self.parameter_count // self.column_count

    def split_parts(self, relation_weights: Tensor) -> list[Tensor]:
        """Split `relation_weights` [..., row_count, column_count] into a view [..., *shape] of each part."""
        flat_parts = relation_weights.flatten(-2).split([math.prod(shape) for shape in self.part_shapes], -1)
        return [part.view(*part.shape[:-1], *shape) for part, shape in zip(flat_parts, self.part_shapes, strict=True)]

    def compute_initial_weights(self, noise: Tensor, identity_scale: float) -> Tensor:
        """Compute the initial relation table from uniform `noise` of its shape and from `model.identity`."""
        values = []
        for index, part_noise in enumerate(self.split_parts(noise)):
            part_index = index % len(self.parts)
            initialiser = self.parts[part_index].initial
            value = (
                initialiser(part_noise, identity_scale)
                if initialiser
                else part_noise + identity_scale * self._compute_identity(part_index).to(noise)
            )
            values.append(value.reshape(len(noise), -1))
        return torch.cat(values, 1).view_as(noise)

    @torch.enable_grad()
    def _compute_identity(self, part_index: int) -> Tensor:
        """Return the multiplicative identity if the fused kernels multiply entities by the part, and else zeros."""
        form, operands = self.score.form, self.score.operands
        if form is None or operands is None:
            return torch.zeros(())
        # `requires_grad` propagates to exactly the operands that depend on the part.
        probes = [
            torch.ones(1, self.embedding_dim, requires_grad=index == part_index) for index in range(len(self.parts))
        ]
        tail_operands, _ = operands(*probes)
        is_multiplier = tail_operands.query.requires_grad or tail_operands.candidate.requires_grad
        is_real_component = torch.arange(self.embedding_dim) < self.embedding_dim // form.query_operator.block_count
        return (is_real_component & is_multiplier).float()
