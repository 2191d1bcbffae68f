"""Translate instructions that involve other threads: memory accesses, barriers and warp-level exchanges."""

from tests.simulated_gpu.ptx.operands import Operation, get_bit_width, split_vector

SYNC_WARP = "\nYIELD(AT_EXCHANGE);\n"
REDUCTIONS = {"add": "old + new", "min": "old < new ? old : new", "max": "old > new ? old : new", "or": "old | new"}
SHUFFLE_SOURCE_LANES = {
    "bfly": "thread->lane ^ {0}",
    "idx": "{0}",
    "up": "thread->lane >= {0} ? thread->lane - {0} : thread->lane",
}


def _declare_pointer(op: Operation, operand: str, count: int, access_type: str) -> str:
    """Declare `p`, a pointer to `count` values at address `operand`. The emulator validates the access first."""
    byte_count = count * get_bit_width(op.type) // 8
    if "param" in op.modifiers:
        pointer = op.format_address(operand, "u64")
    elif "shared" in op.modifiers:
        pointer = f"access_shared({op.format_address(operand, 'u32')}, {byte_count}, {op.index})"
    elif "global" in op.modifiers:
        pointer = f"access_global(thread, {op.format_address(operand, 'u64')}, {byte_count}, {access_type}, {op.index})"
    else:
        raise NotImplementedError
    return f"{op.type} *p = (void *){pointer};"


def translate_load(op: Operation) -> str:
    targets = split_vector(op.operands[0])
    copies = (op.write(x, op.type, f"p[{i}]") for i, x in enumerate(targets))
    return _declare_pointer(op, op.operands[1], len(targets), "READ") + " ".join(copies)


def translate_store(op: Operation) -> str:
    sources = split_vector(op.operands[1])
    copies = (f"p[{i}] = {op.read(x, op.type)};" for i, x in enumerate(sources))
    return _declare_pointer(op, op.operands[0], len(sources), "WRITE") + " ".join(copies)


def _get_reduction(op: Operation) -> str:
    if not (reduction := op.select_by_modifier(REDUCTIONS)):
        raise NotImplementedError
    return reduction


def translate_atomic(op: Operation) -> str:
    """Translate `atom`, which returns the old value, and `red`, which does not."""
    address, values = op.operands[-2], split_vector(op.operands[-1])
    code = _declare_pointer(op, address, len(values), "ATOMIC")
    for i, value in enumerate(values):
        return_old = op.write(split_vector(op.operands[0])[i], op.type, "old") if op.name == "atom" else ""
        operands = f"{op.type} old = p[{i}], new = {op.read(value, op.type)};"
        code += f"{{ {operands} p[{i}] = {_get_reduction(op)}; {return_old} }}"
    return code


def translate_barrier(op: Operation) -> str:
    return SYNC_WARP if "warp" in op.modifiers else "YIELD(AT_BARRIER);"


def _publish_to_warp(value: str) -> str:
    """Return code after which `thread->warp_values` holds the `value` of every lane in the warp."""
    return f"thread->published_value = {value};{SYNC_WARP}"


def translate_shuffle(op: Operation) -> str:
    is_full_warp = op.operands[3] == ("0" if "up" in op.modifiers else "31")
    if not (source_lane := op.select_by_modifier(SHUFFLE_SOURCE_LANES)) or not is_full_warp:
        raise NotImplementedError
    return _publish_to_warp(op.read_operand(1)) + op.assign(
        f"thread->warp_values[({source_lane.format(op.read_operand(2))}) % 32]"
    )


def translate_warp_reduce(op: Operation) -> str:
    fold = f"{op.type} new = thread->warp_values[lane]; old = {_get_reduction(op)};"
    total = f"{op.type} old = thread->warp_values[0]; for (int lane = 1; lane < 32; lane++) {{ {fold} }}"
    return _publish_to_warp(op.read_operand(1)) + total + op.assign("old")


def translate_matrix_move(op: Operation) -> str:
    """Translate `ldmatrix` and `stmatrix` on 8 x 8 matrices of 16-bit elements.

    Each lane holds two elements per matrix in one register, and supplies the address of one row.
    """
    is_store = op.name == "stmatrix"
    address, registers = op.operands if is_store else reversed(op.operands)
    transposed = int("trans" in op.modifiers)
    code = _publish_to_warp(op.format_address(address, "u32"))
    for matrix, register in enumerate(split_vector(registers)):
        low, high = (f"*get_matrix_element(thread, {matrix}, {half}, {transposed}, {op.index})" for half in (0, 1))
        if is_store:
            code += f"{low} = {op.read(register, 'u32')}; {high} = {op.read(register, 'u32')} >> 16;"
        else:
            code += op.write(register, "u32", f"{low} | (u32){high} << 16")
    return code + SYNC_WARP


TRANSLATORS = {
    "ld": translate_load,
    "st": translate_store,
    "atom": translate_atomic,
    "red": translate_atomic,
    "bar": translate_barrier,
    "barrier": translate_barrier,
    "shfl": translate_shuffle,
    "redux": translate_warp_reduce,
    "ldmatrix": translate_matrix_move,
    "stmatrix": translate_matrix_move,
}
