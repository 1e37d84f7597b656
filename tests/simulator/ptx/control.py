"""Branches, calls, barriers, and the instructions in which the lanes of a warp exchange values."""

from simulator.ptx import integers
from simulator.ptx.memory import address_of
from simulator.ptx.scope import c_type
from simulator.ptx.syntax import items_of
from simulator.ptx.table import prints


@prints("bra", "uni")
def branch(instruction, scope):
    return f"goto {scope.label(instruction.operands[0])};"


def _return_address(function, scope):
    return f"{scope.slot((function.name, 'return'))}.pointer"


def _copy(target, source, size, scope):
    target, source = (f"thread->local + {scope.addresses[name]}" for name in (target, source))
    return f"__builtin_memcpy({target}, {source}, {size});"


@prints("call", "uni")
def call(instruction, scope):
    operands = list(instruction.operands)
    results = items_of(operands.pop(0)) if operands[0].startswith("(") else []
    name, *arguments = operands
    if name not in scope.functions:
        raise NotImplementedError(f"the external function {name}")
    callee = scope.functions[name]
    scope.calls += 1
    code = []
    for parameter, argument in zip(callee.parameters, items_of("".join(arguments)), strict=True):
        code.append(_copy(parameter.name, argument, parameter.size, scope))
    code.append(f"{_return_address(callee, scope)} = &&called_{scope.calls}; goto {name}_start; called_{scope.calls}:;")
    for returned, result in zip(callee.results, results, strict=True):
        code.append(_copy(result, f"{name}.{returned.name}", returned.size, scope))
    return " ".join(code)


@prints("ret exit", "uni")
def leave(instruction, scope):
    if scope.function.is_entry or instruction.opcode == "exit":
        return "thread->position = -1; return AT_EXIT;"
    return f"goto *{_return_address(scope.function, scope)};"


@prints("trap")
def trap(instruction, scope):
    return "sim_trap();"


@prints("bar barrier", "sync aligned cta warp")
def barrier(instruction, scope):
    if len(instruction.operands) > 1:
        raise NotImplementedError("a barrier for only some threads")
    return scope.stop("AT_WARP" if instruction.has("warp") else "AT_BARRIER")


def _offer(value, scope):
    """After this, each lane finds the values of all lanes in `thread->offers`."""
    return f"thread->offer = {value}; {scope.stop('AT_WARP')}"


@prints("shfl", "sync up down bfly idx")
def shuffle(instruction, scope):
    target, source, lane, limits, _ = instruction.operands
    mode = instruction.choice(("up", "down", "bfly", "idx")).upper()
    value = f"sim_shuffle(thread, SHUFFLE_{mode}, {scope.read(lane, 'u32')}, {scope.read(limits, 'u32')})"
    return f"{_offer(scope.read(source, 'b32'), scope)} {scope.write(target, 'b32', value)}"


@prints("redux", "sync add min max and or xor", kinds=["integer"])
def reduce_over_warp(instruction, scope):
    target, source, mask = instruction.operands
    type_, name = instruction.type, c_type(instruction.type)
    other = f"({name})thread->offers[lane]"
    step = integers.COMBINATIONS[instruction.choice(integers.COMBINATIONS)].format("total", other)
    is_other_member = f"lane != thread->id % 32 && {scope.read(mask, 'u32')} >> lane & 1"
    loop = f"{name} total = thread->offer; for (u32 lane = 0; lane < 32; lane++) if ({is_other_member}) total = {step};"
    return f"{_offer(scope.read(source, type_), scope)} {{ {loop} {scope.write(target, type_, 'total')} }}"


@prints("ldmatrix stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
def move_matrices(instruction, scope):
    loads = instruction.opcode == "ldmatrix"
    registers, place = instruction.operands if loads else reversed(instruction.operands)
    code = [_offer(address_of(place, scope), scope)]
    transposed = int(instruction.has("trans"))
    for matrix, register in enumerate(items_of(registers)):
        low, high = (f"*sim_matrix_element(thread, {matrix}, {half}, {transposed})" for half in (0, 1))
        if loads:
            code.append(scope.write(register, "b32", f"{low} | (u32){high} << 16"))
        else:
            value = scope.read(register, "b32")
            code.append(f"{low} = {value}; {high} = {value} >> 16;")
    # No lane may go on to use this memory while another has yet to do its part.
    return " ".join([*code, scope.stop("AT_WARP")])
