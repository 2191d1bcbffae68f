"""An infinite shuffled stream of groups of training triples, with random access and no stored permutation."""

import math

import numpy as np
import torch
from torch import Tensor

from wikikg_scale.graph.triples import Triples
from wikikg_scale.kernels.hashing import derive_stream_key
from wikikg_scale.kernels.interface import Kernels

FRACTION_DENOMINATOR = 2**24
"""The fixed-point precision of the oversampled fraction. Integer arithmetic gives the same stream on every device."""


def count_groups_per_epoch(triples: Triples, group_size: int) -> int:
    """Count the groups in one pass over `triples`, which are sorted by relation. A group has a single relation."""
    relation_sizes = np.diff(triples.compute_relation_offsets(int(triples.relation[-1]) + 1))
    return int((-(-relation_sizes // group_size)).sum())


class EpochStream:
    """Each epoch reshuffles every relation's triples into groups of balanced size, and then shuffles the groups.

    `triples` must be sorted by relation.
    """

    def __init__(
        self, triples: Triples, num_relations: int, group_size: int, seed: int, kernels: Kernels, device: torch.device
    ) -> None:
        starts = triples.compute_relation_offsets(num_relations)
        self.triple_starts = torch.from_numpy(starts).to(device)
        self.triple_counts = self.triple_starts.diff()
        self.group_counts = (self.triple_counts + group_size - 1) // group_size
        self.group_ends = self.group_counts.cumsum(0)
        self.groups_per_epoch = int(self.group_ends[-1])
        self.member_indices = torch.arange(group_size, device=device)
        self.seed, self.kernels = seed, kernels

    def get_groups(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the groups at `position` [n] in the stream.

        Returns:
            Their relations [n], and the indices of their training triples [n, group_size], padded with -1.
        """
        epoch = position // self.groups_per_epoch
        key = self.kernels.hash_counters(derive_stream_key(self.seed, "groups"), epoch)
        group = self.kernels.permute_indices(
            key, position - epoch * self.groups_per_epoch, torch.full_like(position, self.groups_per_epoch)
        )
        relation = torch.searchsorted(self.group_ends, group, right=True)
        group_count, triple_count = self.group_counts[relation, None], self.triple_counts[relation, None]
        # A relation's shuffled triples are assigned to its groups round-robin, so their sizes differ by at most 1.
        offset = self.group_ends[relation, None] - 1 - group[:, None] + self.member_indices * group_count
        key = self.kernels.hash_counters(
            derive_stream_key(self.seed, "triples"), epoch * len(self.group_ends) + relation
        )
        keys, sizes = (x.expand_as(offset).contiguous() for x in (key[:, None], triple_count))
        index = (
            self.kernels.permute_indices(keys, offset.minimum(triple_count - 1), sizes)
            + self.triple_starts[relation, None]
        )
        return relation, index.where(offset < triple_count, -1)


class OversampledStream:
    """Takes an evenly spaced `fraction` of its groups from the triples `train[indices]`, and the rest from `stream`.

    From `end_position` on, every group is from `stream`.
    """

    def __init__(
        self, stream: EpochStream, train: Triples, indices: np.ndarray, fraction: float, end_position: int
    ) -> None:
        device = stream.triple_starts.device
        num_relations, group_size = len(stream.triple_counts), len(stream.member_indices)
        self.stream = stream
        self.subset_stream = EpochStream(
            train.take(indices), num_relations, group_size, stream.seed, stream.kernels, device
        )
        self.indices = torch.tensor(indices, device=device)
        self.end_position = end_position
        self.numerator = math.ceil(fraction * FRACTION_DENOMINATOR)

    def get_groups(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the groups at `position` [n], as `EpochStream.get_groups` does."""
        subset_position = position.clamp(max=self.end_position) * self.numerator // FRACTION_DENOMINATOR
        is_subset = (position + 1).clamp(
            max=self.end_position
        ) * self.numerator // FRACTION_DENOMINATOR > subset_position
        relation, index = self.stream.get_groups(position - subset_position)
        subset_relation, subset_index = self.subset_stream.get_groups(subset_position)
        subset_index = self.indices[subset_index].where(subset_index >= 0, -1)
        return subset_relation.where(is_subset, relation), subset_index.where(is_subset[:, None], index)
