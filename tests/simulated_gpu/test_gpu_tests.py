"""Run the `gpu` tests that are small enough on the simulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TEST_FILES = ["tests/gpu/test_single_gpu.py"]


@pytest.mark.slow
def test_small_gpu_tests_pass_on_simulator():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", f"{__package__}.plugin", "-m", "gpu", *TEST_FILES]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert process.returncode == 0 and "skipped" not in process.stdout, process.stdout + process.stderr
