"""Prints single operations as LLVM IR. No fast-math flag is set, so the order of operations is the program's."""

from __future__ import annotations

import ctypes
import struct

import torch

from fusedstep.compiler.programs import Array
from fusedstep.compiler.values import Type, Value

TYPES = {"f64": "double", "f32": "float", "i64": "i64", "i32": "i32", "bool": "i1"}

_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_OPS |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"}
_INTEGER_OPS = {"shr": "ashr", "rem": "srem", "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"}
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "exp": "exp", "log": "log", "cos": "cos", "floor": "floor"}


def stored_type(dtype: torch.dtype) -> str:
    return {torch.float64: "double", torch.float32: "float"}.get(dtype, f"i{8 * dtype.itemsize}")


def item_type(array: Array) -> str:
    """What the array has for each element, block or row."""
    return shaped(stored_type(array.dtype), 1 if array.per == "element" else array.lanes)


def shaped(type: str, width: int) -> str:
    return type if width == 1 else f"<{width} x {type}>"


def constant(node: Value) -> str:
    if node.type not in ("f32", "f64"):
        return str(node.detail).lower()
    value = ctypes.c_float(node.detail).value if node.type == "f32" else node.detail
    return "0x" + struct.pack(">d", value).hex()


class Printer:
    """Appends instructions to `lines`, and gives each result a name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._count = 0

    def emit(self, instruction: str) -> str:
        self._count += 1
        self.lines.append(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def call(self, function: str, result: str, *arguments: tuple[str, str]) -> str:
        self.declarations.add(f"declare {result} @llvm.{function}({', '.join(type for type, _ in arguments)})")
        return self.emit(f"call {result} @llvm.{function}({', '.join(map(' '.join, arguments))})")

    def element(self, type: str, base: str, index: object) -> str:
        return self.emit(f"getelementptr {type}, ptr {base}, i64 {index}")

    def load(self, type: str, base: str, index: object) -> str:
        return self.emit(f"load {type}, ptr {self.element(type, base, index)}")

    def store(self, type: str, value: str, base: str, index: object) -> None:
        pointer = self.element(type, base, index)
        self.lines.append(f"store {type} {value}, ptr {pointer}")

    def address(self, table: str, index: object) -> str:
        """A pointer from a table of int64."""
        return self.emit(f"inttoptr i64 {self.load('i64', table, index)} to ptr")

    def convert(self, x: str, source: str, target: str, width: int = 1) -> str:
        """Between LLVM's types, by value."""
        if source == target:
            return x
        if target == "i1":
            return self.emit(f"fcmp one {shaped(source, width)} {x}, zeroinitializer")
        if source.startswith("i") or target.startswith("i"):
            instruction = "sitofp" if source.startswith("i") else "fptosi"
        else:
            instruction = "fpext" if source == "float" else "fptrunc"
        return self.emit(f"{instruction} {shaped(source, width)} {x} to {shaped(target, width)}")

    def combine(self, kind: str, total: str, x: str) -> str:
        """One step of a float64 sum or maximum."""
        if kind == "sum":
            return self.emit(f"fadd double {total}, {x}")
        return self.call("maxnum.f64", "double", ("double", total), ("double", x))

    def compute(self, node: Value, operands: list[str], width: int = 1) -> str:
        op, (x, *rest) = node.op, operands
        given: Type = node.args[-1].type
        result, source = shaped(TYPES[node.type], width), shaped(TYPES[given], width)
        if op == "where":
            return self.emit(f"select {shaped('i1', width)} {x}, {result} {rest[0]}, {result} {rest[1]}")
        if op in _INTRINSICS:
            return self.call(f"{_INTRINSICS[op]}.{f'v{width}' if width > 1 else ''}{given}", result, (source, x))
        if op == "neg":
            return self.emit(f"fneg {source} {x}")
        if op == "cast":
            return self.convert(x, TYPES[given], TYPES[node.type], width)
        if op == "bitcast":
            return self.emit(f"bitcast {source} {x} to {result}")
        if op in ("from_half", "to_half"):
            half, short = shaped("half", width), shaped("i16", width)
            steps = [("trunc", short), ("bitcast", half), ("fpext", result)]
            if op == "to_half":
                steps = [("fptrunc", half), ("bitcast", short), ("sext", result)]
            for instruction, type in steps:
                x, source = self.emit(f"{instruction} {source} {x} to {type}"), type
            return x
        instruction = _FLOAT_OPS[op] if given in ("f32", "f64") else _INTEGER_OPS.get(op, op)
        return self.emit(f"{instruction} {source} {x}, {rest[0]}")


def in_default_mode(name: str, triple: str) -> str:
    """`void name(ptr)`, which calls `name.body` in the default floating-point mode.

    torch.set_flush_denormal acts on one thread only, which would make results depend on who took which item.
    """
    enter = leave = ""
    if triple.startswith("x86_64"):
        enter, leave = _ENTER_X86, "call void @llvm.x86.sse.ldmxcsr(ptr %theirs)"
    elif triple.startswith(("aarch64", "arm64")):
        enter, leave = _ENTER_ARM, "call void @llvm.aarch64.set.fpcr(i64 %theirs)"
    return f"define void @{name}(ptr %job) #0 {{\n{enter}\ncall void @{name}.body(ptr %job)\n{leave}\nret void\n}}"


_ENTER_X86 = f"""
%theirs = alloca i32
%ours = alloca i32
store i32 {0x1F80}, ptr %ours
call void @llvm.x86.sse.stmxcsr(ptr %theirs)
call void @llvm.x86.sse.ldmxcsr(ptr %ours)
"""

_ENTER_ARM = """
%theirs = call i64 @llvm.aarch64.get.fpcr()
call void @llvm.aarch64.set.fpcr(i64 0)
"""

DECLARATIONS = """
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
declare i64 @llvm.aarch64.get.fpcr()
declare void @llvm.aarch64.set.fpcr(i64)
attributes #0 = { noinline nounwind }
"""
