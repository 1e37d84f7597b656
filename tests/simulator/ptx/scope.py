"""What the names in a kernel stand for, and the C that reads and writes them."""

import re

from simulator.ptx.syntax import bits_of

HALVES = ("f16", "bf16")
_SPECIAL = {
    "%tid.x": "thread->id",
    "%tid.y": "0",
    "%tid.z": "0",
    "%ntid.x": "kernel.threads",
    "%laneid": "(thread->id % 32)",
    "%warpid": "(thread->id / 32)",
    **{f"%ctaid.{axis}": f"grid->id[{index}]" for index, axis in enumerate("xyz")},
    **{f"%nctaid.{axis}": f"grid->count[{index}]" for index, axis in enumerate("xyz")},
    # Triton keeps all shared memory in this one array.
    "global_smem": "0",
}
_ALIGNMENT = 16


def c_type(type_):
    """The type in kernel.h that holds the bits of a PTX type."""
    if type_ in ("f32", "f64") or type_[0] in "su":
        return type_
    return f"u{bits_of(type_)}"


def is_float(type_):
    return "f" in type_


def _aligned(size):
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Scope:
    """A thread's registers and variables live outside C's stack, so that it can stop anywhere and go on later.

    All functions share them, which is sound because Triton's kernels are never recursive.
    """

    def __init__(self, functions):
        self.functions = {function.name: function for function in functions}
        self.function = None
        self.registers = {}
        self.register_names = set()
        self.addresses = {}
        self.local_size = 0
        self.tables = b""
        self.stops = 0
        self.calls = 0

    def declare_registers(self, declaration):
        """`%r<9>` declares `%r0` and so on. Knowing them keeps an unknown special register from reading as zero."""
        for name in declaration.replace(",", " ").split():
            if not name.startswith("."):
                self.register_names.add(name.partition("<")[0])

    def declare_local(self, variable):
        offset = self.local_size
        self.addresses[variable.name] = str(offset)
        self.local_size += _aligned(variable.size)
        return offset

    def declare_table(self, variable):
        self.addresses[variable.name] = f"(u64)(tables + {len(self.tables)})"
        self.tables += variable.content.ljust(_aligned(variable.size), b"\0")

    def label(self, name):
        return f"{self.function.name}_{name}"

    def slot(self, key):
        return f"r[{self.registers.setdefault(key, len(self.registers))}]"

    def register(self, name):
        if name not in self.register_names and name.rstrip("0123456789") not in self.register_names:
            raise NotImplementedError(f"the operand {name}")
        return self.slot((self.function.name, name))

    def read(self, operand, type_, half=0):
        """A 16-bit float reads as an f32. `half` picks one of a pair that is packed into a register."""
        if type_ in HALVES:
            bits = f"({self.read(operand, 'b32')} >> 16)" if half else self.read(operand, "b16")
            return f"sim_from_{type_}({bits})"
        name = c_type(type_)
        if operand.startswith("!"):
            return f"!{self.read(operand[1:], type_)}"
        if operand in _SPECIAL or operand in self.addresses:
            return f"({name}){_SPECIAL.get(operand) or self.addresses[operand]}"
        if re.match(r"0[fd]", operand):
            return f"(Register){{0x{operand[2:]}ul}}.{name}"
        if re.match(r"-?\d", operand):
            return f"({name})({operand.rstrip('U')}ul{' != 0' if type_ == 'pred' else ''})"
        return f"{self.register(operand)}.{name}"

    def write(self, operand, type_, value, half=0):
        if operand == "_":
            return ""
        register = self.register(operand)
        if type_ in HALVES:
            return f"{register}.halves[{half}] = sim_to_{type_}({value});"
        if type_ in ("f32", "f64"):
            return f"{register}.{type_} = {value};"
        # A load or a conversion may write to a register that is wider than its type, and must then extend the value.
        return f"{register}.u64 = ({c_type(type_)})({value});"

    def stop(self, reason):
        """Hands control to the scheduler, which resumes the thread right after."""
        self.stops += 1
        return f"STOP({self.stops}, {reason});"
