"""Convert a loaded run to and from the plain data in a pickled `TrainedModel`.

The state contains only built-in types and NumPy arrays, so renaming a class cannot invalidate a pickle. Files are
referenced by path and checksum. The runtime is that of the process that restores the run.
"""

import io
import pickle
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from wikikg_scale.checkpoint.reader import EMBEDDINGS_ARRAY, Checkpoint
from wikikg_scale.config.parsing import load_settings
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import instantiate_config
from wikikg_scale.diagnostics.gpu_self_test import run_gpu_self_test
from wikikg_scale.errors import UserError
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.inference.loaded_run import InductiveRun, LoadedRun
from wikikg_scale.machine.config import RuntimeConfig
from wikikg_scale.machine.runtime import create_runtime, use_device
from wikikg_scale.runs.directory import LEGACY_DEFAULTS, RunDirectory
from wikikg_scale.storage.versions import read_format_version

FORMAT_VERSION = 2
State = dict[str, Any]


def serialize_model(run: LoadedRun, results: dict[str, Any] | None, runtime: RuntimeConfig | None) -> State:
    """Return the state to pickle for a `TrainedModel` with these attributes."""
    return {
        "version": FORMAT_VERSION,
        "path": str(run.directory.path),
        "results": results,
        "runtime": runtime and asdict(runtime),
        "run": _serialize_run(run),
    }


def _serialize_run(run: LoadedRun) -> State:
    state: State = {
        "config": asdict(run.config),
        "graph": _serialize_graph(run.graph),
        "checkpoint": {
            "path": str(run.checkpoint.directory),
            "checksums": _get_embedding_checksums(run.checkpoint),
            "resumable": run.checkpoint.resumable,
        },
    }
    if run.has_opened_reranker:  # otherwise its files are corrupt, and the restored run reports that on first use
        state["reranker_checksum"] = run.stored_reranker and run.stored_reranker.checksum
    if isinstance(run, InductiveRun):
        state["new_entities"] = {
            "embeddings": run.embeddings.cpu().numpy(),
            "ranked_counts": dict(run.ranked_counts),
            "original_graph": run.original_graph and _serialize_graph(run.original_graph),
        }
    return state


def _serialize_graph(graph: Graph) -> State:
    return {"path": str(graph.directory), "cache": str(graph.cache_directory), "checksum": graph.checksum}


def _get_embedding_checksums(checkpoint: Checkpoint) -> list[str]:
    return [shard.checksum for shard in checkpoint.arrays[EMBEDDINGS_ARRAY]]


def restore_run(state: State, runtime_config: RuntimeConfig) -> LoadedRun:
    """Open the files that a migrated `state` references. Raises UserError if any is missing or has changed."""
    read_format_version(state, "The pickled model", FORMAT_VERSION, "Load its run again.")
    run_state = state["run"]
    runtime = create_runtime(runtime_config)
    with use_device(runtime.world.device):
        directory = RunDirectory(Path(state["path"]))
        graph = _restore_graph(run_state["graph"])
        checkpoint = _restore_checkpoint(run_state["checkpoint"])
        directory.require_plugins()
        config = instantiate_config(ResolvedConfig, load_settings(LEGACY_DEFAULTS, run_state["config"]))
        run = LoadedRun(directory, config, graph, checkpoint, runtime)
        if new_entities := run_state.get("new_entities"):
            embeddings = torch.from_numpy(new_entities["embeddings"]).to(runtime.world.device)
            original_graph = new_entities["original_graph"] and _restore_graph(new_entities["original_graph"])
            run = InductiveRun.from_run(run, graph, embeddings, new_entities["ranked_counts"], original_graph)
        if "reranker_checksum" in run_state:
            _restore_reranker(run, run_state["reranker_checksum"])
        run_gpu_self_test(config, runtime, graph)
    return run


def _restore_graph(state: State) -> Graph:
    path = Path(state["path"])
    if path.is_dir() and (graph := Graph.open(path, state["cache"])).checksum == state["checksum"]:
        return graph
    raise _build_stale_files_error(path)


def _restore_checkpoint(state: State) -> Checkpoint:
    path = Path(state["path"])
    if path.is_dir() and _get_embedding_checksums(checkpoint := Checkpoint.open(path)) == state["checksums"]:
        return (checkpoint if state["resumable"] else checkpoint.select_inference_arrays()).hold_files_open()
    raise _build_stale_files_error(path)


def _restore_reranker(run: LoadedRun, checksum: str | None) -> None:
    if checksum is None:
        run.ignore_reranker()  # any stored reranker was fitted after the model was pickled
    elif run.stored_reranker is None or run.stored_reranker.checksum != checksum:
        raise _build_stale_files_error(run.directory.reranker_directory)


def _build_stale_files_error(path: Path) -> UserError:
    return UserError(f"The pickled model's files in {path} are gone or have changed. Load its run again.")


def migrate_state(state: State) -> State:
    """Return `state` in the current format version. It opens no file, so it is safe to call while unpickling."""
    if "version" in state:
        return state
    unpickler = _Version1Unpickler(io.BytesIO(state["_pickled"]))
    unpickler.load()  # the version number
    return {
        "version": FORMAT_VERSION,
        "path": str(state["path"]),
        "results": state["_results"],
        "runtime": state["runtime"] and asdict(state["runtime"]),
        "run": _migrate_run(vars(unpickler.load())),
    }


class _Record:
    """An inert substitute for an instance of any of this package's classes in a version 1 pickle."""

    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any) -> "_Record":
        record = super().__new__(cls)
        if arguments:
            record.arguments = arguments
        return record


class _Version1Unpickler(pickle.Unpickler):
    """Reads version 1, which pickled the run's objects by class path, and its files as persistent id tuples."""

    def find_class(self, module: str, name: str) -> Any:
        return _Record if module.partition(".")[0] == "wikikg_scale" else super().find_class(module, name)

    def persistent_load(self, persistent_id: Any) -> Any:
        match persistent_id:
            case "graph", path, cache, checksum:
                return {"path": str(path), "cache": str(cache), "checksum": checksum}
            case "checkpoint", path, shards, resumable:
                checksums = [shard.arguments[-1] for shard in shards]
                return {"path": str(path), "checksums": checksums, "resumable": resumable}
            case ("stage", _, _, value) | ("tensor", value):
                return value
        return None  # the runtime


def _migrate_run(attributes: Mapping[str, Any]) -> State:
    sections = vars(attributes["config"]).items()
    state = {
        "config": {name: vars(value) if isinstance(value, _Record) else value for name, value in sections},
        "graph": attributes["graph"],
        "checkpoint": attributes["checkpoint"],
    }
    if "stored_stage" in attributes:
        state["reranker_checksum"] = attributes["stored_stage"]
    if "table" in attributes:
        state["new_entities"] = {
            "embeddings": attributes["table"],
            "ranked_counts": attributes["asked"],
            "original_graph": attributes["same_questions"],
        }
    return state
