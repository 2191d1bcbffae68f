"""The exchange of rows and gradients between real processes, including maximally skewed ids."""

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map

from tests.kernels.cases import make_optimiser_params
from tests.ranks import run_ranks
from wikikg_scale.distributed.sharding import Sharding, gather_contiguous_blocks
from wikikg_scale.distributed.world import join_world
from wikikg_scale.kernels import cpu
from wikikg_scale.tables.context import BuildContext
from wikikg_scale.tables.optimiser import RowOptimiser
from wikikg_scale.tables.sharded import ShardedTable

CPU = torch.device("cpu")


class GradientSumOptimiser(RowOptimiser):
    """An optimiser that adds each row's summed gradient to the row."""

    def update(self, state, order, slots):
        state.weights.add_(cpu.sum_rows(len(state.weights), order, slots))


def make_random_ids(row_count, world_size):
    """Return [world_size, steps, slots] ids with padding and duplicates. Step 1 requests only rows of rank 0."""
    ids = torch.randint(-1, row_count, (world_size, 3, 40))
    ids[:, 1] = ids[:, 1].clamp(min=0) // world_size * world_size
    return ids


def exchange_and_check(world, row_count):
    torch.manual_seed(row_count)
    context = BuildContext(world, cpu, torch.float64, 0, 4, 1.0, slot_count=1)  # so that the receive buffer must grow
    table = ShardedTable(
        "rows", row_count, context, GradientSumOptimiser(cpu, make_optimiser_params([1]), use_momentum=False)
    )
    expected, ids = context.create_uniform("rows", row_count, 4, 1.0), make_random_ids(row_count, world.size)
    plans = table.plan_steps(ids[world.rank])
    for step in range(ids.shape[1]):
        plan, local_ids = tree_map(lambda x, step=step: x[step], plans), ids[world.rank, step]
        assert torch.equal(plan.slot_rows < 0, local_ids < 0)
        assert_close(table.fetch(plan)[plan.slot_rows[local_ids >= 0]], expected[local_ids[local_ids >= 0]])
        gradients = torch.randn(world.size, len(local_ids), 4, dtype=torch.float64)
        table.update(plan, torch.cat([gradients[world.rank], torch.full((plan.received_row_count, 4), torch.nan)]))
        is_valid = ids[:, step] >= 0
        expected.index_add_(0, ids[:, step][is_valid], gradients[is_valid])
    for chunk_size in (1, 5, 1000):
        blocks = list(
            gather_contiguous_blocks(
                world, Sharding(row_count, world.size), table.state.weights.__getitem__, chunk_size
            )
        )
        all_blocks = sorted(
            (block for rank_blocks in world.all_gather_object(blocks) for block in rank_blocks),
            key=lambda block: block[0],
        )
        assert_close(torch.cat([block for _, block in all_blocks]), expected)
        assert all(
            torch.allclose(block, expected[first_row : first_row + len(block)]) for first_row, block in all_blocks
        )


def check_table_sizes():
    with join_world(CPU) as world:
        for row_count in (1, 2, 7, 64, 101):
            exchange_and_check(world, row_count)


def test_rows_and_gradients_are_exchanged_for_skewed_ids(tmp_path):
    run_ranks(3, tmp_path / "log", check_table_sizes)
