"""Log training metrics to `metrics.jsonl`, to TensorBoard, and to a progress bar or the log."""

import json
import logging
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from wikikg_scale.errors import UserError, require
from wikikg_scale.storage.disk import write_text_atomically
from wikikg_scale.training.tensorboard_writer import TensorBoardWriter

log = logging.getLogger("wikikg_scale")
LOG_INTERVAL_SECONDS = 10
"""The minimum time between log lines with the training loss, which replace the progress bar outside a terminal."""
REQUIRED_METRICS = {"train": ("seconds", "loss", "triples_per_second"), "valid": ("seconds", "mrr")}


def read_records(path: Path) -> list[dict[str, Any]]:
    """Read and validate the records of a metrics file. Ignore an unterminated last line, which a killed run leaves."""
    records = []
    for line_number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else [], 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        is_valid = isinstance(record, dict) and isinstance(record.get("step"), int) and _has_required_metrics(record)
        require(is_valid, f"{path}, line {line_number} is corrupt. Delete that line: the file is only a log.")
        records.append(record)
    return records


def _has_required_metrics(record: dict[str, Any]) -> bool:
    names = REQUIRED_METRICS.get(str(record.get("kind")), ())
    return "kind" in record and all(isinstance(record.get(name), int | float) for name in names)


class MetricsLogger:
    """Writes metrics to `path` and displays progress. On every rank but 0, `path` is None and it does nothing."""

    def __init__(self, path: Path | None, start_step: int, total_steps: int) -> None:
        self.path = path
        self.total_steps = total_steps
        self.last_log_time = time.monotonic()
        show_progress = path is not None and log.isEnabledFor(logging.INFO)
        self.progress_bar = tqdm(
            total=total_steps, initial=start_step, unit="step", disable=None if show_progress else True, leave=False
        )
        if path is not None:  # drop the records after the checkpoint, because those steps will be repeated
            lines = [json.dumps(x) + "\n" for x in read_records(path) if start_step and x["step"] <= start_step]
            write_text_atomically(path, "".join(lines))
        self.tensorboard = None if path is None else TensorBoardWriter(path.with_name("tensorboard"), start_step)

    def advance_progress_bar(self) -> None:
        self.progress_bar.update()

    def log_training(self, step: int, seconds: float, loss: float, triples_per_second: float) -> None:
        self._write_record(kind="train", step=step, seconds=seconds, loss=loss, triples_per_second=triples_per_second)
        message = f"loss {loss:.4f}, {triples_per_second:,.0f} triples/s"
        self.progress_bar.set_postfix_str(message, refresh=False)
        if self.progress_bar.disable and time.monotonic() - self.last_log_time > LOG_INTERVAL_SECONDS:
            self._log_message(step, message)

    def log_validation(self, step: int, seconds: float, metrics: dict[str, float]) -> None:
        self._write_record(kind="valid", step=step, seconds=seconds, **metrics)
        self._log_message(step, f"validation MRR {metrics['mrr']:.4f} on {metrics['triples']:,} triples")

    def close(self) -> None:
        self.progress_bar.close()

    def _log_message(self, step: int, message: str) -> None:
        self.last_log_time = time.monotonic()
        if self.path is not None:
            with tqdm.external_write_mode():
                log.info("step %s of %s: %s", f"{step:,}", f"{self.total_steps:,}", message)

    def _write_record(self, **record: Any) -> None:
        if self.path is not None and self.tensorboard is not None:
            try:
                with open(self.path, "a") as file:
                    file.write(json.dumps(record) + "\n")
                self.tensorboard.add_record(record)
            except OSError as error:
                raise UserError(f"Cannot write {error.filename or self.path}: {error}") from None
