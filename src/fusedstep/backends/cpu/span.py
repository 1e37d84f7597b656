"""Prints a pass's inner loop as LLVM IR. Its vectors are explicit, so nothing rests on an auto-vectoriser."""

from __future__ import annotations

from fusedstep.backends.cpu import operations
from fusedstep.backends.cpu.operations import TYPES, Printer, shaped, stored_type
from fusedstep.compiler.programs import GRADIENT, Program
from fusedstep.compiler.values import BLOCK, Level, Value

_CACHE_LINE, _AHEAD = 64, 2048  # bytes


class Span(Printer):
    """`span` runs the program over `n` elements of one row, rounded up to whole vectors, and adds to `totals`."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        self.program = program
        # A program that only reads is bound by the latency of its sums, so it gets more of them.
        self.width = BLOCK if program.has_blocks else 16 if program.stores else 32
        self._pointers = {name: f"%a{k}" for k, name in enumerate(program.arrays)}
        self._entry = ["%leaps = icmp ne i64 %leap, 0"]
        self._loop = [f"%block = udiv i64 %i, {BLOCK}"]
        self._exit: list[str] = []
        self._names: dict[Value, str] = {}
        self._vectors: dict[Value, str] = {}

    def text(self) -> str:
        for node in self.program.body:
            self._names[node] = self._value(node)
        for name, value in self.program.stores.items():
            self._store(name, value)
        phis = [self._total(k, total.kind, total.value) for k, total in enumerate(self.program.totals.values())]
        arguments = [f"ptr {pointer}" for pointer in self._pointers.values()]
        arguments += ["i64 %n", "i64 %first", "i64 %leap", "ptr %fields", "i64 %place", "ptr %totals"]
        return "\n".join(
            [
                f"define internal void @span({', '.join(arguments)}) #0 {{",
                *["entry:", *self._entry, "br label %loop"],
                *["loop:", "%i = phi i64 [0, %entry], [%next, %loop]", *phis, *self._loop],
                *[f"%next = add i64 %i, {self.width}", "%more = icmp ult i64 %next, %n"],
                *["br i1 %more, label %loop, label %exit", "exit:", *self._exit, "ret void", "}"],
            ]
        )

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
        if node not in self._vectors:
            self._go_to(node)
            self._vectors[node] = self._splat(self._names[node], TYPES[node.type])
        return self._vectors[node]

    def _value(self, node: Value) -> str:
        self._go_to(node)
        if node in self.program.scalars:
            column = self.address("%fields", self.program.fields.index(self.program.scalars[node]))
            return self.convert(self.load("double", column, "%place"), "double", TYPES[node.type])
        if node in self.program.loads:
            return self._load(self.program.loads[node], node)
        if node.op == "constant":
            return operations.constant(node)
        if node.op in ("index", "valid"):
            lanes = "<" + ", ".join(f"i32 {lane}" for lane in range(self.width)) + ">"
            offset = self.emit("add i64 %first, %i" if node.op == "index" else "sub i64 %n, %i")
            offsets = self._splat(self.emit(f"trunc i64 {offset} to i32"), "i32")
            instruction = "add" if node.op == "index" else "icmp slt"
            return self.emit(f"{instruction} <{self.width} x i32> {lanes}, {offsets}")
        if node.op == "block_max":
            return self._largest(self._names[node.args[0]], node.type)
        operands = [self._operand(arg, node.level) for arg in node.args]
        self._go_to(node)
        return self.compute(node, operands, self._lanes(node.level))

    def _find(self, name: str) -> tuple[str, str]:
        """The pointer into an array at this turn of the loop, and the type that lies there."""
        array = self.program.arrays[name]
        type, index = stored_type(array.dtype), {"element": "%i", "block": "%block", "row": 0}[array.per]
        return self.element(type, self._pointers[name], index), shaped(
            type, self.width if array.per == "element" else 1
        )

    def _load(self, name: str, node: Value) -> str:
        pointer, stored = self._find(name)
        if self.program.arrays[name].per == "element":
            self._prefetch(pointer, name)
        x = self.emit(f"load {stored}, ptr {pointer}, align 1")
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
        level = Level.ELEMENT if self.program.arrays[name].per == "element" else Level.BLOCK
        x, source = self._operand(value, level), shaped(TYPES[value.type], self._lanes(level))
        self.lines = self._loop
        pointer, stored = self._find(name)
        if source != stored:
            x = self.emit(f"trunc {source} {x} to {stored}")
        self.lines.append(f"store {stored} {x}, ptr {pointer}, align 1")

    def _largest(self, vector: str, type: str) -> str:
        """Non-negative floats order as their bits do, and the integer maximum has no NaN rules to pay for."""
        integer = "i" + type[1:]
        integers = shaped(integer, self.width)
        bits = self.emit(f"bitcast {shaped(TYPES[type], self.width)} {vector} to {integers}")
        top = self.call(f"vector.reduce.smax.v{self.width}{integer}", integer, (integers, bits))
        return self.emit(f"bitcast {integer} {top} to {TYPES[type]}")

    def _total(self, k: int, kind: str, value: Value) -> str:
        """Keeps a running total in each lane, and adds the lanes to `totals[k]` at the end. Returns the phi."""
        x, vector = self._operand(value, Level.ELEMENT), shaped(TYPES[value.type], self.width)
        self.lines = self._loop
        if kind == "sum":
            running = self.emit(f"fadd {vector} %total{k}, {x}")
        else:
            larger = self.emit(f"fcmp ogt {vector} {x}, %total{k}")
            running = self.emit(f"select <{self.width} x i1> {larger}, {vector} {x}, {vector} %total{k}")
        self.lines = self._exit
        if kind == "sum":
            found = self._sum(self.convert(running, TYPES[value.type], "double", self.width))
        else:
            found = self.convert(self._largest(running, value.type), TYPES[value.type], "double")
        self.store("double", self.combine(kind, self.load("double", "%totals", k), found), "%totals", k)
        return f"%total{k} = phi {vector} [zeroinitializer, %entry], [{running}, %loop]"

    def _sum(self, vector: str) -> str:
        """Of float64 lanes, by halves: an order that is the same on every CPU, and a short chain."""
        width = self.width
        while width > 1:
            type, width = f"<{width} x double>", width // 2
            masks = (", ".join(f"i32 {start + lane}" for lane in range(width)) for start in (0, width))
            low, high = (
                self.emit(f"shufflevector {type} {vector}, {type} poison, <{width} x i32> <{m}>") for m in masks
            )
            vector = self.emit(f"fadd <{width} x double> {low}, {high}")
        return self.emit(f"extractelement <1 x double> {vector}, i32 0")
