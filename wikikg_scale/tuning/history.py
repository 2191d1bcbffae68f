"""The state of a hyperparameter search, stored as `trials.json` in its directory."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wikikg_scale.config.settings import Settings
from wikikg_scale.errors import require
from wikikg_scale.storage.checksums import read_json, write_json
from wikikg_scale.storage.versions import read_format_version

FORMAT_VERSION = 1
HISTORY_FILE_NAME = "trials.json"
BASELINE_PHASE, SHORT_PHASE, SCALED_PHASE = "untuned", "short", "grown"
"""The phases of a search. The values are part of the file format."""


@dataclass(frozen=True)
class Trial:
    """One training run of a search, evaluated on the validation split."""

    phase: str
    hyperparameters: Settings  # the searched values; empty outside the short phase
    settings: Settings  # all overrides of the user's settings, including `train.steps`
    validation_mrrs: list[float]
    stopped_early: bool  # pruned or diverged
    seconds: float

    @property
    def steps(self) -> int:
        return self.settings["train.steps"]

    @property
    def mrr(self) -> float:
        return max(self.validation_mrrs, default=0.0)

    def to_json(self) -> dict[str, Any]:
        """Return this trial's entry in `trials.json`. The keys are part of the file format."""
        return {
            "stage": self.phase,
            "values": self.hyperparameters,
            "settings": self.settings,
            "curve": self.validation_mrrs,
            "stopped": self.stopped_early,
            "seconds": self.seconds,
        }

    @staticmethod
    def from_json(entry: dict[str, Any]) -> "Trial":
        return Trial(
            entry["stage"], entry["values"], entry["settings"], entry["curve"], entry["stopped"], entry["seconds"]
        )


@dataclass
class SearchHistory:
    """All that is needed to resume a search."""

    graph_checksum: str
    fixed_settings: Settings
    short_trial_steps: int | None = None
    elapsed_seconds: float = 0.0
    trials: list[Trial] = field(default_factory=list)

    def get_trials(self, *phases: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.phase in phases]

    def save(self, directory: Path) -> None:
        content = {
            "version": FORMAT_VERSION,
            "graph": self.graph_checksum,
            "given": self.fixed_settings,
            "short_steps": self.short_trial_steps,
            "seconds": self.elapsed_seconds,
            "trials": [trial.to_json() for trial in self.trials],
        }
        write_json(directory / HISTORY_FILE_NAME, content)

    @staticmethod
    def load_or_create(directory: Path, graph_checksum: str, fixed_settings: Settings) -> "SearchHistory":
        """Return the history in `directory`, which must have the same graph and settings, or else an empty one."""
        path = directory / HISTORY_FILE_NAME
        if not path.exists():
            return SearchHistory(graph_checksum, fixed_settings)
        stored: dict[str, Any] = read_json(path)
        read_format_version(stored, path, FORMAT_VERSION)
        require(
            stored["graph"] == graph_checksum, f"{directory} contains a search on another graph. Choose another --out."
        )
        changed_keys = sorted(
            key for key in stored["given"] | fixed_settings if stored["given"].get(key) != fixed_settings.get(key)
        )
        require(
            not changed_keys,
            f"{directory} contains a search with another {', '.join(changed_keys)}. Choose another --out.",
        )
        trials = [Trial.from_json(entry) for entry in stored["trials"]]
        return SearchHistory(graph_checksum, fixed_settings, stored["short_steps"], stored["seconds"], trials)
