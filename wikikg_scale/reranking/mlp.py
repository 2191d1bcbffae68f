"""A small MLP over graph features, and its training loop. The reranker and curation's classifier both use them."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

HIDDEN_DIMS = 64, 32
LEARNING_RATE = 0.006
WARMUP_STEPS = 20
MIN_STEPS = 200
WEIGHT_DECAY = 0.1
STD_OFFSET = 0.1
"""Added to an input's standard deviation, so that standardising does not amplify a rare feature."""


def make_parameter(values: np.ndarray) -> nn.Parameter:
    """Return a float32 CPU parameter, whatever PyTorch's default dtype and device are."""
    return nn.Parameter(torch.from_numpy(np.array(values, np.float32)))


class FeatureMlp(nn.Module):
    """Two ReLU layers over standardised inputs, with a learnt bias per relation in the first layer.

    It does not use `nn.Linear`, whose initialisation draws from PyTorch's global generator: folds are fitted in
    parallel threads, and each must be reproducible from its own `rng`.

    Args:
        input_mean: [inputs], subtracted from the inputs.
        input_scale: [inputs], multiplies the centred inputs. A scale of 0 masks an input.
        initial_logit: The output before training.
    """

    input_mean: Tensor
    input_scale: Tensor

    def __init__(
        self,
        input_mean: np.ndarray,
        input_scale: np.ndarray,
        relation_count: int,
        initial_logit: float,
        rng: np.random.Generator,
    ) -> None:
        super().__init__()
        input_dim, (first_dim, second_dim) = len(input_mean), HIDDEN_DIMS
        self.initial_logit = initial_logit
        self.register_buffer("input_mean", torch.from_numpy(np.array(input_mean, np.float32)))
        self.register_buffer("input_scale", torch.from_numpy(np.array(input_scale, np.float32)))
        self.first_weight = make_parameter(rng.normal(size=(input_dim, first_dim)) / math.sqrt(input_dim))
        self.first_bias = make_parameter(np.zeros(first_dim))
        self.relation_bias = make_parameter(np.zeros((relation_count, first_dim)))
        self.second_weight = make_parameter(rng.normal(size=(first_dim, second_dim)) / math.sqrt(first_dim))
        self.second_bias = make_parameter(np.zeros(second_dim))
        self.output_weight = make_parameter(np.zeros(second_dim))
        self.output_bias = make_parameter(np.zeros(()))

    def forward(self, inputs: Tensor, relations: Tensor) -> Tensor:
        """Return logits [Q, C] for `inputs` [Q, C, inputs] and int64 `relations` [Q]."""
        # Folding the standardisation into the first layer is cheaper than applying it to every candidate.
        weight = self.first_weight * self.input_scale[:, None]
        bias = self.relation_bias.index_select(0, relations) + (self.first_bias - self.input_mean @ weight)
        hidden = (inputs @ weight).add_(bias[:, None]).relu_()
        hidden = (hidden @ self.second_weight).add_(self.second_bias).relu_()
        return hidden @ self.output_weight + (self.output_bias + self.initial_logit)


def minimise_loss(module: nn.Module, compute_loss: Callable[[int], Tensor], step_count: int, epsilon: float) -> None:
    """Train `module` with AdamW on `compute_loss(step)`, with a linear warm-up and decay of the learning rate.

    It uses the functional form of `torch.optim.AdamW`. Constructing the class imports `torch._dynamo`, which takes
    longer than fitting a reranker on a small graph.
    """
    parameters: list[Tensor] = list(module.parameters())
    exp_avgs = [torch.zeros_like(parameter) for parameter in parameters]
    exp_avg_sqs = [torch.zeros_like(parameter) for parameter in parameters]
    steps = [parameter.new_zeros(()) for parameter in parameters]
    update = partial(adamw, beta1=0.9, beta2=0.99, weight_decay=WEIGHT_DECAY, amsgrad=False, maximize=False, fused=True)
    for step in range(step_count):
        with torch.enable_grad():
            gradients = [gradient.contiguous() for gradient in torch.autograd.grad(compute_loss(step), parameters)]
        learning_rate = LEARNING_RATE * min((step + 1) / WARMUP_STEPS, 1 - step / step_count)
        with torch.no_grad():
            update(parameters, gradients, exp_avgs, exp_avg_sqs, [], steps, lr=learning_rate, eps=epsilon)
