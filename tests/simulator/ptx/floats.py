"""Arithmetic on floats, conversions and comparisons."""

from simulator.ptx.scope import is_float
from simulator.ptx.syntax import bits_of
from simulator.ptx.table import prints

# `{f}` is C's suffix for float32. What a GPU approximates is computed exactly here.
FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "rcp": "1 / {0}",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "min": "sim_min({0}, {1})",
    "max": "sim_max({0}, {1})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "ex2": "__builtin_exp2{f}({0})",
    "lg2": "__builtin_log2{f}({0})",
    "sin": "__builtin_sin{f}({0})",
    "cos": "__builtin_cos{f}({0})",
    "tanh": "__builtin_tanh{f}({0})",
}
TO_WHOLE_NUMBER = {"rni": "nearbyint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
COMPARISONS = {
    "eq": "{0} == {1}",
    "ne": "{0} < {1} || {0} > {1}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    # For unsigned integers.
    "lo": "{0} < {1}",
    "ls": "{0} <= {1}",
    "hi": "{0} > {1}",
    "hs": "{0} >= {1}",
    # These are true if either side is NaN.
    "equ": "!({0} < {1} || {0} > {1})",
    "neu": "{0} != {1}",
    "ltu": "!({0} >= {1})",
    "leu": "!({0} > {1})",
    "gtu": "!({0} <= {1})",
    "geu": "!({0} < {1})",
    "nan": "{0} != {0} || {1} != {1}",
    "num": "{0} == {0} && {1} == {1}",
}


def _unpacked(type_):
    """The type of an element, and the halves of a register that hold one."""
    return type_.removesuffix("x2"), range(2 if type_.endswith("x2") else 1)


def _read(instruction, scope, operand, type_, half=0):
    value = scope.read(operand, type_, half)
    return f"sim_flush({value})" if type_ == "f32" and instruction.has("ftz") else value


def _write(instruction, scope, type_, value, half=0):
    if instruction.has("sat"):
        value = f"sim_saturate({value})"
    if type_ == "f32" and instruction.opcode not in ("neg", "abs", "copysign"):
        value = f"sim_canonical({value})"
    if type_ == "f32" and instruction.has("ftz"):
        value = f"sim_flush({value})"
    code = scope.write(instruction.operands[0], type_, value, half)
    if rounding := instruction.choice(("rz", "rm", "rp")):
        return f"sim_set_rounding(ROUND_{rounding.upper()}); {code} sim_set_rounding(ROUND_RN);"
    return code


@prints(" ".join(FORMULAS), "rn rz rm rp ftz sat approx full NaN", kinds=["float"])
def formula(instruction, scope):
    type_, halves = _unpacked(instruction.type)
    code = []
    for half in halves:
        sources = [_read(instruction, scope, operand, type_, half) for operand in instruction.operands[1:]]
        value = FORMULAS[instruction.opcode].format(*sources, f="f" if type_ == "f32" else "")
        if instruction.has("NaN"):
            value = f'{COMPARISONS["nan"].format(*sources)} ? __builtin_nan("") : {value}'
        code.append(_write(instruction, scope, type_, value, half))
    return " ".join(code)


@prints("cvt", "rn rz rm rp rni rzi rmi rpi ftz sat")
def convert(instruction, scope):
    target, *sources = instruction.operands
    target_type, source_type = instruction.types
    values = [_read(instruction, scope, source, source_type) for source in sources]
    if function := TO_WHOLE_NUMBER.get(instruction.choice(TO_WHOLE_NUMBER)):
        values = [f"__builtin_{function}({value})" for value in values]
    if is_float(target_type):
        type_, halves = _unpacked(target_type)
        if len(halves) == 1:
            return _write(instruction, scope, type_, values[0])
        # Of a pair, the first goes to the upper half. Both are read first, since either may be the target too.
        writes = " ".join(_write(instruction, scope, type_, f"pair[{half}]", half) for half in halves)
        return f"{{ f32 pair[] = {{{values[1]}, {values[0]}}}; {writes} }}"
    if is_float(source_type) or instruction.has("sat"):
        clamp = "sim_to_signed" if target_type[0] == "s" else "sim_to_unsigned"
        return scope.write(target, target_type, f"{clamp}({values[0]}, {bits_of(target_type)})")
    return scope.write(target, target_type, values[0])


@prints("setp", f"ftz {' '.join(COMPARISONS)}")
def compare(instruction, scope):
    targets, *operands = instruction.operands
    type_, halves = _unpacked(instruction.type)
    code = []
    for half, target in zip(halves, targets.split("|"), strict=True):
        sources = [_read(instruction, scope, operand, type_, half) for operand in operands]
        code.append(scope.write(target, "pred", COMPARISONS[instruction.choice(COMPARISONS)].format(*sources)))
    return " ".join(code)
