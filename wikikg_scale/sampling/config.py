"""The settings of batch and negative sampling."""

from dataclasses import dataclass, field
from typing import Literal

from wikikg_scale.errors import require


@dataclass(frozen=True)
class SamplingConfig:
    """Batch and negative sampling.

    Args:
        batch: The global batch size: the maximum number of triples in a step over all ranks, rounded down to whole
            groups. The default depends on the graph.
        shared_by: What shares a set of negatives: each group, or the whole batch. A batch mixes relations, has no
            padding and is scored by matrix products, which needs a dot-product score: distmult, complex or quate.
            By default group.
        group: The maximum number of triples of one relation that share negatives. With 1, each triple has its own.
        negatives: The number of negatives for each group, sampled uniformly from all entities. If the batch shares
            them, they are distinct, and any value from the number of entities up selects all entities (1-vs-all).
        negative_classes: Partition the entities by id modulo this number, and sample each group's negatives from one
            partition. If the world size divides it, the negatives are stored on the group's rank. By default 192 on a
            large graph without a pool, and otherwise 1.
        pool: The number of negatives sampled for each partition in a step, which the groups then share round-robin,
            so that an encoder computes fewer embeddings. It is raised to the number that one group needs. With 0,
            each group samples independently.
        typed: The fraction of negatives sampled without replacement from the entities that are targets of the
            group's relation and side in training, as far as there are enough. Importance weights remove the bias
            from the loss, so the effect is that of many more uniform negatives. If the batch shares its
            negatives, this fraction is sampled in proportion to the entities' degrees.
        sides: How head and tail prediction are combined: each group samples one side (mixed), steps alternate
            between the sides (alternate), or each group is scored on both sides (both).
        head_share: The fraction of groups, steps or loss weight for head prediction: 0 predicts only tails, and 1
            only heads.
        filter_known: Filter out negatives that form a training triple. The query's own target is always filtered.
        in_batch: Add the targets of the group's other triples as negatives.
        anchors_as_negatives: Add the group's query entities as negatives, including each query's own.
        frequency_weights: Weight each triple's loss by 1 / sqrt(count(h, r) + count(r, t) + 8).
    """

    batch: int | None = None
    group: int = 32
    negatives: int = 256
    sides: Literal["mixed", "alternate", "both"] = "both"
    head_share: float = 0.5
    filter_known: bool = True
    in_batch: bool = False
    anchors_as_negatives: bool = False
    frequency_weights: bool = True
    typed: float = 0.0
    negative_classes: int | None = None
    pool: int = 0
    shared_by: Literal["group", "batch"] | None = None

    def __post_init__(self) -> None:
        for key in ("group", "negatives", "batch", "negative_classes"):
            value = getattr(self, key)
            require(value is None or value >= 1, f"sampling.{key} must be at least 1, got {value}.")
        require(self.pool >= 0, f"sampling.pool must be at least 0, got {self.pool}.")
        require(0 <= self.typed < 1, f"sampling.typed must be a fraction in [0, 1), got {self.typed}.")
        require(0 <= self.head_share <= 1, f"sampling.head_share must be in [0, 1], got {self.head_share}.")


@dataclass(frozen=True, kw_only=True)
class ResolvedSamplingConfig(SamplingConfig):
    """A `SamplingConfig` with every default resolved. All counts are for one step, over all ranks."""

    batch: int = field()
    negative_classes: int = field()
    shared_by: Literal["group", "batch"] = field()

    @property
    def group_count(self) -> int:
        """The number of groups of triples."""
        return self.batch // self.group

    @property
    def side_count(self) -> int:
        """The number of sides on which each group of triples is scored."""
        return 2 if self.sides == "both" else 1

    @property
    def query_group_count(self) -> int:
        """The number of groups of queries: one for each group of triples and scored side."""
        return self.group_count * self.side_count

    @property
    def slot_count(self) -> int:
        """The number of entity ids, with repeats: query entities, targets and negatives."""
        return self.count_local_slots(1)

    def count_local_slots(self, world_size: int) -> int:
        """Count the entity ids in one rank's part of a batch. Every rank has all the negatives that a batch shares."""
        group_count = -(-self.query_group_count // world_size)
        negative_set_count = 1 if self.shared_by == "batch" else group_count
        return group_count * 2 * self.group + negative_set_count * self.candidate_count

    @property
    def negative_sample_count(self) -> int:
        """The number of independently sampled negatives. Groups that share a pool reuse them."""
        if self.shared_by == "batch":
            return self.negatives
        unpooled = self.query_group_count * self.candidate_count
        return min(max(self.pool, self.candidate_count) * self.negative_classes, unpooled) if self.pool else unpooled

    @property
    def typed_negative_count(self) -> int:
        """The maximum number of typed negatives of each group."""
        return int(self.typed * self.negatives)

    @property
    def candidate_count(self) -> int:
        """The number of negatives of each group, including the in-batch ones."""
        return self.negatives + self.group * (self.in_batch + self.anchors_as_negatives)
