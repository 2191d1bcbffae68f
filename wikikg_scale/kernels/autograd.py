"""Autograd wrappers for the attention encoder's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from wikikg_scale.kernels.neighbourhoods import (
    Block,
    CompositionInputs,
    CompositionTables,
    EdgeWeights,
    EncoderKernels,
    Messages,
)


class _KernelFunction(torch.autograd.Function):
    """Pairs a forward kernel with a backward kernel.

    `backward(output_gradients, *tensors)` must return one gradient for each of `tensors`.
    """

    @staticmethod
    def forward(ctx: Any, forward: Callable[..., Any], backward: Callable[..., Any], *tensors: Tensor | None) -> Any:
        ctx.kernel = backward
        ctx.save_for_backward(*tensors)
        return forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.kernel([x.contiguous() for x in gradients], *ctx.saved_tensors)


def attend_tokens(kernels: EncoderKernels, inputs: CompositionInputs, keys: Tensor) -> Tensor:
    """Call `kernels.attend_tokens`, differentiably in `keys`."""

    def backward(gradients: list[Tensor], keys: Tensor) -> list[Tensor]:
        return [kernels.attend_tokens_backward(inputs, keys, *gradients)]

    return _KernelFunction.apply(lambda keys: kernels.attend_tokens(inputs, keys), backward, keys)


def compose_embeddings(
    kernels: EncoderKernels, inputs: CompositionInputs, token_weights: Tensor, tables: CompositionTables
) -> Tensor:
    """Call `kernels.compose_embeddings`, differentiably in `token_weights` and `tables`."""

    def forward(weights: Tensor, *tensors: Any) -> Tensor:
        return kernels.compose_embeddings(inputs, weights, CompositionTables(*tensors))

    def backward(gradients: list[Tensor], weights: Tensor, *tensors: Any) -> list[Tensor | None]:
        grad_weights, grad_tables = kernels.compose_embeddings_backward(
            inputs, weights, CompositionTables(*tensors), *gradients
        )
        return [grad_weights, *grad_tables]

    return _KernelFunction.apply(forward, backward, token_weights, *tables)


def aggregate_messages(
    kernels: EncoderKernels, block: Block, embeddings: Tensor, weights: EdgeWeights, concatenated_dtype: torch.dtype
) -> Messages:
    """Call `kernels.aggregate_messages`, differentiably in `embeddings` and `weights`."""

    def forward(embeddings: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        return tuple(kernels.aggregate_messages(block, embeddings, EdgeWeights(*tensors), concatenated_dtype))

    def backward(gradients: list[Tensor], embeddings: Tensor, *tensors: Any) -> list[Tensor | None]:
        input_gradients = kernels.aggregate_messages_backward(
            block, embeddings, EdgeWeights(*tensors), Messages(*gradients)
        )
        return [input_gradients[0], *input_gradients[1]]

    return Messages(*_KernelFunction.apply(forward, backward, embeddings, *weights))
