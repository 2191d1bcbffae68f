"""The loss functions, in PyTorch. The kernels fuse the adversarial and softmax losses; autograd handles the others.

Every loss has the same arguments, and returns the loss of each query, [...]:

- `positive` [...]: the scores of the queries' targets.
- `negative` [..., C]: the scores of their negatives.
- `weight` [..., C]: 0 for a filtered negative, the importance weight under `sampling.typed`, and otherwise 1.
- `settings`: the margin and the temperature.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from wikikg_scale.errors import get_registry_entry


class LossSettings(NamedTuple):
    """The values of `loss.margin` and `loss.temperature`."""

    margin: float
    temperature: float


Loss = Callable[[Tensor, Tensor, Tensor, LossSettings], Tensor]


def compute_adversarial_weights(negative: Tensor, weight: Tensor, temperature: float) -> Tensor:
    """Compute detached softmax weights [..., C] that favour high-scoring negatives. Temperature 0 ignores scores."""
    logits = temperature * negative.detach() + weight.log()
    return logits.softmax(-1).where(weight > 0, 0)


def compute_adversarial_loss(positive: Tensor, negative: Tensor, weight: Tensor, settings: LossSettings) -> Tensor:
    """Compute the self-adversarial negative sampling loss (Sun et al. 2019)."""
    adversarial_weights = compute_adversarial_weights(negative, weight, settings.temperature)
    negative_term = (adversarial_weights * logsigmoid(-settings.margin - negative)).sum(-1)
    return -(logsigmoid(settings.margin + positive) + negative_term) / 2


def compute_softmax_loss(positive: Tensor, negative: Tensor, weight: Tensor, settings: LossSettings) -> Tensor:
    """Compute the cross-entropy of a softmax over the target and the negatives."""
    positive_logits = settings.temperature * positive[..., None]
    negative_logits = settings.temperature * negative + weight.log()
    return -torch.cat([positive_logits, negative_logits], -1).log_softmax(-1)[..., 0]


def compute_margin_ranking_loss(positive: Tensor, negative: Tensor, weight: Tensor, settings: LossSettings) -> Tensor:
    """Compute the pairwise hinge loss (Bordes et al. 2013), averaged with the adversarial weights."""
    adversarial_weights = compute_adversarial_weights(negative, weight, settings.temperature)
    return (adversarial_weights * (settings.margin + negative - positive[..., None]).relu()).sum(-1)


def compute_binary_cross_entropy(positive: Tensor, negative: Tensor, weight: Tensor, settings: LossSettings) -> Tensor:
    """Compute the binary cross-entropy summed over the target and the negatives, with logits `margin + score`."""
    negative_term = (weight * softplus(settings.margin + negative)).sum(-1)
    return softplus(-settings.margin - positive) + negative_term


LOSSES: dict[str, Loss] = {
    "adversarial": compute_adversarial_loss,
    "softmax": compute_softmax_loss,
    "margin-ranking": compute_margin_ranking_loss,
    "binary-cross-entropy": compute_binary_cross_entropy,
}
"""The registry of losses, by their value of `loss.kind`. A user's program or plugin may add entries."""


def find_loss(name: str) -> Loss:
    return get_registry_entry("loss.kind", name, LOSSES)
