"""User-defined scores, losses and encoders. A run records its plugin files, but never executes them implicitly."""

import inspect
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from wikikg_scale.config.settings import Settings
from wikikg_scale.encoders.catalogue import ENCODERS
from wikikg_scale.errors import UserError, get_registry_entry, require
from wikikg_scale.losses import LOSSES
from wikikg_scale.scores.catalogue import SCORES
from wikikg_scale.scores.score import Score

REGISTRIES: dict[str, Mapping[str, Any]] = {"model.score": SCORES, "loss.kind": LOSSES, "model.encoder": ENCODERS}
PACKAGE_DIRECTORY = Path(__file__).parents[1]


def load_plugin(file: str) -> None:
    """Execute a Python file that adds entries to the registries."""
    path = Path(file).expanduser().absolute()
    require(path.is_file(), f"--plugin: {file} is not a file.")
    try:
        runpy.run_path(str(path))
    except Exception as error:
        line_numbers = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        location = f"{file}, line {line_numbers[-1]}" if line_numbers else file
        raise UserError(f"{location}: {type(error).__name__}: {error}") from None


def _get_plugin_file(entry: Any) -> str | None:
    """Return the file that defines a registry entry, or None if the entry is built in."""
    function: Any = entry
    if isinstance(entry, Score):
        function = entry.formula or entry.operands
    elif hasattr(entry, "forward"):  # an encoder
        function = entry.forward
    code = getattr(inspect.unwrap(function), "__code__", None)
    file = code.co_filename if code else repr(function)
    return None if Path(file).is_relative_to(PACKAGE_DIRECTORY) else file


def find_plugin_files(settings: Settings) -> dict[str, str]:
    """Map each of the score, loss and encoder settings that selects a plugin to the file that defines it."""
    files = {
        key: _get_plugin_file(get_registry_entry(key, settings[key], registry)) for key, registry in REGISTRIES.items()
    }
    return {key: file for key, file in files.items() if file}


def require_plugins(plugin_files: Mapping[str, str], settings: Settings, run_path: Path) -> None:
    """Raise `UserError` if a plugin of the run is not loaded, even if a built-in entry has the same name.

    Args:
        plugin_files: The result of `find_plugin_files` when the run was trained.
    """
    for key, file in plugin_files.items():
        name = settings[key]
        entries = [entry for entry_name, entry in REGISTRIES[key].items() if entry_name.lower() == name.lower()]
        require(
            entries and _get_plugin_file(entries[0]),
            f"{run_path} uses {key}={name}, which is defined in {file}. If you trust that file, pass --plugin {file}, "
            "or execute it in your Python program before loading the run.",
        )
