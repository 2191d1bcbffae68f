"""A CUDA build of PyTorch that cannot initialise CUDA, with a fake NVML library."""

import ctypes
import os
import subprocess
import sys

import pytest
import torch

from tests.ranks import RankProcesses, run_command_and_exit

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="needs Linux without a real GPU driver"
)
FAKE_NVML_SOURCE = """
#include <stdlib.h>
#include <string.h>
int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(int *count) { *count = 8; return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strncpy(text, getenv("DRIVER"), size); return 0; }
"""


def run_with_fake_driver(nvml_path, variables, *arguments):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ.update(variables)
    ctypes.CDLL(nvml_path)
    torch.version.cuda = "13.0"
    torch._C._cuda_getDeviceCount = lambda: 0
    run_command_and_exit(*arguments)


@pytest.fixture(scope="module")
def nvml_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "libnvidia-ml.so.1"
    compile_command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-x", "c", "-", "-o", path]
    subprocess.run(compile_command, input=FAKE_NVML_SOURCE, text=True, check=True)
    return str(path)


@pytest.fixture
def trainer(nvml_path, small_graph, tmp_path):
    def run_training(*flags, **variables):
        arguments = ["train", "--data", small_graph.directory, "--prepare.cache", small_graph.cache_directory]
        arguments += ["--out", tmp_path / "run", "--train.steps", 1, "--model.width", 4, *flags]
        with RankProcesses(1, tmp_path / "log", run_with_fake_driver, nvml_path, variables, *arguments) as ranks:
            return ranks.wait()[0], ranks.log.read_text()

    return run_training


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"DRIVER": "570.86.15"}, "580 or later, and this node has 570.86.15. Update the driver, or install"),
        ({"DRIVER": "570.86.15", "CUDA_VISIBLE_DEVICES": "MIG-1a2b"}, "wheel for CUDA 12."),
        ({"DRIVER": "470.57.02", "CUDA_VISIBLE_DEVICES": "3"}, "has 470.57.02. Update the driver. "),
        ({"DRIVER": "580.65.06"}, "torch.cuda.init()"),
    ],
)
def test_auto_device_rejects_unusable_gpus_with_driver_advice(trainer, tmp_path, variables, advice):
    status, output = trainer(**variables)
    assert status == 1 and advice in output and "Traceback" not in output
    assert not (tmp_path / "run").exists()


def test_cpu_is_used_if_no_gpu_is_visible_or_cpu_is_requested(trainer):
    for status, output in (
        trainer("--dry-run", DRIVER="570.86.15", CUDA_VISIBLE_DEVICES=""),
        trainer("--runtime.device", "cpu", "--runtime.kernels", "reference", DRIVER="570.86.15"),
    ):
        assert status == 0 and "1 x cpu" in output
