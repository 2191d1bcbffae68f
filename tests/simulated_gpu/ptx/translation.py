"""Translate a kernel into a C coroutine that runs one thread until its next barrier or warp exchange."""

from typing import NamedTuple

from tests.simulated_gpu.ptx import arithmetic, communication
from tests.simulated_gpu.ptx.operands import Operation
from tests.simulated_gpu.ptx.parsing import Kernel, Label

TRANSLATORS = {
    **arithmetic.TRANSLATORS,
    **communication.TRANSLATORS,
    "bra": lambda op: f"goto {_format_label(op.operands[0])};",
    "ret": lambda op: "return FINISHED;",
}
FUNCTION_TEMPLATE = """
YieldReason run_thread(Thread *thread) {{
    register Value *r = thread->registers;
    switch (thread->resume_at) {{
    case 0:;
{body}
    }}
    return FINISHED;
}}
"""


class Translation(NamedTuple):
    source: str  # C code, compiled after emulator.h
    register_count: int


def translate_kernel(kernel: Kernel) -> Translation:
    registers: dict[str, int] = {}
    lines = []
    for index, statement in enumerate(kernel.body):
        if isinstance(statement, Label):
            lines.append(f"{_format_label(statement.name)}:;")
        else:
            lines.append(_translate_instruction(Operation(statement, index, kernel.parameters, registers)))
    return Translation(FUNCTION_TEMPLATE.format(body="\n".join(lines)), len(registers))


def _format_label(name: str) -> str:
    return name.replace("$", "_")


def _translate_instruction(op: Operation) -> str:
    instruction = op.instruction
    try:
        block = f"{{ {TRANSLATORS[op.name](op)} }}"
    except (KeyError, NotImplementedError):
        raise NotImplementedError(
            f"Unsupported PTX instruction `{instruction.text}` ({instruction.source_location})."
        ) from None
    return f"if ({op.read(instruction.guard, 'pred')}) {block}" if instruction.guard else block
