"""MRR broken down by predicted side, by relation and by the target's degree."""

from pathlib import Path
from typing import Any

import numpy as np

from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.triples import Side, Triples
from wikikg_scale.storage.versions import read_format_version

FORMAT_VERSION = 2
Breakdown = dict[str, list[dict[str, Any]]]
"""For one split, maps `direction`, `relation` and `degree` to groups of queries, each with its size and MRR."""


def compute_breakdown(task: Task, triples: Triples, ranks: np.ndarray) -> Breakdown:
    """Group the `ranks` [sides, triples] of `triples`. Empty groups are omitted."""
    graph = task.graph
    reciprocal_ranks = (1 / ranks).ravel()
    sides = np.repeat(task.sides, triples.size)
    targets = np.concatenate([triples.get_query_and_target(side)[1] for side in task.sides])
    degree_buckets = np.frexp(graph.degree[targets])[1]  # degrees 0, 1, 2 to 3, 4 to 7, ...

    def group_by(keys: np.ndarray) -> list[tuple[int, dict[str, float]]]:
        counts, sums = np.bincount(keys), np.bincount(keys, reciprocal_ranks)
        return [(i, {"queries": int(counts[i]), "mrr": sums[i] / counts[i]}) for i in np.flatnonzero(counts).tolist()]

    def describe_relation(index: int) -> dict[str, str | None]:
        names = graph.relation_names
        return {"label": graph.relation_labels[index].as_py(), "name": None if names is None else names[index].as_py()}

    relations = np.tile(triples.relation, len(task.sides))
    return {
        "direction": [{"predicted": Side(i).name.lower(), **metrics} for i, metrics in group_by(sides)],
        "relation": [{**describe_relation(i), **metrics} for i, metrics in group_by(relations)],
        "degree": [{"least": 2**i // 2, "most": 2**i - 1, **metrics} for i, metrics in group_by(degree_buckets)],
    }


def serialise_breakdowns(splits: dict[str, Breakdown]) -> dict[str, Any]:
    """Return the content of `breakdown.json`."""
    return {"version": FORMAT_VERSION, "splits": splits}


def parse_breakdowns(stored: dict[str, Any] | None, path: Path) -> dict[str, Breakdown]:
    """Return each split's breakdown from the content of `breakdown.json`. Version 1 held a single split, or null."""
    if not stored:
        return {}
    if read_format_version(stored, path, FORMAT_VERSION) == 1:
        return {stored["split"]: {key: stored[key] for key in ("direction", "relation", "degree")}}
    return stored["splits"]
