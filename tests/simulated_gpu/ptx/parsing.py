"""Parse a PTX module that contains one kernel."""

import re
from pathlib import Path
from typing import NamedTuple


class Label(NamedTuple):
    name: str


class Instruction(NamedTuple):
    """`@guard name.modifier.modifier operand, operand;`"""

    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]
    text: str
    source_location: str  # file and line of the Python source


class Kernel(NamedTuple):
    parameters: list[str]
    body: list[Label | Instruction]


TOKEN = re.compile(
    r"""
      \.loc\s+(?P<file>\d+)\s+(?P<line>\d+).*
    | \.[^;]*;                                  # a declaration
    | (?P<label>[$\w]+):(?!:)
    | (?P<instruction>[@a-z][^;]*);
    """,
    re.VERBOSE,
)
OPERAND = re.compile(r"\{[^}]*\}|[^,]+")


def parse_ptx(ptx: str) -> Kernel:
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx))
    code = re.sub(r"//.*", "", ptx).partition(".entry")[2]
    signature, _, remainder = code.partition("{")
    statements = re.split(r"\.file|\.section", remainder)[0]
    body: list[Label | Instruction] = []
    source_location = "?"
    for token in TOKEN.finditer(statements):
        if token["file"]:
            source_location = f"{Path(files[token['file']]).name}:{token['line']}"
        elif token["label"]:
            body.append(Label(token["label"]))
        elif token["instruction"]:
            body.append(_parse_instruction(" ".join(token["instruction"].split()), source_location))
    return Kernel(re.findall(r"\w+_param_\d+", signature), body)


def _parse_instruction(text: str, source_location: str) -> Instruction:
    words = text.split()
    guard = words.pop(0).removeprefix("@") if text.startswith("@") else None
    name, *modifiers = words.pop(0).split(".")
    modifiers = [modifier.partition("::")[0] for modifier in modifiers]
    return Instruction(guard, name, modifiers, OPERAND.findall("".join(words)), text, source_location)
