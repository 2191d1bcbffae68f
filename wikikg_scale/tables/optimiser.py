"""The optimiser that updates a table's rows from sparse gradients."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from wikikg_scale.kernels.interface import Kernels, OptimiserParams, RowState, SortedSlots


@dataclass(frozen=True)
class RowOptimiser:
    """Catch-up Adam if `momentum` is true. Otherwise the row-wise optimiser: no momentum, one second moment a row.

    Catch-up Adam follows dense Adam lazily. Before a row is read, it applies the zero-gradient steps that the row has
    missed since its last update.

    `row_gains` [rows], if given, multiplies each row's learning rate.
    """

    kernels: Kernels
    params: OptimiserParams
    use_momentum: bool
    row_gains: Tensor | None = None

    def scale_learning_rate(self, factor: float) -> "RowOptimiser":
        """Return a copy whose learning rate is multiplied by `factor`. It shares the schedule and the step counter."""
        return replace(self, params=self.params._replace(learning_rate_scale=self.params.learning_rate_scale * factor))

    def replace_weight_decay(self, weight_decay: float) -> "RowOptimiser":
        """Return a copy with another weight decay. It shares the schedule and the step counter."""
        return replace(self, params=self.params._replace(weight_decay=weight_decay))

    def select_rows(self, rows: slice | Tensor) -> "RowOptimiser":
        """Return the optimiser for a state that holds only these `rows`."""
        return self if self.row_gains is None else replace(self, row_gains=self.row_gains[rows])

    def get_moment_dims(self, embedding_dim: int) -> tuple[int, int]:
        """Return the number of columns of the first moment and of the second moment."""
        return (embedding_dim, embedding_dim) if self.use_momentum else (0, 1)

    def catch_up(self, state: RowState, order: SortedSlots) -> None:
        """Apply the missed steps to the weights of the rows in `order`. Call `update` next, or pass a copy of them."""
        if self.use_momentum:
            self._run_kernel(self.kernels.apply_adam_catch_up, state, order)

    def update(self, state: RowState, order: SortedSlots, grad_slots: Tensor) -> None:
        """Sum `grad_slots` [S, d] by row, and take one optimiser step on the rows in `order`."""
        kernel = self.kernels.apply_adam_update if self.use_momentum else self.kernels.apply_row_wise_update
        self._run_kernel(kernel, state, order, grad_slots)

    def _run_kernel(self, kernel: Callable[..., None], state: RowState, order: SortedSlots, *gradient: Tensor) -> None:
        """Call an optimiser kernel, and multiply the change that it makes to each row by the row's gain."""
        if self.row_gains is None:
            kernel(state, order, *gradient, self.params)
            return
        rows = order.rows.clamp(min=0)  # a duplicated row is written several times, with the same value
        if rows.device.type == "cpu":  # a CUDA graph needs fixed shapes
            rows = rows[self.row_gains[rows] != 1].unique_consecutive()
        before = state.weights.index_select(0, rows)
        kernel(state, order, *gradient, self.params)
        after = state.weights.index_select(0, rows)
        state.weights.index_copy_(0, rows, after.addcmul_(before.sub_(after), 1 - self.row_gains[rows, None]))


def make_identity_order(row_count: int, device: torch.device) -> SortedSlots:
    """Make the order of a dense gradient, in which slot i is the only slot of row i."""
    rows = torch.arange(row_count, device=device)
    return SortedSlots(rows, rows)


def create_adam_state(weights: Tensor) -> RowState:
    """Create zero moments for a small tensor. The state's weights are a [rows, last dimension] view of `weights`."""
    rows = weights.view(-1, weights.shape[-1])
    last_update_step = torch.zeros(len(rows), dtype=torch.int32, device=rows.device)
    return RowState(rows, torch.zeros_like(rows), torch.zeros_like(rows), last_update_step)
