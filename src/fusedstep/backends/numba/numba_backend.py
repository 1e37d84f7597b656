"""Cuts operands into work items, and binds one kernel to all of them."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fusedstep.backends.base import Binding, CellTable, Fields, Operand
from fusedstep.backends.items import Item, Kernel
from fusedstep.backends.numba import jit, pass_ir, threads
from fusedstep.backends.numba.threads import NativeCall
from fusedstep.compiler.programs import Program, ScalarProgram

CHUNK = 65536
"""Elements in a work item, at most. Items do not depend on the number of threads, so neither do the sums."""

# Elements that a thread takes at a time: long runs stream best, but the last one must not keep the others waiting.
_SHORTEST_TASK, _LONGEST_TASK, _TASKS_A_THREAD = 2**15, 2**20, 32


class NumbaBackend:
    name = "numba"
    by_address = True
    finds_rows = False

    def can_compile(self, program: Program | ScalarProgram) -> bool:
        needs_half = isinstance(program, Program) and program.uses("from_half", "to_half")
        return jit.target().converts_half or not needs_half

    def compile(self, program: Program | ScalarProgram, device: torch.device) -> None:
        jit.kernel(program)

    def bind(self, program: Program | ScalarProgram, fields: Fields, device: torch.device) -> Binding:
        return _CpuPass(program, fields) if isinstance(program, Program) else _CpuScalars(program, fields)


class _CpuScalars(CellTable):
    def items(self, name: str) -> list[Item]:
        table = self.table()
        run = NativeCall(jit.kernel(self.program).address("run"), _address(table), 1, table)
        return [Kernel(name, threads.LAUNCHER, (run,))]


class _CpuPass:
    """The records that `pass_ir` describes. They only grow, so adding operands costs nothing for the earlier ones."""

    def __init__(self, program: Program, fields: Fields) -> None:
        self._program = program
        self._fields = [fields(name).data_ptr() for name in program.fields]
        self._operands: list[Operand] = []
        self._table = array("q")
        self._work_items = array("q")
        self._ends: list[int] = []  # the elements up to the end of each work item

    def add(self, operands: Sequence[Operand]) -> None:
        ends = self._ends
        elements = ends[-1] if ends else 0
        for number, operand in enumerate(operands, len(self._operands)):
            first_item = len(ends)
            for first_row, end_row, first_column, end_column in _parts(operand):
                elements += (end_row - first_row) * (end_column - first_column)
                ends.append(elements)
                self._work_items.extend((number, first_row, end_row, first_column, end_column))
            row_index = 0 if operand.row_index is None else operand.row_index.data_ptr()
            self._table.extend((operand.param_index, operand.columns, row_index, first_item, len(ends)))
            self._table.extend(map(operand.addresses.__getitem__, self._program.held_arrays))
        self._operands += operands

    def items(self, name: str) -> list[Item]:
        kernel = jit.kernel(self._program)
        thread_count = torch.get_num_threads()
        tasks = self._tasks(thread_count)
        totals = array("d", bytes(8 * len(self._ends) * len(self._program.totals)))
        # Copies, as an array moves when it grows.
        records: list[array[Any]] = [tasks, self._work_items[:], self._table[:], totals]
        job = array("q", [0, len(tasks) - 1, *map(_address, records), len(self._operands), *self._fields])
        assert len(job) == len(pass_ir.JOB) + len(self._fields)
        memory = job, records, self._operands
        work = NativeCall(kernel.address("work"), _address(job), min(thread_count, len(tasks) - 1), memory)
        fold = NativeCall(kernel.address("fold"), _address(job), 1, memory)
        return [Kernel(name, threads.LAUNCHER, (work, fold))]

    def _tasks(self, thread_count: int) -> array[int]:
        """The first work item of each task, and the end of the last."""
        ends = self._ends
        share = ends[-1] // (_TASKS_A_THREAD * thread_count) if ends else 0
        size = min(max(share, _SHORTEST_TASK), _LONGEST_TASK)
        tasks = array("q", [0])
        while (start := tasks[-1]) < len(ends):
            done = ends[start - 1] if start else 0
            tasks.append(min(bisect_left(ends, done + size, start) + 1, len(ends)))
        return tasks


def _address(record: array[Any]) -> int:
    return record.buffer_info()[0]


def _parts(operand: Operand) -> Iterator[tuple[int, int, int, int]]:
    """The rows and columns of each work item: part of a long row, or some short rows."""
    rows, columns = operand.rows, operand.columns
    band = max(CHUNK // max(columns, 1), 1)
    for row in range(0, rows, band):
        for column in range(0, columns, CHUNK):
            yield row, min(row + band, rows), column, min(column + CHUNK, columns)
