"""Checkpoint shards. A shard is one Arrow file with consecutive rows of one array."""

from collections.abc import Mapping
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any, NamedTuple

import torch

from wikikg_scale.errors import DivergedError
from wikikg_scale.storage.arrow import write_columns
from wikikg_scale.storage.checksums import compute_file_checksum
from wikikg_scale.storage.disk import fsync_path
from wikikg_scale.tables.vectors import RowBlock


class Shard(NamedTuple):
    """A shard's entry in the manifest. Pickled models depend on this class's import path and field order."""

    file: str
    first_row: int
    row_count: int
    checksum: str  # XXH3-64 of the file

    @staticmethod
    def from_dict(entry: Mapping[str, Any]) -> "Shard":
        return Shard(entry["file"], entry["first_row"], entry["rows"], entry["checksum"])

    def to_dict(self) -> dict[str, Any]:
        return {"file": self.file, "first_row": self.first_row, "rows": self.row_count, "checksum": self.checksum}


def write_shard(directory: Path, name: str, block: RowBlock, executor: Executor) -> Future[Shard]:
    """Write `block` as a shard of the array `name`. `executor` syncs and hashes it while the caller writes the next."""
    if block.rows.is_floating_point() and not torch.isfinite(block.rows.sum()):
        raise DivergedError(f"Training diverged: `{name}` is not finite. Lower the learning rate, optimiser.rate.")
    path = directory / f"{name}-{block.first_row:010d}.arrow"
    write_columns(path, {"rows": block.rows.detach().cpu().numpy()})
    return executor.submit(_finalise_shard, path, block.first_row, len(block.rows))


def _finalise_shard(path: Path, first_row: int, row_count: int) -> Shard:
    fsync_path(path)
    return Shard(path.name, first_row, row_count, compute_file_checksum(path))
