"""Compute a batch's loss and gradients: with the fused kernels, or with autograd for a score that has only a formula.

Shapes: G groups of Q queries, S slots (the batch's entity ids), and embedding dimension d.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from wikikg_scale.encoders.encoder import Lookup
from wikikg_scale.kernels.interface import Kernels, LossInputs, NormRegulariser, QueryGroups, Spans
from wikikg_scale.kernels.unfused import UnfusedPipeline, compute_loss_by_autograd
from wikikg_scale.losses import Loss, LossSettings, compute_adversarial_loss, compute_softmax_loss
from wikikg_scale.sampling.sampler import Batch
from wikikg_scale.scores.backends import ScoreBackend
from wikikg_scale.scores.fused import FusedScoreBackend
from wikikg_scale.training.formula_objective import FormulaObjective

FUSED_LOSSES = (compute_adversarial_loss, compute_softmax_loss)


class LossAndGradients(NamedTuple):
    losses: Tensor  # [G, Q]: each query's weighted loss
    grad_entities: Tensor  # [S + spare_rows, d]: the gradient of each slot's embedding; undefined for padding
    grad_relations: Tensor  # [G, row_count, column_count]: the gradient of each group's relation


@dataclass(frozen=True)
class Objective:
    """The training objective: a score, a loss and the regularisers. Calling it modifies none of its arguments."""

    score_backend: ScoreBackend
    kernels: Kernels
    loss: Loss
    loss_settings: LossSettings
    regulariser: NormRegulariser

    @property
    def is_fused(self) -> bool:
        """Whether the kernels compute both the score and the loss, which CUDA graph capture requires."""
        return isinstance(self.score_backend, FusedScoreBackend) and self.loss in FUSED_LOSSES

    def __call__(self, batch: Batch, filtered_ids: Spans, lookup: Lookup, relation_weights: Tensor) -> LossAndGradients:
        """Compute the loss and its gradients. `filtered_ids` are the ids that are not negatives of each query."""
        _, _, negative_ids = batch.split_slots(batch.ids)
        inputs = LossInputs(
            self.loss, self.loss_settings, negative_ids, filtered_ids, batch.weight, batch.negative_log_weight
        )
        if isinstance(self.score_backend, FusedScoreBackend):
            return self._compute_with_kernels(self.score_backend, batch, inputs, lookup, relation_weights)
        objective = FormulaObjective(self.score_backend, self.kernels, self.regulariser)
        return LossAndGradients(*objective.compute_gradients(batch, inputs, lookup, relation_weights))

    def _compute_with_kernels(
        self, backend: FusedScoreBackend, batch: Batch, inputs: LossInputs, lookup: Lookup, relation_weights: Tensor
    ) -> LossAndGradients:
        kernels = self.kernels
        embeddings = lookup.values.detach()
        query_rows, target_rows, negative_rows = batch.split_slots(lookup.slot_rows)
        operands = backend.compute_operands(relation_weights, batch.relation, batch.side)
        groups = QueryGroups(operands, embeddings, query_rows, target_rows, embeddings, negative_rows)
        unfused = UnfusedPipeline(
            kernels.compute_scores,
            kernels.mask_known_targets,
            compute_loss_by_autograd,
            kernels.compute_scores_backward,
        )
        forward_backward = kernels.compute_loss_and_gradients if self.is_fused else unfused.compute_loss_and_gradients
        losses, gradients = forward_backward(backend.form, groups, inputs, lookup.spare_rows)
        if self.regulariser.l2 or self.regulariser.n3:
            kernels.add_regularisation(self.regulariser, groups, batch.weight, losses, gradients)
        grad_relations = backend.compute_relation_gradients(
            relation_weights, batch.relation, batch.side, gradients.operands
        )
        return LossAndGradients(losses, gradients.slots, grad_relations)
