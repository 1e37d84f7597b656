"""Cuts operands into work items, and launches a kernel over all of them at once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fusedstep.backends import base
from fusedstep.backends.base import Gradients, Operand
from fusedstep.backends.cpu import compiler, source, threads
from fusedstep.tracing.program import Program

CHUNK = 65536
"""Elements in a work item, at most. Items do not depend on the number of threads, so neither do the sums."""

# Elements that a thread takes at a time: long runs stream best, but the last one must not keep the others waiting.
_SHORTEST_TASK, _LONGEST_TASK, _TASKS_A_THREAD = 2**15, 2**20, 32


class NumbaBackend:
    name = "numba"
    by_address = True

    def takes(self, program: Program, operand: Operand, gradient: torch.Tensor) -> bool:
        if not compiler.target().converts_half and program.uses("from_half", "to_half"):
            return False
        return gradient.is_cpu and base.is_addressable(program, operand, gradient)

    def prepare(self, program: Program, operands: Sequence[Operand], device: torch.device) -> _Launch:
        return _Launch(program, operands)


class _Launch:
    def __init__(self, program: Program, operands: Sequence[Operand]) -> None:
        self._program = program
        self._kernel = compiler.kernel(program)
        self._row_indices = [operand.row_index for operand in operands]  # the table has their addresses
        names = base.array_order(program)[1:]
        self._table = np.array(
            [
                [o.columns, 0 if o.row_index is None else o.row_index.data_ptr(), o.by_row, 0]
                + [o.arrays[name].data_ptr() for name in names]
                for o in operands
            ],
            np.int64,
        )
        items: list[tuple[int, ...]] = []
        firsts: dict[int, int] = {}  # the first item of each operand that is not empty
        share = sum(o.rows * o.columns for o in operands) // (_TASKS_A_THREAD * torch.get_num_threads())
        task = min(max(share, _SHORTEST_TASK), _LONGEST_TASK)
        tasks, load = [], task
        for k, operand in enumerate(operands):
            for first_row, end_row, first_column, end_column in _parts(operand):
                if load >= task:
                    tasks.append(len(items))
                    load = 0
                load += (end_row - first_row) * (end_column - first_column)
                firsts.setdefault(k, len(items))
                items.append((k, first_row, end_row, first_column, end_column))
        self._items, self._tasks = np.array(items, np.int64), np.array([*tasks, len(items)], np.int64)
        self._filled, self._starts = np.array([list(firsts), list(firsts.values())], np.int64)
        self._partials = np.zeros((len(self._items), len(program.totals)))
        records = (self._tasks, self._items, self._table, self._partials)
        self._job = np.array([0, len(tasks), *(record.ctypes.data for record in records), 0], np.int64)
        self._job_address = self._job.ctypes.data

    def __call__(self, gradients: Gradients, scalars: torch.Tensor) -> torch.Tensor:
        self._table[:, len(source.TABLE)] = gradients.addresses
        self._partials.fill(0)
        self._job[0], self._job[-1] = 0, scalars.data_ptr()
        threads.run(self._kernel.address, self._job_address, torch.get_num_threads() if len(self._tasks) > 2 else 1)

        if len(self._filled) == len(self._items) == len(self._table):  # an item each
            return torch.from_numpy(self._partials.copy())
        totals = np.zeros((len(self._table), len(self._program.totals)))
        for k, total in enumerate(self._program.totals):
            fold = np.add if total.kind == "sum" else np.maximum
            totals[self._filled, k] = fold.reduceat(self._partials[:, k], self._starts)
        return torch.from_numpy(totals)


def _parts(operand: Operand) -> Iterator[tuple[int, int, int, int]]:
    """The rows and columns of each work item: part of a long row, or some short rows."""
    rows, columns = operand.rows, operand.columns
    band = max(CHUNK // max(columns, 1), 1)
    for row in range(0, rows, band):
        for column in range(0, columns, CHUNK):
            yield row, min(row + band, rows), column, min(column + CHUNK, columns)
