"""The settings with which a command reads a file for a run: those of the run's source, under the explicit ones."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from wikikg_scale.config.schema import Config
from wikikg_scale.config.settings import Settings, nest_settings, settings_to_config
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.formats import detect_format
from wikikg_scale.data.table import MEMORY_FORMAT
from wikikg_scale.errors import UserError
from wikikg_scale.graph.manifest import SourceLayout
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.queries.source_settings import Content, open_first_file, select_source_settings
from wikikg_scale.runs.ancestry import is_updated_graph
from wikikg_scale.runs.directory import RunDirectory

log = logging.getLogger("wikikg_scale")


def resolve_reader_config(
    config: Config, graph: Graph, source: Any, given: Settings, content: Content
) -> PrepareConfig:
    """Return the config for reading `source`, a path or an in-memory table, for the run with `config` and `graph`."""
    return settings_to_config(inherit_reader_settings(config, graph, source, given, content) | given).prepare


def inherit_reader_settings(config: Config, graph: Graph, source: Any, given: Settings, content: Content) -> Settings:
    """Return the settings `prepare.*` of the run's source that fit `source`, except those in `given`."""
    layout = load_source_layout(config, graph)
    if layout is None:
        return {}
    if isinstance(source, Mapping):  # a dict of splits, or else of columns
        source = source.get("train", source)
    selected = select_source_settings(layout, graph, source, nest_settings(given).get("prepare", {}), content)
    inherited = {f"prepare.{name}": value for name, value in selected.items()}
    if inherited:
        log.info("Reading like the run's source: %s", ", ".join(f"{key}={x!r}" for key, x in inherited.items()))
    return inherited


def load_source_layout(config: Config, graph: Graph) -> SourceLayout | None:
    """Return how the run's source was read, or None if it needed no settings.

    A graph of release 0.3 or earlier does not record this, so it is recovered from the run's `config`.
    """
    if graph.manifest.source_layout:
        return graph.manifest.source_layout
    if config.init_from and is_updated_graph(graph.manifest):  # `config` describes only the added file
        with suppress(UserError):  # the earlier run may have been deleted
            parent = RunDirectory.from_path(config.init_from)
            parent_graph = Graph.open(parent.graph_directory, graph.cache_directory)
            if sum(parent_graph.manifest.triple_counts.values()) < sum(graph.manifest.triple_counts.values()):
                return load_source_layout(parent.read_config(), parent_graph)
        return None
    settings = config.prepare.custom_reader_settings
    return SourceLayout(_detect_source_format(config), None, settings) if settings else None


def _detect_source_format(config: Config) -> str | None:
    """Return the name of the format of `config.data`, or None if that file is gone."""
    if config.data == "table":
        return MEMORY_FORMAT
    with suppress(UserError), open_first_file(config.data) as file, file.open() as stream:
        return detect_format(file, stream, config.prepare).name
    return None
