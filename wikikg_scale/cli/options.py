"""The parsers and options that subcommands share."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from wikikg_scale.cli import COMMANDS
from wikikg_scale.config.parsing import ConfigParser, Parser
from wikikg_scale.data.config import PrepareConfig
from wikikg_scale.errors import UsageError, require
from wikikg_scale.machine.config import RuntimeConfig

if TYPE_CHECKING:
    from wikikg_scale.machine.runtime import Runtime
    from wikikg_scale.trained_model import TrainedModel

GRAPH_CREATION_SETTINGS = {"seed", "time", "hold_out", "valid_size", "test_size", "train_on_all", "names"}
"""The settings in `prepare` that do not apply to the input files of a trained run."""
NEW_ENTITY_FILE_OPTIONS = ("new_triples", "new_valid", "new_test")
FILE_OPTIONS = (*NEW_ENTITY_FILE_OPTIONS, "queries", "triples", "among_file")


class CommandParser(Parser):
    """Parser of a subcommand. It runs each `--plugin` file, which is not a setting, so no config file can name one."""

    def __init__(self, command: str) -> None:
        super().__init__(prog=f"wikikg-scale {command}", description=COMMANDS[command])
        self.add_argument(
            "--plugin",
            action="append",
            metavar="FILE.py",
            help="Run this file first, to register custom scores, losses or encoders. Repeat it for several files.",
        )

    def parse_args(self, args: Sequence[str] | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        options = super().parse_args(args, **kwargs)
        for file in options.get("plugin") or ():
            from wikikg_scale.runs.plugins import load_plugin

            load_plugin(file)
        return options


class SettingsCommandParser(CommandParser, ConfigParser):
    """Parser of a subcommand that takes all training settings."""


class RunCommandParser(CommandParser):
    """Parser of a subcommand that uses a trained run. It rejects options that would have no effect."""

    true_triple_options: tuple[str, ...] = NEW_ENTITY_FILE_OPTIONS
    """The file options that `prepare.truth` applies to: rows marked as false are dropped from these files."""

    def parse_args(self, args: Sequence[str] | None = None, **kwargs: Any) -> Any:  # type: ignore[override]
        options = super().parse_args(args, **kwargs)
        flags = Parser.parse_args(self, args, defaults=False)
        # Only the explicit settings, because the others come from the run's source.
        options["reader_settings"] = flags.prepare.as_dict() if "prepare" in flags else {}
        if options.new_triples is None:
            has_dependent_option = options.new_valid or options.new_test or options.new_alone
            require(not has_dependent_option, "--new-valid, --new-test and --new-alone need --new-triples.")
        _reject_unused_reader_settings(options, self.true_triple_options)
        return options


class _StoreOnceAction(argparse.Action):
    """Store a value, and reject a second occurrence, which would silently replace the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if namespace.get(self.dest) is not None:
            raise UsageError(f"{option_string} is given more than once. Merge the files, or give their directory.")
        namespace[self.dest] = values


def add_input_file_argument(group: Any, flag: str, help: str) -> None:
    group.add_argument(flag, action=_StoreOnceAction, metavar="FILE", help=help)


def _reject_unused_reader_settings(options: Any, true_triple_options: Sequence[str]) -> None:
    """Reject a setting such as `prepare.sheet` that applies to none of the command's input files."""
    config = build_prepare_config(options)
    if not config.custom_reader_settings:
        return
    from wikikg_scale.data.reader import get_source_settings

    applied: set[str] = set()
    files = {name: options[name] for name in FILE_OPTIONS if options.get(name) is not None}
    for name, file in files.items():
        applied |= get_source_settings(file, config) - (set() if name in true_triple_options else {"truth"})
    config.require_settings_apply(applied, " and ".join(files.values()) or "this command, which has no input file")


def create_run_parser(command: str, is_distributed: bool = False) -> RunCommandParser:
    """Create the parser of a subcommand that uses a trained run. `is_distributed`: it divides its work among ranks."""
    parser = RunCommandParser(command)
    parser.add_argument("run", metavar="RUN", help="The run directory.")
    group = parser.add_argument_group("New entities, for a run with the attention encoder")
    add_input_file_argument(group, "--new-triples", "Triples with new entities, which are embedded from these edges.")
    add_input_file_argument(group, "--new-valid", "Validation triples that replace the run's.")
    add_input_file_argument(group, "--new-test", "Test triples that replace the run's.")
    group.add_argument("--new-alone", action="store_true", help="Keep only the entities that occur in these files.")
    parser.add_class_arguments(PrepareConfig, "prepare", skip={"encoding", *GRAPH_CREATION_SETTINGS}, instantiate=False)
    parser.add_argument("--prepare.encoding", "--encoding", default="utf-8", help="Encoding of the input text files.")
    unused: set[str | int] = {"dtype", "cuda_graph"} if is_distributed else {"dtype", "cuda_graph", "collectives"}
    parser.add_class_arguments(RuntimeConfig, "runtime", skip=unused, instantiate=False)
    return parser


def build_prepare_config(options: Any) -> PrepareConfig:
    return PrepareConfig(**options.prepare.as_dict())


def build_runtime_config(options: Any) -> RuntimeConfig:
    return RuntimeConfig(**options.runtime.as_dict())


def open_model(options: Any, runtime: "Runtime | None" = None) -> "TrainedModel":
    """Open the model that the options of `create_run_parser` name, on `runtime` or else in this process alone."""
    from wikikg_scale.inference.loaded_run import LoadedRun
    from wikikg_scale.machine.runtime import initialise_local_runtime
    from wikikg_scale.trained_model import TrainedModel

    prepare = build_prepare_config(options)
    local_config = None if runtime else build_runtime_config(options)
    runtime = runtime or initialise_local_runtime(build_runtime_config(options))
    model = TrainedModel(LoadedRun.open(options.run, runtime, prepare.cache), local_config)
    if options.new_triples is None and not prepare.features:
        return model
    held_out = {"valid": options.new_valid, "test": options.new_test}
    return model.with_new_entities(
        options.new_triples, **held_out, alone=options.new_alone, prepare=options.reader_settings
    )


def read_candidate_options(model: "TrainedModel", options: Any, keep_unknown: bool = False) -> list[str] | None:
    """Return the labels of --among and --among-file, or None if neither is given.

    If the command has another input file, table layout settings such as `prepare.columns` describe that file only.
    """
    from wikikg_scale.graph.labels import Vocabulary
    from wikikg_scale.queries.reader import read_candidates
    from wikikg_scale.runs.reader_settings import resolve_reader_config

    if options.among_file is None:
        return options.among
    has_other_file = any(options.get(name) is not None for name in FILE_OPTIONS if name != "among_file")
    given = {
        f"prepare.{name}": value
        for name, value in options.reader_settings.items()
        if name in ("encoding", "trim") or not has_other_file
    }
    config = resolve_reader_config(model.config, model.graph, options.among_file, given, "labels")
    file_labels = read_candidates(options.among_file, Vocabulary.for_entities(model.graph), config, keep_unknown)
    return [*(options.among or []), *file_labels]
