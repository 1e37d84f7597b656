"""Prints the row program of a sparse pass as a Triton kernel. It has the arguments and the instances of that pass."""

from __future__ import annotations

from fusedstep.backends.base import SparsePass
from fusedstep.backends.triton import records, source
from fusedstep.backends.triton.source import THREADS, indent, pointer, stored_type
from fusedstep.compiler.programs import GRADIENT
from fusedstep.compiler.values import Value, ordered

_WIDTH = 16  # elements of each row that are looked at together


def kernel(program: SparsePass) -> str:
    """Every value is a vector with a row in each lane. The state of rows is int64, and arithmetic is in float64."""
    rows = program.rows
    assert rows is not None
    nodes = ordered([*rows.results.values(), *rows.stores.values()], rows.scalars.__contains__)
    names = {node: f"v{k}" for k, node in enumerate(nodes)}
    body = [f"place = start + tl.arange(0, {THREADS})", "live = place < rows", *records.find_row("place", "live")]
    for node in nodes:
        body += _touched(program) if node.op == "touched" else []
        body += [f"{names[node]} = {_value(program, node, names)}"]
    for name, value in rows.results.items():
        type = stored_type(program.arrays[name].dtype)
        body += [f"tl.store({pointer(records.address(program, name), type)} + place, {names[value]}.to({type}), live)"]
    body += ["tl.debug_barrier()"]  # every thread has read a row's count before one overwrites it
    body += [f"tl.store({_state(program, name)}, {names[x]}.to(tl.int64), live)" for name, x in rows.stores.items()]
    lines = [*records.open_chunk(program), f"start = (chunk - first_chunk) * {THREADS}", "while start < rows:"]
    return source.function(
        records.SIGNATURE, lines + indent([*body, f"start += (end_chunk - first_chunk) * {THREADS}"])
    )


def _state(program: SparsePass, name: str) -> str:
    return f"{pointer(records.address(program, name), 'tl.int64')} + row"


def _value(program: SparsePass, node: Value, names: dict[Value, str]) -> str:
    assert program.rows is not None
    if node in program.rows.scalars:
        x = f"tl.load({records.in_column(program, program.rows.scalars[node])} + place * 0)"
        return f"{x} != 0" if node.type == "bool" else x
    if node.op == "load":
        return f"tl.load({_state(program, node.detail)}, mask=live, other=0).to(tl.float64)"
    if node.op == "touched":
        return "touched.to(tl.float64)"
    # A row's number has the type that a pass will see it in.
    wide = Value(node.op, node.args, "f64" if node.type == "f32" else node.type, node.level, node.detail)
    if node.op == "constant":
        return source.constant(wide, f"({THREADS},)")
    return source.expression(wide, (names[arg] for arg in node.args))


def _touched(program: SparsePass) -> list[str]:
    """Whether each row has an element that is not zero."""
    gradient = pointer(records.address(program, GRADIENT), stored_type(program.arrays[GRADIENT].dtype))
    loop = [
        f"column = left + tl.arange(0, {_WIDTH})[None, :]",
        f"x = tl.load({gradient} + place[:, None] * columns + column, live[:, None] & (column < columns), other=0)",
        "touched |= tl.max((x != 0).to(tl.int32), axis=1)",
        f"left += {_WIDTH}",
    ]
    return [
        f"touched = tl.zeros(({THREADS},), tl.int32) + (columns == 0)",
        "left = columns * 0",
        "while left < columns:",
        *indent(loop),
    ]
