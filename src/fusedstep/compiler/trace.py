"""Collects what a computation stores, and cuts it into rounds of programs.

A reduction or a matrix call is known only after a pass, so whatever uses one belongs to a later round. Early rounds
compute only these *cuts*, from the old state. The last computes all again and stores, so a step is whole or absent.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import torch

from fusedstep.compiler.matrix_calls import Port, shaped_result, slot
from fusedstep.compiler.programs import (
    SCRATCH,
    Array,
    MatrixCall,
    MatrixProgram,
    Program,
    Round,
    RowProgram,
    ScalarProgram,
    StoredMoment,
    Total,
)
from fusedstep.compiler.values import Level, Number, Type, Value, cast, lift, masked, node, ordered

_ON_SCRATCH = ("call", "line_sum")
CUTS = ("total", "over_tensors", *_ON_SCRATCH)


class Trace:
    """`gate` is the column that says which tensors take part. `sums` is the type in which a block is summed."""

    def __init__(self, gate: str | None = None, sums: Type = "f64") -> None:
        self._gate = gate
        self._sums = sums
        self._arrays: dict[str, Array] = {}
        self._cells: dict[str, torch.dtype] = {}
        self._stores: dict[str, Value] = {}
        self._moments: dict[str, StoredMoment] = {}
        self._row_stores: dict[str, Value] = {}
        self._totals: dict[str, Total] = {}
        self._singles: dict[str, Value] = {}
        self._columns: dict[str, Value] = {}
        self._new_cells: dict[str, Value] = {}
        self._line_stores: dict[str, Value] = {}
        self._shaped_stores: dict[str, Value] = {}
        self._fields: dict[Value, str] = {}  # the cuts that are numbers, each with the field that takes it

    def load(self, name: str, array: Array) -> Value:
        self._arrays[name] = array
        return node("load", (), array.type, array.level, name)

    def store(self, name: str, array: Array, value: Value) -> None:
        self._arrays[name] = array
        self._stores[name] = value

    def mark_moment(self, name: str, moment: StoredMoment) -> None:
        self._moments[name] = moment

    def load_rows(self, name: str, type: Type) -> Value:
        """An array with a number for each row. A pass sees what is computed from it as `type`."""
        return node("load", (), type, Level.COUNTED_ROW, name)

    def store_rows(self, name: str, value: Value) -> None:
        self._row_stores[name] = value

    def load_line(self, name: str, type: Type, level: Level) -> Value:
        return node("load", (), type, level, name)

    def store_line(self, name: str, value: Value) -> None:
        self._line_stores[name] = value

    def store_shaped(self, name: str, value: Value) -> None:
        if value.args or value.detail[0] != name:
            self._shaped_stores[name] = value

    def load_cell(self, name: str, dtype: torch.dtype) -> Value:
        self._cells[name] = dtype
        return node("cell", (), "f64", Level.TENSOR, name)

    def store_cell(self, name: str, value: Number) -> None:
        self._new_cells[name] = lift(value, "f64", Level.TENSOR)

    def write_single(self, name: str, value: Number) -> None:
        self._singles[name] = lift(value, "f64", Level.STEP)

    def write_column(self, name: str, value: Number) -> None:
        self._columns[name] = lift(value, "f64", Level.TENSOR)

    def write_total(self, name: str, kind: Literal["sum", "max"], value: Value, plain_factor: float = 0) -> None:
        """`value` must be 0 past the end of a row."""
        self._totals[name] = Total(kind, value, plain_factor)

    def finish(self) -> list[Round]:
        stores = self._stores, self._row_stores, self._line_stores, self._shaped_stores
        parts = (*stores, self._singles, self._columns, self._new_cells)
        written = [*(value for part in parts for value in part.values()), *(t.value for t in self._totals.values())]
        depths: dict[Value, int] = {}
        for value in ordered(written):
            # A shaped value never enters a pass, so a call that takes one need not wait for the next round.
            is_cut = value.op in CUTS
            depths[value] = max([is_cut, *(depths[arg] + (is_cut and arg.op != "shaped") for arg in value.args)])
            if value.op == "total":
                self._fields[value] = f"total{len(self._fields)}"
            elif value.op == "over_tensors":
                if f"sum.part.{value.detail}" in self._fields.values():
                    raise ValueError(f"two different sums over all tensors are both named {value.detail!r}")
                self._fields[value] = f"sum.part.{value.detail}"
        last = max(depths.values(), default=0)
        cuts = [[value for value in depths if value.op in CUTS and depths[value] == k + 1] for k in range(last + 1)]
        bodies = [ordered(_inputs(each), _is_loaded) for each in cuts[:-1]]
        bodies += [ordered([*self._stores.values(), *(total.value for total in self._totals.values())], _is_loaded)]
        scratch = _Scratch(cuts, bodies)
        return [self._round(k, cuts, scratch) for k in range(last + 1)]

    def _total(self, cut: Value) -> Total:
        x = cast(masked(cut.args[0]), self._sums)
        return Total("sum", x * x if cut.detail == "squares" else x)

    def _round(self, k: int, cuts: list[list[Value]], scratch: _Scratch) -> Round:
        """Works backwards: the pass says what it needs of rows and lines, and all say which scalars they need."""
        is_last = k == len(cuts) - 1
        stores = {scratch.names[holder]: x for cut in cuts[k] for holder, x in _held(cut).items() if x is not None}
        totals = {self._fields[cut]: self._total(cut) for cut in cuts[k] if cut.op == "total"}
        columns = {f"part.{cut.detail}": cut.args[0] for cut in cuts[k] if cut.op == "over_tensors"}
        joins, row_stores, line_stores, shaped = tuple(columns), {}, {}, {}
        for number, cut in enumerate(cuts[k]):
            for place, x in enumerate(cut.args) if cut.op == "call" else ():
                if x.level.is_scalar:
                    columns[_column_of(k, number, place)] = lift(x, "f64", Level.TENSOR)
        if is_last:
            stores, totals, columns = self._stores, self._totals, dict(self._columns)
            row_stores, line_stores, shaped = self._row_stores, self._line_stores, self._shaped_stores
        for_rows: dict[str, Value] = {}
        program = rows = matrices = scalars = None
        if stores or totals:
            program = self._pass(stores, totals, scratch, for_rows, columns)
        if for_rows or row_stores:
            body = ordered([*for_rows.values(), *row_stores.values()], _is_given)
            loads = {value: value.detail for value in body if value.op == "load"}
            rows = RowProgram(loads, self._scalars(body, columns), for_rows, row_stores)
        waiting = {cut: number for number, cut in enumerate(cuts[k - 1] if k else ()) if cut.op in _ON_SCRATCH}
        spreads = {scratch.names[value]: value.args[0] for value in scratch.spreads[k]}
        if waiting or spreads or line_stores or shaped:
            body = ordered([*spreads.values(), *line_stores.values()], lambda x: _is_given(x) or x.op == "line_sum")
            calls = [_call(cut, k - 1, number, scratch) for cut, number in waiting.items() if cut.op == "call"]
            sums = {cut: scratch.names[cut.args[0]] for cut in waiting if cut.op == "line_sum"}
            # These columns are numbered apart, so that tensors in different formats can share one matrix program.
            own: dict[str, Value] = {}
            matrices = MatrixProgram(calls, sums, self._scalars(body, own, "line_scalar"), spreads, line_stores, shaped)
            columns |= own
        singles, cells = (self._singles, self._new_cells) if is_last else ({}, {})
        if singles or columns or cells:
            scalars = self._scalar_program(singles, columns, cells)
        return Round(scalars, rows, matrices, program, joins)

    def _pass(
        self,
        stores: dict[str, Value],
        totals: dict[str, Total],
        scratch: _Scratch,
        for_rows: dict[str, Value],
        columns: dict[str, Value],
    ) -> Program:
        assert self._gate is not None
        body = ordered([*stores.values(), *(total.value for total in totals.values())], _is_loaded)
        loads = {value: value.detail for value in body if value.op == "load"}
        loads |= {value: scratch.names[value] for value in body if _is_in_scratch(value)}
        known = self._arrays | scratch.arrays
        arrays = {name: array for name, array in known.items() if name in stores or name in loads.values()}
        for value in body:
            if _is_given(value) and value.args[0].level is Level.COUNTED_ROW:
                name = loads[value] = f"rows{len(for_rows)}"
                arrays[name] = Array(_dtype(value), "row")
                for_rows[name] = value.args[0]
        moments = {name: moment for name, moment in self._moments.items() if name in stores}
        return Program(self._gate, arrays, body, loads, self._scalars(body, columns), stores, totals, moments)

    def _scalars(self, body: Iterable[Value], columns: dict[str, Value], stem: str = "scalar") -> dict[Value, str]:
        """Names the column of each scalar that `body` reads. Those that must be computed first join `columns`."""
        names = {}
        for value in body:
            if _is_given(value) and (scalar := value.args[0]).level.is_scalar:
                if scalar.op == "field" and scalar.level is Level.TENSOR:
                    names[value] = scalar.detail
                else:
                    names[value] = f"{stem}{len(columns)}"
                    columns[names[value]] = lift(scalar, "f64", Level.TENSOR)
        return names

    def _scalar_program(
        self, singles: dict[str, Value], columns: dict[str, Value], new_cells: dict[str, Value]
    ) -> ScalarProgram:
        nodes = ordered([*singles.values(), *columns.values(), *new_cells.values()], self._fields.__contains__)
        reads = {x: self._fields.get(x, x.detail) for x in nodes if x.op == "field" or x in self._fields}
        used = {*new_cells, *(value.detail for value in nodes if value.op == "cell")}
        cells = {name: dtype for name, dtype in self._cells.items() if name in used}
        return ScalarProgram(self._gate, reads, cells, singles, columns, new_cells)


class _Scratch:
    """Gives a scratch array to each value that needs one, and reuses an array when its value is no longer needed."""

    def __init__(self, cuts: list[list[Value]], bodies: list[list[Value]]) -> None:
        # Round k sums the lines at time 3k, spreads at 3k + 1, and makes its pass at 3k + 2.
        lives: dict[Value, tuple[int, int]] = {}
        self.spreads: list[list[Value]] = []
        for k, body in enumerate(bodies):
            read = [value for value in body if _is_in_scratch(value)]
            self.spreads.append([value for value in read if value not in lives])
            lives |= {value: (lives[value][0] if value in lives else 3 * k + 1, 3 * k + 2) for value in read}
            lives |= {holder: (3 * k + 2, 3 * k + 3) for cut in cuts[k] for holder in _held(cut)}
        self.names: dict[Value, str] = {}
        self.arrays: dict[str, Array] = {}
        ends: dict[str, int] = {}
        for value, (start, end) in sorted(lives.items(), key=lambda item: item[1]):
            array = Array(_dtype(value))
            free = (name for name in ends if ends[name] < start and self.arrays[name] == array)
            name = self.names[value] = next(free, f"{SCRATCH}.{len(ends)}")
            ends[name], self.arrays[name] = end, array


def _inputs(cuts: list[Value]) -> list[Value]:
    """What a pass must compute for these."""
    totals = [cut.args[0] for cut in cuts if cut.op == "total"]
    return totals + [x for cut in cuts for x in _held(cut).values() if x is not None]


def _held(cut: Value) -> dict[Value, Value | None]:
    """What stands for each of the cut's scratch arrays, and what a pass writes there.

    The sums of one value's rows and of its columns share one.
    """
    if cut.op == "call":
        return {slot(cut, k): cut.args[k] if k < cut.detail.filled else None for k in range(cut.detail.slots)}
    return {cut.args[0]: cut.args[0]} if cut.op == "line_sum" else {}


def _column_of(round: int, number: int, place: int) -> str:
    return f"call{round}.{number}.{place}"


def _call(cut: Value, round: int, number: int, scratch: _Scratch) -> MatrixCall:
    def resolved(port: Port) -> Port:
        if port.kind == "elements":
            return Port(port.kind, scratch.names[slot(cut, port.at)])
        if port.kind == "scalar":
            return Port(port.kind, _column_of(round, number, port.at))
        return Port(port.kind, cut.args[port.at]) if port.kind == "shaped" else port

    form = cut.detail
    shaped = {k: shaped_result(cut, k) for k, port in enumerate(form.results) if port.kind == "shaped"}
    results = tuple(Port("shaped", shaped[k]) if k in shaped else resolved(p) for k, p in enumerate(form.results))
    models = {value: cut.args[form.results[k].at] for k, value in shaped.items()}
    when = None if form.when is None else _column_of(round, number, form.when)
    return MatrixCall(form.function, tuple(map(resolved, form.arguments)), results, models, when, form.is_tuple)


def _dtype(value: Value) -> torch.dtype:
    """The only integers in a scratch array are the bits of fp16."""
    return {"f64": torch.float64, "i32": torch.float16}.get(value.type, torch.float32)


def _is_in_scratch(value: Value) -> bool:
    return value.op == "matrix" or (_is_given(value) and value.args[0].level.is_line)


def _is_loaded(value: Value) -> bool:
    return _is_given(value) or value.op == "matrix"


def _is_given(value: Value) -> bool:
    return value.op == "given"
