"""Resolve each type of data source to a name, a content fingerprint and a function that reads it."""

import difflib
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from wikikg_scale.data.benchmark_datasets import BENCHMARKS, Benchmark, fetch_benchmark, find_benchmark
from wikikg_scale.data.columns.triple_schema import TripleSchema
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import is_output_directory, list_data_files, open_source, translate_read_errors
from wikikg_scale.data.graph_builder import build_graph, require_no_split_settings
from wikikg_scale.data.layouts.detection import Layout, detect_layout
from wikikg_scale.data.layouts.split_names import SPLIT_ALIASES
from wikikg_scale.data.reader import get_format_settings, get_source_settings, read_source
from wikikg_scale.data.synthetic import SYNTHETIC_GRAPHS, SyntheticSpec, generate_graph
from wikikg_scale.data.table_loader import LoadedTriples, load_tables
from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.prepared import SPLITS
from wikikg_scale.graph.writing import InMemoryGraph
from wikikg_scale.storage.cache import get_file_digest

BENCHMARK_FILE_CONFIG = PrepareConfig(columns="1,2,3", header=False, quoted=False, trim=False)
"""The reader settings for the text files of every published benchmark."""


class Source(NamedTuple):
    """A resolved data source.

    Attributes:
        fingerprint: A value whose repr changes whenever the result of `read_graph` would. Part of the cache key.
        get_applicable_settings: Returns the names of the reader settings that apply to this source.
    """

    name: str
    fingerprint: object
    read_graph: Callable[[], InMemoryGraph]
    get_applicable_settings: Callable[[], set[str]] = set


def resolve_source(source: Any, config: PrepareConfig, cache: Path) -> Source:
    """Resolve the `source` argument of `prepare`. Local data takes precedence over a graph of the same name."""
    if isinstance(source, SyntheticSpec):
        require_no_split_settings(config)
        return Source(source.name, source, lambda: generate_graph(source, config.seed))
    if not isinstance(source, str | os.PathLike):
        return _resolve_in_memory(source, config)
    require(str(source).strip(), "The data source is empty. Pass a path or a benchmark's name.")
    path = Path(source).expanduser()
    builtin = SYNTHETIC_GRAPHS.get(str(source).lower()) or find_benchmark(str(source))
    if builtin is None or _contains_user_data(path):
        if not os.path.exists(path):
            raise UserError(_format_not_found_error(str(source)))
        return _resolve_path(path, config, cache)
    if isinstance(builtin, Benchmark):
        return _resolve_benchmark(builtin, config, cache)
    return resolve_source(builtin, config, cache)


def _contains_user_data(path: Path) -> bool:
    """Return whether `path`, which is named like a built-in graph, holds data rather than, for example, runs."""
    if not os.path.isdir(path):
        return os.path.exists(path)
    is_data = re.compile(r"(?i)\.(txt|tsv|csv|parquet|arrow|feather|zip|tar|tgz|nt|nq|ttl|xlsx)(\.\w+)?$").search
    return not is_output_directory(path) and any(is_data(file.source_name) for file in list_data_files(path)[0])


def _format_not_found_error(source: str) -> str:
    names = [*SYNTHETIC_GRAPHS, *(benchmark.name for benchmark in BENCHMARKS)]
    matches = difflib.get_close_matches(source.lower(), names, n=1)
    hint = f"Did you mean {matches[0]}?" if matches else f"The known graphs are {', '.join(names)}."
    return f"{source} is neither a file or directory nor the name of a known graph. {hint}"


def hash_file(path: Path, cache: Path) -> str:
    """Return the digest of the file at `path`. Raise a UserError if it is missing or unreadable."""
    require(os.path.isfile(path), f"{path} is not a file.")
    with translate_read_errors(str(path)):
        return get_file_digest(path, cache)


def _resolve_path(path: Path, config: PrepareConfig, cache: Path, keep_duplicates: bool = False) -> Source:
    @contextmanager
    def open_layout() -> Iterator[Layout]:
        with open_source(path) as listing:
            yield detect_layout(listing, path, config, cache, keep_duplicates)

    def compute_fingerprint() -> object:
        """Hash a file, or the input files of a directory. Its other files, such as a growing log, are ignored."""
        if not path.is_dir():
            return hash_file(path, cache), path.suffixes  # The extension can determine the format.
        with open_layout() as layout:
            return [
                (str(file.relative_path), hash_file(path / file.relative_path, cache)) for file in layout.input_files
            ]

    def read_graph() -> InMemoryGraph:
        with open_layout() as layout:
            graph = layout.read_graph()
        require(compute_fingerprint() == fingerprint, f"{path} changed while it was being read.")
        return graph

    def get_applicable_settings() -> set[str]:
        with open_layout() as layout:
            return get_format_settings(layout.input_files, config) if layout.is_tabular else set()

    fingerprint = compute_fingerprint()
    name = path.resolve().name if path.is_dir() else path.name.lstrip(".").partition(".")[0]
    return Source(name, fingerprint, read_graph, get_applicable_settings)


def _resolve_benchmark(benchmark: Benchmark, config: PrepareConfig, cache: Path) -> Source:
    """Fetch `benchmark`. Its file format is fixed, so the reader settings in `config` do not apply."""
    require_no_split_settings(config)
    path = fetch_benchmark(benchmark, cache)
    source = _resolve_path(path, BENCHMARK_FILE_CONFIG, cache, keep_duplicates=True)

    def read_graph() -> InMemoryGraph:
        try:
            graph = source.read_graph()
            sizes = tuple(graph.splits[split].size for split in SPLITS)
            require(sizes == benchmark.split_sizes, f"It has {sizes} triples instead of {benchmark.split_sizes}.")
        except UserError as error:
            raise UserError(
                f"{path} is not the published {benchmark.name}. Delete it to download it again. {error}"
            ) from None
        return replace(graph, source_layout=None)

    return Source(benchmark.name, ("published", source.fingerprint), read_graph)


def _resolve_in_memory(source: Any, config: PrepareConfig) -> Source:
    """Resolve an in-memory table or a dict of splits. The triples are loaded at once, to fingerprint them."""
    tables = source if isinstance(source, Mapping) else {"train": source}
    keys = {SPLIT_ALIASES.get(str(key).lower()): key for key in tables}
    require(
        "train" in keys and None not in keys and len(keys) == len(tables),
        f"A dict of splits needs the key 'train', and may have 'valid' and 'test'. Its keys are {list(tables)}.",
    )
    schema = TripleSchema(config)
    names = {split: f"the {split} table" if tables is source else "the table" for split in SPLITS if split in keys}
    loaded = load_tables({split: read_source(tables[keys[split]], names[split], schema) for split in names}, config)

    def get_applicable_settings() -> set[str]:
        return set().union(*(get_source_settings(table, config) for table in tables.values()))

    return Source("table", _hash_triples(loaded), lambda: build_graph(loaded, config), get_applicable_settings)


def _hash_triples(loaded: LoadedTriples) -> str:
    digest = hashlib.sha256(repr(loaded.split_sizes).encode())
    columns = [loaded.entities, loaded.relations, *loaded.triples, loaded.times, *(loaded.display_names or [])]
    for column in columns:
        for batch in [] if column is None else pa.table({"cells": column}).to_batches():
            digest.update(batch.serialize())
    return digest.hexdigest()
