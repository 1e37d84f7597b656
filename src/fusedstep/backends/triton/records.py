"""How the kernels of a pass find an operand's arrays and numbers: the tables that they are given, and reading them."""

from __future__ import annotations

from fusedstep.backends.base import SparsePass
from fusedstep.backends.triton.source import pointer
from fusedstep.compiler.fields import SPARSE_COLUMNS
from fusedstep.compiler.programs import GRADIENT, Program, RowProgram

SIGNATURE = {"owners": "*i32", "table": "*i64", "fields": "*i64", "partials": "*fp64"}
"""The operand of each instance, the operands' records, the addresses of `columns`, and each instance's totals."""

RECORD = ("param_index", "first_chunk", "end_chunk", "rows", "columns")
"""The int64 record of an operand. It goes on with the addresses of the `held` arrays."""


def row_program(program: Program) -> RowProgram | None:
    return program.rows if isinstance(program, SparsePass) else None


def held(program: Program) -> list[str]:
    """The arrays whose addresses last from step to step."""
    if (rows := row_program(program)) is None:
        return program.held_arrays
    return [name for name in program.held_arrays if name not in rows.results] + sorted(
        {*rows.loads.values(), *rows.stores}
    )


def columns(program: Program) -> list[str]:
    if not isinstance(program, SparsePass):
        return program.fields
    return [
        *dict.fromkeys([*program.fields, *SPARSE_COLUMNS, *(program.rows.scalars.values() if program.rows else ())])
    ]


def read_record(program: Program) -> list[str]:
    entry = f"entry = table + operand * {len(RECORD) + len(held(program))}"
    return [entry, *(f"{field} = tl.load(entry + {k})" for k, field in enumerate(RECORD))]


def open_chunk(program: Program) -> list[str]:
    """Under a sparse gradient, `rows` are the gradient's, and `index` says which of the `table_rows` they belong to."""
    lines = [
        "chunk = tl.program_id(0).to(tl.int64)",
        "operand = tl.load(owners + chunk).to(tl.int64)",
        *read_record(program),
        f"goes = tl.load({in_column(program, program.gate)}) != 0",
    ]
    if isinstance(program, SparsePass):
        lines += [
            "table_rows = rows",
            f"rows = tl.where(goes, tl.load({in_column(program, 'row_count')}), 0).to(tl.int64)",
            f"index = {pointer(_address_in(program, 'row_index'), 'tl.int64')}",
        ]
    return lines


def find_row(place: str, live: str) -> list[str]:
    """The `row` of the table for this row of a sparse gradient. `live` stays true only if that row is to be updated."""
    return [
        f"row = tl.load(index + {place}, mask={live}, other=-1)",
        f"following = tl.load(index + {place} + 1, mask={live} & ({place} + 1 < rows), other=-1)",
        f"{live} = (row != following) & (row >= 0) & (row < table_rows)",
    ]


def in_column(program: Program, name: str, type: str = "tl.float64") -> str:
    return f"{pointer(f'tl.load(fields + {columns(program).index(name)})', type)} + param_index"


def address(program: Program, name: str) -> str:
    if name == GRADIENT:
        return _address_in(program, GRADIENT)
    if (rows := row_program(program)) is not None and name in rows.results:
        return f"({_address_in(program, 'row_scratch')} + rows * {8 * list(rows.results).index(name)})"
    return f"tl.load(entry + {len(RECORD) + held(program).index(name)})"


def _address_in(program: Program, column: str) -> str:
    return f"tl.load({in_column(program, column, 'tl.int64')})"
