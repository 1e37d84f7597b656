"""Prints a pass's inner loop as LLVM IR. Its vectors are explicit, so nothing rests on an auto-vectoriser."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Iterable

import torch

from fusedstep.backends.numba import ir
from fusedstep.backends.numba.ir import TYPES, Printer, item_type, shaped
from fusedstep.compiler.programs import GRADIENT, Program
from fusedstep.compiler.values import BLOCK, Level, Type, Value, from_bits, ordered

_CACHE_LINE, _AHEAD = 64, 2048  # bytes
_WIDTH = 32  # a cache line of a 16-bit array
_TOTAL_BYTES = 128  # of running totals, for each one: four of AVX2's registers


class Span(Printer):
    """`span` runs the program over `n` elements of one row, rounded up to whole vectors, and adds to `totals`."""

    def __init__(self, program: Program, name: str = "span", is_whole: bool = False) -> None:
        """`is_whole`: `n` is a multiple of the width, so every lane is valid."""
        super().__init__()
        self.program, self._name, self._is_whole = program, name, is_whole
        self.width = BLOCK if program.has_blocks else _WIDTH
        self._products = _fused_products(program)
        self._pointers = {name: f"%a{k}" for k, name in enumerate(program.arrays)}
        self._entry = ["%leaps = icmp ne i64 %leap, 0"]
        self._loop = [f"%block = udiv i64 %i, {BLOCK}"]
        self._exit: list[str] = []
        self._phis: list[str] = []
        self._names: dict[Value, str] = {}
        self._vectors: dict[Value, str] = {}

    def text(self) -> str:
        # Each store is made as soon as it can be, which frees its registers. Whatever that array held is loaded first.
        for name, value in self.program.stores.items():
            self._compute_all([value, *(node for node, source in self.program.loads.items() if source == name)])
            self._store(name, value)
        for k, total in enumerate(self.program.totals.values()):
            if total.kind == "max" and (source := _size_of_bf16(total.value, self.program)):
                self._narrow_peak(k, source)
            else:
                self._compute_all([total.value])
                self._total(k, total.kind, total.value)
        arguments = [f"ptr {pointer}" for pointer in self._pointers.values()]
        arguments += ["i64 %n", "i64 %first", "i64 %leap", "ptr %fields", "i64 %param_index", "ptr %totals"]
        return "\n".join(
            [
                f"define internal void @{self._name}({', '.join(arguments)}) #0 {{",
                *["entry:", *self._entry, "br label %loop"],
                *["loop:", "%i = phi i64 [0, %entry], [%next, %loop]", *self._phis, *self._loop],
                *[f"%next = add i64 %i, {self.width}", "%more = icmp ult i64 %next, %n"],
                *["br i1 %more, label %loop, label %exit", "exit:", *self._exit, "ret void", "}"],
            ]
        )

    def _compute_all(self, roots: list[Value]) -> None:
        program = self.program
        for node in ordered(roots, lambda node: node in program.loads or node in program.scalars):
            if node not in self._names and node not in self._products:
                self._names[node] = self._value(node)

    def _lanes(self, level: Level) -> int:
        return self.width if level is Level.ELEMENT else 1

    def _is_constant_in_the_loop(self, node: Value) -> bool:
        name = self.program.loads.get(node)
        return node.level is Level.UNIFORM or (name is not None and self.program.arrays[name].per == "row")

    def _go_to(self, node: Value) -> None:
        self.lines = self._entry if self._is_constant_in_the_loop(node) else self._loop

    def _splat(self, name: str, type: str) -> str:
        vector = shaped(type, self.width)
        one = self.emit(f"insertelement {vector} poison, {type} {name}, i32 0")
        return self.emit(f"shufflevector {vector} {one}, {vector} poison, <{self.width} x i32> zeroinitializer")

    def _operand(self, node: Value, level: Level) -> str:
        if level is not Level.ELEMENT or node.level is Level.ELEMENT:
            return self._names[node]
        if node.op == "constant":  # in place, where the code generator can see it
            return _literal(TYPES[node.type], [self._names[node]] * self.width)
        if node not in self._vectors:
            self._go_to(node)
            self._vectors[node] = self._splat(self._names[node], TYPES[node.type])
        return self._vectors[node]

    def _value(self, node: Value) -> str:
        self._go_to(node)
        if node in self.program.scalars:
            column = self.address("%fields", self.program.fields.index(self.program.scalars[node]))
            return self.convert(self.load("double", column, "%param_index"), "double", TYPES[node.type])
        if node in self.program.loads:
            return self._load(self.program.loads[node], node)
        if node.op == "constant":
            return ir.constant(node)
        if node.op == "valid" and self._is_whole:
            return _literal("i1", ["true"] * self.width)
        if node.op == "ramp":
            return self._ramp(self._operand(node.args[0], Level.ELEMENT), node.detail)
        if node.op in ("index", "valid"):
            lanes = _literal("i32", range(self.width))
            offset = self.emit("add i64 %first, %i" if node.op == "index" else "sub i64 %n, %i")
            offsets = self._splat(self.emit(f"trunc i64 {offset} to i32"), "i32")
            instruction = "add" if node.op == "index" else "icmp slt"
            return self.emit(f"{instruction} <{self.width} x i32> {lanes}, {offsets}")
        if node.op == "block_max":
            return self._largest(self._names[node.args[0]], node.type, self.width)
        if node.op in ("add", "sub") and not self._products.isdisjoint(node.args):
            return self._multiply_add(node)
        operands = [self._operand(arg, node.level) for arg in node.args]
        self._go_to(node)
        return self.compute(node, operands, self._lanes(node.level))

    def _multiply_add(self, node: Value) -> str:
        k = 0 if node.args[0] in self._products else 1
        a, b, c = (self._operand(x, Level.ELEMENT) for x in (*node.args[k].args, node.args[1 - k]))
        self.lines, vector = self._loop, shaped(TYPES[node.type], self.width)
        if node.op == "sub":
            a, c = (self.emit(f"fneg {vector} {a}"), c) if k else (a, self.emit(f"fneg {vector} {c}"))
        return self._fused(node.type, self.width, a, b, c)

    def _fused(self, type: Type, lanes: int, *operands: str) -> str:
        """With one rounding, on any CPU that has the instruction."""
        vector = shaped(TYPES[type], lanes)
        return self.call(f"fmuladd.v{lanes}{type}", vector, *((vector, x) for x in operands))

    def _ramp(self, start: str, stride: int) -> str:
        """`start` + index · `stride`, for one addition a turn."""
        self.lines, vector, name = self._entry, shaped("i32", self.width), f"%ramp{len(self._phis)}"
        offset = self._splat(self.emit(f"mul i32 {self.emit('trunc i64 %first to i32')}, {stride}"), "i32")
        lanes = _literal("i32", (ctypes.c_int32(lane * stride).value for lane in range(8)))
        first = self.emit(f"add {vector} {start}, {offset}")
        first = self.emit(f"shufflevector {vector} {first}, {vector} poison, <8 x i32> zeroinitializer")
        first = self.emit(f"add <8 x i32> {first}, {lanes}")
        self.lines = self._loop
        turn = _literal("i32", [ctypes.c_int32(self.width * stride).value] * 8)
        self._phis += [
            f"{name} = phi <8 x i32> [{first}, %entry], [{self.emit(f'add <8 x i32> {name}, {turn}')}, %loop]"
        ]
        order = _literal("i32", (lane % 8 for lane in range(self.width)))
        repeated = self.emit(f"shufflevector <8 x i32> {name}, <8 x i32> poison, {vector} {order}")
        steps = (ctypes.c_int32(lane // 8 * 8 * stride).value for lane in range(self.width))
        return self.emit(f"add {vector} {repeated}, {_literal('i32', steps)}")

    def _find(self, name: str) -> tuple[str, str]:
        """The pointer into an array at this turn of the loop, and the type that lies there."""
        array = self.program.arrays[name]
        type, index = item_type(array), {"element": "%i", "block": "%block", "row": 0}[array.per]
        return self.element(type, self._pointers[name], index), shaped(
            type, self.width if array.per == "element" else 1
        )

    def _load(self, name: str, node: Value) -> str:
        pointer, stored = self._find(name)
        if self.program.arrays[name].per == "element":
            self._prefetch(pointer, name)
        x = self.emit(f"load {stored}, ptr {pointer}, align 1")
        if self.program.arrays[name].nibbles:
            x, stored = self._unpacked(x, stored), shaped("i8", BLOCK)
        if node.type == "bool":
            return self.convert(x, "float", "i1", self._lanes(node.level))
        result = shaped(TYPES[node.type], self._lanes(node.level))
        return x if stored == result else self.emit(f"sext {stored} {x} to {result}")

    def _prefetch(self, pointer: str, name: str) -> None:
        """The hardware's own prefetching starts afresh at each page, and cannot guess a sparse gradient's next row."""
        size, distance = self.program.arrays[name].dtype.itemsize, str(_AHEAD)
        if name != GRADIENT:
            self.lines = self._entry
            distance = self.emit(f"select i1 %leaps, i64 {self.emit(f'mul i64 %leap, {size}')}, i64 {_AHEAD}")
            self.lines = self._loop
        for offset in range(0, self.width * size, _CACHE_LINE):
            ahead = self.element("i8", pointer, self.emit(f"add i64 {distance}, {offset}"))
            self.lines.append(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)")

    def _store(self, name: str, value: Value) -> None:
        level = self.program.arrays[name].level
        x, source = self._operand(value, level), shaped(TYPES[value.type], self._lanes(level))
        self.lines = self._loop
        pointer, stored = self._find(name)
        if self.program.arrays[name].nibbles:
            x = self._packed(self.emit(f"trunc {source} {x} to {shaped('i8', BLOCK)}"), stored)
        elif source != stored:
            x = self.emit(f"trunc {source} {x} to {stored}")
        self.lines.append(f"store {stored} {x}, ptr {pointer}, align 1")

    def _unpacked(self, x: str, type: str) -> str:
        four = _literal("i8", [4] * (BLOCK // 2))
        low, high = (self.emit(f"ashr {type} {each}, {four}") for each in (self.emit(f"shl {type} {x}, {four}"), x))
        return self.emit(f"shufflevector {type} {low}, {type} {high}, <{BLOCK} x i32> {_literal('i32', range(BLOCK))}")

    def _packed(self, x: str, type: str) -> str:
        low, high = (self._part(x, "i8", BLOCK, start, BLOCK // 2) for start in (0, BLOCK // 2))
        low = self.emit(f"and {type} {low}, {_literal('i8', [15] * (BLOCK // 2))}")
        high = self.emit(f"shl {type} {high}, {_literal('i8', [4] * (BLOCK // 2))}")
        return self.emit(f"or {type} {low}, {high}")

    def _largest(self, vector: str, type: str, lanes: int) -> str:
        """Non-negative floats order as their bits do, and the integer maximum has no NaN rules to pay for."""
        integer = "i" + type[1:]
        integers = shaped(integer, lanes)
        bits = self.emit(f"bitcast {shaped(TYPES[type], lanes)} {vector} to {integers}")
        top = self.call(f"vector.reduce.smax.v{lanes}{integer}", integer, (integers, bits))
        return self.emit(f"bitcast {integer} {top} to {TYPES[type]}")

    def _total(self, k: int, kind: str, value: Value) -> None:
        """Keeps a running total in each of a few lanes, and adds those to `totals[k]` at the end."""
        type, running, lanes = TYPES[value.type], f"%total{k}", _TOTAL_BYTES // (8 if value.type == "f64" else 4)
        operands = [self._operand(x, Level.ELEMENT) for x in (value.args if value in self._products else [value])]
        self.lines, vector = self._loop, shaped(type, lanes)
        for start in range(0, self.width, lanes):
            x, *factor = (self._part(each, type, self.width, start, lanes) for each in operands)
            if factor:
                running = self._fused(value.type, lanes, x, *factor, running)
            elif kind == "sum":
                running = self.emit(f"fadd {vector} {running}, {x}")
            else:
                larger = self.emit(f"fcmp ogt {vector} {x}, {running}")
                running = self.emit(f"select <{lanes} x i1> {larger}, {vector} {x}, {vector} {running}")
        self._phis += [f"%total{k} = phi {vector} [zeroinitializer, %entry], [{running}, %loop]"]
        self.lines = self._exit
        if kind == "sum":
            found = self._sum(self.convert(running, type, "double", lanes), lanes)
        else:
            found = self.convert(self._largest(running, value.type, lanes), type, "double")
        self.store("double", self.combine(kind, self.load("double", "%totals", k), found), "%totals", k)

    def _narrow_peak(self, k: int, name: str) -> None:
        """The largest size in a bf16 array, in 16-bit lanes, of which a register has twice as many."""
        self.lines = self._loop
        pointer, vector = self._find(name)
        loaded = self.emit(f"load {vector}, ptr {pointer}, align 1")
        sizes = self.emit(f"and {vector} {loaded}, {_literal('i16', [0x7FFF] * self.width)}")
        running = self.call(f"smax.v{self.width}i16", vector, (vector, f"%total{k}"), (vector, sizes))
        self._phis += [f"%total{k} = phi {vector} [zeroinitializer, %entry], [{running}, %loop]"]
        self.lines = self._exit
        top = self.call(f"vector.reduce.smax.v{self.width}i16", "i16", (vector, running))
        bits = self.emit(f"shl i32 {self.emit(f'zext i16 {top} to i32')}, 16")
        found = self.convert(self.emit(f"bitcast i32 {bits} to float"), "float", "double")
        self.store("double", self.combine("max", self.load("double", "%totals", k), found), "%totals", k)

    def _sum(self, vector: str, width: int) -> str:
        """Of float64 lanes, by halves: an order that is the same on every CPU, and a short chain."""
        while width > 1:
            low, high = (self._part(vector, "double", width, start, width // 2) for start in (0, width // 2))
            width //= 2
            vector = self.emit(f"fadd <{width} x double> {low}, {high}")
        return self.emit(f"extractelement <1 x double> {vector}, i32 0")

    def _part(self, x: str, type: str, lanes: int, start: int, count: int) -> str:
        vector, order = f"<{lanes} x {type}>", _literal("i32", range(start, start + count))
        return self.emit(f"shufflevector {vector} {x}, {vector} poison, <{count} x i32> {order}")


def _literal(type: str, lanes: Iterable[object]) -> str:
    return "<" + ", ".join(f"{type} {lane}" for lane in lanes) + ">"


def _size_of_bf16(value: Value, program: Program) -> str | None:
    """The array of which `value` is the absolute value, if there is such a bf16 one."""
    for load, name in program.loads.items():
        if program.arrays[name].dtype is torch.bfloat16 and value is abs(from_bits(load << 16)):
            return name
    return None


def _fused_products(program: Program) -> set[Value]:
    """Those that only one addition uses. No format changes which they are, so masters still equal an fp32 run."""
    totals = [total.value for total in program.totals.values()]
    uses = Counter([*(arg for node in program.body for arg in node.args), *program.stores.values(), *totals])
    sums = [node.args for node in program.body if node.op in ("add", "sub") and node.level is Level.ELEMENT]
    products = set()
    for terms in [*sums, *([total.value] for total in program.totals.values() if total.kind == "sum")]:
        found = (x for x in terms if x.op == "mul" and x.level is Level.ELEMENT and x.type[0] == "f" and uses[x] == 1)
        products.update(list(found)[:1])
    return products
