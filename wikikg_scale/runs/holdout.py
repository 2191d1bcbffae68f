"""The holdout: training triples withheld from the embedding model, so that the reranker can be fitted on them."""

import logging

import numpy as np

from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.data.inverse_triples import InverseGroups, find_inverse_groups
from wikikg_scale.data.splitting import split_at_random
from wikikg_scale.errors import UserError, require
from wikikg_scale.evaluation.task import Task
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.graph.triples import Triples, isin_large_triples, isin_triples, mark_first_occurrences
from wikikg_scale.graph.writing import InMemoryGraph, store_graph_variant
from wikikg_scale.reranking.config import MIN_FITTING_TRIPLES
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.runs.holdout_groups import infer_split_groups
from wikikg_scale.runs.leakage_guard import MAX_NEW_HELD_OUT_FRACTION
from wikikg_scale.runs.lineage import load_source_lineage

log = logging.getLogger("wikikg_scale")

GROUP_MARGIN = 20
"""A sample of whole groups can fall just short of the minimum size. It is then redrawn with this many more triples."""


def validate_holdout_size(config: ResolvedConfig, graph: Graph) -> None:
    train_size = graph.triples("train").size
    holdout_size = config.evidence.hold_back
    max_size = train_size // 2 if train_size >= 2 * MIN_FITTING_TRIPLES else 0
    require(
        holdout_size <= max_size,
        f"evidence.hold_back is {holdout_size:,}, over half of the {train_size:,} training triples. "
        f"Set it to {max_size}{' or less' if max_size else ''}.",
    )


def create_holdout(config: ResolvedConfig, task: Task, directory: RunDirectory) -> None:
    """Sample the holdout and write its row indices to the run directory, unless it is already there."""
    if not config.evidence.hold_back or directory.holdout_path.exists():
        return
    require(
        not any(directory.checkpoint_directory.glob("step-*")),
        f"{directory.holdout_path} is missing. Restore it, or start a new run.",
    )
    holdout = _sample_holdout(config, task, config.evidence.hold_back)
    rows = np.flatnonzero(isin_triples(task.graph.triples("train"), holdout))
    directory.write_holdout_rows(rows)
    if len(rows):
        log.info("Holding out %s training triples from embedding training, to fit the reranker.", f"{len(rows):,}")


def select_fitting_triples(config: ResolvedConfig, task: Task, directory: RunDirectory) -> tuple[Triples, np.ndarray]:
    """Return the holdout or else the validation triples, and the rows that a reranker may be fitted on."""
    train = task.graph.triples("train")
    if config.evidence.hold_back:
        triples = train.take(directory.read_holdout_rows())
        return triples, np.flatnonzero(task.mark_included(triples))
    triples = task.graph.triples("valid")
    return triples, np.flatnonzero(task.mark_included(triples) & ~isin_large_triples(triples, train))


def describe_fitting_shortage(config: ResolvedConfig, task: Task, directory: RunDirectory) -> str | None:
    """Return why the run has too few triples to fit a reranker on, and any remedy that works. None if it has enough."""
    count = len(select_fitting_triples(config, task, directory)[1])
    if count >= MIN_FITTING_TRIPLES:
        return None
    shortage = f"A reranker needs {MIN_FITTING_TRIPLES} held-out triples to fit on, and the run has {count}."
    try:
        can_hold_back = _sample_holdout(config, task, MIN_FITTING_TRIPLES).size > 0
    except UserError:  # a warm start resumes without its source
        return shortage
    if can_hold_back:
        return f"{shortage} Train again with --evidence.hold_back {MIN_FITTING_TRIPLES} and another --out."
    is_warm_start = config.init_from or config.init_vectors
    noun = "triples that its initial weights were not trained on" if is_warm_start else "training triples"
    return f"{shortage} Its task has too few {noun} to hold that many back."


def _sample_holdout(config: ResolvedConfig, task: Task, size: int) -> Triples:
    """Sample about `size` of the task's triples, and the rest of their groups, as the held-out splits were sampled.

    The holdout has at most half of the task's training triples, and none that the initial weights were trained on. It
    is empty if it would be too small to fit a reranker on.
    """
    graph = task.graph
    train = graph.triples("train")
    train = train.take(mark_first_occurrences(train))
    is_included = task.mark_included(train)
    max_size = int(is_included.sum()) // 2
    if max_size < MIN_FITTING_TRIPLES:
        return train.take(slice(0))
    groups = _find_groups(graph, train)
    is_allowed = None
    if source := load_source_lineage(config, graph):
        labels = graph.entity_labels, graph.relation_labels
        is_allowed = ~groups.expand_mask(~isin_triples(train, source.remap_split("holdout", *labels)))
        if np.count_nonzero(is_allowed & is_included) < MIN_FITTING_TRIPLES:
            is_allowed = ~isin_triples(train, source.remap_split("trained", *labels))
            max_size = int(MAX_NEW_HELD_OUT_FRACTION * np.count_nonzero(is_allowed & is_included))
    for margin in (0, GROUP_MARGIN):
        holdout = split_at_random(train, min(size + margin, max_size), 0, graph.seed, is_allowed, groups, is_included)[
            "valid"
        ]
        if np.count_nonzero(task.mark_included(holdout)) >= MIN_FITTING_TRIPLES:
            return holdout
    return train.take(slice(0))


def _find_groups(graph: Graph, train: Triples) -> InverseGroups:
    """Group the triples that are held out together. With no validation split to imitate, assume a random one."""
    valid = graph.triples("valid")
    if graph.manifest.split_method == "random" or not valid.size:
        return find_inverse_groups(train)
    return infer_split_groups(train, valid)


def exclude_holdout(graph: Graph, directory: RunDirectory) -> Graph:
    """Return the graph that the embedding model is trained on: `graph` without the holdout, with the same ids."""
    rows = directory.read_holdout_rows()
    if len(rows) == 0:
        return graph
    train = graph.triples("train")
    empty = train.take(slice(0))
    splits = {"train": Triples(*(np.delete(column, rows) for column in train)), "valid": empty, "test": empty}
    return store_graph_variant(graph, InMemoryGraph(graph.entity_labels, graph.relation_labels, splits), graph.name)
