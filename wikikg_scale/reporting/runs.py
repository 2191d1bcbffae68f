"""Read runs from their logs for the report, group them over seeds, and sort the groups by served validation MRR."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from wikikg_scale.errors import UserError
from wikikg_scale.evaluation.breakdown import Breakdown, parse_breakdowns
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.reporting.summary import MeanAndStd, compute_mean_and_std
from wikikg_scale.runs.directory import RunDirectory, get_active_settings, get_identity_settings
from wikikg_scale.runs.task import build_run_task, read_stored_candidates
from wikikg_scale.training.metrics_logger import read_records


@dataclass(frozen=True)
class RunRecord:
    """The settings and logs of one run. If it is unfinished, `results` is None and `breakdowns` is empty."""

    name: str
    graph: Graph
    task_title: str  # empty for the standard task
    candidates: tuple[str, ...]  # the task's candidate labels
    settings: dict[str, Any]
    fingerprint: dict[str, Any]  # everything that determines the result, except the seed
    records: list[dict[str, Any]]
    results: dict[str, Any] | None
    breakdowns: dict[str, Breakdown]  # by split
    reranked_breakdowns: dict[str, Breakdown]

    @staticmethod
    def read(path: Path) -> "RunRecord":
        directory = RunDirectory(path)
        config = directory.read_config()
        graph = Graph.open(directory.graph_directory)
        try:
            records = read_records(directory.metrics_path)
        except OSError as error:
            raise UserError(f"Cannot read {directory.metrics_path}: {error}") from None
        results = directory.read_metrics_file(directory.results_path) if directory.results_path.exists() else None
        stored_breakdown = (
            directory.read_metrics_file(directory.breakdown_path)
            if results and directory.breakdown_path.exists()
            else None
        )
        settings = {
            key: value for key, value in get_active_settings(config).items() if key not in ("out", "train.epochs")
        }
        fingerprint = get_identity_settings(config) | {
            "seed": None,
            "graph": graph.checksum,
            "train.steps": config.train.steps,
            "reranker": asdict(config.evidence),
        }
        candidates = read_stored_candidates(config, directory)
        task = build_run_task(config, graph, candidates)
        title = "" if task.is_standard else task.title
        breakdowns = (
            parse_breakdowns(stored_breakdown, directory.breakdown_path),
            (stored_breakdown or {}).get("with_evidence", {}),
        )
        return RunRecord(
            str(path), graph, title, tuple(candidates or ()), settings, fingerprint, records, results, *breakdowns
        )

    def get_metrics(self, split: str, use_reranker: bool) -> dict[str, Any] | None:
        """Return the metrics of `split`, if any. With `use_reranker`, they are those of the order `predict` serves."""
        if not self.results:
            return None
        return (self.results.get("with_evidence", self.results) if use_reranker else self.results)[split]


@dataclass(frozen=True)
class SeedGroup:
    """Runs that differ only in the seed."""

    runs: list[RunRecord]

    @property
    def name(self) -> str:
        other_count = len(self.runs) - 1
        return self.runs[0].name + (f" and {other_count} more" if other_count else "")

    @property
    def finished_count(self) -> int:
        return sum(run.results is not None for run in self.runs)

    def compute_mrr(self, split: str, use_reranker: bool = True) -> MeanAndStd | None:
        """Return the mean and standard deviation over the finished runs, or None if there are none."""
        values = [metrics["mrr"] for run in self.runs if (metrics := run.get_metrics(split, use_reranker))]
        return compute_mean_and_std(values) if values else None

    def format_setting(self, key: str) -> str:
        """Return the distinct values of the setting `key` among the runs, separated by commas."""
        values = [run.settings.get(key) for run in self.runs]
        return ", ".join(dict.fromkeys(str(value) for value in values if value is not None))

    def accepts(self, run: RunRecord) -> bool:
        """Whether `run` belongs to this group. A repeated seed does not, as it would understate the deviation."""
        return run.fingerprint == self.runs[0].fingerprint and all(
            run.settings["seed"] != other.settings["seed"] for other in self.runs
        )


@dataclass(frozen=True)
class Leaderboard:
    """The seed groups that share a graph, a protocol and a task, by descending validation MRR after reranking."""

    graph: Graph
    protocol: str
    task_title: str
    groups: list[SeedGroup]

    @property
    def has_reranker(self) -> bool:
        return any("with_evidence" in (run.results or {}) for group in self.groups for run in group.runs)

    @property
    def differing_keys(self) -> list[str]:
        """The settings whose values differ between the groups."""
        keys = []
        for key in list_setting_keys(self.groups):
            values = {group.format_setting(key) for group in self.groups if key in group.runs[0].settings}
            if len(values) > 1 and key not in ("data", "seed", "prepare.cache"):
                keys.append(key)
        return keys


def list_setting_keys(groups: Sequence[SeedGroup]) -> list[str]:
    return list(dict.fromkeys(key for group in groups for key in group.runs[0].settings))


def build_leaderboards(runs: Sequence[RunRecord]) -> list[Leaderboard]:
    leaderboards: dict[tuple[Any, ...], Leaderboard] = {}
    for run in runs:
        protocol = run.settings["evaluation.protocol"]
        key = run.graph.checksum, protocol, run.task_title, run.candidates
        groups = leaderboards.setdefault(key, Leaderboard(run.graph, protocol, run.task_title, [])).groups
        if group := next((other for other in groups if other.accepts(run)), None):
            group.runs.append(run)
        else:
            groups.append(SeedGroup([run]))
    for leaderboard in leaderboards.values():
        leaderboard.groups.sort(key=_compute_validation_mrr, reverse=True)
    return list(leaderboards.values())


def _compute_validation_mrr(group: SeedGroup) -> float:
    mrr = group.compute_mrr("valid")
    return mrr.mean if mrr else -math.inf
