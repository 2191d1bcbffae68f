"""The Python API for training and tuning."""

from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from typing import TYPE_CHECKING, Any

from wikikg_scale.config.parsing import load_settings
from wikikg_scale.config.schema import Config
from wikikg_scale.config.settings import Settings, merge_settings, settings_to_config
from wikikg_scale.distributed.stop import listen_for_stop
from wikikg_scale.graph.prepared import Graph
from wikikg_scale.machine.process import set_temporary_environment
from wikikg_scale.trained_model import Location, TrainedModel, load

if TYPE_CHECKING:
    from wikikg_scale.training.loop import ValidationCallback
    from wikikg_scale.tuning.tune import TuningResult


@set_temporary_environment()
def train(
    data: Any = None,
    config: Config | Location | Mapping[str, Any] | None = None,
    *,
    on_validation: "ValidationCallback | None" = None,
    **settings: Any,
) -> TrainedModel:
    """Train a model. If the same call already started a run, resume it, or open it if it is finished.

    Args:
        data: Any value of `--data`; a DataFrame, Arrow table, DGLGraph, array or list of triples; or a dict from split
            names to those. Defaults to the config's `data`.
        config: A YAML file or a `Config`.
        on_validation: Called with a dict of `step`, `seconds` and the metrics after each validation. If it returns
            true, training stops and the run keeps its best weights so far.
        settings: Overrides of the config: `out="runs/a", model={"width": 64}, train={"steps": 500}`.
    """
    from wikikg_scale.orchestration.train import train as train_run  # lazy: inference does not need it

    explicit_settings, graph = _load_settings_and_graph(data, config, settings)
    if graph:
        explicit_settings["data"] = graph.name
    return load(
        train_run(explicit_settings, graph, on_validation=on_validation).path,
        settings_to_config(explicit_settings).runtime,
    )


@set_temporary_environment()
def tune(
    data: Any = None,
    config: Config | Location | Mapping[str, Any] | None = None,
    *,
    minutes: float = 10,
    **settings: Any,
) -> "TuningResult":
    """Search the unset hyperparameters for the best validation MRR, and write them as a recipe in `out`.

    `minutes` is the time budget, and the other arguments are those of `train`. The result's `recipe` is the path of
    a YAML file to pass to `train` as `config`.
    """
    from wikikg_scale.tuning.tune import tune as run_search

    explicit_settings, graph = _load_settings_and_graph(data, config, settings)
    if graph:
        explicit_settings = {
            key: value
            for key, value in explicit_settings.items()
            if key == "prepare.cache" or not key.startswith("prepare.")
        }
        explicit_settings["data"] = str(graph.directory)
    with listen_for_stop() as stop:
        return run_search(explicit_settings, minutes, stop)


def _load_settings_and_graph(
    data: Any, config: Config | Location | Mapping[str, Any] | None, settings: dict[str, Any]
) -> tuple[Settings, Graph | None]:
    """Return the explicit settings, and a graph if `data` is in memory. A name or path becomes the setting `data`."""
    from wikikg_scale.data.prepare import prepare
    from wikikg_scale.runs.resolution import inherit_source_settings, load_stored_settings

    is_name_or_path = isinstance(data, str | PathLike)
    settings |= {"data": data} if is_name_or_path else {}
    explicit_settings = load_settings(asdict(config) if isinstance(config, Config) else config, settings)
    if data is None or is_name_or_path:
        return explicit_settings, None
    if isinstance(data, Graph):
        return explicit_settings, data
    stored = load_stored_settings(explicit_settings)
    explicit_settings = inherit_source_settings(explicit_settings, stored, data) | explicit_settings
    return explicit_settings, prepare(
        data, settings_to_config(merge_settings(stored.settings, explicit_settings)).prepare
    )
