"""Evaluate and differentiate a score's formula with `torch.compile`, which fuses its operations into a few loops.

Shapes: g groups, each of a heads and b tails, and embedding dimension d. A formula has two graphs, the scores and
their gradients, and each serves both predicted sides and any g, a and b.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental import _config as shape_config

log = logging.getLogger("wikikg_scale")

Formula = Callable[..., Tensor]
EXAMPLE_GROUPS, EXAMPLE_HEADS, EXAMPLE_TAILS = 3, 70, 130
"""The sizes for which a graph is compiled. They are fixed, so that its code does not depend on the first batch."""
INDUCTOR_OPTIONS: dict[str, Any] = {"deterministic": True, "realize_reads_threshold": 1}
"""Store a per-entity intermediate, such as a normalised embedding. By default it is recomputed for every pair."""
MAX_GRAPH_COUNT = 64
"""Each formula, embedding dimension and thread count has its own graph. PyTorch's default limit is 8."""


def _score_all_pairs(formula: Formula, heads: Tensor, tails: Tensor, *parts: Tensor) -> Tensor:
    return formula(heads[:, :, None], *(part[:, None, None] for part in parts), tails[:, None])


def _compute_gradients(formula: Formula, grad_scores: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    return torch.func.vjp(partial(_score_all_pairs, formula), *inputs)[1](grad_scores)


def _compute_gradients_eagerly(formula: Formula, grad_scores: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Unlike `torch.func.vjp`, this accepts every formula that autograd does."""
    return torch.autograd.functional.vjp(partial(_score_all_pairs, formula), inputs, grad_scores)[1]


def _list_example_sizes(input_count: int) -> list[tuple[int, ...]]:
    """List the example sizes of the dynamic leading axes of the heads, the tails and each part."""
    return [(EXAMPLE_GROUPS, EXAMPLE_HEADS), (EXAMPLE_GROUPS, EXAMPLE_TAILS), *[(EXAMPLE_GROUPS,)] * (input_count - 2)]


def _make_example(tensor: Tensor, leading_sizes: tuple[int, ...]) -> Tensor:
    example = tensor.new_ones(*leading_sizes, *tensor.shape[len(leading_sizes) :])
    torch._dynamo.mark_dynamic(example, list(range(len(leading_sizes))))
    return example


def _copy_if_strided(tensor: Tensor) -> Tensor:
    """Return `tensor` detached and with the default strides, even on axes of size 1, which the graph's guards check."""
    return tensor.contiguous().view(-1).view(tensor.shape).detach()


class CompiledFormula:
    """A formula that is compiled at its first call. If that fails, it runs eagerly and sets `has_failed`."""

    def __init__(self, formula: Formula) -> None:
        self.formula = formula
        self.has_failed = False
        self._graphs: dict[tuple[Callable[..., Any], int], Callable[..., Any]] = {}

    def __call__(self, heads: Tensor, tails: Tensor, *parts: Tensor) -> Tensor:
        """Return the differentiable scores [g, a, b] of `heads` [g, a, d], `tails` [g, b, d] and `parts` [g, ...]."""
        return _RecomputingFunction.apply(self, heads, tails, *parts)

    def compute_scores(self, *inputs: Tensor) -> Tensor:
        return self._run_graph(_score_all_pairs, _score_all_pairs, inputs, _list_example_sizes(len(inputs)))

    def compute_gradients(self, grad_scores: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        sizes = [(EXAMPLE_GROUPS, EXAMPLE_HEADS, EXAMPLE_TAILS), *_list_example_sizes(len(inputs))]
        return self._run_graph(_compute_gradients, _compute_gradients_eagerly, (grad_scores, *inputs), sizes)

    def _run_graph(
        self,
        function: Callable[..., Any],
        fallback: Callable[..., Any],
        tensors: Sequence[Tensor],
        example_sizes: list[tuple[int, ...]],
    ) -> Any:
        if self.has_failed:
            return fallback(self.formula, *tensors)
        key = function, torch.get_num_threads()
        try:
            with (
                # An axis of size 1 gets no graph of its own.
                shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
                torch._dynamo.config.patch(recompile_limit=MAX_GRAPH_COUNT),
            ):
                if key not in self._graphs:
                    self._graphs[key] = self._compile_graph(function, list(map(_make_example, tensors, example_sizes)))
                return self._graphs[key](self.formula, *map(_copy_if_strided, tensors))
        except Exception as error:  # an untraceable formula and a missing C++ compiler raise unrelated types
            result = fallback(self.formula, *tensors)  # raises if the error is the formula's own
            self.has_failed = True
            reason = str(error).strip().partition("\n")[0]
            log.warning("torch.compile failed, so the formula runs uncompiled, which is slower: %s", reason)
            return result

    def _compile_graph(self, function: Callable[..., Any], examples: list[Tensor]) -> Callable[..., Any]:
        if not self._graphs:
            log.info("Compiling the score's formula with torch.compile. PyTorch caches the result.")
        graph = torch.compile(function, fullgraph=True, dynamic=False, options=INDUCTOR_OPTIONS)
        graph(self.formula, *examples)
        return graph


class _RecomputingFunction(torch.autograd.Function):
    """Saves only its inputs. The backward graph recomputes the [g, a, b, d] intermediates that it needs."""

    @staticmethod
    def forward(context: Any, compiled: CompiledFormula, *inputs: Tensor) -> Tensor:
        context.compiled = compiled
        context.save_for_backward(*inputs)
        return compiled.compute_scores(*inputs)

    @staticmethod
    def backward(context: Any, grad_scores: Tensor) -> tuple[Tensor | None, ...]:
        return None, *context.compiled.compute_gradients(grad_scores, *context.saved_tensors)
