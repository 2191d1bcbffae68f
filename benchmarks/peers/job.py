"""Files exchanged between the benchmark and a peer library's process. Imported in both virtual environments."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Job(NamedTuple):
    directory: Path
    num_entities: int
    num_relations: int
    splits: dict[str, np.ndarray]  # int64 [triples, 3]: head, relation, tail
    settings: dict[str, Any]

    def write(self) -> None:
        self.directory.mkdir(parents=True)
        (self.directory / "job.json").write_text(json.dumps([self.num_entities, self.num_relations, self.settings]))
        np.savez(self.directory / "splits.npz", allow_pickle=False, **self.splits)

    @staticmethod
    def read(directory: Path) -> "Job":
        num_entities, num_relations, settings = json.loads((directory / "job.json").read_text())
        return Job(directory, num_entities, num_relations, dict(np.load(directory / "splits.npz")), settings)

    def save_weights(self, entities: np.ndarray, relations: np.ndarray) -> None:
        """Save `entities` [N, d] and `relations` [R, parts, d] in wikikg-scale's layout."""
        np.savez(self.directory / "weights.npz", entities=entities, relations=relations)

    def load_weights(self) -> tuple[np.ndarray, np.ndarray]:
        saved = np.load(self.directory / "weights.npz")
        return saved["entities"], saved["relations"]

    def save_metrics(self, metrics: dict[str, Any]) -> None:
        (self.directory / "metrics.json").write_text(json.dumps(metrics))

    def load_metrics(self) -> dict[str, Any]:
        return json.loads((self.directory / "metrics.json").read_text())
