"""The `Reranker` protocol and the data that it receives. Shapes: Q queries, each with C candidates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch

from wikikg_scale.reranking.config import RerankerConfig


class RerankerInputs(NamedTuple):
    """Everything that a reranker may use to score a candidate."""

    features: np.ndarray  # float16 [Q, C, FEATURES], from the training graph
    scores: np.ndarray  # [Q, C], from the embedding model
    directed_relations: np.ndarray  # [Q]

    def take(self, rows: np.ndarray | slice) -> "RerankerInputs":
        return RerankerInputs(*(column[rows] for column in self))


class TrainingSet(NamedTuple):
    """Candidate lists of held-out queries. Column 0 is the target, and the other columns are negatives.

    Attributes:
        is_shortlisted: bool [Q, C], false for padding and for a target that retrieval missed.
        negative_weights: [Q], the weight of each negative in a pointwise loss. None if the negatives were sampled at
            random, in which case the lists are informative about the order but not about probabilities.
        rows: The only queries that the reranker may train on. The others are its cross-validation fold.
    """

    inputs: RerankerInputs
    is_shortlisted: np.ndarray
    negative_weights: np.ndarray | None
    rows: np.ndarray


class Reranker(Protocol):
    """A model that maps a candidate's features and score to a logit. Subclass it to inherit the defaults.

    Retrieval, features, cross-validation, calibration and storage are done by the caller. Methods are called from
    several threads at once.
    """

    @classmethod
    def fit(
        cls,
        training_sets: Sequence[TrainingSet],
        config: RerankerConfig,
        directed_relation_count: int,
        rng: np.random.Generator,
    ) -> Self:
        """Return a fitted reranker. All randomness must come from `rng`."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], directed_relation_count: int) -> Self:
        """Restore a reranker from the result of `to_arrays`."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the state to store, as non-empty 1-D arrays whose lengths are the same for every fold."""

    @property
    def parameter_count(self) -> int:
        """The number of fitted parameters, which is reported in `results.json`."""

    def compute_logits(self, inputs: RerankerInputs) -> np.ndarray:
        """Return the uncalibrated log-odds [Q, C] that each candidate is a missing target of its query.

        A logit must not depend on the other candidates, nor on the column: during evaluation, column 0 is the target.
        """

    def compute_priorities(self, logits: np.ndarray) -> np.ndarray:
        """Return sort keys [Q, C], highest first. A candidate with -inf is not reranked, and follows by its score."""
        return logits

    def to_device(self, device: torch.device) -> Self:
        """Return a reranker that computes its logits on `device`. Its inputs and outputs remain NumPy arrays."""
        return self
