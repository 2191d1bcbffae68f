"""The importer's entry point: convert a data source to a prepared graph, and cache the result."""

import hashlib
import logging
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.embedding_files import EmbeddingFile
from wikikg_scale.data.graph_builder import merge_splits
from wikikg_scale.data.limits import translate_memory_error
from wikikg_scale.data.sources import hash_file, resolve_source
from wikikg_scale.data.table_loader import DISPLAY_NAME_SETTINGS, concat_display_names, read_display_names
from wikikg_scale.errors import require
from wikikg_scale.graph.manifest import FORMAT_VERSION
from wikikg_scale.graph.prepared import Graph, is_prepared, require_empty_or_prepared
from wikikg_scale.graph.writing import assign_names, write_graph
from wikikg_scale.storage.cache import build_once, get_cache_directory

log = logging.getLogger("wikikg_scale")

IMPORTER_VERSION = 3
"""Part of the cache key. Increment it when the same source and settings would produce a different graph."""

DEFAULT_CONFIG = PrepareConfig()


def prepare(source: Any, config: PrepareConfig = DEFAULT_CONFIG, out: str | Path | None = None) -> Graph:
    """Import `source` as a prepared graph, or load it from the cache if its content and settings are unchanged.

    Safe to call from several processes at once: one builds the graph while the others wait.

    Args:
        source: A benchmark's name, `demo`, `synthetic-wikikg2` or a `SyntheticSpec`; the path of a file,
            directory, archive or prepared graph; a DataFrame, Arrow table or array; or a dict that maps split
            names to tables or paths.
        config: How to read and split the source.
        out: An output directory that also receives the graph. Raises a UserError if it holds anything else.
    """
    cache = get_cache_directory(config.cache)
    if out is not None:
        out = Path(out).expanduser()
        require_empty_or_prepared(out)
    if isinstance(source, str | os.PathLike) and is_prepared(Path(source).expanduser()):
        require(
            not (config.has_split_settings or config.train_on_all or config.names or config.features),
            f"{source} is already prepared, so prepare.time, hold_out, valid_size, test_size, train_on_all, names and "
            "features cannot change it. Remove these settings, or pass the original source.",
        )
        config.require_settings_apply((), f"{source}, which is already prepared")
        graph = Graph.open(Path(source).expanduser(), cache).verify()
        require(
            config.seed in (DEFAULT_CONFIG.seed, graph.seed),
            f"{source} was prepared with seed {graph.seed}. Remove prepare.seed={config.seed}, or pass the original "
            "source.",
        )
    else:
        with translate_memory_error(source if isinstance(source, str | os.PathLike) else "the graph"):
            graph = Graph.open(_build_in_cache(source, config, cache), cache)
    if out is not None:
        copy = graph.link_to(out)
        require(
            (copy.entity_names, copy.relation_names) == (graph.entity_names, graph.relation_names),
            f"{out} holds this graph with different display names. Choose another output directory, or delete it.",
        )
        graph = copy
    log.info("%s", graph.summary())
    return graph


def _build_in_cache(raw_source: Any, config: PrepareConfig, cache: Path) -> Path:
    """Return the graph's directory in `cache`, building the graph first on a cache miss."""
    names_file = Path(config.names).expanduser() if config.names else None
    names_digest = names_file and hash_file(names_file, cache)
    source = resolve_source(raw_source, config, cache)
    settings = replace(config, cache=None, names=None)
    key_parts = (FORMAT_VERSION, IMPORTER_VERSION, source.name, source.fingerprint, settings, names_digest)
    features_digest = hash_file(Path(config.features).expanduser(), cache) if config.features else ""
    key = hashlib.sha256((repr(key_parts) + features_digest).encode()).hexdigest()[:32]
    directory = cache / "graphs" / f"{re.sub(r'[^A-Za-z0-9_-]', '_', source.name)[:40]}-{key}"

    def build_graph(temporary_directory: Path) -> None:
        if config.custom_reader_settings:
            config.require_settings_apply(
                source.get_applicable_settings() | (DISPLAY_NAME_SETTINGS if names_file else set()), source.name
            )
        log.info("Preparing %s", source.name)
        display_names = read_display_names(names_file, config) if names_file else None
        feature_file = EmbeddingFile.read(config.features) if config.features else None
        graph = merge_splits(source.read_graph()) if config.train_on_all else source.read_graph()
        display_names = concat_display_names([display_names, graph.names])
        if feature_file:
            entity_ids = feature_file.match_entities(graph.entities.cast(pa.large_string()))
            diagnostics = graph.diagnostics + feature_file.get_diagnostics(entity_ids, len(graph.entities))
            graph = replace(graph, diagnostics=diagnostics, features=lambda: feature_file.iter_features(entity_ids))
        write_graph(temporary_directory, graph, source.name, config.seed, assign_names(display_names, graph))

    build_once(directory, build_graph)
    pa.default_memory_pool().release_unused()  # Training may follow in this process and need the memory.
    return directory
