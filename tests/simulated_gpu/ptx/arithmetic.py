"""Translate per-thread arithmetic instructions. Approximate ones, such as `ex2.approx`, are computed exactly."""

from tests.simulated_gpu.ptx.operands import Operation, get_bit_width, split_vector

INTEGER_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "div": "{1} ? (s128){0} / {1} : -1",
    "rem": "{1} ? (s128){0} % {1} : -1",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "popc": "__builtin_popcountll({0})",
    "prmt": "permute_bytes({0}, {1}, {2})",
}
FLOAT_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "fma{f}({0}, {1}, {2})",
    "neg": "-{0}",
    "abs": "fabs{f}({0})",
    "min": "fmin{f}({0}, {1})",
    "max": "fmax{f}({0}, {1})",
    "copysign": "copysign{f}({1}, {0})",
    "rcp": "1 / {0}",
    "sqrt": "sqrt({0})",
    "rsqrt": "1 / sqrt({0})",
    "ex2": "exp2({0})",
    "lg2": "log2({0})",
}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROUNDING_MODES = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
INTEGER_ROUNDING = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def translate_formula(op: Operation) -> str:
    if op.type.startswith("f"):
        return _translate_float_formula(op)
    if op.name in ("mul", "mad"):
        return _translate_multiply(op)
    if op.name == "not" and op.type == "pred":
        return op.assign(f"!{op.read_operand(1)}")
    if (op.name == "prmt" and op.modifiers != ["b32"]) or op.type.startswith("bf"):
        raise NotImplementedError
    sources = [op.read_operand(i) for i in range(1, len(op.operands))]
    return op.assign(INTEGER_FORMULAS[op.name].format(*sources))


def _translate_float_formula(op: Operation) -> str:
    sources = [_flush_subnormals(op, op.read_operand(i)) for i in range(1, len(op.operands))]
    template = FLOAT_FORMULAS[op.name]
    if "xorsign" in op.modifiers:
        magnitude = template.format("fabsf({0})", "fabsf({1})", f="f")
        template = "copysignf(" + magnitude + ", !signbit({0}) == !signbit({1}) ? 1 : -1)"
    if "NaN" in op.modifiers:
        template = "isunordered({0}, {1}) ? NAN : " + template
    value = template.format(*sources, f="f" if op.type == "f32" else "")
    if op.type == "f64" and "ftz" in op.modifiers:  # these approximate instructions produce only the upper 32 bits
        value = f"keep_upper_word({value})"
    return _assign_float(op, _flush_subnormals(op, value), op.type)


def _flush_subnormals(op: Operation, value: str) -> str:
    return f"flush_to_zero({value})" if "ftz" in op.modifiers and op.type == "f32" else value


def _assign_float(op: Operation, value: str, type_name: str) -> str:
    if "sat" in op.modifiers:
        value = f"fmin(fmax({value}, 0), 1)"
    if mode := op.select_by_modifier(ROUNDING_MODES):
        return f"fesetround({mode}); {op.assign(value, type_name)} fesetround(FE_TONEAREST);"
    return op.assign(value, type_name)


def _translate_multiply(op: Operation) -> str:
    bits = get_bit_width(op.type)
    type_name = f"u{2 * bits}" if "wide" in op.modifiers else op.type
    value = f"(u64){op.read_operand(1)} * (u64){op.read_operand(2)}"
    if "hi" in op.modifiers:
        value = f"(({op.type[0]}128){op.read_operand(1)} * {op.read_operand(2)} >> {bits})"
    return op.assign(f"{value} + {op.read_operand(3, type_name)}" if op.name == "mad" else value, type_name)


def translate_shift(op: Operation) -> str:
    """Translate `shl` and `shr`. Unlike C, PTX defines shifts by the operand's bit width or more."""
    direction = "<<" if op.name == "shl" else ">>"
    return op.assign(f"(s128){op.read_operand(1)} {direction} min_u32({op.read_operand(2, 'u32')}, 64)")


def translate_funnel_shift(op: Operation) -> str:
    pair = f"((u64){op.read_operand(2)} << 32 | {op.read_operand(1)})"
    count = f"({op.read_operand(3)} % 32)" if "wrap" in op.modifiers else f"min_u32({op.read_operand(3)}, 32)"
    return op.assign(f"{pair} << {count} >> 32" if "l" in op.modifiers else f"{pair} >> {count}")


def translate_bit_extract(op: Operation) -> str:
    start, length = op.read_operand(2, "u32"), op.read_operand(3, "u32")
    left_aligned = f"(u64)({op.read_operand(1)} >> {start}) << (64 - {length})"
    return op.assign(f"({op.type[0]}64)({left_aligned}) >> (64 - {length})")


def translate_bit_insert(op: Operation) -> str:
    start, length = op.read_operand(3, "u32"), op.read_operand(4, "u32")
    mask = f"(((1ull << {length}) - 1) << {start})"
    return op.assign(f"({op.read_operand(2)} & ~{mask}) | ((u64){op.read_operand(1)} << {start} & {mask})")


def translate_compare(op: Operation) -> str:
    """Translate `setp`. A float comparison with NaN is false, unless it is unordered (its name ends in `u`)."""
    if len(op.operands) != 3:
        raise NotImplementedError
    comparison, left, right = op.modifiers[0], op.read_operand(1), op.read_operand(2)
    unordered = f"isunordered({left}, {right})" if op.type.startswith("f") else "0"
    if comparison in ("nan", "num"):
        return op.assign(unordered if comparison == "nan" else f"!{unordered}", "pred")
    condition = f"{left} {COMPARISONS[comparison[:2]]} {right}"
    return op.assign(
        f"{unordered} || {condition}" if comparison.endswith("u") else f"!{unordered} && {condition}", "pred"
    )


def translate_select(op: Operation) -> str:
    return op.assign(f"{op.read_operand(3, 'pred')} ? {op.read_operand(1)} : {op.read_operand(2)}")


def translate_convert(op: Operation) -> str:
    target_type, source_type = op.types
    value = f"from_bfloat16({op.read_operand(1, 'u16')})" if source_type == "bf16" else op.read_operand(1)
    if function := op.select_by_modifier(INTEGER_ROUNDING):
        value = f"{function}({value})"
    if target_type == "bf16":
        return op.assign(f"to_bfloat16({value})", "u16")
    if target_type == "bf16x2":
        return op.assign(f"to_bfloat16({value}) << 16 | to_bfloat16({op.read_operand(2)})", "u32")
    return _assign_float(op, value, target_type) if target_type.startswith("f") else op.assign(value, target_type)


def translate_move(op: Operation) -> str:
    """Translate `mov`, which can also pack or unpack a register vector, least significant bits first."""
    targets, sources = (split_vector(operand) for operand in op.operands)
    if len(targets) == len(sources) == 1:
        return op.assign(op.read_operand(1))
    bits = get_bit_width(op.type) // max(len(targets), len(sources))
    if len(sources) > 1:
        return op.assign(" | ".join(f"(u64){op.read(x, f'u{bits}')} << {bits * i}" for i, x in enumerate(sources)))
    assignments = (op.write(x, f"u{bits}", f"packed >> {bits * i}") for i, x in enumerate(targets))
    return f"u64 packed = {op.read_operand(1)}; {' '.join(assignments)}"


TRANSLATORS = {
    **dict.fromkeys([*INTEGER_FORMULAS, *FLOAT_FORMULAS, "mad"], translate_formula),
    "shl": translate_shift,
    "shr": translate_shift,
    "shf": translate_funnel_shift,
    "bfe": translate_bit_extract,
    "bfi": translate_bit_insert,
    "setp": translate_compare,
    "selp": translate_select,
    "cvt": translate_convert,
    "mov": translate_move,
    "cvta": translate_move,
}
