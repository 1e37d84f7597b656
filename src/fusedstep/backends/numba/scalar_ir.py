"""Prints a scalar program as LLVM IR: `void run(int64 *table)`, for the table that `base.CellTable` makes."""

from __future__ import annotations

from fusedstep.backends.numba import ir
from fusedstep.backends.numba.ir import Printer
from fusedstep.compiler.programs import Loop, ScalarProgram
from fusedstep.compiler.values import Level, Value


def module(program: ScalarProgram, triple: str) -> str:
    printer = _Scalars(program)
    body = ["define internal void @run.body(ptr %table) #0 {", *printer.body(), "ret void", "}"]
    entry = ir.in_default_mode("run", triple)
    return "\n".join([*body, entry, *sorted(printer.declarations), ir.DECLARATIONS])


class _Scalars(Printer):
    def __init__(self, program: ScalarProgram) -> None:
        super().__init__()
        self._program = program
        self._names: dict[Value, str] = {}
        self._fields: dict[str, str] = {}
        self._cells: dict[str, str] = {}

    def body(self) -> list[str]:
        self.lines.append("%count = load i64, ptr %table")
        self._fields = {name: self.address("%table", k) for k, name in enumerate(self._program.fields, 1)}
        for k, loop in enumerate(self._program.loops):
            for node in loop.before:
                self._names[node] = self._value(node, "0")
            self._loop(loop, f"loop{k}")
        for name, value in self._program.singles.items():
            self.store("double", self._names[value], self._fields[name], 0)
        return self.lines

    def _loop(self, loop: Loop, label: str) -> None:
        program, i = self._program, f"%{label}.i"
        totals = [f"%{label}.total{k}" for k in range(len(loop.results))]
        self.lines += [f"br label %{label}.enter", f"{label}.enter:", f"br label %{label}", f"{label}:"]
        self.lines += [f"{i} = phi i64 [0, %{label}.enter], [{i}.next, %{label}.end]"]
        self.lines += [f"{total} = phi double [0.0, %{label}.enter], [{total}.next, %{label}.end]" for total in totals]
        self.lines += [f"br i1 {self.emit(f'icmp slt i64 {i}, %count')}, label %{label}.find, label %{label}.done"]

        self.lines += [f"{label}.find:"]
        records = self.element("i64", "%table", 1 + len(program.fields))
        record = self.element(f"[{1 + len(program.cells)} x i64]", records, i)
        param_index = self.load("i64", record, 0)
        goes = "true"
        if program.gate:
            goes = self.convert(self.load("double", self._fields[program.gate], param_index), "double", "i1")
        self.lines += [f"br i1 {goes}, label %{label}.work, label %{label}.end", f"{label}.work:"]
        self._cells = {name: self.address(record, k) for k, name in enumerate(program.cells, 1)}
        for node in loop.body:
            self._names[node] = self._value(node, param_index)
        results = dict(zip(loop.results, totals, strict=True))
        joined = [self.combine(node.detail, total, self._names[node.args[0]]) for node, total in results.items()]
        if not loop.results:
            self._write(param_index)

        self.lines += [f"br label %{label}.end", f"{label}.end:"]
        for total, new in zip(totals, joined, strict=True):
            self.lines += [f"{total}.next = phi double [{total}, %{label}.find], [{new}, %{label}.work]"]
        self.lines += [f"{i}.next = add i64 {i}, 1", f"br label %{label}", f"{label}.done:"]
        self._names.update(results)

    def _value(self, node: Value, param_index: str) -> str:
        if node in self._program.reads:
            return self.load(
                "double", self._fields[self._program.reads[node]], 0 if node.level is Level.STEP else param_index
            )
        if node.op == "constant":
            return ir.constant(node)
        if node.op == "cell":
            type = ir.stored_type(self._program.cells[node.detail])
            return self.convert(self.load(type, self._cells[node.detail], 0), type, "double")
        return self.compute(node, [self._names[arg] for arg in node.args])

    def _write(self, param_index: str) -> None:
        for name, value in self._program.columns.items():
            self.store("double", self._names[value], self._fields[name], param_index)
        for name, value in self._program.new_cells.items():
            type = ir.stored_type(self._program.cells[name])
            self.store(type, self.convert(self._names[value], "double", type), self._cells[name], 0)
