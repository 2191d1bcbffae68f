"""Sample the one set of negatives that a whole batch shares under `sampling.shared_by=batch`."""

import torch
from torch import Tensor

from wikikg_scale.kernels.hashing import derive_stream_key
from wikikg_scale.kernels.interface import Kernels
from wikikg_scale.sampling.config import ResolvedSamplingConfig


class SharedNegativeSampler:
    """Samples uniformly without replacement, so that `sampling.negatives=num_entities` gives every entity once.

    The fraction `sampling.typed` is sampled from the training triples' `head` and `tail` instead: the targets of the
    relations in a mixed batch, each in proportion to its degree.
    """

    def __init__(
        self, config: ResolvedSamplingConfig, num_entities: int, head: Tensor, tail: Tensor, seed: int, kernels: Kernels
    ) -> None:
        self.num_entities = num_entities
        self.head, self.tail = head, tail
        self.seed, self.kernels = seed, kernels
        self.typed_count = config.typed_negative_count
        self.uniform_columns = torch.arange(config.negatives - self.typed_count, device=head.device)
        # An importance weight is an entity's probability under uniform sampling, divided by its actual probability.
        degree = (head.bincount(minlength=num_entities) + tail.bincount(minlength=num_entities)).double()
        typed_fraction = self.typed_count / config.negatives
        self.log_weight = -torch.log(1 - typed_fraction + degree * (typed_fraction * num_entities / (2 * len(head))))

    def sample_negatives(self, step_index: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the ids and the log importance weights, [steps, 1, C] each, for `step_index` [steps, 1]."""
        key = self.kernels.hash_counters(derive_stream_key(self.seed, "shared negatives"), step_index)
        keys, positions = (x.contiguous() for x in torch.broadcast_tensors(key, self.uniform_columns))
        negatives = self.kernels.permute_indices(keys, positions, torch.full_like(positions, self.num_entities))
        if self.typed_count:
            counter = step_index * self.typed_count + torch.arange(self.typed_count, device=step_index.device)
            bits = self.kernels.hash_counters(derive_stream_key(self.seed, "shared typed negatives"), counter)
            triple_indices = (bits >> 1) % len(self.head)
            typed = self.head.take(triple_indices).where(bits & 1 == 1, self.tail.take(triple_indices))
            negatives = torch.cat([negatives, typed.long()], 1)
        return negatives[:, None], self.log_weight.take(negatives).to(dtype)[:, None]
