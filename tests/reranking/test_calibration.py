import numpy as np
from scipy.special import expit

from wikikg_scale.reranking.calibration import Calibration, ReliabilityHistogram, WeightedLabels


def test_calibration_corrects_overconfident_logits_and_preserves_order():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-1, 2, 40_000)
    labels = 1.0 * (rng.random(len(log_odds)) < expit(log_odds))
    train, test = (
        WeightedLabels(2 * log_odds[rows] + 1, labels[rows], 1 - labels[rows]) for rows in (np.s_[::2], np.s_[1::2])
    )
    calibration = Calibration.fit(train)
    bins = ReliabilityHistogram.from_labels(test, calibration).to_records()
    assert len(bins) == 5 and all(abs(record["probability"] - record["held_out"]) < 0.03 for record in bins)
    assert (np.diff(calibration.compute_probabilities(np.linspace(-15, 15, 100))) > 0).all()


def test_calibration_discounts_unobserved_positives():
    """Each query has four certain targets, two of which are in the unobserved split."""
    logits, is_shortlisted, weights = np.zeros((2000, 3)), np.ones((2000, 3), bool), np.full(2000, 1 / 2)
    calibrations = (Calibration.fit(WeightedLabels.from_lists(logits, is_shortlisted, weights, x)) for x in (0, 1))
    uncorrected, corrected = (calibration.compute_probabilities(np.zeros(1)) for calibration in calibrations)
    assert abs(uncorrected - 0.5) < 0.01 and corrected > 0.95
