"""Sample training batches: triples, predicted sides, negatives and loss weights.

Shapes: a rank has G groups in each step, and each group has Q queries and C negatives. A slot is one position in
`Batch.ids`, so an entity that occurs twice in a batch has two slots. If the batch shares its negatives, Q is 1, and
the negatives' ids and weights have one row instead of G.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from wikikg_scale.distributed.sharding import ids_of
from wikikg_scale.distributed.world import World
from wikikg_scale.graph.filter_index import load_filter_index, load_frequency_weights
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Side, get_directed_relation
from wikikg_scale.kernels.hashing import derive_stream_key
from wikikg_scale.kernels.interface import Kernels, Spans
from wikikg_scale.kernels.memory import to_read_only_tensor
from wikikg_scale.sampling.config import ResolvedSamplingConfig
from wikikg_scale.sampling.epochs import EpochStream, OversampledStream
from wikikg_scale.sampling.shared import SharedNegativeSampler
from wikikg_scale.sampling.typed import TypedNegativeSampler

FRACTION_BITS = 20
"""The fixed-point precision of `sampling.head_share`."""


class Batch(NamedTuple):
    """One rank's groups in one step. Shapes are the same in every step, and ids are padded with -1.

    For a block of steps, every tensor has an extra leading axis.
    """

    relation: Tensor  # [G]
    side: Tensor  # [G]: the predicted side
    ids: Tensor  # [2GQ + GC]: query entities, then targets, then negatives
    weight: Tensor  # [G, Q]: each query's loss weight; sums to 1 over all ranks
    negative_log_weight: Tensor  # [G, C]: the log of each negative's importance weight
    target_ids: Tensor  # [GQ] int32: the ids to filter if `sampling.filter_known` is off
    filter_begin: Tensor  # [G, Q]: the start of each query's range in the array of ids to filter
    filter_end: Tensor  # [G, Q]: the end of that range
    triple_count: Tensor  # []: the number of triples over all ranks, without padding
    triple_indices: Tensor  # the indices of those triples in the training split, with padding
    global_relations: Tensor  # the relation of each group of every rank

    def split_slots(self, slot_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split `slot_values` [slots, ...] into views for query entities [G, Q], targets [G, Q], negatives [G, C]."""
        shapes = self.weight.shape, self.weight.shape, self.negative_log_weight.shape
        parts = slot_values.split([shape.numel() for shape in shapes])
        query_entities, targets, negatives = (x.unflatten(0, shape) for x, shape in zip(parts, shapes, strict=True))
        return query_entities, targets, negatives


class Sampler:
    """Samples this rank's part of any step's batch. The global batch does not depend on the world size."""

    def __init__(
        self,
        graph: Graph,
        config: ResolvedSamplingConfig,
        seed: int,
        kernels: Kernels,
        world: World,
        dtype: torch.dtype,
    ) -> None:
        self.config = config
        self.seed = seed
        self.kernels = kernels
        self.world = world
        self.dtype = dtype
        self.num_entities = graph.num_entities
        self.local_group_count = -(-config.query_group_count // world.size)
        device = world.device
        train = graph.triples("train")
        self.epochs: EpochStream | OversampledStream = EpochStream(
            train, graph.num_relations, config.group, seed, kernels, device
        )
        self.head, self.tail = to_read_only_tensor(train.head, device), to_read_only_tensor(train.tail, device)
        self.triple_weights = (
            to_read_only_tensor(load_frequency_weights(graph), device) if config.frequency_weights else None
        )
        self.known_targets = (
            to_read_only_tensor(load_filter_index(graph, ("train",)).targets, device) if config.filter_known else None
        )
        self.filter_ranges = to_read_only_tensor(_load_filter_ranges(graph), device) if config.filter_known else None
        self.shared_sampler: SharedNegativeSampler | None = None
        self.typed_sampler: TypedNegativeSampler | None = None
        if config.shared_by == "batch":
            self.shared_sampler = SharedNegativeSampler(config, graph.num_entities, self.head, self.tail, seed, kernels)
        elif config.typed_negative_count:
            self.typed_sampler = TypedNegativeSampler(graph, config, seed, kernels, device)

    def sample_batches(self, steps: range) -> Batch:
        """Sample this rank's part of the batches of `steps`, stacked on a leading axis. Steps are numbered from 1."""
        config = self.config
        # Every rank samples the triples of the global batch, to normalise the loss weights without communication.
        step_index = ids_of(steps, self.world.device)[:, None] - 1
        group_id = step_index * config.query_group_count + torch.arange(
            config.query_group_count, device=step_index.device
        )
        global_relations, triple_indices = self.epochs.get_groups(group_id.flatten() // config.side_count)
        global_relations = global_relations.view_as(group_id)
        triple_indices = triple_indices.view(*group_id.shape, -1)
        side = self._sample_sides(step_index, group_id)
        weight = self._compute_loss_weights(triple_indices, side)
        triple_count = (triple_indices >= 0).sum((1, 2)) // config.side_count

        # Group g samples negatives from partition `g + shift`, and goes to the rank that stores that partition's rows.
        shift = (
            self.kernels.hash_counters(derive_stream_key(self.seed, "classes"), step_index) % config.negative_classes
        )
        first_group = (self.world.rank - shift) % self.world.size
        local_groups = first_group + self.world.size * torch.arange(self.local_group_count, device=step_index.device)
        group_id, relation, side, weight = (
            _gather_groups(x, local_groups, 0) for x in (group_id, global_relations, side, weight)
        )
        local_triples = _gather_groups(triple_indices, local_groups, -1)
        query_entity, target = self._get_query_entities_and_targets(side, local_triples)
        if self.shared_sampler:
            negatives, log_weight = self.shared_sampler.sample_negatives(step_index, self.dtype)
        else:
            negatives, log_weight = self._sample_negatives(
                group_id, (local_groups + shift) % config.negative_classes, get_directed_relation(relation, side)
            )
            self._insert_in_batch_negatives(query_entity, target, negatives)
        ids = torch.cat([x.flatten(1) for x in (query_entity, target, negatives)], 1)
        filter_ranges = self._get_filter_ranges(side, local_triples)
        target_ids = target.flatten(1).int()
        return Batch(
            relation, side, ids, weight, log_weight, target_ids, *filter_ranges,
            triple_count, triple_indices.flatten(1), global_relations,
        )  # fmt: skip

    def get_filtered_ids(self, batch: Batch) -> Spans:
        """Return, for each query of one step's `batch`, the entity ids that must not count as its negatives."""
        values = batch.target_ids if self.known_targets is None else self.known_targets
        return Spans(values, batch.filter_begin, batch.filter_end)

    def _sample_sides(self, step_index: Tensor, group_id: Tensor) -> Tensor:
        head_fraction = round(self.config.head_share * 2**FRACTION_BITS)
        if self.config.sides == "both":
            return group_id & 1
        if self.config.sides == "alternate":  # a step predicts heads if it raises floor(steps * head_share)
            head_steps = (step_index + 1) * head_fraction >> FRACTION_BITS
            return (head_steps - (step_index * head_fraction >> FRACTION_BITS)).expand_as(group_id)
        return (
            self.kernels.hash_counters(derive_stream_key(self.seed, "sides"), group_id) >> (63 - FRACTION_BITS)
            < head_fraction
        ).long()

    def _compute_loss_weights(self, triple_indices: Tensor, side: Tensor) -> Tensor:
        weight = (triple_indices >= 0).to(self.dtype)
        if self.triple_weights is not None:
            weight *= self.triple_weights.take(triple_indices)
        if self.config.sides == "both":
            weight *= (1 - side + (2 * side - 1).to(self.dtype) * self.config.head_share)[..., None]
        return weight / weight.sum((1, 2), keepdim=True)

    def _sample_negatives(
        self, group_id: Tensor, partition: Tensor, directed_relations: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the negatives' ids and log importance weights, [steps, G, C] each, from arguments [steps, G].

        A group's uniform negatives are congruent to its `partition` modulo `sampling.negative_classes`.
        """
        config = self.config
        candidate_count, partition_count = config.candidate_count, config.negative_classes
        counter = group_id.reshape(-1, 1) * candidate_count + torch.arange(candidate_count, device=group_id.device)
        if config.pool:
            pool_size = max(config.pool, candidate_count)
            counter = group_id.reshape(-1, 1) // config.query_group_count * pool_size + counter % pool_size
        partition = partition.reshape(-1, 1)
        partition_size = (self.num_entities - partition + partition_count - 1) // partition_count
        negatives = self.kernels.hash_counters(derive_stream_key(self.seed, "negatives"), counter)
        negatives.remainder_(partition_size).mul_(partition_count).add_(partition)
        log_weight = torch.zeros_like(negatives, dtype=self.dtype)
        if self.typed_sampler:
            log_weight[:, -config.negatives :] = self.typed_sampler.replace_negatives(
                group_id.flatten(), directed_relations.flatten(), negatives[:, -config.negatives :]
            )
        return negatives.view(*group_id.shape, -1), log_weight.view(*group_id.shape, -1)

    def _get_query_entities_and_targets(self, side: Tensor, triple_indices: Tensor) -> tuple[Tensor, Tensor]:
        head, tail = (x.take(triple_indices).where(triple_indices >= 0, -1).long() for x in (self.head, self.tail))
        predicts_heads = side[..., None] == Side.HEAD
        return tail.where(predicts_heads, head), head.where(predicts_heads, tail)

    def _insert_in_batch_negatives(self, query_entity: Tensor, target: Tensor, negatives: Tensor) -> None:
        """Overwrite the leading columns of `negatives` with the in-batch negatives, and pad those of empty groups."""
        options = (target, self.config.in_batch), (query_entity, self.config.anchors_as_negatives)
        sources = [ids for ids, is_enabled in options if is_enabled]
        for ids, columns in zip(sources, negatives.split(self.config.group, -1), strict=False):
            columns.copy_(ids.where(ids >= 0, columns))
        negatives.masked_fill_(query_entity[..., :1] < 0, -1)

    def _get_filter_ranges(self, side: Tensor, triple_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return `Batch.filter_begin` and `Batch.filter_end`."""
        if self.filter_ranges is None:  # filter only each query's own entry of `Batch.target_ids`
            query_index = torch.arange(triple_indices[0].numel(), device=triple_indices.device)
            query_index = query_index.view_as(triple_indices[0]).expand_as(triple_indices)
            return query_index, query_index + 1
        offset = 4 * triple_indices + 2 * side[..., None]
        return self.filter_ranges.take(offset), self.filter_ranges.take(offset + 1)


def _gather_groups(values: Tensor, indices: Tensor, padding: int) -> Tensor:
    """Gather `indices` [steps, G] from `values` [steps, groups, ...]. An index past the last group gives `padding`."""
    indices = indices.view(*indices.shape, *[1] * (values.dim() - 2))
    clamped = indices.clamp(max=values.shape[1] - 1).expand(-1, -1, *values.shape[2:])
    return values.gather(1, clamped).masked_fill_(indices >= values.shape[1], padding)


def _load_filter_ranges(graph: Graph) -> np.ndarray:
    """Return int64 [training triples, 4]: the filter index's range of each triple's known tails, then known heads."""

    def build_ranges() -> dict[str, np.ndarray]:
        train = graph.triples("train")
        filter_index = load_filter_index(graph, ("train",))
        ranges = np.empty((train.size, 4), np.int64)
        for side in Side:
            bounds = filter_index.get_spans(
                get_directed_relation(train.relation, side), train.get_query_and_target(side)[0]
            )
            ranges[:, 2 * side], ranges[:, 2 * side + 1] = bounds
        return {"spans": ranges}

    return graph.load_derived_arrays("training-spans", build_ranges)["spans"]
