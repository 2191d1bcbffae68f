"""A trainable table whose rows, and their optimiser state, are sharded across the ranks.

A rank's storage holds its shard, followed by a receive buffer for the rows that it fetches from other ranks.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from wikikg_scale.distributed.exchange import compute_routes, exchange_with_peers
from wikikg_scale.distributed.sharding import Sharding
from wikikg_scale.kernels.interface import RowState, SortedSlots
from wikikg_scale.kernels.memory import allocate_zeros
from wikikg_scale.tables.context import BuildContext
from wikikg_scale.tables.optimiser import RowOptimiser, make_identity_order
from wikikg_scale.tables.vectors import RowBlock, StoredVectors, Vectors

RECEIVE_BUFFER_GROWTH = 1.05
"""On a GPU the receive buffer never shrinks, and is over-allocated by this factor: resizing recaptures a CUDA graph."""


class TablePlan(NamedTuple):
    """The indices for one step's lookup and update, for S slots and a receive buffer of B rows.

    For a block of steps, every tensor has an extra leading axis.
    """

    slot_rows: Tensor  # [S]: each slot's row in the tensor that `ShardedTable.fetch` returns
    update_order: SortedSlots  # [S + B]: the slots' gradients and the received gradients, sorted by local row
    send_rows: Tensor  # [B]: the local rows that are sent to other ranks; padding names an arbitrary row
    return_order: SortedSlots  # [S]: the slots, sorted by their row in the receive buffer; [0] in a single process

    @property
    def received_row_count(self) -> int:
        """B, the number of rows received. The slots' gradients must be followed by as many spare rows."""
        return self.send_rows.shape[-1]


class ShardedTable:
    """A [row_count, d] embedding table. `stream_name` names the random stream that initialises it."""

    def __init__(self, stream_name: str, row_count: int, context: BuildContext, optimiser: RowOptimiser) -> None:
        self.world = context.world
        self.kernels = context.kernels
        self.optimiser = optimiser
        self.sharding = Sharding(row_count, self.world.size)
        self.owned = self.sharding.get_shard_ids(self.world.rank)
        self._capacity = 0
        local_count = len(self.owned)
        device = self.world.device
        buffer_rows = 2 * min(context.slot_count, row_count) + 1 if self.world.has_process_group else 0
        self._storage = allocate_zeros((local_count + buffer_rows, context.width), context.dtype, device)
        context.fill_uniform(stream_name, self.owned, context.init_bound, self._storage[:local_count])
        exp_avg, exp_avg_sq = (
            allocate_zeros((local_count, dim), context.dtype, device)
            for dim in optimiser.get_moment_dims(context.width)
        )
        self.state = RowState(
            self._storage[:local_count], exp_avg, exp_avg_sq, allocate_zeros((local_count,), torch.int32, device)
        )

    def plan_steps(self, ids: Tensor) -> TablePlan:
        """Plan a block of steps from the row ids [steps, S] that they read. Collective: every rank must call it."""
        if not self.world.has_process_group:
            return TablePlan(ids, self.kernels.sort_indices(ids), ids[:, :0], SortedSlots(ids[:, :0], ids[:, :0]))
        route = compute_routes(self.world, self.sharding, ids, self.kernels.sort_indices, self._reserve_capacity)
        self._grow_receive_buffer(route.send_rows.shape[1])
        local_rows = route.slot_rows.masked_fill(route.slot_rows >= len(self.owned), -1)
        order = self.kernels.sort_indices(torch.cat([local_rows, route.send_rows], 1))
        return TablePlan(
            route.slot_rows, order, route.send_rows.clamp(min=0), SortedSlots(route.buffer_indices, route.buffer_slots)
        )

    def fetch(self, plan: TablePlan) -> Tensor:
        """Return a tensor in which `plan.slot_rows` index up-to-date rows. Call `update` next, with the same plan."""
        self.optimiser.catch_up(self.state, plan.update_order)
        rows = self._storage[: len(self.owned) + plan.received_row_count]
        if plan.received_row_count:
            exchange_with_peers(self.world, self._storage.index_select(0, plan.send_rows), rows[len(self.owned) :])
        return rows

    def update(self, plan: TablePlan, gradient: Tensor) -> None:
        """Sum the slots' gradients over all ranks, and take one optimiser step.

        `gradient` is [S + B, d]. Its last B rows are overwritten with the gradients received from other ranks.
        """
        if plan.received_row_count:
            outgoing = self.kernels.sum_rows(plan.received_row_count, plan.return_order, gradient)
            exchange_with_peers(self.world, outgoing, gradient[len(plan.slot_rows) :])
        self.optimiser.update(self.state, plan.update_order, gradient)

    def block_of(self, rows: Tensor) -> RowBlock:
        """Label `rows`, which has one row for each row of this rank's shard, with the shard's row ids."""
        return RowBlock(self.owned.start, rows, self.owned.step)

    def vectors(self) -> Vectors:
        """Return a read-only view of this rank's up-to-date rows."""
        block = self.block_of(self.state.weights)
        if self.optimiser.use_momentum:
            return _CaughtUpVectors(block, self.state, self.optimiser)
        return StoredVectors([block])

    def _reserve_capacity(self, required: int) -> int:
        if self.world.device.type == "cpu":
            return required
        if required > self._capacity:
            self._capacity = round(required * RECEIVE_BUFFER_GROWTH)
        return self._capacity

    def _grow_receive_buffer(self, buffer_rows: int) -> None:
        """Reallocate the storage if it is too small, which only the padding of very unbalanced requests causes."""
        local_count = len(self.owned)
        if local_count + buffer_rows > len(self._storage):
            shape = local_count + 2 * buffer_rows, self._storage.shape[1]
            storage = allocate_zeros(shape, self._storage.dtype, self.world.device)
            self.state = self.state._replace(weights=storage[:local_count].copy_(self.state.weights))
            self._storage = storage


@dataclass(frozen=True)
class _CaughtUpVectors:
    """The rows with catch-up Adam's missed steps applied. They are computed on copies, a chunk at a time."""

    stale_block: RowBlock
    state: RowState
    optimiser: RowOptimiser

    def _catch_up(self, rows: slice | Tensor) -> Tensor:
        state_copy = RowState(*(x[rows] for x in self.state))
        if isinstance(rows, slice):  # slicing returns a view
            state_copy = state_copy._replace(weights=state_copy.weights.clone())
        order = make_identity_order(len(state_copy.weights), state_copy.weights.device)
        self.optimiser.select_rows(rows).catch_up(state_copy, order)
        return state_copy.weights

    def iter_blocks(self) -> Iterator[RowBlock]:
        for chunk in self.stale_block.iter_chunks():
            start = self.stale_block.ids.index(chunk.first_row)
            yield chunk._replace(rows=self._catch_up(slice(start, start + len(chunk.rows))))

    def take(self, ids: Tensor) -> Tensor:
        indices = self.stale_block.find_indices(ids)
        local = (indices >= 0).nonzero()[:, 0]
        rows = self._catch_up(indices[local])
        return rows.new_zeros(len(ids), rows.shape[1]).index_copy_(0, local, rows)
