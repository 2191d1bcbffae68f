"""Read a checkpoint, independently of the world size that saved it."""

import json
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from wikikg_scale.checkpoint.shards import Shard
from wikikg_scale.errors import CorruptFileError, UserError
from wikikg_scale.kernels.memory import to_read_only_tensor
from wikikg_scale.storage.arrow import map_columns
from wikikg_scale.storage.checksums import compute_json_checksum, verify_file, write_json
from wikikg_scale.storage.open_files import OpenFiles
from wikikg_scale.storage.versions import read_format_version
from wikikg_scale.tables.vectors import RowBlock

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
READ_CHUNK_BYTES = 1 << 24
"""Limits the mapped pages while loading. They count as resident memory, on top of the table that is being filled."""
EMBEDDINGS_ARRAY = "vectors"
"""The array with the up-to-date embedding of every entity. Inference needs nothing else from an encoder."""
INFERENCE_ARRAYS = (EMBEDDINGS_ARRAY, "relations.weights")


@dataclass(frozen=True)
class Checkpoint:
    """The manifest of one checkpoint directory. Each shard's checksum is verified when the shard is read."""

    directory: Path
    arrays: dict[str, list[Shard]]
    progress: dict[str, Any]  # the training loop's state, as stored in the manifest
    resumable: bool = True  # False if only the arrays for inference are left
    _open_files: OpenFiles = field(default_factory=OpenFiles, compare=False)

    @staticmethod
    def open(directory: Path) -> "Checkpoint":
        path = directory / MANIFEST_FILE
        try:
            manifest = json.loads(path.read_bytes())
            if "version" not in manifest:
                raise KeyError("version")
            read_format_version(manifest, path, FORMAT_VERSION)
            if manifest.pop("checksum") != compute_json_checksum(manifest):
                raise ValueError("checksum mismatch")
            arrays = {name: [Shard.from_dict(x) for x in shards] for name, shards in manifest["arrays"].items()}
            return Checkpoint(directory, arrays, manifest["progress"], manifest.get("resumable", True))
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise CorruptFileError(f"{path} is missing or corrupt: {error}.") from None
        except OSError as error:  # may be transient, so it is not reported as corruption
            raise UserError(f"Cannot read {path}: {error}") from None

    def write_manifest(self) -> None:
        arrays = {name: [x.to_dict() for x in shards] for name, shards in self.arrays.items()}
        content = {"version": FORMAT_VERSION, "progress": self.progress, "resumable": self.resumable, "arrays": arrays}
        write_json(self.directory / MANIFEST_FILE, content)

    def select_inference_arrays(self) -> "Checkpoint":
        """Return a copy with only the entity and relation embeddings, which suffice for a table encoder's inference."""
        return replace(self, arrays={name: self.arrays[name] for name in INFERENCE_ARRAYS}, resumable=False)

    def get_shard_paths(self) -> set[Path]:
        return {self._get_shard_path(shard) for shards in self.arrays.values() for shard in shards}

    def hold_files_open(self) -> "Checkpoint":
        """Return a copy that keeps the shard files open, so it stays readable after the run has deleted them."""
        return replace(self, _open_files=OpenFiles(self.get_shard_paths()))

    def _get_shard_path(self, shard: Shard) -> Path:
        return self.directory / Path(shard.file).name

    def _verify_shard(self, shard: Shard) -> Path:
        """Verify the shard's checksum, and return the path from which to read it."""
        path = self._get_shard_path(shard)
        verify_file(path, shard.checksum, read_path=self._open_files.get_read_path(path))
        return self._open_files.get_read_path(path)

    def verify_shards(self, rank: int = 0, world_size: int = 1) -> None:
        """Verify the checksums of the shards assigned to `rank`, or raise `CorruptFileError`.

        Each shard is assigned to exactly one rank, usually one that will load it.
        """
        row_counts = {name: self.count_rows(name) for name in self.arrays}
        local_shards = (
            shard
            for name, shards in self.arrays.items()
            for shard in shards
            if shard.first_row * world_size // row_counts[name] == rank
        )
        for shard in dict.fromkeys(local_shards):
            self._verify_shard(shard)

    def count_rows(self, name: str) -> int:
        return sum(shard.row_count for shard in self.arrays[name])

    def map_array(self, name: str) -> list[RowBlock]:
        """Memory-map the array `name` as one read-only block per shard."""
        cpu = torch.device("cpu")
        return [
            RowBlock(x.first_row, to_read_only_tensor(map_columns(self._verify_shard(x))["rows"], cpu))
            for x in self.arrays[name]
        ]

    def read_array(self, name: str) -> Tensor:
        """Copy the array `name` into one tensor. Intended for small arrays."""
        return torch.cat([block.rows for block in self.map_array(name)])

    def read_into(self, name: str, destination: RowBlock) -> None:
        """Copy the rows `destination.ids` of the array `name` into `destination`, one shard at a time."""
        ids = destination.ids
        cpu = torch.device("cpu")
        chunk_size = max(READ_CHUNK_BYTES // max(destination.rows[:1].nbytes * ids.step, 1), 1)
        for shard in self.arrays[name]:
            start, stop = bisect_left(ids, shard.first_row), bisect_left(ids, shard.first_row + shard.row_count)
            if start < stop:
                path = self._verify_shard(shard)
                for offset in range(start, stop, chunk_size):
                    chunk = destination.rows.detach()[offset : min(offset + chunk_size, stop)]
                    stored = map_columns(path)["rows"][ids[offset] - shard.first_row :: ids.step]
                    chunk.copy_(to_read_only_tensor(stored[: len(chunk)], cpu))
