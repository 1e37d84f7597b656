"""Prints a scalar program as a Triton kernel of one instance, for the table that `base.CellTable` makes."""

from __future__ import annotations

from fusedstep.backends.triton import source
from fusedstep.backends.triton.source import THREADS, pointer, stored_type
from fusedstep.compiler.programs import Loop, ScalarProgram
from fusedstep.compiler.values import Level, Value

SIGNATURE = {"table": "*i64"}


def kernel(program: ScalarProgram) -> str:
    """Every value is a vector with a tensor in each lane. A single has the same number in all."""
    lines = ["count = tl.load(table)", f"lane = tl.arange(0, {THREADS})"]
    lines += [f"f{k} = {pointer(f'tl.load(table + {k + 1})')}" for k in range(len(program.fields))]
    names: dict[Value, str] = {}
    for k, loop in enumerate(program.loops):
        names |= {node: f"once{k}_{j}" for j, node in enumerate(loop.before)}
        lines += [f"{names[node]} = {_value(program, node, names)}" for node in loop.before]
        lines += _loop(program, loop, names, k)
    lines += ["tl.debug_barrier()"]  # every thread has read the singles before one overwrites them
    for name, value in program.singles.items():
        lines += [f"tl.store({_field(program, name)} + lane, {names[value]}, mask=lane == 0)"]
    return source.function(SIGNATURE, lines)


def _field(program: ScalarProgram, name: str) -> str:
    return f"f{program.fields.index(name)}"


def _loop(program: ScalarProgram, loop: Loop, names: dict[Value, str], k: int) -> list[str]:
    size = 1 + len(program.cells)
    body = [
        f"live = start{k} + lane < count",
        f"record = table + {1 + len(program.fields)} + (start{k} + lane) * {size}",
    ]
    body += ["param_index = tl.load(record, mask=live, other=0)"]
    if program.gate:
        body += [f"live = live & (tl.load({_field(program, program.gate)} + param_index, mask=live, other=0) != 0)"]
    for j, (name, dtype) in enumerate(program.cells.items(), 1):
        body += [
            f"{_cell(program, name)} = {pointer(f'tl.load(record + {j}, mask=live, other=0)', stored_type(dtype))}"
        ]
    names |= {node: f"each{k}_{j}" for j, node in enumerate(loop.body)}
    body += [f"{names[node]} = {_value(program, node, names)}" for node in loop.body]

    before, after = [f"start{k} = count * 0"], []
    for j, node in enumerate(loop.results):
        lanes, x = f"lanes{k}_{j}", f"tl.where(live, {names[node.args[0]]}, 0)"
        before += [f"{lanes} = tl.zeros(({THREADS},), tl.float64)"]
        body += [f"{lanes} = {lanes} + {x}" if node.detail == "sum" else f"{lanes} = tl.maximum({lanes}, {x})"]
        names[node] = f"across{k}_{j}"
        after += [f"{names[node]} = tl.{node.detail}({lanes}, axis=0) + tl.zeros(({THREADS},), tl.float64)"]
    if not loop.results:
        for name, value in program.columns.items():
            body += [f"tl.store({_field(program, name)} + param_index, {names[value]}, mask=live)"]
        for name, value in program.new_cells.items():
            body += [
                f"tl.store({_cell(program, name)}, {names[value]}.to({stored_type(program.cells[name])}), mask=live)"
            ]
    return [*before, f"while start{k} < count:", *source.indent([*body, f"start{k} += {THREADS}"]), *after]


def _cell(program: ScalarProgram, name: str) -> str:
    return f"cell{list(program.cells).index(name)}"


def _value(program: ScalarProgram, node: Value, names: dict[Value, str]) -> str:
    if node in program.reads:
        field = _field(program, program.reads[node])
        return f"tl.load({field} + lane * 0)" if node.level is Level.STEP else f"tl.load({field} + param_index)"
    if node.op == "constant":
        return source.constant(node, f"({THREADS},)")
    if node.op == "cell":
        return f"tl.load({_cell(program, node.detail)}, mask=live, other=0).to(tl.float64)"
    return source.expression(node, (names[arg] for arg in node.args))
