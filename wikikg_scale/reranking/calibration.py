"""Monotonic calibration from logits to probabilities, and a reliability histogram to check it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

KNOTS = np.array([-np.inf, -5, -3, -1.5, 0, 1.5, 3, np.inf])
L2_WEIGHT = 10.0
"""The penalty on the offset and the log-slopes. It keeps a slope near 1 where the data is sparse."""
BIN_COUNT = 5


class WeightedLabels(NamedTuple):
    """Logits [n], each with its weight as a positive and as a negative example."""

    logits: np.ndarray
    positive_weights: np.ndarray
    negative_weights: np.ndarray

    @staticmethod
    def from_lists(
        logits: np.ndarray, is_shortlisted: np.ndarray, negative_weights: np.ndarray, unobserved_ratio: float = 0
    ) -> "WeightedLabels":
        """Label the shortlisted candidates of held-out lists [Q, C], whose column 0 is the target.

        Args:
            negative_weights: [Q], the weight of each negative. It is below 1 for a query with several targets.
            unobserved_ratio: Unobserved positives per observed positive. They are labelled negative, so their
                expected weight is subtracted, at the logits of the targets of queries that have several.
        """
        rows, columns = np.nonzero(is_shortlisted)
        is_target, weights = columns == 0, negative_weights[rows]
        corrected_weights = np.where(is_target, -unobserved_ratio * (weights < 1), weights)
        return WeightedLabels(logits[rows, columns], 1.0 * is_target, corrected_weights)


class Calibration(NamedTuple):
    """An increasing piecewise linear map of logits, followed by a sigmoid. It preserves their order."""

    offset: float
    slopes: list[float]  # one for each segment between KNOTS

    @staticmethod
    def fit(labels: WeightedLabels) -> "Calibration":
        """Minimise the regularised binary cross-entropy, over logits that are rounded to two decimals."""
        logits, bins = np.unique(labels.logits.astype(np.float64).round(2), return_inverse=True)
        positives = np.bincount(bins, labels.positive_weights, len(logits))
        negatives = np.bincount(bins, labels.negative_weights, len(logits))
        # The correction for unobserved positives can make a bin's weight negative. Its deficit moves to lower bins.
        cumulative_negatives = np.maximum.accumulate(negatives[::-1].cumsum().clip(0))
        totals = positives + np.diff(cumulative_negatives, prepend=0)[::-1]

        def compute_loss(log_odds: np.ndarray) -> tuple[float, np.ndarray]:
            loss = totals @ np.logaddexp(0, log_odds) - positives @ log_odds
            return loss, totals * _apply_sigmoid(log_odds) - positives

        return Calibration.fit_to_loss(logits, compute_loss)

    @staticmethod
    def fit_to_loss(
        logits: np.ndarray, compute_loss: Callable[[np.ndarray], tuple[float, np.ndarray]]
    ) -> "Calibration":
        """Minimise `compute_loss`, which maps the calibrated `logits` [n] to a summed loss and its gradient [n]."""
        from scipy.optimize import minimize

        basis = _compute_basis(logits.astype(np.float64))

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            slopes = np.exp(parameters[1:])
            loss, residuals = compute_loss(parameters[0] + basis @ slopes)
            loss += L2_WEIGHT * parameters @ parameters / 2
            return loss, np.append(residuals.sum(), residuals @ basis * slopes) + L2_WEIGHT * parameters

        bounds = [(-4, 4)] * len(KNOTS)
        solution = minimize(compute_loss_and_gradient, np.zeros(len(KNOTS)), jac=True, method="L-BFGS-B", bounds=bounds)
        return Calibration(float(solution.x[0]), np.exp(solution.x[1:]).tolist())

    def compute_log_odds(self, logits: np.ndarray) -> np.ndarray:
        return self.offset + (_compute_basis(logits.astype(np.float64)) * self.slopes).sum(-1)

    def compute_probabilities(self, logits: np.ndarray) -> np.ndarray:
        return _apply_sigmoid(self.compute_log_odds(logits))


UNCALIBRATED = Calibration(0.0, [1.0] * (len(KNOTS) - 1))


def _compute_basis(logits: np.ndarray) -> np.ndarray:
    """Return [..., segments]: the signed length of the interval from 0 to each logit that lies in each segment."""
    return logits[..., None].clip(KNOTS[:-1], KNOTS[1:]) - np.clip(0, KNOTS[:-1], KNOTS[1:])


def _apply_sigmoid(log_odds: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -log_odds))


class ReliabilityHistogram(NamedTuple):
    """Weighted sums [BIN_COUNT] over the candidates in each equal-width bin of probability."""

    counts: np.ndarray
    probability_sums: np.ndarray
    positive_counts: np.ndarray

    @staticmethod
    def make_empty() -> "ReliabilityHistogram":
        return ReliabilityHistogram(*np.zeros((3, BIN_COUNT)))

    @staticmethod
    def from_labels(labels: WeightedLabels, calibration: Calibration) -> "ReliabilityHistogram":
        probabilities = calibration.compute_probabilities(labels.logits)
        bins = np.minimum(probabilities * BIN_COUNT, BIN_COUNT - 1).astype(np.int64)
        weights = labels.positive_weights + labels.negative_weights
        summands = weights, weights * probabilities, labels.positive_weights
        return ReliabilityHistogram(*(np.bincount(bins, summand, BIN_COUNT) for summand in summands))

    def merge(self, other: "ReliabilityHistogram") -> "ReliabilityHistogram":
        return ReliabilityHistogram(*np.add(self, other))

    def to_records(self) -> list[dict[str, Any]]:
        """Return the non-empty bins, as `with_evidence.calibration` in `results.json`."""
        return [
            {
                "from": index / BIN_COUNT,
                "to": (index + 1) / BIN_COUNT,
                "answers": round(count),
                "probability": probability_sum / count,
                "held_out": positive_count / count,
            }
            for index, (count, probability_sum, positive_count) in enumerate(np.transpose(self).tolist())
            if round(count)
        ]
