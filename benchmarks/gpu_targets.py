"""Compare the results of a GPU check with the performance targets:  python -m benchmarks.gpu_targets [FILE]"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

Metrics = dict[str, Any]
RESULTS_PATH = Path(__file__).parent / "results" / "gpu.json"
MIN_TARGETS = {
    "paper_recipe_triples_per_second": 1.4e6,
    "paper_recipe_speedup": 10,
    "shared_recipe_triples_per_second": 20e6,
    "attention_triples_per_second": 300e3,
    "eight_gpu_speedup": 5,
    "fb15k_mrr": 0.795,
}
MAX_TARGETS = {"ogb_test_seconds": 3, "fb15k_train_seconds": 5}
MRR_TOLERANCE = 0.005


def _get_throughput(results: Metrics, backend: str, world_size: int) -> float | None:
    return results.get("scaling", {}).get(backend, {}).get(str(world_size), {}).get("triples_per_second")


def _add_speedup(results: Metrics, key: str, throughput: float | None, baselines: list[Any]) -> None:
    """Store `throughput` divided by the fastest of `baselines`, if all of them were measured."""
    if throughput and all(baselines):
        results[key] = throughput / max(baselines)


def add_derived_metrics(results: Metrics) -> None:
    """Add speedups, bandwidth utilisation, `targets_met` and MRR mismatches, where their inputs are in `results`."""
    baselines = [results.get(f"plain_{mode}_triples_per_second") for mode in ("eager", "compiled")]
    _add_speedup(results, "paper_recipe_speedup", results.get("paper_recipe_triples_per_second"), baselines)
    single_gpu = [results.get("shared_recipe_triples_per_second"), _get_throughput(results, "auto", 1)]
    _add_speedup(results, "eight_gpu_speedup", _get_throughput(results, "nccl", 8), single_gpu)
    if bandwidth := results.get("memory_bytes_per_second"):
        traffic = results.get("min_bytes_per_second", {})
        results["bandwidth_utilisation"] = {key: value / bandwidth for key, value in traffic.items()}
    results["targets_met"] = {key: results[key] >= target for key, target in MIN_TARGETS.items() if key in results}
    results["targets_met"] |= {key: results[key] <= target for key, target in MAX_TARGETS.items() if key in results}
    for recipe, mrr in results.get("mrr", {}).items():
        if max(mrr.values()) - min(mrr.values()) > MRR_TOLERANCE:
            results["failures"][f"mrr-{recipe}"] = f"CPU and GPU MRR differ by more than {MRR_TOLERANCE}: {mrr}"


def print_report(results: Metrics) -> int:
    """Print `results` with each failure cut to its first line, and return the exit code."""
    failures = {name: text.partition("\n")[0] for name, text in results["failures"].items()}
    print(json.dumps(results | {"failures": failures}, indent=2))
    return 1 if failures else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=RESULTS_PATH)
    results = json.loads(parser.parse_args().file.read_text())
    add_derived_metrics(results)
    return print_report(results)


if __name__ == "__main__":
    sys.exit(main())
