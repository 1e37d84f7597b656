"""Loads, stores and atomics."""

from simulator.ptx import integers
from simulator.ptx.scope import c_type
from simulator.ptx.syntax import bits_of, items_of
from simulator.ptx.table import prints

# The function in kernel.h that checks an address of each space.
CHECKS = {
    None: "sim_generic",
    "global": "sim_global",
    "const": "sim_global",
    "local": "sim_local",
    "param": "sim_local",
    "param::entry": "sim_local",
    "param::func": "sim_local",
    "shared": "sim_shared",
    "shared::cta": "sim_shared",
}
SPACES = " ".join(filter(None, CHECKS))
# Threads run one at a time here, and there are no caches, so these change nothing.
HINTS = (
    "nc ca cg cs cv lu wb wt volatile weak relaxed acquire release acq_rel cta gpu sys "
    "L1::evict_first L1::evict_last L1::evict_normal L1::no_allocate L2::cache_hint"
)


def address_of(operand, scope):
    base, _, offset = operand.strip("[]").replace(" ", "").partition("+")
    return f"{scope.read(base, 'u64')} + {offset or 0}"


def _with_pointer(instruction, scope, place, count, access, statements):
    name, size = c_type(instruction.type), count * bits_of(instruction.type) // 8
    check = CHECKS[instruction.choice(CHECKS)]
    return f"{{ {name} *p = {check}(thread, {address_of(place, scope)}, {size}, {access}); {' '.join(statements)} }}"


@prints("ld", f"{SPACES} {HINTS} v2 v4 v8")
def load(instruction, scope):
    targets, place = items_of(instruction.operands[0]), instruction.operands[1]
    statements = [scope.write(target, instruction.type, f"p[{index}]") for index, target in enumerate(targets)]
    return _with_pointer(instruction, scope, place, len(targets), "READ", statements)


@prints("st", f"{SPACES} {HINTS} v2 v4 v8")
def store(instruction, scope):
    place, sources = instruction.operands[0], items_of(instruction.operands[1])
    statements = [f"p[{index}] = {scope.read(source, instruction.type)};" for index, source in enumerate(sources)]
    return _with_pointer(instruction, scope, place, len(sources), "WRITE", statements)


@prints("atom red", f"{SPACES} {HINTS} v2 v4 add min max and or xor exch cas")
def atomic(instruction, scope):
    type_ = instruction.type
    if bits_of(type_) < 32 or type_.endswith("x2"):
        raise NotImplementedError("atomics on 16 bits")
    formulas = integers.COMBINATIONS | {"exch": "{1}", "cas": "{0} == {1} ? {2} : {0}"}
    operands = instruction.operands if instruction.opcode == "atom" else [None, *instruction.operands]
    targets, place, *sources = operands
    elements = list(zip(*map(items_of, sources), strict=True))
    statements = [f"{c_type(type_)} old;"]
    for index, element in enumerate(elements):
        value = formulas[instruction.choice(formulas)].format("old", *(scope.read(each, type_) for each in element))
        statements.append(f"old = p[{index}]; p[{index}] = {value};")
        if targets:
            statements.append(scope.write(items_of(targets)[index], type_, "old"))
    return _with_pointer(instruction, scope, place, len(elements), "ATOMIC", statements)


@prints("cvta", "to global const local")
def convert_address(instruction, scope):
    """Global and generic addresses are the host's own. Local ones count from the start of the thread's memory."""
    target, source = instruction.operands
    value = scope.read(source, "u64")
    if instruction.has("local"):
        value += f" {'-' if instruction.has('to') else '+'} (u64)thread->local"
    return scope.write(target, "u64", value)


@prints("createpolicy", "fractional L2::evict_first L2::evict_last")
@prints("fence membar", "sc acq_rel cta gl gpu sys")
def nothing(instruction, scope):
    return ""


def is_global_access(instruction):
    return instruction.opcode in ("ld", "st", "atom", "red") and instruction.has("global")
