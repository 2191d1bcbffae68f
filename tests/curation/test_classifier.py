import numpy as np
import pytest
from scipy.special import expit

from wikikg_scale.curation.classifier import Examples, TripleClassifier, fit_classifier

LABEL_RATE, SAMPLING_RATE = 0.5, 0.1


def test_restored_classifier_is_calibrated_when_few_examples_are_probable():
    """The first input is the true logit, and the others are noise."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(1_000_000, 4)).astype(np.float32)
    inputs[:, 0] = 4 * inputs[:, 0] - 12
    relations, expected = np.zeros(len(inputs), int), expit(inputs[:, 0])
    labels = rng.random(len(inputs)) < LABEL_RATE * expected
    rows = labels | (rng.random(len(inputs)) < SAMPLING_RATE)
    examples = Examples(inputs[rows], relations[rows], labels[rows], np.full(rows.sum(), SAMPLING_RATE))
    arrays = fit_classifier(examples, 1, seed=0, epoch_count=1, label_rate=LABEL_RATE, calibrate=True).to_arrays()
    actual = expit(TripleClassifier.from_arrays(arrays, 1).compute_logits(inputs, relations))
    fifths = np.minimum(5 * actual, 4).astype(int)
    for fifth in range(5):
        assert actual[fifths == fifth].mean() == pytest.approx(expected[fifths == fifth].mean(), abs=0.1)
