"""The table from opcodes to the functions that print them."""

from simulator.ptx.scope import is_float

_PRINTERS = {}


def prints(opcodes, modifiers="", kinds=("integer", "float")):
    """Registers a function of an instruction and a scope that returns C.

    It is used only for the listed modifiers, because one that was overlooked would change a result in silence.
    """

    def register(printer):
        for opcode in opcodes.split():
            for kind in kinds:
                _PRINTERS[opcode, kind] = printer, set(modifiers.split())
        return printer

    return register


def print_instruction(instruction, scope):
    kind = "float" if instruction.types and is_float(instruction.type) else "integer"
    if (instruction.opcode, kind) not in _PRINTERS:
        raise NotImplementedError("its opcode")
    printer, known = _PRINTERS[instruction.opcode, kind]
    if unknown := set(instruction.modifiers) - known:
        raise NotImplementedError(f"the modifier .{min(unknown)}")
    return printer(instruction, scope)
