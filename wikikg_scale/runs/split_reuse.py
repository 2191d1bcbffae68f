"""Reuse an existing run's random split when the same triples now split differently, such as after sorting the rows."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from wikikg_scale.config.defaults import resolve_defaults
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import Settings
from wikikg_scale.errors import UserError
from wikikg_scale.graph.labels import find_label_indices
from wikikg_scale.graph.prepared import SPLITS, Graph, is_prepared
from wikikg_scale.graph.triples import Triples, compute_triple_keys
from wikikg_scale.graph.writing import InMemoryGraph, store_graph_variant
from wikikg_scale.runs.directory import RunDirectory, get_identity_settings

log = logging.getLogger("wikikg_scale")

_DEFAULT_DIRECTORY_NAME = re.compile(r"(?P<graph_name>.*)-[0-9a-f]{8}", re.DOTALL)


def resolve_with_stored_split(settings: Settings, source: Graph) -> tuple[ResolvedConfig, Graph]:
    """Return the resolved config and the graph to train on.

    The graph is `source`, unless the same command already started a run on another random split of the same triples.
    In that case the config's `out` is that run, and the graph has its split.
    """
    config = resolve_defaults(settings, source)
    if source.manifest.split_method != "random" or is_prepared(Path(config.data).expanduser()):
        return config, source
    for directory in _list_candidate_runs(config, source):
        with suppress(UserError):  # not a run, or a corrupt one, which training reports if it uses the directory
            if directory.open_matching_graph(source) is None and (
                match := _match_stored_run(directory, settings, source)
            ):
                return match
    return config, source


def _list_candidate_runs(config: ResolvedConfig, source: Graph) -> list[RunDirectory]:
    """List the directories in which this command may have started a run.

    A default directory's name hashes the checksum of the split graph, so it cannot be computed for an unknown split.
    The candidates are then all default directories with the same graph name.
    """
    directory = RunDirectory.from_config(config, source)
    if config.out or directory.metadata_path.exists():
        return [directory]
    graph_name = _parse_graph_name(directory.path)
    return [
        RunDirectory(path) for path in sorted(directory.path.parent.glob("*")) if _parse_graph_name(path) == graph_name
    ]


def _parse_graph_name(path: Path) -> str | None:
    """Return the graph name in a default run directory's name, or None for any other name."""
    match = _DEFAULT_DIRECTORY_NAME.fullmatch(path.name)
    return match["graph_name"] if match else None


def _match_stored_run(
    directory: RunDirectory, settings: Settings, source: Graph
) -> tuple[ResolvedConfig, Graph] | None:
    """Return the config and the graph that resume the run in `directory`, or None if it is a different run."""
    stored_graph = Graph.open(directory.graph_directory, source.cache_directory)
    stored_config = directory.read_config()
    # The run's defaults were resolved on its source graph, whose split sizes differ from its own after a warm start.
    configs = [resolve_defaults(settings, graph) for graph in (stored_graph, source)]
    matching_configs = [
        config
        for config in configs
        if get_identity_settings(config) == get_identity_settings(stored_config)
        and config.train.steps == stored_config.train.steps
    ]
    config = (matching_configs or configs)[0]
    if not (matching_configs or config.out):
        return None
    if _get_split_settings(config) != _get_split_settings(stored_config) or not _have_same_triples(
        stored_graph, source
    ):
        return None
    log.info("Reusing the stored split of %s, which has the same triples.", directory.path)
    splits = {split: stored_graph.triples(split) for split in SPLITS}
    diagnostics = ["split reused from the existing run"]
    graph = InMemoryGraph(
        stored_graph.entity_labels, stored_graph.relation_labels, splits, diagnostics, split_method="random"
    )
    return replace(config, out=str(directory.path)), store_graph_variant(source, graph, source.name)


def _get_split_settings(config: ResolvedConfig) -> tuple[object, ...]:
    return config.prepare.valid_size, config.prepare.test_size, config.prepare.hold_out


def _have_same_triples(stored: Graph, source: Graph) -> bool:
    """Whether both graphs have the same split method, the same seed and the same set of labelled triples."""
    stored_summary, source_summary = (
        (
            graph.manifest.split_method,
            graph.seed,
            graph.num_entities,
            graph.num_relations,
            sum(graph.manifest.triple_counts.values()),
        )
        for graph in (stored, source)
    )
    if stored_summary != source_summary:
        return False
    entity_ids = find_label_indices(stored.entity_labels, source.entity_labels)
    relation_ids = find_label_indices(stored.relation_labels, source.relation_labels)
    if entity_ids.min() < 0 or relation_ids.min() < 0:
        return False
    (head, relation, tail), source_triples = (
        Triples.concatenate(*map(graph.triples, SPLITS)) for graph in (stored, source)
    )
    stored_triples = Triples(entity_ids[head], relation_ids[relation], entity_ids[tail])
    stored_keys, source_keys = np.split(compute_triple_keys(Triples.concatenate(stored_triples, source_triples)), 2)
    return np.array_equal(np.sort(stored_keys), np.sort(source_keys))
