"""`compute_loss_and_gradients` as four passes over the batch, for backends and losses with no fused kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from wikikg_scale.kernels.form import Form
from wikikg_scale.kernels.interface import Gradients, LossInputs, QueryGroups, Scores, Spans


class UnfusedPipeline(NamedTuple):
    """The four passes: score, mask known targets, compute the loss, and backpropagate."""

    compute_scores: Callable[[Form, QueryGroups], Scores]
    mask_known_targets: Callable[[Tensor, Tensor, Spans], None]
    compute_loss: Callable[[LossInputs, Scores], tuple[Tensor, Scores]]
    compute_scores_backward: Callable[[Form, QueryGroups, Scores, int], Gradients]

    def compute_loss_and_gradients(
        self, form: Form, groups: QueryGroups, inputs: LossInputs, extra_row_count: int = 0
    ) -> tuple[Tensor, Gradients]:
        scores = self.compute_scores(form, groups)
        self.mask_known_targets(scores.negative, inputs.candidate_ids, inputs.known_targets)
        losses, gradient = self.compute_loss(inputs, scores)
        return losses, self.compute_scores_backward(form, groups, gradient, extra_row_count)


@torch.enable_grad()
def compute_loss_by_autograd(inputs: LossInputs, scores: Scores) -> tuple[Tensor, Scores]:
    """Compute each query's weighted loss [G, Q] and the gradient of their sum. Negatives at -inf are excluded."""
    is_included = scores.negative != -torch.inf
    positive = scores.positive.detach().requires_grad_()
    negative = scores.negative.detach().where(is_included, 0).requires_grad_()
    losses = inputs.compute_losses(Scores(positive, negative), is_included)
    gradient = torch.autograd.grad(losses.sum(), (positive, negative), materialize_grads=True)
    return losses.detach(), Scores(*(x.contiguous() for x in gradient))
