"""Prediction options."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from wikikg_scale.errors import require


@dataclass(frozen=True)
class Choice:
    """Options that select and order the predictions for each query.

    Attributes:
        k: The maximum number of predictions per query.
        among: The labels of the candidate entities, or None for all entities.
        among_answers: Restrict the candidates to entities on the predicted side of the relation in a known triple.
        keep_known: Include predictions that complete a known triple, and report that triple's split.
        keep_self: Include the query entity as a candidate.
        evidence: Apply the run's reranker, if it has one, and report a probability for each prediction.
        min_probability: Drop predictions with a lower probability.
        approximate: Score only the candidates retrieved from an approximate nearest-neighbour index.
        skip_unknown: Skip and log labels that the model does not know, instead of raising an error.
    """

    k: int = 10
    among: Any = None
    among_answers: bool = False
    keep_known: bool = False
    keep_self: bool = False
    evidence: bool = True
    min_probability: float | None = None
    approximate: bool = False
    skip_unknown: bool = False

    def __post_init__(self) -> None:
        require(isinstance(self.k, Integral), f"k must be an integer, not {self.k!r}.")
        object.__setattr__(self, "k", int(self.k))  # arithmetic on a small NumPy integer type could overflow
        require(self.k >= 1, f"k must be at least 1, not {self.k}.")
        _validate_min_probability(self.min_probability, self.evidence)

    @property
    def has_entity_options(self) -> bool:
        """Whether any option is set that applies to entity prediction but not to relation prediction."""
        return self.among is not None or self.among_answers or self.keep_self or self.approximate


def _validate_min_probability(min_probability: float | None, evidence: bool) -> None:
    if min_probability is not None:
        is_valid = isinstance(min_probability, Real) and 0 <= min_probability <= 1
        require(is_valid, f"min_probability must be from 0 to 1, not {min_probability!r}.")
        require(evidence, f"min_probability={min_probability} requires evidence=True.")
