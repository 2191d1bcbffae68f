"""Render a self-contained HTML report of one or more runs from their logs, without loading weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from itertools import product, zip_longest
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2

from wikikg_scale.errors import UserError, require
from wikikg_scale.reporting import charts
from wikikg_scale.reporting.reranker import build_reranker_section
from wikikg_scale.reporting.runs import Leaderboard, RunRecord, SeedGroup, build_leaderboards, list_setting_keys

GENERATOR_TAG = b'<meta name="generator" content="wikikg-scale">'
CURVES = (
    ("Training loss", "train", "loss"),
    ("Validation MRR, on a sample", "valid", "mrr"),
    ("Throughput, triples/s", "train", "triples_per_second"),
)
SPLIT_TITLES = {"valid": "validation", "test": "test"}
MAX_PLOTTED_GROUPS = 5
"""The limit on seed groups in curves and bar charts. The tables list all groups."""


class _Bar(NamedTuple):
    group_index: int  # among the plotted seed groups
    mrr: float  # mean over seeds


@dataclass
class _Cell:
    """One bucket of queries in one split."""

    query_counts: list[int] = field(default_factory=list)  # the distinct counts among the seed groups
    bars: list[_Bar] = field(default_factory=list)


def _build_breakdown_rows(groups: Sequence[SeedGroup], dimension: str) -> list[tuple[str, dict[str, _Cell]]]:
    """Return each bucket's title and its cell for each split, for the breakdown by `dimension`.

    Degree buckets are sorted by ascending degree, and the others by descending query count.
    """
    rows: dict[str, dict[str, _Cell]] = defaultdict(lambda: defaultdict(_Cell))
    sort_keys: dict[str, int] = {}
    for (index, group), split in product(enumerate(groups), SPLIT_TITLES):
        breakdowns = [run.breakdowns[split][dimension] for run in group.runs if split in run.breakdowns]
        for bucket_by_seed in zip(*breakdowns, strict=True):  # on one graph, every seed has the same buckets
            bucket = bucket_by_seed[0]
            title = _format_bucket_title(dimension, bucket)
            sort_keys[title] = bucket["least"] if dimension == "degree" else -bucket["queries"]
            cell = rows[title][split]
            cell.bars.append(_Bar(index, fmean(entry["mrr"] for entry in bucket_by_seed)))
            if bucket["queries"] not in cell.query_counts:
                cell.query_counts.append(bucket["queries"])
    return [(title, rows[title]) for title in sorted(rows, key=sort_keys.__getitem__)]


def _format_bucket_title(dimension: str, bucket: dict[str, Any]) -> str:
    if dimension == "direction":
        return bucket["predicted"]
    if dimension == "degree":
        return f"{bucket['least']:,}" + (f" to {bucket['most']:,}" if bucket["most"] > bucket["least"] else "")
    return f"{bucket['name']} ({bucket['label']})" if bucket["name"] else bucket["label"]


def _select_plotted_groups(leaderboards: Sequence[Leaderboard]) -> list[SeedGroup]:
    """Take the best groups of all leaderboards in round-robin order."""
    tiers = zip_longest(*(leaderboard.groups for leaderboard in leaderboards))
    return [group for tier in tiers for group in tier if group][:MAX_PLOTTED_GROUPS]


def _build_charts(runs: Sequence[RunRecord]) -> list[charts.Chart]:
    results = []
    for title, record_type, key in CURVES:
        series = [
            [(record["seconds"], record[key]) for record in run.records if record["kind"] == record_type]
            for run in runs
        ]
        if chart := charts.build_time_chart(title, series):
            results.append(chart)
    return results


def _render_page(leaderboards: Sequence[Leaderboard]) -> str:
    groups = [group for leaderboard in leaderboards for group in leaderboard.groups]
    plotted_groups = _select_plotted_groups(leaderboards)
    plotted_runs = [run for group in plotted_groups for run in group.runs]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string((files(__package__) / "report.html").read_text("utf-8")).render(
        leaderboards=leaderboards,
        groups=groups,
        runs=[run for group in groups for run in group.runs],
        plotted_groups=plotted_groups,
        plotted_runs=plotted_runs,
        colour_by_run={run.name: index for index, group in enumerate(plotted_groups) for run in group.runs},
        charts=_build_charts(plotted_runs),
        plot=charts,
        splits={
            split: title
            for split, title in SPLIT_TITLES.items()
            if any(split in run.breakdowns for run in plotted_runs)
        },
        directions=_build_breakdown_rows(plotted_groups, "direction"),
        degrees=_build_breakdown_rows(plotted_groups, "degree"),
        relations=_build_breakdown_rows(plotted_groups, "relation"),
        reranker_sections=[section for group in plotted_groups if (section := build_reranker_section(group.runs[0]))],
        setting_keys=list_setting_keys(groups),
    )


def report(*runs: str | PathLike[str], out: str | PathLike[str] | None = None) -> Path:
    """Write an HTML report of `runs` to `out`, and return its path.

    `out` defaults to `report.html` in the run directory, or in the working directory if there are several runs.
    An existing file is overwritten only if it is a report.
    """
    require(runs, "A report needs at least one run.")
    directories = list(dict.fromkeys(Path(run).expanduser() for run in runs))
    page = _render_page(build_leaderboards([RunRecord.read(directory) for directory in directories]))
    path = Path(out).expanduser() if out else (directories[0] if len(directories) == 1 else Path()) / "report.html"
    require(not path.is_dir(), f"{path} is a directory. Give a file name, such as {path / 'report.html'}.")
    try:
        if path.exists() and path.stat().st_size:
            with open(path, "rb") as file:
                require(GENERATOR_TAG in file.read(200), f"{path} exists and is not a report. Choose another --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, "utf-8", "backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}") from None
    return path
