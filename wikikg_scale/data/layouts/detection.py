"""Detect the layout of a directory or archive, and read its files as one graph."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from wikikg_scale.data.columns.lookup_schemas import DisplayNameSchema
from wikikg_scale.data.columns.names import find_entity_columns
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import FileListing, SourceFile, format_file_list
from wikikg_scale.data.formats import detect_format
from wikikg_scale.data.graph_builder import build_graph, require_no_split_settings
from wikikg_scale.data.layouts.ogb import find_ogb_root, read_ogb
from wikikg_scale.data.layouts.openke import find_label_files, is_openke, read_openke
from wikikg_scale.data.layouts.split_names import assign_splits
from wikikg_scale.data.reader import read_files
from wikikg_scale.data.table_loader import concat_display_names, load_files
from wikikg_scale.errors import require
from wikikg_scale.graph.writing import InMemoryGraph

NODE_FILE_NAME = re.compile(r"(?i)(?<![a-z])(nodes?|vertices|entities)(?![a-z])")


class Layout(NamedTuple):
    """The files that a source's graph is read from, and the function that reads it.

    Attributes:
        is_tabular: Whether `input_files` are tables, to which reader settings may apply.
    """

    input_files: list[SourceFile]
    read_graph: Callable[[], InMemoryGraph]
    is_tabular: bool = True


def detect_layout(
    listing: FileListing, path: Path, config: PrepareConfig, cache: Path, keep_duplicates: bool
) -> Layout:
    """Determine the role of each file in `listing`, which lists the source at `path`."""
    files, diagnostics = listing
    if (root := find_ogb_root(files)) is not None:
        require_no_split_settings(config)
        input_files = [file for file in files if file.relative_path.parent.name in ("time", "mapping")]
        return Layout(input_files, partial(read_ogb, files, root, str(path), cache / "graphs"), is_tabular=False)
    if config.names and path.is_dir():
        names_file = Path(config.names).expanduser().resolve()
        files = [file for file in files if (path / file.relative_path).resolve() != names_file]
        require(files, f"{path} holds no files of triples.")
    splits = assign_splits(files, str(path))
    openke_labels = find_label_files(files, splits["train"][0]) if is_openke(splits, config) else None

    node_files = [file for file in splits["train"] if _is_node_table(file, config)] if len(splits["train"]) > 1 else []
    if node_files:
        splits["train"] = [file for file in splits["train"] if file not in node_files]
        require(splits["train"], f"{path} holds only node tables, and no triples.")
        diagnostics.append(f"read display names from node tables: {format_file_list(node_files)}")
    if len(splits["train"]) > 1:
        diagnostics.append(
            f"read {len(splits['train']):,} files as parts of one graph: {format_file_list(splits['train'])}"
        )
    input_files = [*chain(*splits.values()), *node_files, *(openke_labels or {}).values()]
    input_paths = {file.relative_path for file in input_files}
    if unused := [file for file in files if file.relative_path not in input_paths]:
        diagnostics.append(f"skipped files that belong to no split: {format_file_list(unused)}")

    def read_graph() -> InMemoryGraph:
        loaded = load_files(splits, config) if openke_labels is None else read_openke(splits, openke_labels, config)
        node_tables = [block.cells for reader in read_files(node_files, _make_node_schema(config)) for block in reader]
        display_names = concat_display_names([*node_tables, loaded.display_names])
        loaded = replace(loaded, display_names=display_names, diagnostics=diagnostics + loaded.diagnostics)
        return build_graph(loaded, config, keep_duplicates)

    return Layout(input_files, read_graph)


def _make_node_schema(config: PrepareConfig) -> DisplayNameSchema:
    return DisplayNameSchema(PrepareConfig(encoding=config.encoding, delimiter=config.delimiter, trim=config.trim))


def _is_node_table(file: SourceFile, config: PrepareConfig) -> bool:
    """Return whether `file` is a node table, as KGX, Gephi and Neo4j write next to their edges.

    Its file name must match `NODE_FILE_NAME`, and its header must have an id and a name but no head and tail.
    """
    if not NODE_FILE_NAME.search(file.relative_path.name):
        return False
    schema = _make_node_schema(config)
    with file.open() as stream:
        header = detect_format(file, stream, config).read_table(file, stream, schema).header or []
    return schema.has_known_names(header) and not find_entity_columns(header)
