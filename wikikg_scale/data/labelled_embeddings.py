"""Read entity labels with their embeddings from a Parquet file, an Arrow file or an export directory."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from wikikg_scale.errors import UserError, require

LABEL_COLUMNS = ("label", "entity", "id")
"""Names of the label column, case-insensitive and in order of preference. A file with none of them must have only one
column besides the embeddings."""
ROW_CHUNK_SIZE = 1 << 15


class LabelledEmbeddings(NamedTuple):
    labels: pa.Array  # large_string
    embeddings: np.ndarray  # float32 [labels, embedding_dim]


def read_labelled_embeddings(source: str | Path) -> Iterator[LabelledEmbeddings]:
    """Yield the embeddings in chunks. Raise a UserError if one is missing, not finite or of a different dimension."""
    path = Path(source).expanduser()
    require(path.exists(), f"{source} does not exist.")
    dim = None
    try:
        for labels, lists in _read_npy_export(path) if (path / "entities.npy").is_file() else _read_table(path):
            require(not labels.null_count, f"{source}: a label is missing.")
            lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
            dim = dim or int(lengths[0])
            _reject_rows(source, labels, lengths == 0, "has no vector")
            _reject_rows(source, labels, lengths != dim, f"differs in dimension from the first vector ({dim})")
            values = lists.flatten().cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False).reshape(-1, dim)
            _reject_rows(source, labels, ~np.isfinite(values).all(1), "has a value that is missing or not finite")
            yield LabelledEmbeddings(labels, values)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {source} as Parquet or Arrow, or as an export: {error}") from None
    require(dim, f"{source} holds no vectors.")


def _reject_rows(source: str | Path, labels: pa.Array, is_invalid: np.ndarray, problem: str) -> None:
    if is_invalid.any():
        raise UserError(f"{source}: {labels[int(is_invalid.argmax())].as_py()!r} {problem}.")


def _read_table(path: Path) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Yield (labels, embeddings) chunks of a Parquet or Arrow file. An export's untrained entities are skipped."""
    file = path / "entities.parquet" if path.is_dir() else path
    with open(file, "rb") as stream:
        file_format = (
            pa.dataset.ParquetFileFormat(page_checksum_verification=True) if stream.read(4) == b"PAR1" else "ipc"
        )
    dataset = pa.dataset.dataset(file, format=file_format)
    label_column, embedding_column = _find_columns(dataset.schema, file)
    is_export = (file.parent / "export.json").is_file() and "degree" in dataset.schema.names
    row_filter = pc.field("degree") > 0 if is_export else None
    for batch in dataset.to_batches(
        [label_column, embedding_column], row_filter, batch_size=ROW_CHUNK_SIZE, batch_readahead=1
    ):
        if len(batch):
            yield batch[label_column].cast(pa.large_string()), batch[embedding_column]


def _find_columns(schema: pa.Schema, file: Path) -> tuple[str, str]:
    """Return the names of the label column and the embedding column."""
    list_columns = [field.name for field in schema if hasattr(field.type, "value_field")]
    scalars = [name for name in schema.names if name not in list_columns and not name.startswith("__index_level_")]
    label_columns = [name for known in LABEL_COLUMNS for name in scalars if name.lower() == known][:1] or scalars
    require(
        len(list_columns) == 1 and len(label_columns) == 1,
        f"{file} has the columns {schema.names}. It needs exactly one column of lists of numbers, and one called "
        "`label`.",
    )
    return label_columns[0], list_columns[0]


def _read_npy_export(directory: Path) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Yield (labels, embeddings) chunks of a NumPy export, skipping the entities with no training triple."""
    labels = pa.array(json.loads((directory / "entity_labels.json").read_bytes()), pa.large_string())
    values = np.load(directory / "entities.npy", mmap_mode="r")
    trained_ids = np.flatnonzero(np.load(directory / "entity_degrees.npy"))
    for start in range(0, len(trained_ids), ROW_CHUNK_SIZE):
        rows = trained_ids[start : start + ROW_CHUNK_SIZE]
        yield labels.take(rows), pa.FixedSizeListArray.from_arrays(pa.array(values[rows].ravel()), values.shape[1])
