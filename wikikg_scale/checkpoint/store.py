"""A run's checkpoint directory. A save writes to a temporary directory, renames it, then deletes old checkpoints."""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.checkpoint.shards import Shard, write_shard
from wikikg_scale.distributed.world import World
from wikikg_scale.errors import CorruptFileError, UserError
from wikikg_scale.storage.disk import PARTIAL_PREFIX, commit_path, make_partial_path, remove_path, wrap_write_errors
from wikikg_scale.tables.vectors import RowBlock

KEEP_LATEST_COUNT = 2
CheckpointArrays = Mapping[str, Iterable[RowBlock] | str]
"""Maps an array's name to this rank's blocks of it, or to the name of an identical array whose shards it reuses."""


@dataclass(frozen=True)
class CheckpointStore:
    """Saves, lists and deletes the checkpoints `step-N` in `directory`."""

    directory: Path
    world: World

    def get_path(self, step: int) -> Path:
        return self.directory / f"step-{step}"

    def list_steps(self) -> list[int]:
        """Return the steps of the completely written checkpoints, in ascending order."""
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self.directory.glob("step-*"))
        return sorted(int(match[1]) for match in matches if match)

    def open(self, step: int) -> Checkpoint:
        return Checkpoint.open(self.get_path(step))

    def save(self, step: int, arrays: CheckpointArrays, progress: Mapping[str, Any]) -> None:
        """Save a checkpoint atomically. Every rank writes its own rows, then rank 0 renames the directory.

        Args:
            progress: Stored in the manifest under the same keys. This package reads "step" and "best_step".
        """
        partial = self.world.run_on_rank_zero(lambda: self._create_partial_directory(step))
        try:
            shards_by_rank = self.world.run_and_gather(lambda: _write_arrays(partial, arrays))
            checkpoint = Checkpoint(partial, _merge_shard_lists(arrays, shards_by_rank), dict(progress))
            self.world.run_on_rank_zero(lambda: self._commit_checkpoint(checkpoint, step))
        except UserError:
            remove_path(partial)
            raise

    def _create_partial_directory(self, step: int) -> Path:
        """Create a directory with a unique name, so that an orphaned rank of an earlier job cannot write into it."""
        for abandoned in self.directory.glob(f"{PARTIAL_PREFIX}*"):
            remove_path(abandoned)
        partial = make_partial_path(self.get_path(step))
        with wrap_write_errors(f"a checkpoint in {self.directory}"):
            partial.mkdir(parents=True)
        return partial

    def _commit_checkpoint(self, checkpoint: Checkpoint, step: int) -> None:
        with wrap_write_errors(self.get_path(step)):
            checkpoint.write_manifest()
            commit_path(checkpoint.directory, self.get_path(step))
            self._prune_old_checkpoints()

    def _prune_old_checkpoints(self) -> None:
        """Keep the latest checkpoints and the best one that each references, so that each of them is resumable."""
        steps = self.list_steps()
        with suppress(CorruptFileError):  # a corrupt manifest hides which steps are needed, so nothing is deleted
            retained_steps = {
                *steps[-KEEP_LATEST_COUNT:],
                *(self.open(step).progress["best_step"] for step in steps[-KEEP_LATEST_COUNT:]),
            }
            self._delete_checkpoints(set(steps) - retained_steps)

    def prune_finished_run(self, embeddings_suffice: bool) -> None:
        """Delete all checkpoints of a finished run except the latest, for resuming, and the best, for inference.

        Args:
            embeddings_suffice: Whether inference needs only the entity and relation embeddings. If so, a best
                checkpoint that is not the latest is reduced to those arrays.
        """
        latest_step = self.list_steps()[-1]
        best_step = self.open(latest_step).progress["best_step"]
        with wrap_write_errors(self.directory):
            self._delete_checkpoints(set(self.list_steps()) - {latest_step, best_step})
            if embeddings_suffice and best_step not in (None, latest_step):
                best = self.open(best_step).select_inference_arrays()
                best.write_manifest()
                for path in set(best.directory.glob("*.arrow")) - best.get_shard_paths():
                    remove_path(path)

    def _delete_checkpoints(self, steps: Iterable[int]) -> None:
        for step in steps:
            # Rename first, so that a directory named step-N is never partially deleted.
            remove_path(self.get_path(step).rename(make_partial_path(self.get_path(step))))


def _write_arrays(partial: Path, arrays: CheckpointArrays) -> dict[str, list[Shard]]:
    """Write this rank's blocks into the directory `partial`, and return its shards by array name."""
    blocks = ((name, block) for name, source in arrays.items() if not isinstance(source, str) for block in source)
    pending: dict[str, list[Future[Shard]]] = {name: [] for name in arrays}
    try:
        with wrap_write_errors(f"a checkpoint in {partial.parent}"), ThreadPoolExecutor(2) as executor:
            for name, block in blocks:
                pending[name] += [write_shard(partial, name, chunk, executor) for chunk in block.iter_chunks()]
            return {name: [shard.result() for shard in shards] for name, shards in pending.items()}
    except UserError:
        deque(blocks, maxlen=0)  # producing blocks runs collectives, so the other ranks block unless it is exhausted
        raise


def _merge_shard_lists(
    arrays: CheckpointArrays, shards_by_rank: list[dict[str, list[Shard]]]
) -> dict[str, list[Shard]]:
    sources = {name: blocks if isinstance(blocks, str) else name for name, blocks in arrays.items()}
    return {name: [shard for shards in shards_by_rank for shard in shards[source]] for name, source in sources.items()}
