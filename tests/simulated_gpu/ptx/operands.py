"""Translate an instruction's operands to C expressions. emulator.h defines C types with PTX's type names."""

import re
from dataclasses import dataclass

from tests.simulated_gpu.ptx.parsing import Instruction

TYPE_PATTERN = re.compile(r"[sub](8|16|32|64)|f32|f64|bf16|bf16x2|pred")
SPECIAL_REGISTERS = {
    "%tid.x": "thread->id",
    "%laneid": "thread->lane",
    **{f"%ctaid.{axis}": f"program_id[{i}]" for i, axis in enumerate("xyz")},
    **{f"%nctaid.{axis}": f"launch->grid[{i}]" for i, axis in enumerate("xyz")},
}


def get_bit_width(type_name: str) -> int:
    return int(type_name[1:])


def split_vector(operand: str) -> list[str]:
    """Split a vector operand such as `{%r1,%r2}` into its registers. A scalar operand gives one element."""
    return operand.strip("{}").split(",")


@dataclass
class Operation:
    """An instruction and its kernel's context. `registers` assigns each register an index on first use."""

    instruction: Instruction
    index: int  # index in the kernel body
    parameters: list[str]
    registers: dict[str, int]

    def __post_init__(self) -> None:
        self.name = self.instruction.name
        self.modifiers = self.instruction.modifiers
        self.operands = self.instruction.operands
        self.types = [modifier for modifier in self.modifiers if TYPE_PATTERN.fullmatch(modifier)]
        self.type = self.types[-1] if self.types else ""

    def select_by_modifier(self, table: dict[str, str]) -> str | None:
        """Return the value in `table` for the first modifier that is one of its keys, or None."""
        return next((table[modifier] for modifier in self.modifiers if modifier in table), None)

    def read_operand(self, operand_index: int, type_name: str | None = None) -> str:
        return self.read(self.operands[operand_index], type_name or self.type)

    def assign(self, value: str, type_name: str | None = None) -> str:
        """Return the C statement that assigns `value` to the first operand."""
        return self.write(self.operands[0], type_name or self.type, value)

    def read(self, operand: str, type_name: str) -> str:
        if operand.startswith("!"):
            return f"(!{self.read(operand[1:], type_name)})"
        if operand in SPECIAL_REGISTERS:
            return f"(({type_name}){SPECIAL_REGISTERS[operand]})"
        if operand.startswith("global_smem"):  # shared memory begins at address 0
            return f"(({type_name})(0{operand.removeprefix('global_smem')}))"
        if re.fullmatch(r"0[fd][0-9A-F]{8,16}", operand):
            return f"LITERAL(0x{operand[2:]}).{type_name}"
        if re.match(r"-?\d", operand):
            value = int(operand.rstrip("U"), 0)
            return str(int(value != 0)) if type_name == "pred" else f"LITERAL({value % 2**64}).{type_name}"
        if not re.fullmatch(r"%[a-z]+\d+|[a-z]\w*", operand):
            raise NotImplementedError(operand)
        return f"{self._format_register(operand)}.{type_name}"

    def write(self, operand: str, type_name: str, value: str) -> str:
        """Return a C assignment. Integers are extended to 64 bits, as `ld` and `cvt` may target a wider register."""
        if operand == "_":
            return ""
        if type_name.startswith("f"):
            return f"{self._format_register(operand)}.{type_name} = {value};"
        return f"{self._format_register(operand)}.u64 = ({type_name})({value});"

    def format_address(self, operand: str, type_name: str) -> str:
        """Translate `[base+offset]`, where `base` is a kernel parameter or a register of type `type_name`."""
        base, _, offset = operand.strip("[]").partition("+")
        if base in self.parameters:
            return f"((u8 *)&launch->parameters[{self.parameters.index(base)}] + {offset or 0})"
        return f"({type_name})({self.read(base, type_name)} + {offset or 0})"

    def _format_register(self, name: str) -> str:
        return f"r[{self.registers.setdefault(name, len(self.registers))}]"
