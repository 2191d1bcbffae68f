"""Errors that a user can correct. The command-line interface prints them without a traceback."""

import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Replace terminal control characters, which labels and file names may contain, with escapes such as `\\x1b`."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class UserError(Exception):
    """Invalid input or an invalid setting. The message states the cause and how to correct it."""

    on_all_ranks = False  # True if every rank raises this error, so that the ranks can shut down together

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class UsageError(UserError):
    """A command line or a setting cannot be parsed."""


class CorruptFileError(UserError):
    """A stored file is missing or corrupt."""


class DivergedError(UserError):
    """A loss, score or weight is not finite."""


def require(condition: object, message: str) -> None:
    """Raise `UserError(message)` if `condition` is false."""
    if not condition:
        raise UserError(message)


def get_registry_entry(setting: str, name: str, registry: Mapping[str, T]) -> T:
    """Look up `name` in `registry`, ignoring case. `setting` is the setting's key, for the error message."""
    for key, entry in registry.items():
        if key.lower() == name.lower():
            return entry
    raise UserError(
        f"{setting}: unknown name {name!r}. Choose from {', '.join(registry)}, or register one with --plugin FILE.py."
    )
