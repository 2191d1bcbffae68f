"""The scripts behind `make gpu-check`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RESULTS_PATH = ROOT / "benchmarks" / "results" / "gpu.json"


def run_script(module, *arguments, **environment):
    """Run `benchmarks.<module>`, and return its exit code and the JSON that it prints."""
    command = [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert process.stdout, process.stderr
    return process.returncode, json.loads(process.stdout)


def run_dry_run(cache_directory, parts, *options):
    return run_script("gpu", "--rehearse", *options, "--only", *parts.split(), WIKIKG_SCALE_CACHE=str(cache_directory))


@pytest.mark.slow
def test_dry_run_reports_all_single_gpu_metrics_and_writes_no_file(tmp_path):
    previous_content = RESULTS_PATH.exists() and RESULTS_PATH.read_bytes()
    parts = "machine graph features tests-steps mrr-wd50k/transerr-* paper shared evaluation attention plain-*"
    exit_code, results = run_dry_run(tmp_path, f"{parts} fb15k matrix-product")
    assert (exit_code, results["failures"]) == (0, {})
    assert len(results["targets_met"]) == 7 and results["matrix_product_triples_per_second"] > 0
    assert set(results["bandwidth_utilisation"]) == {"paper_recipe", "shared_recipe"}
    assert set(results["mrr"]["wd50k/transerr"]) == {"cpu", "gpu"}
    assert results["tests"]["steps"]["skipped"] > 0 and results["gpu_name"] == "none"
    assert previous_content == (RESULTS_PATH.exists() and RESULTS_PATH.read_bytes())


@pytest.mark.slow
def test_distributed_parts_run_after_time_budget_is_exhausted(tmp_path):
    exit_code, results = run_dry_run(tmp_path, "tests-kernels paper ranks-*", "--seconds", 1)
    assert exit_code == 1
    assert "timed out" in results["failures"].pop("tests-kernels")
    assert results["failures"] == {"paper": "not started: time budget exhausted"}
    assert results["scaling"]["gloo"]["2"]["row_bytes_sent_per_step"] > 0


@pytest.mark.slow
def test_failed_part_is_recorded_and_other_metrics_are_kept(tmp_path):
    (tmp_path / "file").touch()
    exit_code, _ = run_dry_run(tmp_path / "file", "machine graph", "--out", tmp_path / "gpu.json")
    results = json.loads((tmp_path / "gpu.json").read_text())
    assert exit_code == 1 and "Cannot write" in results["failures"]["graph"]
    assert results["memory_bytes_per_second"] > 0


def check_targets(directory, **metrics):
    (directory / "gpu.json").write_text(json.dumps({"failures": {}, **metrics}))
    return run_script("gpu_targets", directory / "gpu.json")


@pytest.mark.parametrize(("gpu_mrr", "exit_code"), [(0.484, 0), (0.474, 1)])
def test_mrr_mismatch_between_cpu_and_gpu_fails(tmp_path, gpu_mrr, exit_code):
    assert check_targets(tmp_path, mrr={"recipe": {"cpu": 0.48, "gpu": gpu_mrr}})[0] == exit_code


@pytest.mark.parametrize(
    ("small_batch_throughput", "large_batch_throughput", "target_met"),
    [(20, 19, True), (21, 19, False), (19, 21, False)],
)
def test_eight_gpu_target_is_five_times_fastest_single_gpu_recipe(
    tmp_path, small_batch_throughput, large_batch_throughput, target_met
):
    scaling = {
        "auto": {"1": {"triples_per_second": large_batch_throughput}},
        "nccl": {"8": {"triples_per_second": 100}},
    }
    exit_code, results = check_targets(
        tmp_path, shared_recipe_triples_per_second=small_batch_throughput, scaling=scaling
    )
    assert (exit_code, results["targets_met"]["eight_gpu_speedup"]) == (0, target_met)
