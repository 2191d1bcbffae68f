"""A trainable table that is replicated on every rank and updated by dense Adam, such as the relation table."""

from typing import NamedTuple

import torch
from torch import Tensor

from wikikg_scale.distributed.world import World
from wikikg_scale.kernels.interface import SortedSlots
from wikikg_scale.tables.optimiser import RowOptimiser, create_adam_state


class ReplicatedPlan(NamedTuple):
    """The indices for one step's update. For a block of steps, every tensor has an extra leading axis.

    Only the gradients of entries that occur in the global batch are all-reduced, in a small packed buffer.
    """

    order: SortedSlots  # this rank's gradient rows, sorted by their row in the packed buffer
    packed_row: Tensor  # each table row's row in the packed buffer; unused entries map to the last, which stays 0


class ReplicatedTable:
    """Holds `weights` [entries, rows, columns]. A global batch uses at most `max_used_entries` distinct entries."""

    def __init__(self, weights: Tensor, max_used_entries: int, world: World, optimiser: RowOptimiser) -> None:
        self.weights = weights
        self.world = world
        self.optimiser = optimiser
        self.state = create_adam_state(weights)
        self._packed_row_count = min(max_used_entries, len(weights)) * weights.shape[1] + 1
        self._all_rows = torch.arange(len(self.state.weights), device=weights.device)

    def plan_steps(self, local_entries: Tensor, global_entries: Tensor) -> ReplicatedPlan:
        """Plan a block of steps, from the entries used by this rank [steps, n] and by all ranks [steps, m]."""
        entry_count, row_count, _ = self.weights.shape
        device = local_entries.device
        is_used = torch.zeros(len(local_entries), entry_count, dtype=torch.bool, device=device)
        is_used.scatter_(1, global_entries, True)
        packed_entry = is_used.cumsum(1) - 1
        packed_row = packed_entry[..., None] * row_count + torch.arange(row_count, device=device)
        packed_row = packed_row.where(is_used[..., None], -1)
        local_rows = packed_row.gather(1, local_entries[..., None].expand(-1, -1, row_count))
        order = self.optimiser.kernels.sort_indices(local_rows.flatten(1))
        return ReplicatedPlan(order, packed_row.flatten(1) % self._packed_row_count)

    def update(self, plan: ReplicatedPlan, gradient: Tensor) -> None:
        """Take one Adam step on every row. `gradient` [n, rows, columns] is that of this rank's `local_entries`."""
        packed = self.optimiser.kernels.sum_rows(self._packed_row_count, plan.order, gradient.flatten(0, 1))
        self.optimiser.update(
            self.state, SortedSlots(self._all_rows, plan.packed_row), self.world.all_reduce_sum(packed)
        )
