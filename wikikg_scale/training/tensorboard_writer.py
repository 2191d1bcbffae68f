"""Write a run's metrics to a TensorBoard event file."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

UNPLOTTED_KEYS = ("kind", "step", "seconds", "triples")


class TensorBoardWriter:
    """Appends each record immediately, with no background thread or open file, so a killed run loses no events."""

    def __init__(self, directory: Path, start_step: int) -> None:
        self.path = directory / f"events.out.tfevents.{time.time_ns()}"
        self.start_step = start_step

    def add_record(self, record: Mapping[str, Any]) -> None:
        """Write each metric of a `metrics.jsonl` record as a scalar tagged `<kind>/<metric>`."""
        # Imported lazily, because only rank 0 writes. These modules load much faster than PyTorch's SummaryWriter.
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        scalars = [
            {"tag": f"{record['kind']}/{key}", "simple_value": value}
            for key, value in record.items()
            if key not in UNPLOTTED_KEYS
        ]
        events = [{"step": record["step"], "summary": {"value": scalars}}]
        if not self.path.exists():
            self.path.parent.mkdir(exist_ok=True)
            # A START event makes TensorBoard discard the events that an earlier process logged after the checkpoint.
            events[:0] = [
                {"file_version": "brain.Event:2"},
                {"step": self.start_step + 1, "session_log": {"status": "START"}},
            ]
        with open(self.path, "ab") as file:
            for event in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())
