"""Explicit settings: a flat mapping that contains only the keys that were set.

Unlike a `Config`, it shows which settings a command leaves unset, so that those can come from a stored `run.json`,
the score function or the graph.
"""

from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass
from typing import Any, TypeVar

from wikikg_scale.config.schema import Config
from wikikg_scale.config.suggestions import format_suggestion
from wikikg_scale.errors import UsageError

Settings = dict[str, Any]
"""Values by dotted key, such as `model.width`."""
ConfigT = TypeVar("ConfigT", bound=Config)

_TRAINING_LENGTH_KEYS = {"train.steps", "train.epochs"}
"""Mutually exclusive ways to set the length of training."""


def flatten_settings(nested: Mapping[str, Any]) -> Settings:
    """Convert one nested dict for each section to dotted keys."""
    flat: Settings = {}
    for name, value in nested.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return flat


def nest_settings(settings: Settings) -> dict[str, Any]:
    """Convert dotted keys to one nested dict for each section."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    return nested


def config_to_settings(config: Config) -> Settings:
    return flatten_settings(asdict(config))


DEFAULTS = config_to_settings(Config())
SECTIONS = {field.name for field in fields(Config) if is_dataclass(field.type)}


def reject_unknown_settings(settings: Mapping[str, Any]) -> None:
    """Raise UsageError with one line, and a suggestion if there is one, for each key that is not in the schema."""
    lines = []
    for key in settings:
        if key not in DEFAULTS:
            problem = f"{key} is a section, not a setting." if key in SECTIONS else f"Unknown setting {key}."
            advice = format_suggestion(str(key), DEFAULTS, "`wikikg-scale train --help` lists all settings.")
            lines.append(f"{problem} {advice}")
    if lines:
        raise UsageError("\n".join(lines))


def merge_settings(*layers: Mapping[str, Any]) -> Settings:
    """Merge `layers`, with later ones taking priority. None unsets a setting whose default is None."""
    settings: Settings = {}
    for layer in layers:
        length_keys = {key for key in _TRAINING_LENGTH_KEYS if layer.get(key) is not None}
        if length_keys == _TRAINING_LENGTH_KEYS:
            raise UsageError("Give train.steps or train.epochs, not both.")
        replaced_keys = _TRAINING_LENGTH_KEYS if length_keys else set()
        settings = {key: value for key, value in settings.items() if key not in replaced_keys} | dict(layer)
    return {key: value for key, value in settings.items() if value is not None or DEFAULTS.get(key) is not None}


def instantiate_config(config_class: type[ConfigT], settings: Mapping[str, Any]) -> ConfigT:
    """Instantiate `config_class` from `settings`. Each section validates its own values."""
    reject_unknown_settings(settings)
    values: dict[str, Any] = {}
    for field in fields(config_class):
        if is_dataclass(field.type):
            section_class: Any = field.type
            prefix = f"{field.name}."
            values[field.name] = section_class(
                **{key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
            )
        elif field.name in settings:
            values[field.name] = settings[field.name]
    return config_class(**values)


def settings_to_config(settings: Mapping[str, Any]) -> Config:
    return instantiate_config(Config, settings)
