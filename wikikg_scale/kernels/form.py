"""The operators and metrics that the fused kernels support.

A score is described to the kernels by a `Form`, never by its name.
"""

from enum import IntEnum
from typing import NamedTuple


class Operator(IntEnum):
    """The elementwise product by which an embedding is multiplied, on the right, by a relation operand."""

    IDENTITY = 0
    DIAGONAL = 1
    COMPLEX = 2  # two blocks, [re | im]
    QUATERNION = 3  # four blocks, [a | b | c | d]

    @property
    def block_count(self) -> int:
        """The number of real components of one element. Each component is a contiguous block of the embedding."""
        return (1, 1, 2, 4)[self]


class Metric(IntEnum):
    """The function that compares a query with a candidate."""

    L1 = 0
    MODULUS = 1  # the sum of the moduli of the complex differences, stored as [re | im]
    DOT = 2


class Form(NamedTuple):
    """A score of the form `metric(query_operator(query_entity) + offset, candidate_operator(candidate))`."""

    query_operator: Operator
    candidate_operator: Operator
    metric: Metric
    unit_rows: bool = False  # normalise entity embeddings to unit L2 norm before applying the operators


class OperandTerm(NamedTuple):
    """An operand that the kernels compute from one relation part: `factor * conjugate(unit(part))`.

    The flags `unit` and `conjugate` select which of the two functions are applied.
    """

    part: int  # index of the relation part, or CONSTANT_PART for an operand filled with `factor`
    factor: int = 1
    unit: bool = False
    conjugate: bool = False


CONSTANT_PART = -1
SQRT_EPSILON = 1e-24
"""Added under square roots, so that the gradient at a zero vector is zero instead of NaN."""
