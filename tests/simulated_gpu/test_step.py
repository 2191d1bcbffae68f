"""The GPU cost of a training step: kernel launches, collectives and host syncs."""

import pytest

from tests.building import build_small_train_step
from tests.encoders.test_attention import ATTENTION_PARAMETERS
from tests.gpu.cases import TABLE_CASES, assert_close_float64, train_and_snapshot
from tests.simulated_gpu import count_operations, run_on_simulated_gpus
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.runtime import open_distributed_runtime
from wikikg_scale.tables import sharded
from wikikg_scale.training.step import MAX_SLOTS_PER_BLOCK

pytestmark = pytest.mark.slow
CASES = {
    **TABLE_CASES,
    "max-launches": TABLE_CASES["shared-negatives"] | {"optimiser.rule": "adam", "sampling.batch": 40},
}
MAX_MATMUL_LAUNCHES = 70
"""Around its three matrix products, that step launches PyTorch's elementwise kernels."""


def count_step_operations(graph_directory, cache):
    counts_by_case = {}
    with open_distributed_runtime(RuntimeConfig()) as runtime:
        for name, settings in CASES.items():
            train_step = build_small_train_step(Graph.open(graph_directory, cache), settings, runtime)
            train_step.step(1)
            with count_operations() as counts_by_case[name]:
                train_step.step(2)
            del train_step
    return counts_by_case


@pytest.mark.parametrize("world_size", [1, 2])
def test_step_is_one_graph_replay_with_three_collectives_and_no_host_sync(small_graph, world_size):
    for counts_by_case in run_on_simulated_gpus(
        world_size, count_step_operations, small_graph.directory, small_graph.cache_directory
    ):
        for name, counts in counts_by_case.items():
            assert counts.replay_count == 1 and not counts.host_syncs
            assert 10 < len(counts.launches) <= (MAX_MATMUL_LAUNCHES if name == "matrix-product" else 25)
            assert sum(not launch.replayed for launch in counts.launches) == 1
            assert len(counts.collectives) == (3 if world_size > 1 else 0)
            assert all(collective.replayed for collective in counts.collectives)
            assert len({collective.communicator for collective in counts.collectives}) <= 1


def train_in_short_blocks(graph_directory, cache):
    MAX_SLOTS_PER_BLOCK["cuda"], sharded.RECEIVE_BUFFER_GROWTH = 200, 1
    with open_distributed_runtime(RuntimeConfig()) as runtime:
        train_step = build_small_train_step(
            Graph.open(graph_directory, cache), TABLE_CASES["shared-negatives"], runtime
        )
        with count_operations() as counts:
            actual = train_and_snapshot(train_step, range(1, 21))
        del train_step
    return actual, counts.replay_count


def test_receive_buffer_growth_recaptures_graph_and_drops_no_rows(small_graph):
    expected = train_and_snapshot(build_small_train_step(small_graph, TABLE_CASES["shared-negatives"]), range(1, 21))
    rank_results = run_on_simulated_gpus(2, train_in_short_blocks, small_graph.directory, small_graph.cache_directory)
    for rank, (actual, replay_count) in enumerate(rank_results):
        assert 10 < replay_count < 19, "expected more than one graph capture"
        assert_close_float64(
            actual, {name: x[rank::2] if name.startswith("table.") else x for name, x in expected.items()}
        )


def count_attention_step_operations(graph_directory, cache):
    settings = {"model.encoder": "attention", "attention.layers": 1, "runtime.dtype": "float32", "model.width": 40}
    settings |= {f"attention.{x}": True for x in ATTENTION_PARAMETERS} | {
        "optimiser.rule": "adam",
        "sampling.batch": 40,
    }
    with open_distributed_runtime(RuntimeConfig()) as runtime:
        train_step = build_small_train_step(
            Graph.open(graph_directory, cache), settings | {"attention.precision": "bfloat16"}, runtime
        )
        train_step.step(1)
        with count_operations() as counts:
            train_step.step(2)
        del train_step
    return counts


def test_attention_step_has_bounded_launches_and_two_host_syncs(small_graph):
    (counts,) = run_on_simulated_gpus(
        1, count_attention_step_operations, small_graph.directory, small_graph.cache_directory
    )
    assert len(counts.launches) <= 200 and len(counts.host_syncs) <= 2
