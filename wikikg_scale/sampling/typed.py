"""Typed negatives: importance sampling from the entities that are targets of the query's relation in training.

Few uniform negatives have the entity type that a relation expects, yet those few produce nearly all the gradient.
Oversampling them, with importance weights, estimates the same softmax with much lower variance.
"""

import torch
from torch import Tensor

from wikikg_scale.graph.filter_index import load_relation_targets
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.kernels.hashing import derive_stream_key
from wikikg_scale.kernels.interface import Kernels, Spans
from wikikg_scale.kernels.memory import to_read_only_tensor
from wikikg_scale.sampling.config import ResolvedSamplingConfig


class TypedNegativeSampler:
    """Replaces the fraction `sampling.typed` of each group's uniform negatives with targets of its relation."""

    def __init__(
        self, graph: Graph, config: ResolvedSamplingConfig, seed: int, kernels: Kernels, device: torch.device
    ) -> None:
        self.key = derive_stream_key(seed, "typed")
        self.kernels = kernels
        self.target_offsets, self.targets = (to_read_only_tensor(x, device) for x in load_relation_targets(graph))
        self.columns = torch.arange(config.typed_negative_count, device=device)
        self.target_counts = self.target_offsets.diff()
        # An importance weight is an entity's probability under uniform sampling, divided by its actual probability.
        typed_fraction = self.target_counts.clamp(max=config.typed_negative_count).double() / config.negatives
        self.non_target_log_weight = -(1 - typed_fraction).log()
        self.target_log_weight = -(
            1 - typed_fraction + typed_fraction * graph.num_entities / self.target_counts.clamp(min=1)
        ).log()

    def replace_negatives(self, group_id: Tensor, directed_relation: Tensor, negatives: Tensor) -> Tensor:
        """Overwrite the leading columns of the uniform `negatives` [G, N] with typed ones.

        Args:
            group_id: [G], each group's position in the stream of groups, which seeds its sample.
            directed_relation: [G].
            negatives: [G, N], modified in place.

        Returns:
            The log importance weights [G, N] of all the negatives.
        """
        begin, target_count = self.target_offsets[directed_relation, None], self.target_counts[directed_relation, None]
        typed = negatives[:, : len(self.columns)]
        size = target_count.clamp(min=1)  # the relation of a padding group may have no triples
        arguments = self.kernels.hash_counters(self.key, group_id)[:, None], self.columns % size, size
        offsets = self.kernels.permute_indices(*(x.expand_as(typed).contiguous() for x in arguments))
        typed.copy_(self.targets.take(begin + offsets).where(self.columns < target_count, typed))
        target_mask = torch.zeros(len(negatives), 1, negatives.shape[1], device=negatives.device)  # -inf at targets
        self.kernels.mask_known_targets(
            target_mask, negatives.contiguous(), Spans(self.targets, begin, begin + target_count)
        )
        return self.target_log_weight[directed_relation, None].where(
            target_mask[:, 0] < 0, self.non_target_log_weight[directed_relation, None]
        )
