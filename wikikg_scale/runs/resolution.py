"""Resolve a command's explicit settings to the config and the graph of its run."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from wikikg_scale.config.defaults import resolve_defaults, validate_model_settings
from wikikg_scale.config.schema import ResolvedConfig
from wikikg_scale.config.settings import Settings, merge_settings, settings_to_config
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.data.labelled_embeddings import read_labelled_embeddings
from wikikg_scale.data.prepare import prepare
from wikikg_scale.errors import UserError
from wikikg_scale.graph.prepared import Graph, is_prepared
from wikikg_scale.runs.directory import RunDirectory
from wikikg_scale.runs.reader_settings import inherit_reader_settings
from wikikg_scale.runs.split_reuse import resolve_with_stored_split

LEARNING_RATE_FRACTION = 0.08
"""The learning rate of a short warm start, as a fraction of the source run's.

At 0.3, an update on a large graph lost more MRR than it could regain.
"""


class StoredSettings(NamedTuple):
    """Settings that apply where a command gives none, and the run directory that they come from."""

    settings: Settings
    directory: RunDirectory | None


def load_stored_settings(given: Settings) -> StoredSettings:
    """Return the settings of the run in `out`, else of the run `init_from`, else the dimension of `init_vectors`."""
    if "out" in given and (resumed_run := RunDirectory.from_path(given["out"])).metadata_path.is_file():
        resumed_run.require_plugins()
        return StoredSettings(resumed_run.read_resume_settings(), resumed_run)
    if "init_from" in given and (source_run := RunDirectory.from_path(given["init_from"])).metadata_path.is_file():
        source_run.require_plugins()
        inherited = source_run.read_inheritable_settings()
        if given.get("model.encoder", inherited["model.encoder"]) != inherited["model.encoder"]:
            inherited = {key: inherited[key] for key in ("model.score", "model.width", "model.inverse")}
        return StoredSettings(inherited, source_run)
    if "init_vectors" in given:
        embedding_dim = next(read_labelled_embeddings(given["init_vectors"])).embeddings.shape[1]
        return StoredSettings({"model.width": embedding_dim}, None)
    return StoredSettings({}, None)


def inherit_source_settings(given: Settings, stored: StoredSettings, source: Any) -> Settings:
    """Return the reader settings of the run `init_from` that fit `source`. A resumed run has its own."""
    if "init_from" not in given or stored.directory != RunDirectory.from_path(given["init_from"]):
        return {}
    if isinstance(source, str) and is_prepared(Path(source).expanduser()):
        return {}
    source_graph = Graph.open(stored.directory.graph_directory, given.get("prepare.cache"))
    return inherit_reader_settings(stored.directory.read_config(), source_graph, source, given, "triples")


def resolve_config_and_graph(
    given: Settings, stored: StoredSettings, graph: Graph | None = None
) -> tuple[ResolvedConfig, Graph]:
    """Merge `given` over `stored`, prepare the graph and resolve the defaults. `graph` overrides the setting `data`."""
    inherited = inherit_source_settings(given, stored, given["data"]) if graph is None and "data" in given else {}
    settings = merge_settings(stored.settings, inherited, given)
    validate_model_settings(settings)
    config = settings_to_config(settings)
    specifies_dataset = any(key == "data" or key.startswith("prepare.") for key in given.keys() - {"prepare.cache"})
    if graph is None and stored.directory and not specifies_dataset:
        settings.setdefault("data", str(stored.directory.graph_directory))
        with suppress(UserError):  # a missing or corrupt graph is prepared again from its source, below
            graph = prepare(stored.directory.graph_directory, PrepareConfig(cache=config.prepare.cache))
        if graph:
            return resolve_defaults(settings, graph), graph
        config = settings_to_config(settings)
    graph = graph or prepare(config.data, config.prepare)
    is_rate_inherited = (
        "optimiser.rate" in stored.settings.keys() - given.keys() and "train.steps" not in stored.settings
    )
    if stored.directory and is_rate_inherited and stored.directory.open_matching_graph(graph) is None:
        # A short warm start has too few steps to recover from the source run's learning rate. On an unchanged graph
        # it falls back to its initial weights instead.
        step_fraction = resolve_defaults(settings, graph).train.steps / stored.directory.read_config().train.steps
        settings["optimiser.rate"] *= min(max(step_fraction, LEARNING_RATE_FRACTION), 1)
    return resolve_with_stored_split(settings, graph)
