"""Read ogbl-wikikg2's zip file or directory without the `ogb` package, keeping its ids, labels and negatives."""

from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow as pa
import pyarrow.csv

from wikikg_scale.data.files import SourceFile
from wikikg_scale.data.layouts.torch_file import load_arrays
from wikikg_scale.errors import UserError, require
from wikikg_scale.graph.prepared import NEGATIVES_PER_SIDE, SPLITS
from wikikg_scale.graph.triples import Side, Triples
from wikikg_scale.graph.writing import FixedNegatives, InMemoryGraph

NEGATIVE_KEYS = {Side.HEAD: "head_neg", Side.TAIL: "tail_neg"}


def find_ogb_root(files: list[SourceFile]) -> PurePosixPath | None:
    """Return the directory that contains `split/time/*.pt`, or None if `files` are not in OGB's layout."""
    roots = {file.relative_path.parents[2] for file in files if file.relative_path.match("split/time/*.pt")}
    require(len(roots) < 2, f"The source holds several OGB datasets: {sorted(map(str, roots))}. Pass only one.")
    return roots.pop() if roots else None


def read_ogb(
    files: list[SourceFile], root: PurePosixPath, source_name: str, temporary_directory: Path
) -> InMemoryGraph:
    """Read the dataset under `root`. Split files inside an archive are copied to `temporary_directory` one by one."""
    by_path = {file.relative_path: file for file in files}

    def get_file(path: str) -> SourceFile:
        require(root / path in by_path, f"{source_name} is in OGB's layout but has no {root / path}.")
        return by_path[root / path]

    split_files = {split: get_file(f"split/time/{split}.pt") for split in SPLITS}
    entities = _read_labels(get_file("mapping/nodeidx2entityid.csv.gz"))
    relations = _read_labels(get_file("mapping/reltype2relid.csv.gz"))
    arrays = {}
    for split in reversed(SPLITS):  # The test file is the largest, so loading it first lowers peak memory.
        arrays[split] = load_arrays(split_files[split], temporary_directory)
        _validate_arrays(arrays[split], split, len(entities), len(relations), split_files[split].source_name)
    splits = {split: Triples(*(arrays[split][key] for key in Triples._fields)) for split in SPLITS}
    negatives = FixedNegatives("ogb", lambda split, side: arrays[split].pop(NEGATIVE_KEYS[side]))
    return InMemoryGraph(entities, relations, splits, negatives=negatives)


def _read_labels(file: SourceFile) -> pa.Array:
    """Read a CSV file of (index, label) rows with a header, and return the labels in index order."""
    with file.open() as stream:
        try:
            table = pa.csv.read_csv(
                pa.BufferReader(stream.read()),
                pa.csv.ReadOptions(column_names=["index", "label"], skip_rows=1),
                pa.csv.ParseOptions(newlines_in_values=True),
                pa.csv.ConvertOptions(column_types={"index": pa.int64(), "label": pa.large_string()}),
            ).sort_by("index")
        except pa.ArrowInvalid as error:
            raise UserError(f"{file.source_name} is not a table of (index, label): {error}") from None
    require(
        np.array_equal(table["index"], np.arange(table.num_rows)),
        f"{file.source_name} must list each index from 0 to {table.num_rows - 1} once, below a header.",
    )
    return table["label"].combine_chunks()


def _validate_arrays(
    arrays: dict[str, np.ndarray], split: str, num_entities: int, num_relations: int, source_name: str
) -> None:
    """Check the shapes and id ranges of a split's arrays. The kernels index with these ids without bounds checks."""
    triple_count = arrays["head"].size if "head" in arrays else 0
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(Triples._fields, (triple_count,))
    if split != "train":
        shapes |= dict.fromkeys(NEGATIVE_KEYS.values(), (triple_count, NEGATIVES_PER_SIDE))
    for key, shape in shapes.items():
        require(key in arrays, f"{source_name} has no array {key!r}.")
        require(arrays[key].shape == shape, f"{source_name}: {key} has shape {arrays[key].shape}, expected {shape}.")
        id_count = num_relations if key == "relation" else num_entities
        max_id = arrays[key].max(initial=0)
        require(max_id < id_count, f"{source_name}: {key} holds the id {max_id}, but only {id_count} ids have a label.")
    require(triple_count or split != "train", f"{source_name} is empty: there are no triples to train on.")
