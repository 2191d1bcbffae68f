"""Convert the weights and the optimiser state to and from the arrays of a checkpoint."""

from collections.abc import Callable, Iterable, Iterator

from torch import Tensor

from wikikg_scale.checkpoint.reader import EMBEDDINGS_ARRAY, Checkpoint
from wikikg_scale.checkpoint.store import CheckpointArrays
from wikikg_scale.distributed.sharding import Sharding, gather_contiguous_blocks, ids_of
from wikikg_scale.distributed.world import World
from wikikg_scale.tables.vectors import RowBlock, StoredVectors, Vectors, get_max_block_rows
from wikikg_scale.training.step import TrainStep


def _get_sharded_arrays(train_step: TrainStep) -> dict[str, RowBlock]:
    table = train_step.model.encoder.table
    return {name: table.block_of(rows) for name, rows in table.state.get_checkpoint_arrays("table").items()}


def _get_replicated_arrays(train_step: TrainStep) -> dict[str, RowBlock]:
    states = {"relations": train_step.model.relations.state, **train_step.dense_optimiser.states}
    return {
        name: RowBlock(0, rows)
        for key, state in states.items()
        for name, rows in state.get_checkpoint_arrays(key).items()
    }


def get_state_arrays(train_step: TrainStep) -> dict[str, RowBlock]:
    """Return this rank's rows of every array that a step updates, by the array's name in a checkpoint."""
    return _get_sharded_arrays(train_step) | _get_replicated_arrays(train_step)


def _iter_contiguous_blocks(
    world: World, row_count: int, read_local_rows: Callable[[slice], Tensor], template: Tensor
) -> Iterator[RowBlock]:
    """Redistribute a sharded array, whose rows are like those of `template`, into blocks of consecutive row ids."""
    sharding = Sharding(row_count, world.size)
    for first_row, rows in gather_contiguous_blocks(world, sharding, read_local_rows, get_max_block_rows(template)):
        yield RowBlock(first_row, rows)


def collect_checkpoint_arrays(train_step: TrainStep, embeddings: Vectors) -> CheckpointArrays:
    """Return the blocks that this rank writes to a checkpoint, by array name. A string names an identical array.

    The iterators exchange rows between the ranks, so every rank must exhaust each of them.
    """
    world = train_step.world
    table = train_step.model.encoder.table
    arrays: dict[str, Iterable[RowBlock] | str] = {}
    for name, block in _get_sharded_arrays(train_step).items():
        arrays[name] = _iter_contiguous_blocks(world, table.sharding.row_count, block.rows.__getitem__, block.rows)
    for name, block in _get_replicated_arrays(train_step).items():
        arrays[name] = [block] if world.is_rank_zero else []
    if isinstance(embeddings, StoredVectors) and embeddings.row_blocks[0].rows is table.state.weights:
        arrays[EMBEDDINGS_ARRAY] = "table.weights"
    else:
        num_entities = train_step.sampler.num_entities
        local_ids = Sharding(num_entities, world.size).get_shard_ids(world.rank)

        def read_local_rows(rows: slice) -> Tensor:
            return embeddings.take(ids_of(local_ids[rows], world.device))

        arrays[EMBEDDINGS_ARRAY] = _iter_contiguous_blocks(world, num_entities, read_local_rows, table.state.weights)
    return arrays


def restore_state(train_step: TrainStep, checkpoint: Checkpoint) -> None:
    """Load the weights, the optimiser state and the step count from `checkpoint`, in place."""
    for name, block in get_state_arrays(train_step).items():
        checkpoint.read_into(name, block)
    train_step.step_counter.set_count(checkpoint.progress["step"])
