"""Types for estimating a rank's memory use."""

from typing import NamedTuple


class MemoryItem(NamedTuple):
    """One line of the memory estimate."""

    name: str
    size_bytes: int
    is_required: bool = True  # False for an upper bound, and for mapped files that the OS can page out


class StepSizes(NamedTuple):
    """The dimensions of a training step that determine an encoder's memory use."""

    world_size: int
    on_gpu: bool
    slot_count: int  # the entity ids in one rank's part of a batch
    embedding_dim: int
    row_bytes: int
    triple_count: int  # the triples whose heads and tails are among those ids
    negative_count: int  # the sampled negatives among those ids

    def get_shard_size(self, row_count: int) -> int:
        """Return the size of the largest shard when `row_count` rows are divided among the ranks."""
        return -(-row_count // self.world_size)

    @property
    def dense_copy_count(self) -> int:
        """Copies of a dense parameter: its value, its gradient and two moments. DDP stores a second gradient."""
        return 4 if self.world_size == 1 else 5
