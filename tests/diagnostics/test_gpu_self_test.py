"""The GPU self-test, on the simulated GPU."""

import pytest
import triton
import triton.language as tl

import wikikg_scale
from tests.building import build_small_config
from tests.gpu.cases import run_with_short_blocks
from tests.simulated_gpu import count_operations, run_on_simulated_gpus
from tests.using import run_command, train_briefly
from wikikg_scale.diagnostics import gpu_self_test
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.kernels.gpu import updates
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.runtime import initialise_local_runtime, open_distributed_runtime

pytestmark = pytest.mark.slow
TINY_SETTINGS = {"model.width": 8, "sampling.group": 4, "sampling.negatives": 5, "runtime.dtype": "float32"}


@triton.jit
def _accumulate_without_decay(moment, new_value, powers, elapsed, keep_moment):
    return moment + new_value * tl.where(keep_moment, 0.5, 0.25)


def inject_faulty_kernel():
    updates._update_moment = _accumulate_without_decay


def run_commands_with_faulty_kernel(graph, run_directory, out):
    inject_faulty_kernel()
    flags = [f"--{key}={value}" for key, value in TINY_SETTINGS.items()]
    return [
        run_command("train", "--data", graph, "--out", out, *flags),
        run_command("evaluate", run_directory),
        run_command("predict", run_directory, "--head", "e1", "--relation", "r1"),
    ]


def test_faulty_kernel_fails_every_command_every_time(small_graph, tmp_path, cache):
    run_directory = train_briefly(small_graph, tmp_path / "cpu", **TINY_SETTINGS, runtime={"device": "cpu"}).path
    (outcomes,) = run_on_simulated_gpus(
        1,
        run_with_short_blocks,
        run_commands_with_faulty_kernel,
        small_graph.directory,
        run_directory,
        tmp_path / "gpu",
    )
    for outcome in outcomes:
        assert (outcome.status, outcome.out) == (1, "")
        assert "wrong results" in outcome.err and "GPU simulated GPU" in outcome.err
    assert not (tmp_path / "gpu").exists()


def assert_self_test_fails_with_one_faulty_rank(config, graph_directory, cache):
    with open_distributed_runtime(RuntimeConfig()) as runtime:
        if runtime.world.rank == 1:
            inject_faulty_kernel()
        with pytest.raises(wikikg_scale.UserError, match="wrong results"):
            gpu_self_test.run_gpu_self_test(
                config, runtime, Graph.open(graph_directory, cache / f"node-{runtime.world.rank}")
            )


def test_one_faulty_gpu_stops_all_ranks(small_graph, tmp_path):
    run_on_simulated_gpus(
        2,
        run_with_short_blocks,
        assert_self_test_fails_with_one_faulty_rank,
        build_small_config(small_graph, TINY_SETTINGS),
        small_graph.directory,
        tmp_path,
    )


def launches_kernels(config, graph_directory, cache, driver):
    gpu_self_test.get_driver_version = lambda: driver
    runtime = initialise_local_runtime(RuntimeConfig())
    with count_operations() as counts:
        gpu_self_test.run_gpu_self_test(config, runtime, Graph.open(graph_directory, cache))
    return bool(counts.launches)


def test_pass_is_cached_until_versions_or_kernel_settings_change(small_graph, tmp_path):
    def runs_self_test(settings, driver="580.1"):
        return run_on_simulated_gpus(
            1,
            run_with_short_blocks,
            launches_kernels,
            build_small_config(small_graph, TINY_SETTINGS | settings),
            small_graph.directory,
            tmp_path,
            driver,
        )[0]

    assert runs_self_test({})
    assert not runs_self_test(
        {"seed": 1, "optimiser.rate": 0.1, "sampling.batch": 40, "train.steps": 7, "loss.margin": 2.0}
    )
    assert runs_self_test({}, driver="580.2")
    assert runs_self_test({"model.encoder": "attention", "attention.precision": "bfloat16"})
    assert runs_self_test(
        {"model.encoder": "attention", "attention.precision": "bfloat16", "attention.similar_by": "edges"}
    )


def test_zero_pooling_gradient_with_one_reserved_neighbour_passes(small_graph, tmp_path):
    settings = {"model.encoder": "attention", "attention.similar_by": "edges", "attention.k": 1}
    config = build_small_config(small_graph, TINY_SETTINGS | settings)
    assert run_on_simulated_gpus(
        1, run_with_short_blocks, launches_kernels, config, small_graph.directory, tmp_path, "580.1"
    ) == [True]
