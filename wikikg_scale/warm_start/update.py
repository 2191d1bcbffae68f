"""Plan an incremental update: add triples to a run's graph, and fine-tune its weights for a few steps."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wikikg_scale.config.schema import Config
from wikikg_scale.config.settings import Settings, merge_settings
from wikikg_scale.data.embedding_files import EmbeddingFile, merge_features
from wikikg_scale.data.table_loader import concat_display_names, read_display_names, read_triples
from wikikg_scale.errors import UsageError, require
from wikikg_scale.graph.labels import encode_triple_table, extend_labels
from wikikg_scale.graph.prepared import SPLITS, Graph
from wikikg_scale.graph.triples import Side, Triples, isin_large_triples, mark_first_occurrences
from wikikg_scale.graph.writing import FixedNegatives, InMemoryGraph, store_graph_variant
from wikikg_scale.runs.ancestry import ADDED_TRIPLES_DIAGNOSTIC
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.runs.leakage_guard import assign_splits
from wikikg_scale.runs.reader_settings import load_source_layout, resolve_reader_config
from wikikg_scale.runs.resolution import LEARNING_RATE_FRACTION
from wikikg_scale.warm_start.fine_tuning import (
    STEP_FRACTION,
    BaseSchedule,
    compute_base_schedule,
)

NEW_RELATION_STEP_WEIGHT = 6
"""A triple of a new relation adds this many times more steps than another: old entities must be rearranged for it."""
MIN_STEP_COUNT = 100
NEW_RELATION_MIN_STEP_COUNT = 1000
"""The steps that a mostly new relation needs, however few triples it has."""
NEW_RELATION_MAX_STEP_FRACTION = 0.6
"""Limits NEW_RELATION_MIN_STEP_COUNT to this fraction of a short base schedule."""
UNSUPPORTED_SETTINGS = (
    "data",
    "init_from",
    "init_vectors",
    *(f"prepare.{name}" for name in ("seed", "time", "hold_out", "valid_size", "test_size", "train_on_all")),
)


def plan_update(run: str | Path, new_triples: Any, given: Settings) -> tuple[Settings, Graph]:
    """Return the settings and the graph with which `train` updates `run`. `new_triples` is any source of triples."""
    if rejected_keys := given.keys() & UNSUPPORTED_SETTINGS:
        raise UsageError(f"An update keeps the run's graph and its splits, so {min(rejected_keys)} does not apply.")
    source_run = RunDirectory.from_path(run)
    require("out" in given, "An update creates a new run. Give its directory with --out.")
    require(
        RunDirectory.from_path(given["out"]).path.resolve() != source_run.path.resolve(),
        "An update does not modify the existing run. Give another directory as --out.",
    )
    config = source_run.read_config()
    old_graph = Graph.open(source_run.graph_directory, given.get("prepare.cache"))
    graph = _extend_graph(config, old_graph, new_triples, given)
    schedule = _choose_schedule(compute_base_schedule(source_run, old_graph), old_graph, graph)
    # A plain warm start does not inherit these.
    inherited = {"seed": config.seed, "evaluation.protocol": config.evaluation.protocol}
    defaults = {"init_from": str(run), "data": graph.name, "train.validations": 1, **inherited, **schedule}
    return merge_settings(defaults, given), graph


def _choose_schedule(base: BaseSchedule, old_graph: Graph, graph: Graph) -> Settings:
    """Return the steps and the learning rate: fractions of those of `base` that grow with the number of new triples."""
    old_counts, counts = (
        np.bincount(x.triples("train").relation, minlength=graph.num_relations) for x in (old_graph, graph)
    )
    new_counts = counts - old_counts
    new_fraction = float(new_counts.sum() / counts.sum())
    # Each new triple counts by the fraction of its relation that is new.
    new_relation_fraction = float((new_counts**2 / np.maximum(counts, 1)).sum() / counts.sum())
    step_fraction = min(STEP_FRACTION + new_fraction + NEW_RELATION_STEP_WEIGHT * new_relation_fraction, 1)
    steps = max(base.steps * step_fraction, min(MIN_STEP_COUNT, base.steps))
    if (new_counts > old_counts).any():
        steps = max(steps, min(NEW_RELATION_MIN_STEP_COUNT, NEW_RELATION_MAX_STEP_FRACTION * base.steps))
    return {
        "train.steps": math.ceil(steps),
        "optimiser.rate": base.learning_rate * min(round(LEARNING_RATE_FRACTION + new_fraction, 2), 1),
    }


def _extend_graph(config: Config, old_graph: Graph, new_triples: Any, given: Settings) -> Graph:
    """Return `old_graph` with `new_triples` added to training. Existing ids and held-out row indices do not change."""
    prepare_config = resolve_reader_config(config, old_graph, new_triples, given, "triples")
    table = read_triples(new_triples, prepare_config, old_graph.entity_labels)
    entities = extend_labels(old_graph.entity_labels, [table["head"], table["tail"]])
    relations = extend_labels(old_graph.relation_labels, [table["relation"]])
    parsed = encode_triple_table(table, entities, relations)
    splits = {split: old_graph.triples(split) for split in SPLITS}
    distinct_new = parsed.take(
        mark_first_occurrences(parsed) & ~isin_large_triples(parsed, Triples.concatenate(*splits.values()))
    )
    require(distinct_new.size, f"The run's graph already contains all {parsed.size:,} given triples.")
    splits["train"] = Triples.concatenate(splits["train"], distinct_new)
    diagnostics = [
        f"{ADDED_TRIPLES_DIAGNOSTIC}{distinct_new.size:,}",
        f"given triples that are duplicates or already in the graph: {parsed.size - distinct_new.size:,}",
    ]
    if old_graph.manifest.split_method == "random":
        all_triples = Triples.concatenate(splits["valid"], splits["test"], splits["train"])
        can_hold_out = np.ones(all_triples.size, bool)
        train_size = splits["train"].size
        can_hold_out[-train_size : -distinct_new.size] = False  # the run was trained on these
        splits = assign_splits(all_triples, splits["valid"], splits["test"], can_hold_out)
        if inverse_count := train_size - splits["train"].size:
            diagnostics.append(f"new triples held out as inverses of held-out triples: {inverse_count:,}")
    negatives = old_graph.negatives_origin and FixedNegatives(
        old_graph.negatives_origin, partial(_read_fixed_negatives, old_graph)
    )
    extended_graph = InMemoryGraph(entities, relations, splits, diagnostics, negatives, old_graph.manifest.split_method)
    extended_graph = replace(extended_graph, source_layout=load_source_layout(config, old_graph))
    if names_file := prepare_config.names:
        names_config = resolve_reader_config(config, old_graph, names_file, given, "labels")
        names = concat_display_names([read_display_names(Path(names_file), names_config)])
        extended_graph = replace(extended_graph, names=names)
    if prepare_config.features:
        extended_graph = _add_features(extended_graph, old_graph, prepare_config.features)
    return store_graph_variant(old_graph, extended_graph, old_graph.name)


def _add_features(extended_graph: InMemoryGraph, old_graph: Graph, source: str) -> InMemoryGraph:
    file = EmbeddingFile.read_extra_features(source, old_graph)
    entities = file.match_entities(extended_graph.entities)
    diagnostics = extended_graph.diagnostics + file.get_diagnostics(entities, len(extended_graph.entities))
    return replace(extended_graph, diagnostics=diagnostics, features=partial(merge_features, old_graph, file, entities))


def _read_fixed_negatives(graph: Graph, split: str, side: Side) -> np.ndarray:
    return graph.read_fixed_negatives(split, side, np.arange(graph.triples(split).size))
