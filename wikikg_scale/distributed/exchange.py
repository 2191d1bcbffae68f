"""All-to-all exchange of embedding rows and their gradients between ranks.

A rank reads the rows of its own shard in place. Remote rows arrive in a receive buffer that follows the shard in
memory and has the same capacity for each peer. A route depends only on the ids, so the routes of many steps are
computed in one exchange. A slot is one position in a step's list of ids.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

from wikikg_scale.distributed.sharding import Sharding
from wikikg_scale.distributed.world import World

SortFunction = Callable[[Tensor], tuple[Tensor, Tensor]]
"""A stable sort along the last axis. Returns the sorted values and their original indices."""


class Route(NamedTuple):
    """Indices for exchanging the rows of S slots in each of several steps. -1 is padding."""

    slot_rows: Tensor  # [steps, S]: each slot's index in the local shard followed by the receive buffer
    send_rows: Tensor  # [steps, buffer size]: the local rows that the peers request
    buffer_indices: Tensor  # [steps, S]: the receive buffer indices that the slots read, sorted
    buffer_slots: Tensor  # [steps, S]: the slot that reads each of `buffer_indices`


def count_peers(world: World) -> int:
    """Count the other ranks. A single rank has a process group only to test the collectives, and is its own peer."""
    return max(world.size - 1, 1)


def exchange_with_peers(world: World, outgoing: Tensor, incoming: Tensor) -> None:
    """Send an equal split of `outgoing` to each peer, and receive theirs into `incoming`. All ranks must call it."""
    split_sizes = [len(outgoing) // count_peers(world)] * world.size
    if world.size > 1:
        split_sizes[world.rank] = 0
    dist.all_to_all_single(incoming, outgoing, split_sizes, split_sizes, group=world.group)


def compute_routes(
    world: World, sharding: Sharding, ids: Tensor, sort: SortFunction, get_capacity: Callable[[int], int] = int
) -> Route:
    """Compute the routes of several steps. All ranks must call it. It synchronises with the device once.

    Args:
        ids: [steps, S] global row ids, padded with -1.
        get_capacity: Returns the receive buffer's capacity per peer, given the maximum number of distinct rows that
            any rank requests from one peer in one step.
    """
    row = ids // world.size
    owner = ids - row * world.size
    is_local = (owner == world.rank) & (world.size > 1)
    peer = owner - (owner > world.rank).long()
    keys, slots = sort((peer * sharding.max_shard_size + row).masked_fill_(is_local | (ids < 0), -1))

    distinct_cumsum = (keys != pad(keys, (1, 0), value=-1)[:, :-1]).cumsum(1)
    first_keys = sharding.max_shard_size * torch.arange(count_peers(world) + 1, device=ids.device)
    peer_starts = torch.searchsorted(keys, first_keys.repeat(len(ids), 1))
    peer_offsets = pad(distinct_cumsum, (1, 0)).gather(1, peer_starts)
    max_distinct = peer_offsets.diff(dim=1).max()
    dist.all_reduce(max_distinct, dist.ReduceOp.MAX, group=world.group)
    capacity = get_capacity(max(int(max_distinct), 1))

    peer = peer.gather(1, slots).masked_fill_(keys < 0, 0)
    buffer_indices = (peer * capacity + distinct_cumsum - 1 - peer_offsets.gather(1, peer)).masked_fill_(keys < 0, -1)
    remote_rows = len(sharding.get_shard_ids(world.rank)) + torch.empty_like(buffer_indices).scatter_(
        1, slots, buffer_indices
    )
    slot_rows = row.where(is_local | (ids < 0), remote_rows)
    return Route(
        slot_rows, _exchange_requests(world, buffer_indices, row.gather(1, slots), capacity), buffer_indices, slots
    )


def _exchange_requests(world: World, buffer_indices: Tensor, rows: Tensor, capacity: int) -> Tensor:
    """Request the peers' `rows` for `buffer_indices`, both [steps, S]. Return the local rows that the peers request."""
    peer_count = count_peers(world)
    requests = rows.new_full((len(rows), 1 + peer_count * capacity), -1)
    requests = requests.scatter_(1, buffer_indices + 1, rows)[:, 1:]  # column 0 absorbs the padding
    outgoing = requests.unflatten(1, (peer_count, capacity)).transpose(0, 1).contiguous()
    incoming = torch.empty_like(outgoing)
    exchange_with_peers(world, outgoing, incoming)
    return incoming.transpose(0, 1).flatten(1).contiguous()


def fetch_rows(world: World, sharding: Sharding, shard: Tensor, ids: Tensor, sort: SortFunction) -> Tensor:
    """Copy the rows `ids` of a sharded table into a [len(ids), d] tensor. All ranks must call it.

    Args:
        shard: [local rows, d], this rank's part of the table.
    """
    if not world.has_process_group:
        return shard.index_select(0, ids)
    route = compute_routes(world, sharding, ids[None], sort)
    slot_rows, send_rows = route.slot_rows[0], route.send_rows[0]
    outgoing = shard.new_zeros(len(send_rows), shard.shape[1])
    outgoing[send_rows >= 0] = shard[send_rows[send_rows >= 0]]
    incoming = torch.empty_like(outgoing)
    exchange_with_peers(world, outgoing, incoming)
    is_local = slot_rows < len(shard)
    rows = incoming.index_select(0, (slot_rows - len(shard)).clamp(min=0))
    rows[is_local] = shard[slot_rows[is_local]]
    return rows
