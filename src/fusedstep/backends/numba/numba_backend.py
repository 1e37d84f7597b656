"""Cuts operands into work items, and launches a kernel over all of them at once."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from fusedstep.backends import base
from fusedstep.backends.base import Fields, Launch, Operand
from fusedstep.backends.numba import jit, pass_ir, threads
from fusedstep.compiler.programs import Program, ScalarProgram

CHUNK = 65536
"""Elements in a work item, at most. Items do not depend on the number of threads, so neither do the sums."""

# Elements that a thread takes at a time: long runs stream best, but the last one must not keep the others waiting.
_SHORTEST_TASK, _LONGEST_TASK, _TASKS_A_THREAD = 2**15, 2**20, 32


class NumbaBackend:
    name = "numba"
    by_address = True

    def can_compile(self, program: Program | ScalarProgram) -> bool:
        needs_half = isinstance(program, Program) and program.uses("from_half", "to_half")
        return jit.target().converts_half or not needs_half

    def compile(self, program: Program | ScalarProgram, device: torch.device) -> None:
        jit.kernel(program)

    def bind(self, program: Program, operands: Sequence[Operand], fields: Fields, device: torch.device) -> list[Launch]:
        return _bind(program, operands, fields)

    def bind_scalars(
        self, program: ScalarProgram, indices: np.ndarray, operands: Sequence[Operand], fields: Fields
    ) -> Launch:
        table = base.cell_table(program, indices, operands, fields)
        # Unlike a bare address, this pointer keeps the table alive.
        return partial(jit.kernel(program).function("run"), table.ctypes.data_as(threads.Pointer))


def _bind(program: Program, operands: Sequence[Operand], fields: Fields) -> list[Launch]:
    kernel, count = jit.kernel(program), torch.get_num_threads()
    items: list[int] = []
    table: list[int] = []
    tasks, load = [], _LONGEST_TASK
    share = sum(operand.rows * operand.columns for operand in operands) // (_TASKS_A_THREAD * count)
    task = min(max(share, _SHORTEST_TASK), _LONGEST_TASK)
    size = len(pass_ir.ITEM)
    for k, operand in enumerate(operands):
        first_item = len(items) // size
        for first_row, end_row, first_column, end_column in _parts(operand):
            if load >= task:
                tasks.append(len(items) // size)
                load = 0
            load += (end_row - first_row) * (end_column - first_column)
            items += k, first_row, end_row, first_column, end_column
        row_index = 0 if operand.row_index is None else operand.row_index.data_ptr()
        table += operand.param_index, operand.columns, row_index, first_item, len(items) // size
        table += map(operand.addresses.__getitem__, program.held_arrays)
    tasks.append(len(items) // size)
    totals = array("d", bytes(8 * tasks[-1] * len(program.totals)))
    records = array("q", tasks), array("q", items), array("q", table), totals
    head = [0, len(tasks) - 1, *(record.buffer_info()[0] for record in records), len(operands)]
    job = array("q", [*head, *(fields(name).data_ptr() for name in program.fields)])
    pointer = threads.Pointer(job.buffer_info()[0])
    vars(pointer)["memory"] = job, records, operands  # which thus lives as long as the launches do
    work = threads.on(min(count, len(tasks) - 1), kernel.address("work"), pointer)
    return [work, partial(kernel.function("fold"), pointer)]


def _parts(operand: Operand) -> Iterator[tuple[int, int, int, int]]:
    """The rows and columns of each work item: part of a long row, or some short rows."""
    rows, columns = operand.rows, operand.columns
    band = max(CHUNK // max(columns, 1), 1)
    for row in range(0, rows, band):
        for column in range(0, columns, CHUNK):
            yield row, min(row + band, rows), column, min(column + CHUNK, columns)
