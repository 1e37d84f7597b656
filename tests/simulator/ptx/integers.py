"""Arithmetic on integers, bits and predicates."""

from simulator.ptx.scope import c_type
from simulator.ptx.syntax import bits_of, items_of
from simulator.ptx.table import prints

FORMULAS = {
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    # A masked lane may divide by zero, or overflow. That is no fault on a GPU, and must not be one here.
    "div": "{1} ? (__int128){0} / {1} : -1",
    "rem": "{1} ? (__int128){0} % {1} : -1",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "popc": "__builtin_popcountl({0})",
    "clz": "{0} ? __builtin_clzl({0}) - (64 - {bits}) : {bits}",
    "bfe": "sim_extract({0}, {1}, {2}, {bits}, {signed})",
    "bfi": "sim_insert({0}, {1}, {2}, {3}, {bits})",
    "prmt": "sim_permute({0}, {1}, {2})",
    "lop3": "sim_logic({0}, {1}, {2}, {3})",
}

# The ways in which an atomic or a warp can combine two values.
COMBINATIONS = {"add": "{0} + {1}"} | {name: FORMULAS[name] for name in ("min", "max", "and", "or", "xor")}


def _sources(instruction, scope):
    return [scope.read(operand, instruction.type) for operand in instruction.operands[1:]]


def _on_pairs(instruction, scope):
    """From sm_90 on, one instruction can work on both 16-bit halves of a register."""
    name, sources = instruction.type.removesuffix("x2"), instruction.operands[1:]
    low, high = (
        COMBINATIONS[instruction.opcode].format(*(f"({name})({scope.read(x, 'b32')} >> {shift})" for x in sources))
        for shift in (0, 16)
    )
    return scope.write(instruction.operands[0], "b32", f"(u16)({low}) | (u32)({high}) << 16")


@prints(" ".join(FORMULAS), kinds=["integer"])
def formula(instruction, scope):
    type_ = instruction.type
    if type_.endswith("x2"):
        return _on_pairs(instruction, scope)
    text = "!{0}" if (instruction.opcode, type_) == ("not", "pred") else FORMULAS[instruction.opcode]
    value = text.format(*_sources(instruction, scope), bits=bits_of(type_), signed=int(type_[0] == "s"))
    return scope.write(instruction.operands[0], type_, value)


def _sum(instruction, scope, type_, a, b):
    """Adds or subtracts. `addc` and its like take in a carry, and `.cc` gives one out, for numbers of many words."""
    target, carry = instruction.operands[0], f"{scope.slot('carry')}.u8"
    sign = "-" if instruction.opcode.startswith("sub") else "+"
    carried = f" {sign} {carry}" if instruction.opcode.endswith("c") else ""
    if not instruction.has("cc"):
        return scope.write(target, type_, f"{a} {sign} {b}{carried}")
    bits = bits_of(type_)
    total = f"__int128 total = (__int128)(u{bits})({a}) {sign} (u{bits})({b}){carried};"
    return f"{{ {total} {carry} = total >> {bits} & 1; {scope.write(target, type_, 'total')} }}"


@prints("add addc sub subc", "cc", kinds=["integer"])
def add(instruction, scope):
    if instruction.type.endswith("x2"):
        return _on_pairs(instruction, scope)
    return _sum(instruction, scope, instruction.type, *_sources(instruction, scope))


@prints("mul mad madc", "lo hi wide cc", kinds=["integer"])
def multiply(instruction, scope):
    target, first, second, *addend = instruction.operands
    type_, bits = instruction.type, bits_of(instruction.type)
    a, b = scope.read(first, type_), scope.read(second, type_)
    value = f"(u64)((unsigned __int128){a} * {b} >> {bits})" if instruction.has("hi") else f"(u64){a} * {b}"
    result_type = f"{type_[0]}{2 * bits}" if instruction.has("wide") else type_
    if addend:
        return _sum(instruction, scope, result_type, value, scope.read(addend[0], result_type))
    return scope.write(target, result_type, value)


@prints("shl shr")
def shift(instruction, scope):
    target, source, amount = instruction.operands
    type_, bits = instruction.type, bits_of(instruction.type)
    x, n = scope.read(source, type_), scope.read(amount, "u32")
    # PTX clamps a long shift, where a CPU would wrap the amount.
    if instruction.opcode == "shl":
        value = f"{n} < {bits} ? (u64){x} << {n} : 0"
    elif type_[0] == "s":
        value = f"{x} >> ({n} < {bits} ? {n} : {bits - 1})"
    else:
        value = f"{n} < {bits} ? {x} >> {n} : 0"
    return scope.write(target, type_, value)


@prints("shf", "l r wrap clamp")
def funnel_shift(instruction, scope):
    low, high, n = _sources(instruction, scope)
    n = f"({n} % 32)" if instruction.has("wrap") else f"({n} < 32 ? {n} : 32)"
    both = f"((u64){high} << 32 | {low})"
    value = f"{both} << {n} >> 32" if instruction.has("l") else f"{both} >> {n}"
    return scope.write(instruction.operands[0], "b32", value)


@prints("selp")
def select(instruction, scope):
    target, yes, no, condition = instruction.operands
    type_ = instruction.type
    value = f"{scope.read(condition, 'pred')} ? {scope.read(yes, type_)} : {scope.read(no, type_)}"
    return scope.write(target, type_, value)


@prints("mov")
def move(instruction, scope):
    targets, sources = (items_of(operand) for operand in instruction.operands)
    type_ = instruction.type
    if len(targets) == len(sources) == 1:
        return scope.write(targets[0], type_, scope.read(sources[0], type_))
    width = bits_of(type_) // max(len(targets), len(sources))
    if len(sources) > 1:
        parts = [f"(u64){scope.read(source, f'b{width}')} << {width * place}" for place, source in enumerate(sources)]
        return scope.write(targets[0], type_, " | ".join(parts))
    parts = [scope.write(target, f"b{width}", f"whole >> {width * place}") for place, target in enumerate(targets)]
    return f"{{ {c_type(type_)} whole = {scope.read(sources[0], type_)}; {' '.join(parts)} }}"
