"""The configuration of a rank's threads, CPU affinity and device."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.building import SMALL_SETTINGS
from tests.ranks import run_ranks
from tests.simulated_gpu import run_on_simulated_gpus
from tests.training.ranks_worker import train_until
from wikikg_scale.distributed.world import join_world
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.runtime import initialise_local_runtime, open_distributed_runtime

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler and Triton")


def write_batch_thread_names(output_path):
    """Run on each rank. Rank 0 writes the names of its SCHED_BATCH threads to `output_path`."""
    with join_world(torch.device("cpu")) as world:
        batch_threads = [
            x for x in Path("/proc/self/task").iterdir() if os.sched_getscheduler(int(x.name)) == os.SCHED_BATCH
        ]
        world.run_on_rank_zero(lambda: output_path.write_text("".join((x / "comm").read_text() for x in batch_threads)))


def test_only_gloo_socket_threads_use_sched_batch(tmp_path):
    run_ranks(2, tmp_path / "log", write_batch_thread_names, tmp_path / "names")
    assert set((tmp_path / "names").read_text().split()) == {"gloo_tcp_loop"}


def get_runtime_affinity(device, cores):
    """Return a rank's affinity within the runtime. Assert that it is restored, also for a thread started there."""
    os.sched_setaffinity(0, cores)
    with ThreadPoolExecutor(1) as thread:
        with open_distributed_runtime(RuntimeConfig(device, "reference", threads=1)):
            affinity = thread.submit(os.sched_getaffinity, 0).result()
        assert os.sched_getaffinity(0) == thread.submit(os.sched_getaffinity, 0).result() == set(cores)
    return sorted(affinity)


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="needs two cores")
def test_only_cpu_ranks_are_pinned_and_affinity_is_restored():
    first, second = cores = sorted(os.sched_getaffinity(0))[:2]
    assert run_on_simulated_gpus(2, get_runtime_affinity, "cpu", cores) == [[first], [second]]
    assert run_on_simulated_gpus(2, get_runtime_affinity, "cuda", cores) == [cores, cores]


def get_current_devices():
    torch.cuda.set_device(1)
    with open_distributed_runtime(RuntimeConfig("cuda", "reference")):
        runtime_device = torch.cuda.current_device()
    return runtime_device, torch.cuda.current_device()


def test_rank_uses_its_own_gpu_and_restores_current_device():
    assert run_on_simulated_gpus(2, get_current_devices) == [(0, 1), (1, 1)]


def compile_kernel(directory, variables):
    del os.environ["TRITON_CACHE_DIR"]
    os.environ.update(variables)
    tempfile.tempdir = str(directory)
    initialise_local_runtime(RuntimeConfig("cuda"))


@pytest.mark.slow
def test_each_rank_has_separate_triton_cache_unless_configured(tmp_path):
    def list_caches():
        return {ptx.parents[1] for ptx in tmp_path.rglob("*.ptx")}

    run_on_simulated_gpus(1, compile_kernel, tmp_path, {"TRITON_CACHE_DIR": str(tmp_path / "configured")})
    assert list_caches() == {tmp_path / "configured"}
    run_on_simulated_gpus(2, compile_kernel, tmp_path, {})
    assert len(list_caches()) == 3


class MatmulPrecisionRecorder(TorchDispatchMode):
    """Records, for each bfloat16 matrix product, whether cuBLAS is allowed to accumulate it in bfloat16."""

    def __init__(self):
        super().__init__()
        self.reduced_precision_flags = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.mm.default and args[0].dtype == torch.bfloat16:
            self.reduced_precision_flags.append(torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction)
        return operator(*args, **(kwargs or {}))


def test_bfloat16_matmul_accumulates_in_float32_and_setting_is_restored(small_graph, tmp_path):
    bfloat16_settings = {"model.encoder": "attention", "attention.precision": "bfloat16", "runtime.dtype": "float32"}
    paths = {
        "data": str(small_graph.directory),
        "prepare.cache": str(small_graph.cache_directory),
        "out": str(tmp_path / "run"),
    }
    with MatmulPrecisionRecorder() as recorder:
        train_until(
            SMALL_SETTINGS | bfloat16_settings | paths | {"runtime.device": "cpu", "runtime.kernels": "reference"},
            last_step=1,
        )
    assert set(recorder.reduced_precision_flags) == {False}
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


@pytest.mark.parametrize(("user_value", "expected"), [(None, "0"), ("1", "1")])
def test_nccl_graph_registration_is_disabled_unless_user_enables_it(monkeypatch, user_value, expected):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER", raising=False)
    if user_value:
        monkeypatch.setenv("NCCL_GRAPH_REGISTER", user_value)
    with open_distributed_runtime(RuntimeConfig("cpu", "reference")):
        assert os.environ["NCCL_GRAPH_REGISTER"] == expected
    assert os.environ.get("NCCL_GRAPH_REGISTER") == user_value
