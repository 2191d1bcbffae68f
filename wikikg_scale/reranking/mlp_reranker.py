"""The built-in rerankers: an MLP that corrects the embedding score, and the identity that keeps its order."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from wikikg_scale.graph_features.features import FEATURE_COUNT, QUERY_FEATURE_INDICES
from wikikg_scale.reranking.config import RerankerConfig
from wikikg_scale.reranking.interface import Reranker, RerankerInputs, TrainingSet
from wikikg_scale.reranking.mlp import MIN_STEPS, STD_OFFSET, FeatureMlp, make_parameter, minimise_loss

INPUT_DIM = FEATURE_COUNT + 1
"""The graph features, followed by the embedding score."""
INITIAL_LOGIT = -4
BATCH_SIZE = 64
ADAM_EPSILON = 1e-3
POINTWISE_LOSS_WEIGHT = 0.5
"""The weight of the binary cross-entropy, relative to the listwise softmax loss."""
STANDARDISATION_SAMPLE_SIZE = 1024


class MlpReranker(nn.Module, Reranker):
    """logit = MLP(features, score, directed relation) + gain * standardised score, with gain > 0."""

    input_mask = np.ones(INPUT_DIM, bool)
    """The inputs that the MLP receives."""

    def __init__(self, mlp: FeatureMlp, score_scale: float) -> None:
        super().__init__()
        self.mlp = mlp
        self.log_score_gain = make_parameter(np.zeros(()))
        self.score_scale = score_scale

    def forward(self, inputs: RerankerInputs) -> Tensor:
        """Return logits [Q, C]."""
        arrays = inputs.features, inputs.scores.astype(np.float32), inputs.directed_relations.astype(np.int64)
        features, scores, directed_relations = (torch.from_numpy(x).to(self.log_score_gain.device) for x in arrays)
        correction = self.mlp(torch.cat([features.float(), scores[..., None]], -1), directed_relations)
        return correction + (scores - self.mlp.input_mean[-1]) * (self.log_score_gain.exp() * self.score_scale)

    @torch.no_grad()
    def compute_logits(self, inputs: RerankerInputs) -> np.ndarray:
        return self(inputs).cpu().numpy()

    def to_device(self, device: torch.device) -> Self:
        return self if device == self.log_score_gain.device else copy.deepcopy(self).to(device)

    @classmethod
    @torch.inference_mode(False)
    def fit(
        cls,
        training_sets: Sequence[TrainingSet],
        config: RerankerConfig,
        directed_relation_count: int,
        rng: np.random.Generator,
    ) -> Self:
        """Train on one batch of each training set per step. It runs on the CPU, as the batches are small."""
        # Only the relations that occur get a bias during training, so that a step's cost does not grow with the others.
        relations = np.unique(np.concatenate([x.inputs.directed_relations for x in training_sets]))
        training_sets = [_index_relations(training_set, relations) for training_set in training_sets]
        mean, scale = _compute_standardisation(training_sets)
        mlp = FeatureMlp(mean, scale * cls.input_mask, len(relations), INITIAL_LOGIT, rng)
        reranker = cls(mlp, float(scale[-1]))
        usable_rows = [_select_usable_rows(training_set) for training_set in training_sets]
        batch_streams = [
            (training_set, _iterate_batches(rows, rng))
            for training_set, rows in zip(training_sets, usable_rows, strict=True)
            if len(rows)
        ]

        def compute_loss(step: int) -> Tensor:
            losses = [reranker._compute_loss(training_set, next(batches)) for training_set, batches in batch_streams]
            return torch.stack(losses).sum()

        step_count = config.epochs * sum(map(len, usable_rows)) // (BATCH_SIZE * len(training_sets))
        if batch_streams:
            minimise_loss(reranker, compute_loss, max(step_count, MIN_STEPS), ADAM_EPSILON)
        relation_bias = np.zeros((directed_relation_count, mlp.relation_bias.shape[1]), np.float32)
        relation_bias[relations] = mlp.relation_bias.detach().numpy()
        mlp.relation_bias = make_parameter(relation_bias)
        return reranker

    def _compute_loss(self, training_set: TrainingSet, rows: np.ndarray) -> Tensor:
        """Return the softmax loss over each shortlist, plus a binary cross-entropy that makes the logits log-odds."""
        logits = self(training_set.inputs.take(rows))
        is_shortlisted = torch.from_numpy(training_set.is_shortlisted[rows])
        has_target = is_shortlisted[:, 0]
        losses = (logits.where(is_shortlisted, -1e4).logsumexp(1) - logits[:, 0]) * has_target
        if training_set.negative_weights is not None:
            negative_weights = torch.from_numpy(training_set.negative_weights[rows])
            negative_losses = (softplus(logits[:, 1:]) * is_shortlisted[:, 1:]).sum(1) * negative_weights
            losses = losses + POINTWISE_LOSS_WEIGHT * (softplus(-logits[:, 0]) * has_target + negative_losses)
        return losses.mean()

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            "weights": parameters_to_vector(self._get_stored_parameters()).detach().numpy(),
            "input_mean": self.mlp.input_mean.numpy(),
            "input_scale": self.mlp.input_scale.numpy(),
            "score_scale": np.array([self.score_scale]),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], directed_relation_count: int) -> Self:
        rng = np.random.default_rng(0)  # the initial weights are overwritten
        mlp = FeatureMlp(arrays["input_mean"], arrays["input_scale"], directed_relation_count, INITIAL_LOGIT, rng)
        reranker = cls(mlp, float(arrays["score_scale"][0]))
        vector_to_parameters(torch.from_numpy(arrays["weights"].copy()), reranker._get_stored_parameters())
        return reranker

    def _get_stored_parameters(self) -> list[nn.Parameter]:
        """Return the parameters in their order within the stored array `weights`."""
        mlp = self.mlp
        hidden_layers = [mlp.first_weight, mlp.first_bias, mlp.relation_bias, mlp.second_weight, mlp.second_bias]
        return [*hidden_layers, mlp.output_weight, mlp.output_bias, self.log_score_gain]


class IdentityReranker(MlpReranker):
    """Keeps the embedding model's order, and only supplies logits for calibration.

    Its MLP receives only the features of the query, so the logits of one query increase with the score.
    """

    input_mask = np.isin(np.arange(INPUT_DIM), QUERY_FEATURE_INDICES)

    @classmethod
    def fit(
        cls,
        training_sets: Sequence[TrainingSet],
        config: RerankerConfig,
        directed_relation_count: int,
        rng: np.random.Generator,
    ) -> Self:
        """Train for one epoch, on the training sets that have `negative_weights` for the binary cross-entropy."""
        training_sets = [training_set for training_set in training_sets if training_set.negative_weights is not None]
        return super().fit(training_sets, replace(config, epochs=1), directed_relation_count, rng)

    def compute_priorities(self, logits: np.ndarray) -> np.ndarray:
        return np.full_like(logits, -np.inf)


def _index_relations(training_set: TrainingSet, relations: np.ndarray) -> TrainingSet:
    """Replace each directed relation by its index in the sorted `relations`."""
    indices = np.searchsorted(relations, training_set.inputs.directed_relations)
    return training_set._replace(inputs=training_set.inputs._replace(directed_relations=indices))


def _compute_standardisation(training_sets: Sequence[TrainingSet]) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the inverse scale [INPUT_DIM] of a sample of the shortlisted candidates."""
    samples = []
    for inputs, is_shortlisted, _, rows in training_sets:
        sample_rows = rows[:: len(rows) // STANDARDISATION_SAMPLE_SIZE + 1]
        features, scores, _ = inputs.take(sample_rows)
        samples.append(np.dstack([features, scores])[is_shortlisted[sample_rows]])
    sample = np.concatenate(samples, dtype=np.float64)
    std = sample.std(0)
    scale = 1 / (std + STD_OFFSET)
    scale[-1] = 1 / (std[-1] or 1)
    return sample.mean(0), scale


def _select_usable_rows(training_set: TrainingSet) -> np.ndarray:
    """Return the training rows with a non-zero loss: the listwise loss needs the target in the shortlist."""
    rows = training_set.rows
    return rows if training_set.negative_weights is not None else rows[training_set.is_shortlisted[rows, 0]]


def _iterate_batches(rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    while True:
        yield from np.array_split(rng.permutation(rows), max(len(rows) // BATCH_SIZE, 1))
