"""Find the latest intact checkpoint. Corrupt checkpoints are quarantined by renaming, and never deleted."""

import logging
from dataclasses import replace
from itertools import count

from wikikg_scale.checkpoint.reader import Checkpoint
from wikikg_scale.checkpoint.store import CheckpointStore
from wikikg_scale.errors import CorruptFileError
from wikikg_scale.storage.disk import wrap_write_errors

log = logging.getLogger("wikikg_scale")


def recover_checkpoint(store: CheckpointStore) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None if none was saved. All ranks must call it.

    Every shard of that checkpoint, and of the best checkpoint that it references, is verified.
    """
    errors_by_step: dict[int, CorruptFileError] = {}
    steps = store.world.run_on_rank_zero(store.list_steps)
    for step in reversed(steps):
        if error := _find_corruption(store, step):
            errors_by_step[step] = error
        elif store.open(step).resumable:
            store.world.run_on_rank_zero(lambda: _quarantine_checkpoints(store, errors_by_step))
            return _reset_best_if_corrupt(store, store.open(step))
    if steps:
        raise CorruptFileError(
            "".join(f"{error} " for error in errors_by_step.values()) + "No intact checkpoint is left to resume from. "
            f"Restore the files, or move {store.directory} elsewhere to train from step 0."
        )
    return None


def _find_corruption(store: CheckpointStore, step: int) -> CorruptFileError | None:
    world = store.world
    try:
        world.run_and_gather(lambda: store.open(step).verify_shards(world.rank, world.size))
    except CorruptFileError as error:
        return error
    return None


def _quarantine_checkpoints(store: CheckpointStore, errors_by_step: dict[int, CorruptFileError]) -> None:
    for step, error in errors_by_step.items():
        paths = (store.directory / (f"damaged-step-{step}" + (f"-{n}" if n > 1 else "")) for n in count(1))
        destination = next(path for path in paths if not path.exists())
        with wrap_write_errors(destination):
            store.get_path(step).rename(destination)
        log.warning("%s Moved that checkpoint to %s; the run continues without it.", error, destination)


def _reset_best_if_corrupt(store: CheckpointStore, latest: Checkpoint) -> Checkpoint:
    """Return `latest`, with its best step cleared if the best checkpoint is corrupt.

    Lost weights cannot be recomputed, so model selection restarts and the results record `lost_best_step`.
    """
    best_step = latest.progress["best_step"]
    if best_step in (None, latest.progress["step"]) or (error := _find_corruption(store, best_step)) is None:
        return latest
    overrides = {"best_step": None, "best_mrr": None, "lost_best_step": best_step}
    updated = replace(latest, progress=latest.progress | overrides)

    def reset_best() -> None:
        if store.get_path(best_step).exists():
            _quarantine_checkpoints(store, {best_step: error})
        updated.write_manifest()
        log.warning("The best checkpoint, of step %d, is lost. Selecting a new best from later steps.", best_step)

    store.world.run_on_rank_zero(reset_best)
    return updated
