"""A binary classifier of triples by their features, which is fitted in seconds."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

from wikikg_scale.reranking.calibration import UNCALIBRATED, Calibration
from wikikg_scale.reranking.mlp import MIN_STEPS, STD_OFFSET, FeatureMlp, minimise_loss

BATCH_SIZE = 512
MAX_STEPS = 10_000
ADAM_EPSILON = 1e-8


class Examples(NamedTuple):
    """A case-control sample of triples.

    Attributes:
        sampling_rates: [n], the probability that the triple is in the sample if it is unlabelled, divided by that
            probability if it is labelled.
    """

    inputs: np.ndarray  # [n, input_dim]
    relations: np.ndarray  # [n]
    labels: np.ndarray  # bool [n]
    sampling_rates: np.ndarray

    @staticmethod
    def concatenate(parts: Iterable["Examples"]) -> "Examples":
        return Examples(*map(np.concatenate, zip(*parts, strict=True)))


class TripleClassifier(nn.Module):
    """An MLP whose inputs are clamped to the range of its training examples, so that it never extrapolates."""

    min_inputs: Tensor
    max_inputs: Tensor
    initial_logit: Tensor
    calibration: Calibration = UNCALIBRATED

    def __init__(self, inputs: Tensor, relation_count: int, initial_logit: float, rng: np.random.Generator) -> None:
        super().__init__()
        self.register_buffer("min_inputs", inputs.amin(0))
        self.register_buffer("max_inputs", inputs.amax(0))
        self.register_buffer("initial_logit", inputs.new_tensor(initial_logit))
        scale = 1 / (inputs.std(0) + STD_OFFSET)
        self.mlp = FeatureMlp(inputs.mean(0).numpy(), scale.numpy(), relation_count, 0, rng)

    def forward(self, inputs: np.ndarray, relations: np.ndarray) -> Tensor:
        """Return the uncalibrated log-odds [n] that each triple is positive."""
        clamped = torch.from_numpy(inputs).float().clamp(self.min_inputs, self.max_inputs)
        return self.initial_logit + self.mlp(clamped[:, None], torch.from_numpy(relations.astype(np.int64)))[:, 0]

    @torch.no_grad()
    def compute_logits(self, inputs: np.ndarray, relations: np.ndarray) -> np.ndarray:
        """Return the calibrated log-odds [n]."""
        return self.calibration.compute_log_odds(self(inputs, relations).numpy()).astype(np.float32)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the state as 1-D arrays."""
        arrays = {name: values.numpy().reshape(-1) for name, values in self.state_dict().items()}
        return arrays | {"calibration": np.array([self.calibration.offset, *self.calibration.slopes])}

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray], relation_count: int) -> "TripleClassifier":
        """Restore a classifier from the result of `to_arrays`."""
        input_range = torch.from_numpy(np.stack([arrays["min_inputs"], arrays["max_inputs"]]))
        classifier = TripleClassifier(input_range, relation_count, 0, np.random.default_rng(0))
        state = classifier.state_dict()
        classifier.load_state_dict({name: torch.from_numpy(arrays[name].copy()).view_as(state[name]) for name in state})
        offset, *slopes = arrays["calibration"].tolist()
        classifier.calibration = Calibration(offset, slopes)
        return classifier


@torch.inference_mode(False)
def fit_classifier(
    examples: Examples,
    relation_count: int,
    seed: int,
    epoch_count: int,
    label_rate: float = 1.0,
    calibrate: bool = False,
) -> TripleClassifier:
    """Fit on positive and unlabelled data, by maximising the likelihood of the labels given the sample.

    The sampling rates offset the logits, as in a log-Q correction. As loss weights they would span many orders of
    magnitude, and a few examples would dominate the gradient.

    Args:
        label_rate: The probability that a positive triple is labelled as such.
        calibrate: Also fit a monotonic map of the logits, with the same loss. Few examples have a high probability,
            so the weight decay outweighs their gradient and leaves their logits too low.
    """
    rng = np.random.default_rng(seed)
    offsets = torch.from_numpy(np.log(label_rate / examples.sampling_rates)).float()
    labels = torch.from_numpy(examples.labels).float()
    initial_logit = float(labels.mean().log() - offsets.median())
    classifier = TripleClassifier(torch.from_numpy(examples.inputs).float(), relation_count, initial_logit, rng)
    step_count = min(max(epoch_count * len(labels) // BATCH_SIZE, MIN_STEPS), MAX_STEPS)
    log_unlabelled_rate = math.log(1 - label_rate) if label_rate < 1 else -math.inf

    def compute_loss(logits: Tensor, rows: np.ndarray | slice, reduction: str) -> Tensor:
        # An unlabelled triple is a negative or a missed positive.
        label_logits = logits - softplus(logits + log_unlabelled_rate) + offsets[rows]
        return binary_cross_entropy_with_logits(label_logits, labels[rows].to(logits), reduction=reduction)

    def compute_batch_loss(step: int) -> Tensor:
        rows = rng.integers(len(labels), size=BATCH_SIZE)
        return compute_loss(classifier(examples.inputs[rows], examples.relations[rows]), rows, "mean")

    @torch.enable_grad()
    def compute_calibration_loss(log_odds: np.ndarray) -> tuple[float, np.ndarray]:
        logits = torch.from_numpy(log_odds).requires_grad_()
        loss = compute_loss(logits, slice(None), "sum")
        return loss.item(), torch.autograd.grad(loss, logits)[0].numpy()

    minimise_loss(classifier, compute_batch_loss, step_count, ADAM_EPSILON)
    if calibrate:
        uncalibrated_logits = classifier.compute_logits(examples.inputs, examples.relations)
        classifier.calibration = Calibration.fit_to_loss(uncalibrated_logits, compute_calibration_loss)
    return classifier
