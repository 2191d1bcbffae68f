"""Read OpenKE's layout. A split file has a row count, then rows of head, tail and relation ids."""

import re
from dataclasses import replace

import pyarrow as pa

from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.files import SourceFile
from wikikg_scale.data.formats.text import decode_preview, reopen_chunks
from wikikg_scale.data.table_loader import LoadedTriples, load_files
from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.labels import find_label_indices

LABEL_FILES = {"entities": "entity2id.txt", "relations": "relation2id.txt"}
"""Maps a field of `LoadedTriples` to the file that holds the labels for its ids."""


def is_openke(splits: dict[str, list[SourceFile]], config: PrepareConfig) -> bool:
    """Return whether `splits` are OpenKE files. Setting `prepare.columns` or `skip_lines` disables the detection."""
    train = splits["train"][0]
    is_overridden = config.columns is not None or config.skip_lines > 0
    return not is_overridden and train.relative_path.name.startswith("train2id.") and _read_row_count(train) is not None


def find_label_files(files: list[SourceFile], train: SourceFile) -> dict[str, SourceFile]:
    """Return those of `LABEL_FILES` that exist in the same directory as `train`, under the same keys."""
    by_path = {str(file.relative_path).removesuffix(".gz"): file for file in files}
    paths = {field: str(train.relative_path.with_name(name)) for field, name in LABEL_FILES.items()}
    return {field: by_path[path] for field, path in paths.items() if path in by_path}


def read_openke(
    splits: dict[str, list[SourceFile]], label_files: dict[str, SourceFile], config: PrepareConfig
) -> LoadedTriples:
    """Load the triples of `splits`, check their declared row counts, and replace ids with labels."""
    declared_counts = dict.fromkeys(splits, 0)
    for split, files in splits.items():
        for file in files:
            count = _read_row_count(file)
            require(count is not None, f"{file.source_name}, line 1: an OpenKE file must start with its row count.")
            declared_counts[split] += count or 0
    loaded = load_files(splits, replace(config, skip_lines=1, header=False, columns="1,3,2"))
    for split, count in declared_counts.items():
        require(
            count == loaded.split_sizes.get(split, 0),
            f"{splits[split][0].source_name} has {loaded.split_sizes.get(split, 0):,} triples, but its first line "
            f"declares {count:,}. It may be truncated.",
        )
    labels = {field: _look_up_labels(getattr(loaded, field), file, config) for field, file in label_files.items()}
    return replace(loaded, **labels, diagnostics=["read in OpenKE's layout: head, tail, relation", *loaded.diagnostics])


def _read_row_count(file: SourceFile) -> int | None:
    """Return the integer on the first line of `file`: 0 if the file is empty, or None if that line is not one."""
    with file.open() as stream:
        match = re.match(r"\s*(\d+)[ \t]*(?:[\r\n]|$)", decode_preview(stream.peek()) or "0")
    return int(match[1]) if match else None


def _look_up_labels(ids: pa.Array, file: SourceFile, config: PrepareConfig) -> pa.Array:
    """Return the label of each of `ids`, which are strings.

    Each row of `file` is a label, which may contain spaces, followed by its id. The row count on the first line is
    skipped because it has only one field.
    """
    lines = (line for chunk in reopen_chunks(file, config.encoding) for line in chunk.iter_lines())
    rows = [row for line in lines if len(row := line.strip().rsplit(None, 1)) == 2]
    indices = find_label_indices(ids, pa.array([row_id for _, row_id in rows], pa.large_string()))
    for missing_id in ids.filter(pa.array(indices < 0))[:1].to_pylist():
        raise UserError(f"{file.source_name} has no label for the id {missing_id}.")
    labels = pa.array([label for label, _ in rows], pa.large_string()).take(indices)
    require(len(labels.unique()) == len(labels), f"{file.source_name} assigns the same label to several ids.")
    return labels
