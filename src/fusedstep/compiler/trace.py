"""Collects what a computation stores, and cuts it into rounds of programs.

A total over a tensor is known only after a pass over it, so whatever uses one belongs to a later round. Early rounds
compute only the totals, from the old state. The last round computes all again and stores, so a step is whole or absent.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import torch

from fusedstep.compiler.programs import Array, Program, Round, RowProgram, ScalarProgram, Total
from fusedstep.compiler.values import Level, Number, Type, Value, cast, lift, masked, node, ordered


class Trace:
    """`gate` is the column that says which tensors take part. `sums` is the type in which a block is summed."""

    def __init__(self, gate: str | None = None, sums: Type = "f64") -> None:
        self._gate = gate
        self._sums = sums
        self._arrays: dict[str, Array] = {}
        self._cells: dict[str, torch.dtype] = {}
        self._stores: dict[str, Value] = {}
        self._row_stores: dict[str, Value] = {}
        self._totals: dict[str, Total] = {}
        self._singles: dict[str, Value] = {}
        self._columns: dict[str, Value] = {}
        self._new_cells: dict[str, Value] = {}
        self._cuts: dict[Value, str] = {}  # each with the column that takes its result

    def load(self, name: str, array: Array) -> Value:
        self._arrays[name] = array
        return node("load", (), array.type, Level.ELEMENT if array.per == "element" else Level.BLOCK, name)

    def store(self, name: str, array: Array, value: Value) -> None:
        self._arrays[name] = array
        self._stores[name] = value

    def load_rows(self, name: str, type: Type) -> Value:
        """An array with a number for each row. A pass sees what is computed from it as `type`."""
        return node("load", (), type, Level.ROW, name)

    def store_rows(self, name: str, value: Value) -> None:
        self._row_stores[name] = value

    def load_cell(self, name: str, dtype: torch.dtype) -> Value:
        self._cells[name] = dtype
        return node("cell", (), "f64", Level.TENSOR, name)

    def store_cell(self, name: str, value: Number) -> None:
        self._new_cells[name] = lift(value, "f64", Level.TENSOR)

    def write_single(self, name: str, value: Number) -> None:
        self._singles[name] = lift(value, "f64", Level.STEP)

    def write_column(self, name: str, value: Number) -> None:
        self._columns[name] = lift(value, "f64", Level.TENSOR)

    def write_total(self, name: str, kind: Literal["sum", "max"], value: Value) -> None:
        """`value` must be 0 past the end of a row."""
        self._totals[name] = Total(kind, value)

    def finish(self) -> list[Round]:
        parts = (self._stores, self._row_stores, self._singles, self._columns, self._new_cells)
        written = [*(value for part in parts for value in part.values()), *(t.value for t in self._totals.values())]
        depths: dict[Value, int] = {}
        for value in ordered(written):
            depths[value] = max((depths[arg] for arg in value.args), default=0) + (value.op == "total")
            if value.op == "total":
                self._cuts[value] = f"total{len(self._cuts)}"
        early = [
            self._round({name: self._total(cut) for cut, name in self._cuts.items() if depths[cut] == depth})
            for depth in range(1, max(depths.values(), default=0) + 1)
        ]
        return [*early, self._round(self._totals, is_last=True)]

    def _total(self, cut: Value) -> Total:
        x = cast(masked(cut.args[0]), self._sums)
        return Total("sum", x * x if cut.detail == "squares" else x)

    def _round(self, totals: dict[str, Total], is_last: bool = False) -> Round:
        """Works backwards: the pass says what it needs for each row, and both say which scalars they need."""
        stores, row_stores = (self._stores, self._row_stores) if is_last else ({}, {})
        columns = dict(self._columns) if is_last else {}
        for_rows: dict[str, Value] = {}
        program = rows = scalars = None
        if stores or totals:
            program = self._pass(stores, totals, for_rows, columns)
        if for_rows or row_stores:
            body = ordered([*for_rows.values(), *row_stores.values()], _is_given)
            loads = {value: value.detail for value in body if value.op == "load"}
            rows = RowProgram(loads, self._scalars(body, columns), for_rows, row_stores)
        singles, cells = (self._singles, self._new_cells) if is_last else ({}, {})
        if singles or columns or cells:
            scalars = self._scalar_program(singles, columns, cells)
        return Round(scalars, rows, program)

    def _pass(
        self, stores: dict[str, Value], totals: dict[str, Total], for_rows: dict[str, Value], columns: dict[str, Value]
    ) -> Program:
        assert self._gate is not None
        body = ordered([*stores.values(), *(total.value for total in totals.values())], _is_given)
        loads = {value: value.detail for value in body if value.op == "load"}
        arrays = {name: array for name, array in self._arrays.items() if name in stores or name in loads.values()}
        for value in body:
            if _is_given(value) and not value.args[0].level.is_scalar:
                name = loads[value] = f"rows{len(for_rows)}"
                arrays[name] = Array(torch.float64 if value.type == "f64" else torch.float32, "row")
                for_rows[name] = value.args[0]
        return Program(self._gate, arrays, body, loads, self._scalars(body, columns), stores, totals)

    def _scalars(self, body: Iterable[Value], columns: dict[str, Value]) -> dict[Value, str]:
        """Names the column of each scalar that `body` reads. Those that must be computed first join `columns`."""
        names = {}
        for value in body:
            if _is_given(value) and (scalar := value.args[0]).level.is_scalar:
                if scalar.op == "field" and scalar.level is Level.TENSOR:
                    names[value] = scalar.detail
                else:
                    names[value] = f"scalar{len(columns)}"
                    columns[names[value]] = lift(scalar, "f64", Level.TENSOR)
        return names

    def _scalar_program(
        self, singles: dict[str, Value], columns: dict[str, Value], new_cells: dict[str, Value]
    ) -> ScalarProgram:
        nodes = ordered([*singles.values(), *columns.values(), *new_cells.values()], self._cuts.__contains__)
        reads = {value: self._cuts.get(value, value.detail) for value in nodes if value.op in ("field", "total")}
        used = {*new_cells, *(value.detail for value in nodes if value.op == "cell")}
        cells = {name: dtype for name, dtype in self._cells.items() if name in used}
        return ScalarProgram(self._gate, reads, cells, singles, columns, new_cells)


def _is_given(value: Value) -> bool:
    return value.op == "given"
