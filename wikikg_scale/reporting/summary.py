"""Aggregate runs that differ only in the seed, as the OGB leaderboard requires."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from wikikg_scale.data.benchmark_datasets import BENCHMARKS
from wikikg_scale.errors import require
from wikikg_scale.graph.manifest import SPLITS, Manifest
from wikikg_scale.reranking.config import RerankerConfig
from wikikg_scale.runs.ancestry import Ancestry, load_ancestry
from wikikg_scale.runs.directory import RunDirectory, get_identity_settings
from wikikg_scale.storage.arrow import map_batch

LEADERBOARD_SEED_COUNT = 10
FITTED_ON_VALID_CAVEAT = "The reranker was fitted on validation labels, which OGB forbids. Set evidence.hold_back."


@dataclass(frozen=True)
class MeanAndStd:
    mean: float
    std: float | None  # the unbiased standard deviation; None for a single run

    def __str__(self) -> str:
        return f"{self.mean:.4f}" + ("" if self.std is None else f" +- {self.std:.4f}")

    def to_json(self) -> dict[str, float | None]:
        return {"mean": self.mean, "deviation": self.std}


@dataclass(frozen=True)
class Summary:
    graph_name: str
    seeds: list[int]
    parameter_count: int
    valid_mrr: MeanAndStd
    test_mrr: MeanAndStd
    caveats: list[str]  # reasons why the metrics do not qualify for the leaderboard
    reranked: "Summary | None" = None  # if every run has a reranker, with the same settings

    def to_json(self) -> dict[str, Any]:
        """Return the output of `summarise --json`."""
        return {
            "graph": self.graph_name,
            "seeds": self.seeds,
            "parameters": self.parameter_count,
            "valid_mrr": self.valid_mrr.to_json(),
            "test_mrr": self.test_mrr.to_json(),
            "caveats": self.caveats,
            "with_evidence": self.reranked and self.reranked.to_json(),
        }


class _FinishedRun(NamedTuple):
    path: Path
    seed: int
    fingerprint: dict[str, Any]  # everything that must be equal in all runs
    results: dict[str, Any]
    reranker_config: RerankerConfig
    ancestry: Ancestry


def summarise_runs(paths: Sequence[str | Path]) -> Summary:
    """Aggregate the runs in `paths`. Reject unfinished runs, repeated seeds, and differing settings or graphs."""
    require(paths, "Give at least one run.")
    runs = [_read_finished_run(RunDirectory(Path(path).expanduser())) for path in paths]
    first = runs[0]
    path_by_seed = dict[int, Path]()
    for run in runs:
        differences = [
            f"{key} is {value} and {run.fingerprint.get(key)}"
            for key, value in first.fingerprint.items()
            if run.fingerprint.get(key) != value
        ]
        require(not differences, f"{first.path} and {run.path} differ in more than the seed: {'; '.join(differences)}.")
        require(
            run.seed not in path_by_seed,
            f"{path_by_seed.get(run.seed)} and {run.path} both have seed {run.seed}. Omit one of them.",
        )
        path_by_seed[run.seed] = run.path
    graph_name = first.results["graph"]["name"]
    seeds = sorted(path_by_seed)
    caveats = _list_caveats(runs)
    reranked = None
    if all("with_evidence" in run.results and run.reranker_config == first.reranker_config for run in runs):
        reranked_results = [run.results["with_evidence"] for run in runs]
        is_fitted_on_valid = reranked_results[0]["fitted_on"]["split"] == "valid"
        reranked = Summary(
            graph_name, seeds, *_aggregate_results(reranked_results), [FITTED_ON_VALID_CAVEAT] * is_fitted_on_valid
        )
    return Summary(graph_name, seeds, *_aggregate_results([run.results for run in runs]), caveats, reranked)


def _aggregate_results(results: list[dict[str, Any]]) -> tuple[int, MeanAndStd, MeanAndStd]:
    valid, test = (compute_mean_and_std([result[split]["mrr"] for result in results]) for split in ("valid", "test"))
    return max(result["parameters"] for result in results), valid, test


def _read_finished_run(directory: RunDirectory) -> _FinishedRun:
    config = directory.read_config()
    results = directory.read_matching_results(config)
    require(results, f"{directory.path} is not finished. Run its train command again, or omit it.")
    assert results is not None
    require(
        results["valid"] and results["test"], f"{directory.path} has no validation or no test triples to report on."
    )
    fingerprint = {
        "the graph's checksum": results["graph"]["checksum"],
        **get_identity_settings(config),
        "train.steps": config.train.steps,
        # Independent seeds each need their own source of initial weights.
        "init_from": "set" if config.init_from else "unset",
        "init_vectors": "set" if config.init_vectors else "unset",
    }
    fingerprint["the task"] = results.get("task", {}).get("title")
    fingerprint["the schedule, as [from step, length],"] = results["lengths"]
    return _FinishedRun(
        directory.path, fingerprint.pop("seed"), fingerprint, results, config.evidence, load_ancestry(directory)
    )


def compute_mean_and_std(values: list[float]) -> MeanAndStd:
    return MeanAndStd(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


def _list_caveats(runs: list[_FinishedRun]) -> list[str]:
    results = runs[0].results
    caveats = []
    if results["protocol"] != "ogb":
        caveats.append("Targets were ranked among all entities, not among OGB's own negatives.")
    elif results["graph"]["negatives"] != "ogb":
        caveats.append("The negatives were sampled by wikikg-scale, and are not OGB's own.")
    if "task" in results:
        caveats.append(f"The task is limited: {results['task']['title']}.")
    if len(runs) < LEADERBOARD_SEED_COUNT:
        caveats.append(f"The leaderboard requires {LEADERBOARD_SEED_COUNT} seeds, not {len(runs)}.")
    caveats += _describe_seeds(runs) + _describe_outside_data(runs) + _describe_graph(runs[0])
    paths_without_best = (run.path for run in runs if run.results["lost_best_step"])
    return caveats + [
        f"{path} reports a later checkpoint, because its best one was corrupt." for path in paths_without_best
    ]


def _describe_seeds(runs: list[_FinishedRun]) -> list[str]:
    caveats = []
    if other_seeds := sorted(run.seed for run in runs if run.seed >= LEADERBOARD_SEED_COUNT):
        caveats.append(
            f"OGB requires the seeds 0 to {LEADERBOARD_SEED_COUNT - 1}, or unfixed ones, but the runs include "
            f"{', '.join(map(str, other_seeds))}."
        )
    run_counts = Counter(ancestor for run in runs for ancestor in run.ancestry.ids)
    if dependent := sorted(run.seed for run in runs if any(run_counts[ancestor] > 1 for ancestor in run.ancestry.ids)):
        caveats.append(
            f"The seeds {', '.join(map(str, dependent))} share a warm start, so they are not independent, and the "
            "deviation is too small."
        )
    return caveats


def _describe_outside_data(runs: list[_FinishedRun]) -> list[str]:
    inputs = sorted({name for run in runs for name in run.ancestry.outside_data})
    inherited_paths = [RunDirectory(run.path).inherited_triples_path for run in runs]
    if inherited_count := max((map_batch(path).num_rows for path in inherited_paths if path.exists()), default=0):
        inputs.append(f"up to {inherited_count:,} triples that only earlier runs were trained on")
    return [f"Outside data, which a submission must declare: {'; '.join(inputs)}."] if inputs else []


def _describe_graph(run: _FinishedRun) -> list[str]:
    """OGB publishes no checksum, so a graph counts as OGB's if it has OGB's layout and published split sizes."""
    manifest = Manifest.read(RunDirectory(run.path).graph_directory)
    sizes = tuple(manifest.triple_counts[split] for split in SPLITS)
    if manifest.negatives_origin != "ogb":
        return [f"{manifest.name} is not an OGB dataset in its published form."]
    if sizes not in [benchmark.split_sizes for benchmark in BENCHMARKS if benchmark.name.startswith("ogbl-")]:
        counts = " / ".join(f"{size:,}" for size in sizes)
        return [f"{manifest.name} is not an OGB dataset: none has {counts} triples (train / valid / test)."]
    return []
