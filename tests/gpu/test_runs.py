"""End-to-end runs with validation and checkpointing, compared with a single CPU process."""

import json

import pytest
import torch

from tests.building import SMALL_SETTINGS
from tests.gpu.cases import CASES, assert_close_float64, run_training_jobs, run_with_short_blocks
from tests.ranks import run_ranks
from tests.training.ranks_worker import train_until
from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.errors import UserError

GPU_COUNT = torch.cuda.device_count()
requires_multiple_gpus = pytest.mark.skipif(GPU_COUNT < 2, reason="requires at least two GPUs")


def make_jobs(graph, directory, device, last_step=None, backend="auto"):
    common = {"data": str(graph.directory), "prepare.cache": str(graph.cache_directory), "checkpoint.every_steps": 9}
    common |= {"train.validations": 3, "train.patience": 0}
    common |= {"runtime.device": device, "runtime.collectives": backend, "runtime.threads": 1}
    return [
        (SMALL_SETTINGS | common | case | {"out": str(directory / name)}, last_step) for name, case in CASES.items()
    ]


def load_results(directory):
    results = {}
    for name in CASES:
        checkpoint = Checkpoint.open(directory / name / "checkpoints" / "step-20")
        results[name] = {array: checkpoint.read_array(array) for array in checkpoint.arrays}
        results[name]["mrr"] = json.loads((directory / name / "results.json").read_text())["test"]["mrr"]
    return results


@pytest.fixture(scope="module")
def cpu_results(small_graph, tmp_path_factory):
    directory = tmp_path_factory.mktemp("cpu")
    for job in make_jobs(small_graph, directory, "cpu"):
        train_until(*job)
    return load_results(directory)


@pytest.mark.gpu
@pytest.mark.parametrize("first_device", ["cuda", "cpu"])
def test_run_resumed_on_gpu_matches_uninterrupted_run(small_graph, tmp_path, cpu_results, first_device):
    for job in make_jobs(small_graph, tmp_path, first_device, last_step=9) + make_jobs(small_graph, tmp_path, "cuda"):
        train_until(*job)
    assert {json.loads((tmp_path / x / "results.json").read_text())["resumed_from_step"] for x in CASES} == {9}
    assert_close_float64(load_results(tmp_path), cpu_results)


@pytest.mark.parametrize(
    ("device", "backend", "world_size"),
    [
        ("cpu", "gloo", 1),
        ("cpu", "gloo", 3),
        pytest.param("cuda", "nccl", 1, marks=pytest.mark.gpu),
        pytest.param("cuda", "gloo", 2, marks=pytest.mark.gpu),
        pytest.param("cuda", "nccl", GPU_COUNT, marks=[pytest.mark.gpu, requires_multiple_gpus], id="all-gpus"),
    ],
)
def test_distributed_run_matches_single_process_run(small_graph, tmp_path, cpu_results, device, backend, world_size):
    jobs = make_jobs(small_graph, tmp_path, device, backend=backend)
    run_ranks(world_size, tmp_path / "log", run_with_short_blocks, run_training_jobs, backend, jobs)
    assert_close_float64(load_results(tmp_path), cpu_results)


def test_explicit_collectives_backend_requires_torchrun(small_graph, tmp_path):
    with pytest.raises(UserError, match="needs torchrun"):
        train_until(*make_jobs(small_graph, tmp_path, "cpu", backend="gloo")[0])
