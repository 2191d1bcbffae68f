"""The run directory, which contains everything needed to resume a run or use it for inference."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from wikikg_scale.config.parsing import load_settings
from wikikg_scale.config.schema import Config, ResolvedConfig
from wikikg_scale.config.settings import Settings, config_to_settings, instantiate_config
from wikikg_scale.encoders.catalogue import ENCODERS
from wikikg_scale.errors import CorruptFileError, UserError, require
from wikikg_scale.graph.prepared import Graph, is_prepared
from wikikg_scale.reranking.config import RerankerConfig
from wikikg_scale.runs.plugins import find_plugin_files, require_plugins
from wikikg_scale.storage.checksums import read_json, write_json
from wikikg_scale.storage.versions import read_format_version

FORMAT_VERSION = 1
MACHINE_SETTINGS = ("runtime.device", "runtime.kernels", "runtime.threads", "runtime.cuda_graph", "runtime.collectives")
MUTABLE_SETTINGS = (
    "data",
    "out",
    "prepare.",
    "checkpoint.",
    "train.steps",
    "train.epochs",
    "train.log_every",
    *MACHINE_SETTINGS,
    *(f"evidence.{x.name}" for x in fields(RerankerConfig) if x.name != "hold_back"),
)
"""Key prefixes of the settings that may change on resuming. The graph is compared by its checksum instead."""
LEGACY_DEFAULTS = {
    "sampling.typed": 0.0,
    "sampling.negative_classes": 1,
    "loss.l2": 0.0,
    "loss.n3": 0.0,
    "init_vectors": None,
    "evidence.enabled": False,
    "evidence.hold_back": 0,
    "evaluation.relations": None,
    "evaluation.side": "both",
    "evaluation.among_file": None,
    "evaluation.among_answers": False,
    "sampling.pool": 0,
    "sampling.shared_by": "group",
    "model.precision": "auto",
    "attention.feed_forward": 0,
}
"""The values implied when a stored run predates a setting.

A setting that has this value is left out of the hash in the default directory name, so that the name stays the same.
"""
NON_INHERITED_SETTINGS = (
    "data", "out", "seed", "init_", "prepare.", "runtime.", "checkpoint.",
    "train.steps", "train.log_every", "sampling.negative_classes", "evaluation.protocol", "evidence.hold_back",
)  # fmt: skip
"""Key prefixes that a warm start does not inherit, because they are specific to a graph, a machine or one run."""


def get_active_settings(config: Config) -> Settings:
    """Return the settings of `config`, without the sections of the encoders that it does not use."""
    encoder = ENCODERS.get(config.model.encoder.lower())
    active_section = encoder.section if encoder else None
    inactive_prefixes = tuple(f"{x.section}." for x in ENCODERS.values() if x.section not in (None, active_section))
    return {key: value for key, value in config_to_settings(config).items() if not key.startswith(inactive_prefixes)}


def get_identity_settings(config: Config) -> Settings:
    """Return the settings that determine the training result, and therefore identify a run."""
    config = replace(config, init_from=config.init_from and os.path.normpath(config.init_from))
    return {key: value for key, value in get_active_settings(config).items() if not key.startswith(MUTABLE_SETTINGS)}


@dataclass(frozen=True)
class RunDirectory:
    """The paths in a run directory, and access to its metadata in `run.json`."""

    path: Path

    @staticmethod
    def from_path(path: str | Path) -> "RunDirectory":
        return RunDirectory(Path(path).expanduser())

    @staticmethod
    def from_config(config: ResolvedConfig, graph: Graph) -> "RunDirectory":
        """Return `config.out`, or a directory named by a hash of the graph and settings, so that a rerun resumes."""
        hashed_settings = {
            key: x for key, x in get_identity_settings(config).items() if (key, x) not in LEGACY_DEFAULTS.items()
        }
        digest = hashlib.sha256(json.dumps([graph.checksum, config.train.steps, hashed_settings]).encode())
        return RunDirectory.from_path(config.out or f"runs/{Path(graph.name).name}-{digest.hexdigest()[:8]}")

    @property
    def metadata_path(self) -> Path:
        return self.path / "run.json"

    @property
    def graph_directory(self) -> Path:
        return self.path / "graph"

    @property
    def inherited_triples_path(self) -> Path:
        return self.path / "inherited.arrow"

    @property
    def ancestry_path(self) -> Path:
        return self.path / "ancestry.json"

    @property
    def candidates_path(self) -> Path:
        return self.path / "candidates.json"

    @property
    def checkpoint_directory(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def results_path(self) -> Path:
        return self.path / "results.json"

    @property
    def status_path(self) -> Path:
        return self.path / "status.json"

    @property
    def breakdown_path(self) -> Path:
        return self.path / "breakdown.json"

    @property
    def reranker_directory(self) -> Path:
        return self.path / "evidence"

    @property
    def holdout_path(self) -> Path:
        return self.path / "held_back.json"

    def read_holdout_rows(self) -> np.ndarray:
        """Return the holdout triples' indices in the training split. The embeddings are not trained on them."""
        if not self._read_metadata()["config"].get("evidence", {}).get("hold_back"):
            return np.arange(0)
        stored = read_json(self.holdout_path)
        read_format_version(stored, self.holdout_path, FORMAT_VERSION)
        return np.array(stored["rows"], np.int64)

    def write_holdout_rows(self, rows: np.ndarray) -> None:
        write_json(self.holdout_path, {"version": FORMAT_VERSION, "rows": rows.tolist()})

    def read_metrics_file(self, path: Path) -> dict[str, Any]:
        """Read `results_path` or `breakdown_path`."""
        try:
            return read_json(path)
        except CorruptFileError as error:
            raise CorruptFileError(
                f"{error} To regenerate it, delete {self.results_path} and rerun the `train` command."
            ) from None

    def read_matching_results(self, config: Config) -> dict[str, Any] | None:
        """Return the stored results if they are for `config.train.steps` steps, otherwise None."""
        try:
            results = read_json(self.results_path)
            return results if results["planned_steps"] == config.train.steps else None
        except (UserError, KeyError):  # training regenerates the results
            return None

    def _read_metadata(self) -> dict[str, Any]:
        require(self.metadata_path.is_file(), f"{self.path} is not a run directory: it has no run.json.")
        stored = read_json(self.metadata_path)
        if not {"version", "graph", "config"} <= stored.keys():
            raise CorruptFileError(f"{self.metadata_path} is corrupt: it lacks the key version, graph or config.")
        read_format_version(stored, self.metadata_path, FORMAT_VERSION)
        return stored

    def read_settings(self) -> Settings:
        """Return the resolved settings that the run was trained with."""
        return load_settings(LEGACY_DEFAULTS, self._read_metadata()["config"])

    def read_config(self) -> ResolvedConfig:
        try:
            return instantiate_config(ResolvedConfig, self.read_settings())
        except TypeError as error:
            raise UserError(f"{self.metadata_path} is corrupt: {error}") from None

    def write_config(self, config: ResolvedConfig) -> None:
        """Overwrite the stored config. `config` may differ from it only in MUTABLE_SETTINGS."""
        write_json(self.metadata_path, self._read_metadata() | {"config": asdict(config)})

    def read_resume_settings(self) -> Settings:
        """Return the stored settings, without those that are specific to a machine or an output path."""
        settings = {key: x for key, x in self.read_settings().items() if key not in ("out", *MACHINE_SETTINGS)}
        if not os.path.isdir(os.path.expanduser(settings.get("prepare.cache", ""))):  # the run may have been moved
            settings.pop("prepare.cache", None)
        return settings

    def read_inheritable_settings(self) -> Settings:
        """Return the stored settings that a warm start from this run inherits."""
        return {key: x for key, x in self.read_settings().items() if not key.startswith(NON_INHERITED_SETTINGS)}

    def require_plugins(self) -> None:
        require_plugins(self._read_metadata().get("plugins", {}), self.read_settings(), self.path)

    def create_directory(self) -> None:
        """Create the directory. Raise `UserError` if the path exists and is neither empty nor a run directory."""
        is_empty = not self.path.exists() or (self.path.is_dir() and not any(self.path.glob("[!.]*")))
        require(
            is_empty or self.metadata_path.exists(),
            f"{self.path} exists and is not a run directory. Choose another --out.",
        )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot create the run directory {self.path}: {error}") from None

    def open_matching_graph(self, source: Graph) -> Graph | None:
        """Return the run's graph if it is intact and is `source` or was derived from it, otherwise None."""
        matches = (
            self.metadata_path.exists()
            and is_prepared(self.graph_directory)
            and source.checksum in self._read_graph_checksums()
        )
        try:
            return Graph.open(self.graph_directory, source.cache_directory).verify() if matches else None
        except UserError:  # `initialise_run` repairs the graph or reports the error
            return None

    def _read_graph_checksums(self) -> set[str]:
        stored = self._read_metadata()
        return {stored["graph"], stored.get("source", stored["graph"])}

    def initialise_run(self, config: ResolvedConfig, graph: Graph, source: Graph | None = None) -> None:
        """Write `run.json` and link the graph. Raise `UserError` if the directory holds a different run.

        Args:
            source: The graph from which `graph` was derived by a new split, if there is one.
        """
        checksums = {"graph": graph.checksum, "source": (source or graph).checksum}
        if self.metadata_path.exists():
            self._require_same_run(config, graph)
            if checksums["source"] == graph.checksum:  # resumed from the run's graph, so keep the source
                checksums["source"] = self._read_metadata().get("source", graph.checksum)
        plugins = find_plugin_files(config_to_settings(config))
        write_json(
            self.metadata_path, {"version": FORMAT_VERSION, **checksums, "plugins": plugins, "config": asdict(config)}
        )
        run_graph = (
            graph.repair(self.graph_directory) if self.graph_directory.is_dir() else graph.link_to(self.graph_directory)
        )
        run_graph.copy_names_from(graph)

    def _require_same_run(self, config: ResolvedConfig, graph: Graph) -> None:
        stored = self.read_config()
        checksum = self._read_metadata()["graph"]
        if len({x.init_from and Path(x.init_from).expanduser().resolve() for x in (stored, config)}) == 1:
            stored = replace(stored, init_from=config.init_from)
        old, new = get_identity_settings(stored), get_identity_settings(config)
        changes = [f"{key} was {old[key]} and is now {new[key]}" for key in new if old.get(key, new[key]) != new[key]]
        if checksum != graph.checksum:
            try:
                Graph.open(self.graph_directory, graph.cache_directory).verify()
            except CorruptFileError:
                raise CorruptFileError(
                    f"The graph in {self.graph_directory} is corrupt and cannot be rebuilt from {graph.name}, "
                    "whose checksum differs. Restore the directory or the original source data."
                ) from None
            changes = [f"its graph has checksum {checksum[:12]}, and {graph.name} has {graph.checksum[:12]}"]
        elif config.train.steps < stored.train.steps:
            changes.append(f"train.steps was {stored.train.steps} and cannot be reduced to {config.train.steps}")
        require(not changes, f"{self.path} holds a different run: {'; '.join(changes)}. Choose another --out.")
