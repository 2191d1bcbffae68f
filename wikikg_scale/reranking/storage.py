"""A reranker's files: `stage.json`, which is written last, and the Arrow files that it lists."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from wikikg_scale.errors import CorruptFileError
from wikikg_scale.storage.arrow import map_columns, write_columns
from wikikg_scale.storage.checksums import (
    compute_file_checksum,
    compute_json_checksum,
    read_json,
    verify_file,
    write_json,
)
from wikikg_scale.storage.disk import commit_path, make_partial_path, remove_path, wrap_write_errors
from wikikg_scale.storage.versions import read_format_version

FORMAT_VERSION = 2
"""Increase it also when the meaning of a feature, a rule or a weight changes."""
DESCRIPTION_FILE = "stage.json"
Tables = dict[str, dict[str, np.ndarray]]


@dataclass(frozen=True)
class StoredReranker:
    """A reranker's files in the current format. They are memory-mapped, so they outlive their replacement on disk.

    Attributes:
        checksum: The checksum of the description as stored, before any migration. `results.json` records it.
    """

    description: dict[str, Any]
    tables: Tables
    checksum: str

    @staticmethod
    def open(directory: Path, weights_checksum: str) -> "StoredReranker | None":
        """Return the reranker in `directory`, or None if there is none for the weights with `weights_checksum`."""
        if not directory.is_dir():
            return None
        remedy = f"Refit the reranker with `wikikg-scale evidence {directory.parent}`, or pass --no-evidence."
        try:
            description = read_json(directory / DESCRIPTION_FILE)
            version = read_format_version(description, directory / DESCRIPTION_FILE, FORMAT_VERSION, remedy)
            if description["weights"] != weights_checksum:
                return None
            tables = {}
            for name, checksum in description["files"].items():
                path = _get_table_path(directory, name, checksum)
                verify_file(path, checksum)
                tables[name] = map_columns(path)
        except CorruptFileError as error:
            raise CorruptFileError(f"{error} {remedy}") from None
        stored = StoredReranker(description, tables, compute_json_checksum(description))
        return _migrate_version_1(stored) if version == 1 else stored


def _migrate_version_1(stored: StoredReranker) -> StoredReranker:
    """Convert version 1, which had one reranker type with a `helps` flag, and one standardisation for all folds."""
    description, inputs = stored.description, stored.description["inputs"]
    weights = stored.tables["networks"]["weights"]
    shared = {"input_mean": inputs["centre"], "input_scale": inputs["scale"], "score_scale": [inputs["score_scale"]]}
    networks = {"weights": weights} | {name: np.tile(values, (len(weights), 1)) for name, values in shared.items()}
    additions = {
        "reranker": "mlp" if description["helps"] else "identity",
        "folds": len(weights),
        "settings": description["settings"] | {"reranker": "mlp"},
    }
    return StoredReranker(description | additions, stored.tables | {"networks": networks}, stored.checksum)


def _get_table_path(directory: Path, name: str, checksum: str) -> Path:
    return directory / Path(f"{name}-{checksum}.arrow").name


def write_reranker(directory: Path, weights_checksum: str, description: dict[str, Any], tables: Tables) -> str:
    """Atomically replace the reranker in `directory`, and return the new one's checksum."""
    with wrap_write_errors(directory):
        output_directory = directory if directory.is_dir() else make_partial_path(directory)
        output_directory.mkdir(exist_ok=True)
        checksums = {}
        for name, columns in tables.items():
            temporary_path = make_partial_path(output_directory / name)
            write_columns(temporary_path, columns)
            checksums[name] = compute_file_checksum(temporary_path)
            commit_path(temporary_path, _get_table_path(output_directory, name, checksums[name]))
        description = {"version": FORMAT_VERSION, "weights": weights_checksum, "files": checksums, **description}
        write_json(output_directory / DESCRIPTION_FILE, description)
        if output_directory != directory:
            commit_path(output_directory, directory)
        table_paths = {_get_table_path(directory, name, checksum) for name, checksum in checksums.items()}
        for path in set(directory.iterdir()) - {directory / DESCRIPTION_FILE, *table_paths}:
            remove_path(path)
    return compute_json_checksum(description)
