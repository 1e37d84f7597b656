"""Prints a program as LLVM IR.

The vectors are explicit, so nothing rests on an auto-vectoriser, and no fast-math flag is set, so the order of
operations is the program's. `span` runs the program over a stretch of elements. `work` takes tasks, which are runs
of items, from a shared counter. It passes a row's last, short vector through zeroed copies on the stack, so that no
load or store is partial.
"""

from __future__ import annotations

import struct

import torch

from fusedstep.backends.base import array_order
from fusedstep.tracing.program import GRADIENT, Program
from fusedstep.tracing.value import BLOCK, Level, Value

JOB = ("next", "count", "tasks", "items", "table", "totals", "scalars")
ITEM = ("operand", "first_row", "end_row", "first_column", "end_column")
TABLE = ("columns", "row_index", "by_row")
"""The int64 records that `work` reads. A table row goes on with the addresses, in `array_order`."""

_TYPES = {"f64": "double", "f32": "float", "i32": "i32", "bool": "i1"}
_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "lt": "fcmp olt", "eq": "fcmp oeq"}
_INTEGER_OPS = {"shr": "ashr", "lt": "icmp slt", "eq": "icmp eq"}
_INTRINSICS = {"sqrt": "sqrt", "abs": "fabs", "exp": "exp", "log": "log"}
_CASTS = {("f32", "f64"): "fpext", ("f64", "f32"): "fptrunc", ("i32", "f32"): "sitofp", ("f32", "i32"): "fptosi"}
_DEFAULT_MXCSR = 0x1F80
_CACHE_LINE, _AHEAD = 64, 2048  # bytes
_ROWS_AHEAD = 4


def module(program: Program, x86: bool) -> str:
    # A program that only reads is bound by the latency of its sums, so it gets more of them.
    width = BLOCK if program.has_blocks else 16 if program.stores else 32
    span = _Span(program, width)
    return "\n".join([span.text(), _work(program, width, x86), *sorted(span.declarations), _DECLARATIONS])


def _stored_type(dtype: torch.dtype) -> str:
    return {torch.float64: "double", torch.float32: "float"}.get(dtype, f"i{8 * dtype.itemsize}")


class _Span:
    def __init__(self, program: Program, width: int) -> None:
        self.program = program
        self.width = width
        self.declarations: set[str] = set()
        self._slots = {name: k for k, name in enumerate(array_order(program))}
        self._entry = ["%leaps = icmp ne i64 %leap, 0"]
        self._loop: list[str] = []
        self._exit: list[str] = []
        self._names: dict[Value, str] = {}
        self._vectors: dict[Value, str] = {}
        self._count = 0

    def text(self) -> str:
        self._loop.append(f"%block = udiv i64 %i, {BLOCK}")
        for node in self.program.body:
            self._names[node] = self._compute(node)
        for name, value in self.program.stores.items():
            self._store(name, value)
        phis = [self._total(k) for k in range(len(self.program.totals))]
        arrays = ", ".join(f"ptr %a{k}" for k in self._slots.values())
        return "\n".join(
            [
                f"define internal void @span({arrays}, i64 %n, i64 %first, i64 %leap, ptr %scalars, ptr %totals) #0 {{",
                *["entry:", *self._entry, "br label %loop"],
                *["loop:", "%i = phi i64 [0, %entry], [%next, %loop]", *phis, *self._loop],
                *[f"%next = add i64 %i, {self.width}", "%more = icmp ult i64 %next, %n"],
                *["br i1 %more, label %loop, label %exit", "exit:", *self._exit, "ret void", "}"],
            ]
        )

    def _emit(self, instruction: str, where: list[str] | None = None) -> str:
        self._count += 1
        (self._loop if where is None else where).append(f"%v{self._count} = {instruction}")
        return f"%v{self._count}"

    def _shaped(self, type: str, level: Level) -> str:
        return f"<{self.width} x {type}>" if level is Level.ELEMENT else type

    def _splat(self, name: str, type: str, where: list[str] | None = None) -> str:
        vector = self._shaped(type, Level.ELEMENT)
        one = self._emit(f"insertelement {vector} poison, {type} {name}, i32 0", where)
        return self._emit(f"shufflevector {vector} {one}, {vector} poison, <{self.width} x i32> zeroinitializer", where)

    def _operand(self, node: Value, level: Level) -> str:
        if level is not Level.ELEMENT or node.level is Level.ELEMENT:
            return self._names[node]
        if node not in self._vectors:
            where = self._entry if node.op in ("scalar", "constant") else self._loop
            self._vectors[node] = self._splat(self._names[node], _TYPES[node.type], where)
        return self._vectors[node]

    def _call(self, function: str, result: str, arguments: list[tuple[str, str]], where: list[str]) -> str:
        self.declarations.add(f"declare {result} @llvm.{function}({', '.join(type for type, _ in arguments)})")
        return self._emit(f"call {result} @llvm.{function}({', '.join(map(' '.join, arguments))})", where)

    def _address(self, name: str) -> tuple[str, str]:
        array = self.program.arrays[name]
        type, index = _stored_type(array.dtype), "%block" if array.per_block else "%i"
        pointer = self._emit(f"getelementptr {type}, ptr %a{self._slots[name]}, i64 {index}")
        return pointer, self._shaped(type, Level.BLOCK if array.per_block else Level.ELEMENT)

    def _compute(self, node: Value) -> str:
        if not node.args:
            return self._leaf(node)
        op, level, given = node.op, node.level, node.args[-1].type
        if op == "block_max":
            return self._largest(self._names[node.args[0]], given, self._loop)
        result, source = self._shaped(_TYPES[node.type], level), self._shaped(_TYPES[given], level)
        half, short = self._shaped("half", level), self._shaped("i16", level)
        x, *rest = (self._operand(arg, level) for arg in node.args)
        if op == "where":
            return self._emit(f"select {self._shaped('i1', level)} {x}, {result} {rest[0]}, {result} {rest[1]}")
        if op in _INTRINSICS:
            suffix = f"v{self.width}{given}" if level is Level.ELEMENT else given
            return self._call(f"{_INTRINSICS[op]}.{suffix}", result, [(source, x)], self._loop)
        if op == "neg":
            return self._emit(f"fneg {source} {x}")
        if op in ("cast", "bitcast"):
            return self._emit(f"{_CASTS[given, node.type] if op == 'cast' else op} {source} {x} to {result}")
        if op in ("from_half", "to_half"):
            steps = [("trunc", short), ("bitcast", half), ("fpext", result)]
            if op == "to_half":
                steps = [("fptrunc", half), ("bitcast", short), ("sext", result)]
            for instruction, type in steps:
                x, source = self._emit(f"{instruction} {source} {x} to {type}"), type
            return x
        instruction = _FLOAT_OPS[op] if given in ("f32", "f64") else _INTEGER_OPS.get(op, op)
        return self._emit(f"{instruction} {source} {x}, {rest[0]}")

    def _leaf(self, node: Value) -> str:
        if node.op == "constant":
            if node.type == "i32":
                return str(node.detail)
            (value,) = struct.unpack("f", struct.pack("f", node.detail)) if node.type == "f32" else (node.detail,)
            return "0x" + struct.pack(">d", value).hex()
        if node.op == "scalar":
            pointer = self._emit(f"getelementptr double, ptr %scalars, i64 {node.detail}", self._entry)
            x = self._emit(f"load double, ptr {pointer}", self._entry)
            if node.type == "f64":
                return x
            narrow = {"f32": "fptrunc double {} to float", "i32": "fptosi double {} to i32"}
            return self._emit(narrow.get(node.type, "fcmp one double {}, 0.0").format(x), self._entry)
        if node.op == "load":
            pointer, stored = self._address(str(node.detail))
            self._prefetch(pointer, str(node.detail))
            x, result = (
                self._emit(f"load {stored}, ptr {pointer}, align 1"),
                self._shaped(_TYPES[node.type], node.level),
            )
            return x if stored == result else self._emit(f"sext {stored} {x} to {result}")
        integers = self._shaped("i32", Level.ELEMENT)
        lanes = "<" + ", ".join(f"i32 {lane}" for lane in range(self.width)) + ">"
        offset = self._emit("add i64 %first, %i" if node.op == "index" else "sub i64 %n, %i")
        offsets = self._splat(self._emit(f"trunc i64 {offset} to i32"), "i32")
        return self._emit(f"{'add' if node.op == 'index' else 'icmp slt'} {integers} {lanes}, {offsets}")

    def _prefetch(self, pointer: str, name: str) -> None:
        """The hardware's own prefetching starts afresh at each page, and cannot guess a sparse gradient's next row."""
        array, distance = self.program.arrays[name], str(_AHEAD)
        if name != GRADIENT:
            leap = self._emit(f"mul i64 %leap, {array.dtype.itemsize}", self._entry)
            distance = self._emit(f"select i1 %leaps, i64 {leap}, i64 {_AHEAD}", self._entry)
        for offset in () if array.per_block else range(0, self.width * array.dtype.itemsize, _CACHE_LINE):
            ahead = self._emit(f"getelementptr i8, ptr {pointer}, i64 {self._emit(f'add i64 {distance}, {offset}')}")
            self._loop.append(f"call void @llvm.prefetch.p0(ptr {ahead}, i32 0, i32 3, i32 1)")

    def _store(self, name: str, value: Value) -> None:
        pointer, stored = self._address(name)
        level = Level.BLOCK if self.program.arrays[name].per_block else Level.ELEMENT
        x, source = self._operand(value, level), self._shaped(_TYPES[value.type], level)
        if source != stored:
            x = self._emit(f"trunc {source} {x} to {stored}")
        self._loop.append(f"store {stored} {x}, ptr {pointer}, align 1")

    def _largest(self, vector: str, type: str, where: list[str]) -> str:
        """Non-negative floats order as their bits do, and the integer maximum has no NaN rules to pay for."""
        integer, floats = "i" + type[1:], self._shaped(_TYPES[type], Level.ELEMENT)
        integers = self._shaped(integer, Level.ELEMENT)
        bits = self._emit(f"bitcast {floats} {vector} to {integers}", where)
        top = self._call(f"vector.reduce.smax.v{self.width}{integer}", integer, [(integers, bits)], where)
        return self._emit(f"bitcast {integer} {top} to {_TYPES[type]}", where)

    def _total(self, k: int) -> str:
        """Keeps a running total in each lane, and adds the lanes to `totals[k]` at the end. Returns the phi."""
        total = self.program.totals[k]
        type, x = total.value.type, self._names[total.value]
        vector = self._shaped(_TYPES[type], Level.ELEMENT)
        pointer = self._emit(f"getelementptr double, ptr %totals, i64 {k}", self._exit)
        before = self._emit(f"load double, ptr {pointer}", self._exit)
        if total.kind == "sum":
            running = self._emit(f"fadd {vector} %total{k}, {x}")
            arguments = [("double", before), (vector, running)]
            after = self._call(f"vector.reduce.fadd.v{self.width}f64", "double", arguments, self._exit)
        else:
            larger = self._emit(f"fcmp ogt {vector} {x}, %total{k}")
            running = self._emit(f"select <{self.width} x i1> {larger}, {vector} {x}, {vector} %total{k}")
            top = self._largest(running, type, self._exit)
            top = top if type == "f64" else self._emit(f"fpext float {top} to double", self._exit)
            after = self._call("maxnum.f64", "double", [("double", before), ("double", top)], self._exit)
        self._exit.append(f"store double {after}, ptr {pointer}")
        return f"%total{k} = phi {vector} [zeroinitializer, %entry], [{running}, %loop]"


def _fields(record: str, names: tuple[str, ...] | list[str]) -> str:
    return "\n".join(
        f"%{name}.at = getelementptr i64, ptr {record}, i64 {k}\n%{name} = load i64, ptr %{name}.at"
        for k, name in enumerate(names)
        if name != "next"  # other threads write it
    )


def _work(program: Program, width: int, x86: bool) -> str:
    names = array_order(program)
    scratch, locate, copy_in, copy_out, whole, tail = [], [], [], [], [], []
    for k, name in enumerate(names):
        array = program.arrays[name]
        type, size = _stored_type(array.dtype), array.dtype.itemsize
        start = "%first_block" if array.per_block else "%first" if k else "%first_gradient"
        locate += [f"%base{k} = inttoptr i64 %address{k} to ptr"]
        locate += [f"%p{k} = getelementptr {type}, ptr %base{k}, i64 {start}"]
        copy_in += [f"%q{k} = getelementptr {type}, ptr %p{k}, i64 {'%whole_blocks' if array.per_block else '%whole'}"]
        whole.append(f"ptr %p{k}")
        tail.append(f"ptr %q{k}" if array.per_block else f"ptr %scratch{k}")
        if not array.per_block:
            scratch += [f"%scratch{k} = alloca [{width} x {type}], align 64"]
            copy_in += [
                f"%bytes{k} = mul i64 %rest, {size}",
                f"call void @llvm.memset.p0.i64(ptr %scratch{k}, i8 0, i64 {width * size}, i1 false)",
                f"call void @llvm.memcpy.p0.p0.i64(ptr %scratch{k}, ptr %q{k}, i64 %bytes{k}, i1 false)",
            ]
            if name in program.stores:
                copy_out += [f"call void @llvm.memcpy.p0.p0.i64(ptr %q{k}, ptr %scratch{k}, i64 %bytes{k}, i1 false)"]
    return _WORK.format(
        scratch="\n".join(scratch),
        set_mode=_SET_MODE if x86 else "",
        restore_mode="call void @llvm.x86.sse.ldmxcsr(ptr %their_mode)" if x86 else "",
        job=_fields("%job", JOB),
        item=_fields("%item", ITEM),
        table=_fields("%entry_at", [*TABLE, *(f"address{k}" for k in range(len(names)))]),
        item_size=len(ITEM),
        table_size=len(TABLE) + len(names),
        totals_size=len(program.totals),
        scalars_size=len(program.scalars),
        width=width,
        rows_ahead=_ROWS_AHEAD,
        block=BLOCK,
        last_in_block=BLOCK - 1,
        locate="\n".join(locate),
        copy_in="\n".join(copy_in),
        copy_out="\n".join(copy_out),
        whole=", ".join(whole),
        tail=", ".join(tail),
    )


# torch.set_flush_denormal acts on one thread only, which would make results depend on who took which item.
_SET_MODE = f"""
%their_mode = alloca i32
%our_mode = alloca i32
store i32 {_DEFAULT_MXCSR}, ptr %our_mode
call void @llvm.x86.sse.stmxcsr(ptr %their_mode)
call void @llvm.x86.sse.ldmxcsr(ptr %our_mode)
"""

_WORK = """
define void @work(ptr %job) #0 {{
entry:
  {scratch}
  {set_mode}
  {job}
  %items_at = inttoptr i64 %items to ptr
  %table_at = inttoptr i64 %table to ptr
  %scalars_at = inttoptr i64 %scalars to ptr
  %totals_at = inttoptr i64 %totals to ptr
  br label %take
take:
  %task = atomicrmw add ptr %job, i64 1 monotonic
  %any = icmp slt i64 %task, %count
  br i1 %any, label %begin_task, label %done
begin_task:
  %tasks_at = inttoptr i64 %tasks to ptr
  %first_item.at = getelementptr i64, ptr %tasks_at, i64 %task
  %first_item = load i64, ptr %first_item.at
  %end_item.at = getelementptr i64, ptr %first_item.at, i64 1
  %end_item = load i64, ptr %end_item.at
  br label %open
open:
  %mine = phi i64 [%first_item, %begin_task], [%next_item, %end_of_item]
  %item = getelementptr [{item_size} x i64], ptr %items_at, i64 %mine
  {item}
  %entry_at = getelementptr [{table_size} x i64], ptr %table_at, i64 %operand
  {table}
  %my_totals = getelementptr [{totals_size} x double], ptr %totals_at, i64 %mine
  %length = sub i64 %end_column, %first_column
  %rest = urem i64 %length, {width}
  %whole = sub i64 %length, %rest
  %whole_blocks = udiv i64 %whole, {block}
  %padded = add i64 %columns, {last_in_block}
  %blocks_a_row = udiv i64 %padded, {block}
  %absent = icmp eq i64 %address0, 0
  br i1 %absent, label %end_of_item, label %begin_row
begin_row:
  %row = phi i64 [%first_row, %open], [%next_row, %end_of_row]
  %direct = icmp eq i64 %row_index, 0
  br i1 %direct, label %locate, label %look_up
look_up:
  %index_at = inttoptr i64 %row_index to ptr
  %found_at = getelementptr i64, ptr %index_at, i64 %row
  %found = load i64, ptr %found_at
  %later_row = add i64 %row, {rows_ahead}
  %has_later = icmp slt i64 %later_row, %end_row
  %coming_row = select i1 %has_later, i64 %later_row, i64 %row
  %coming_at = getelementptr i64, ptr %index_at, i64 %coming_row
  %coming = load i64, ptr %coming_at
  %rows_between = sub i64 %coming, %found
  %elements_between = mul i64 %rows_between, %columns
  br label %locate
locate:
  %target = phi i64 [%row, %begin_row], [%found, %look_up]
  %leap = phi i64 [0, %begin_row], [%elements_between, %look_up]
  %target_start = mul i64 %target, %columns
  %first = add i64 %target_start, %first_column
  %row_start = mul i64 %row, %columns
  %first_gradient = add i64 %row_start, %first_column
  %blocks_above = mul i64 %target, %blocks_a_row
  %blocks_before = udiv i64 %first_column, {block}
  %first_block = add i64 %blocks_above, %blocks_before
  %own_row = mul i64 %by_row, %row
  %scalars_row = add i64 %operand, %own_row
  %my_scalars = getelementptr [{scalars_size} x double], ptr %scalars_at, i64 %scalars_row
  {locate}
  %no_whole = icmp eq i64 %whole, 0
  br i1 %no_whole, label %after_whole, label %run_whole
run_whole:
  call void @span({whole}, i64 %whole, i64 %first, i64 %leap, ptr %my_scalars, ptr %my_totals)
  br label %after_whole
after_whole:
  %no_rest = icmp eq i64 %rest, 0
  br i1 %no_rest, label %end_of_row, label %run_rest
run_rest:
  {copy_in}
  %first_of_rest = add i64 %first, %whole
  call void @span({tail}, i64 %rest, i64 %first_of_rest, i64 %leap, ptr %my_scalars, ptr %my_totals)
  {copy_out}
  br label %end_of_row
end_of_row:
  %next_row = add i64 %row, 1
  %more_rows = icmp slt i64 %next_row, %end_row
  br i1 %more_rows, label %begin_row, label %end_of_item
end_of_item:
  %next_item = add i64 %mine, 1
  %more_items = icmp slt i64 %next_item, %end_item
  br i1 %more_items, label %open, label %take
done:
  {restore_mode}
  ret void
}}
"""

_DECLARATIONS = """
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare void @llvm.x86.sse.stmxcsr(ptr)
declare void @llvm.x86.sse.ldmxcsr(ptr)
attributes #0 = { noinline nounwind }
"""
