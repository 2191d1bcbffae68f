"""Run the GPU tests and benchmarks, offline and within ten minutes on one GPU:  python -m benchmarks.gpu"""

import argparse
import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from benchmarks import gpu_parts as parts
from benchmarks.gpu_parts import ROOT, BenchmarkContext
from benchmarks.gpu_processes import Part, run_stages
from benchmarks.gpu_targets import RESULTS_PATH, Metrics, add_derived_metrics, print_report

FORMAT_VERSION = 1
SHARED_BUDGET_SECONDS = 440
"""Time budget of all parts except `ranks-*`. One GPU runs two of those, leaving 40 s of ten minutes for start-up."""
DISTRIBUTED_TIMEOUT_SECONDS = 60
UNTIMED_TIMEOUT_SECONDS = 240
TABLE_RECIPES = ("wn18rr/transerr-small", "wd50k/transerr")
ATTENTION_RECIPES = ("wn18rr/attention", "wd50k/attention")
"""These train too slowly on a CPU for the time budget, so their MRR is measured only on the GPU."""
TEST_SUITES = {
    "kernels": "tests/kernels/test_backends.py tests/kernels/test_encoder_backends.py",
    "launches": "tests/kernels/test_gpu.py",
    "steps": "tests/gpu --ignore=tests/gpu/test_runs.py",
    "runs": "tests/gpu/test_runs.py",
}


def build_stages(context: BenchmarkContext) -> list[list[Part]]:
    """Group the parts into stages. A stage's parts run concurrently, so each timed part gets its own stage.

    Timed parts are ordered by importance, because the later ones are dropped when the budget runs out.
    """

    def make_part(name: str, timeout: float, function: Any, *arguments: Any) -> Part:
        return Part(name, timeout, partial(function, context, *arguments))

    def make_untimed_part(name: str, function: Any, *arguments: Any) -> Part:
        return make_part(name, UNTIMED_TIMEOUT_SECONDS, function, *arguments)

    untimed = [make_untimed_part("graph", parts.cache_graph), make_untimed_part("features", parts.cache_features)]
    for suite, paths in TEST_SUITES.items():
        untimed.append(make_untimed_part(f"tests-{suite}", parts.run_tests, suite, *paths.split()))
    for recipe in TABLE_RECIPES + ATTENTION_RECIPES:
        untimed.append(make_untimed_part(f"mrr-{recipe}-gpu", parts.measure_mrr, recipe, True))
    for recipe in TABLE_RECIPES:
        untimed.append(make_untimed_part(f"mrr-{recipe}-cpu", parts.measure_mrr, recipe, False))
    timed = [
        make_part("paper", 60, parts.measure_paper_recipe),
        make_part("shared", 60, parts.measure_shared_negatives_recipe),
        make_part("evaluation", 60, parts.measure_ogb_evaluation),
        make_part("attention", 60, parts.measure_attention_recipe),
        make_part("fb15k", 90, parts.measure_fb15k_recipe),
        make_part("matrix-product", 40, parts.measure_matrix_product_step),
    ]
    for backend, world_size in _list_distributed_setups(0 if context.dry_run else torch.cuda.device_count()):
        name = f"ranks-{backend}-{world_size}"
        part = make_part(name, DISTRIBUTED_TIMEOUT_SECONDS, parts.measure_scaling, backend, world_size)
        timed.append(part._replace(reserves_time=True))
    timed.append(make_part("plain-eager", 40, parts.measure_baseline, False))
    timed.append(make_part("plain-compiled", 150, parts.measure_baseline, True))
    return [[make_part("machine", 60, parts.describe_machine)], untimed, *([part] for part in timed)]


def _list_distributed_setups(gpu_count: int) -> list[tuple[str, int]]:
    """List (backend, world size) pairs. One rank with `auto` uses no collectives: the reference for eight GPUs."""
    nccl = [("nccl", size) for size in range(1, gpu_count + 1) if size == gpu_count or size.bit_count() == 1]
    reference = [("auto", 1)] if gpu_count >= 8 else []
    return [*nccl, *reference, ("gloo", 2)]


def merge_metrics(destination: Metrics, source: Metrics) -> None:
    """Recursively merge `source` into `destination`."""
    for key, value in source.items():
        if isinstance(value, dict):
            merge_metrics(destination.setdefault(key, {}), value)
        else:
            destination[key] = value


def _get_commit() -> str | None:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    return None


def _get_versions() -> dict[str, str]:
    packages = {x.name: x.version for name in ("triton", "numba", "numpy", "ogb") for x in distributions(name=name)}
    return {"python": platform.python_version(), "torch": str(torch.__version__), **packages}


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="dry run on the CPU with a tiny graph")
    parser.add_argument("--only", nargs="+", metavar="PART", help="run only the parts that match these glob patterns")
    parser.add_argument("--commit", help="commit hash to record when the source tree is not a git checkout")
    parser.add_argument(
        "--seconds", type=float, default=SHARED_BUDGET_SECONDS, help="time budget shared by all parts except ranks-*"
    )
    parser.add_argument("--out", type=Path, help="output JSON file (default for a full GPU run: results/gpu.json)")
    arguments = parser.parse_args()
    if not (arguments.out or arguments.rehearse or arguments.only):
        arguments.out = RESULTS_PATH
    names = [part.name for stage in build_stages(BenchmarkContext(arguments.rehearse)) for part in stage]
    if unmatched := [x for x in arguments.only or () if not any(fnmatch(name, x) for name in names)]:
        parser.error(f"--only {unmatched[0]} matches no part. Choose from: {', '.join(names)}")
    if not (arguments.rehearse or torch.cuda.is_available()):
        parser.error("torch.cuda.is_available() is False. Pass --rehearse for a dry run on the CPU.")
    return arguments


def main() -> int:
    """Run the selected parts, saving the results after each one, and print them at the end."""
    arguments = _parse_arguments()
    commit = arguments.commit or _get_commit()
    results: Metrics = {"version": FORMAT_VERSION, "commit": commit, "versions": _get_versions()}
    results |= {"complete": False, "failures": {}}

    def is_selected(part: Part) -> bool:
        return any(fnmatch(part.name, pattern) for pattern in arguments.only or ["*"])

    def save_results() -> None:
        add_derived_metrics(results)
        if arguments.out:
            arguments.out.parent.mkdir(exist_ok=True)
            arguments.out.write_text(json.dumps(results, indent=2) + "\n")

    stages = [list(filter(is_selected, stage)) for stage in build_stages(BenchmarkContext(arguments.rehearse))]
    for name, elapsed, metrics, failure in run_stages(stages, arguments.seconds):
        print(f"{name}: {failure or f'finished in {elapsed:.0f} s'}", file=sys.stderr, flush=True)
        status = {"part_seconds": {name: elapsed}, "failures": {name: failure} if failure else {}}
        merge_metrics(results, metrics | status)
        save_results()
    results["complete"] = not arguments.only
    save_results()
    return print_report(results)


if __name__ == "__main__":
    if sys.platform == "linux":  # all ranks are local, and the host may have no network or resolvable hostname
        os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | dict(os.environ))
    sys.exit(main())
