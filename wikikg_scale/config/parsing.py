"""Parse settings from flags, YAML files and mappings. An unknown key is an error."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace

from wikikg_scale.config.files import read_config_file
from wikikg_scale.config.schema import Config
from wikikg_scale.config.settings import (
    DEFAULTS,
    SECTIONS,
    Settings,
    flatten_settings,
    merge_settings,
    nest_settings,
    reject_unknown_settings,
    settings_to_config,
)
from wikikg_scale.config.suggestions import format_suggestion
from wikikg_scale.errors import UsageError

LABEL_LIST_SETTINGS = ("--prepare.hold_out", "--evaluation.relations")
"""Settings whose flag is repeated to give several labels."""
_UNRECOGNISED_PREFIX = "unrecognized arguments: "

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | None


class Parser(ArgumentParser):
    """Argument parser that accepts any string as a label, and raises UsageError instead of exiting."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})
        self._label_flags: set[str] = set()

    def add_label_argument(self, flag: str, help: str, group: Any = None) -> None:
        """Add an option whose value is a list with one label for each occurrence, or None if it is absent."""
        (group or self).add_argument(flag, metavar="LABEL", help=help)
        self._label_flags.add(flag)

    def parse_args(self, args: Sequence[str] | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        labels_by_flag, other_args = self._extract_labels(sys.argv[1:] if args is None else args)
        options = super().parse_args(other_args, **kwargs)
        for flag, labels in labels_by_flag.items():
            is_unset = flag in LABEL_LIST_SETTINGS and labels == ["null"]  # `null` unsets any setting
            options[flag.removeprefix("--")] = None if is_unset else labels
        return options

    def _extract_labels(self, args: Sequence[str]) -> tuple[dict[str, list[str]], list[str]]:
        """Separate labels from the other arguments: argparse would read the label `-x` as a flag, and drop `--`."""
        label_flags = self._label_flags | (self._option_string_actions.keys() & LABEL_LIST_SETTINGS)
        labels_by_flag: dict[str, list[str]] = {}
        other_args = []
        tokens = iter(args)
        for token in tokens:
            flag, equals_sign, inline_value = token.partition("=")
            if flag not in label_flags:
                other_args.append(token)
            elif (label := inline_value if equals_sign else next(tokens, None)) is None:
                raise UsageError(f"{flag} needs a label.")
            else:
                labels_by_flag.setdefault(flag, []).append(label)
        return labels_by_flag, other_args

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if message.startswith(_UNRECOGNISED_PREFIX):
            unknown_flags = re.findall(r"(?<= )--?[A-Za-z][^\s=]*", message)
            message = (
                "\n".join(f"Unknown option {flag}. {self._suggest_flag(flag)}" for flag in unknown_flags) or message
            )
        elif match := re.match(r'Parser key "(\w+)":\sUnable to load config', message):  # such as `--model TransE`
            message = f"--{match[1]} is a section, not a setting. {self._suggest_flag(match[1])}"
        raise UsageError(message) from None

    def _suggest_flag(self, flag: str) -> str:
        # jsonargparse adds `--section` for each section and `--name+` for each list.
        excluded = {f"--{section}" for section in SECTIONS}
        flags = [name for name in self._option_string_actions if re.fullmatch(r"--.*\w", name) and name not in excluded]
        return format_suggestion(flag, flags, f"See {self.prog} --help.")


class ConfigParser(Parser):
    """Parser with `--config FILE`, `--print_config` and a flag for each setting. Commands add their own options."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_argument(
            "--config", action="append", metavar="FILE", help="YAML file of settings. Flags override its values."
        )
        self.add_argument(
            "--print_config", action="store_true", help="Print the given settings and the defaults as YAML, and exit."
        )
        self.add_argument(
            "--init-from",
            type=str | None,
            metavar="RUN",
            help="Warm-start from the weights and settings of this run. Its graph may differ.",
        )
        self.add_argument(
            "--init-vectors",
            type=str | None,
            metavar="FILE",
            help="Initialise entities from labelled embeddings: a Parquet or Arrow file, or an export directory.",
        )
        self.add_class_arguments(Config, instantiate=False, skip={"init_from", "init_vectors"})

    def parse_command(self, arguments: Sequence[str] | None = None) -> tuple[Settings, Namespace]:
        """Return the settings that `arguments` give explicitly, and all options with their defaults filled in."""
        flags = self.parse_args(arguments, defaults=False)
        options = self.get_defaults().update(flags)
        # A file that an earlier release's --print_config wrote also lists options such as `dry_run: false`.
        option_defaults = {key: value for key, value in self.get_defaults().items() if key not in DEFAULTS}
        layers = [_parse_file(Path(file), ignored=option_defaults) for file in options.config or ()]
        settings = _merge_and_validate(*layers, _select_settings(flags))
        if options.print_config:
            print(yaml.safe_dump(nest_settings(DEFAULTS | settings), sort_keys=False, allow_unicode=True), end="")
            self.exit()
        return settings, options


def load_settings(source: ConfigSource = None, settings: Mapping[str, Any] | None = None) -> Settings:
    """Return the explicit settings of `source`, a YAML file or a mapping, overridden by `settings`.

    A mapping may be nested or have dotted keys.
    """
    layers = [
        _parse_mapping(layer) if isinstance(layer, Mapping) else _parse_file(Path(layer), ignored={})
        for layer in (source, settings)
        if layer is not None
    ]
    return _merge_and_validate(*layers)


def load_config(source: ConfigSource = None, settings: Mapping[str, Any] | None = None) -> Config:
    """Return the default config, overridden by the result of `load_settings`."""
    return settings_to_config(load_settings(source, settings))


def _parse_file(path: Path, ignored: Mapping[str, Any]) -> Settings:
    content = {key: value for key, value in read_config_file(path).items() if (key, value) not in ignored.items()}
    try:
        return _parse_mapping(content)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def _parse_mapping(mapping: Mapping[str, Any]) -> Settings:
    """Check the keys of `mapping`, and convert its values to the types in the schema."""
    content = _to_builtin_types(mapping)
    settings = flatten_settings(
        {key: value for key, value in content.items() if value is not None or key not in SECTIONS}
    )
    reject_unknown_settings(settings)
    return _select_settings(_get_shared_parser().parse_object(settings, defaults=False))


@cache
def _get_shared_parser() -> ConfigParser:
    """Cached, because building a parser takes several times as long as parsing."""
    return ConfigParser()


def _select_settings(options: Namespace) -> Settings:
    return {key: value for key, value in options.items() if key in DEFAULTS}


def _merge_and_validate(*layers: Settings) -> Settings:
    settings = merge_settings(*layers)
    settings_to_config(settings)  # rejects invalid values before any work starts
    return settings


def _to_builtin_types(value: Any) -> Any:
    """Convert config dataclasses to dicts, paths to strings and NumPy values to Python values, recursively."""
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, Mapping):
        return {key: _to_builtin_types(item) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_to_builtin_types(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
