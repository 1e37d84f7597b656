"""What a plan hands to a back end, and what it gets back."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import NamedTuple, Protocol, TypeAlias

import torch

from fusedstep.backends.items import Item
from fusedstep.compiler.programs import Program, RowProgram, ScalarProgram
from fusedstep.compiler.values import BLOCK

Fields: TypeAlias = Callable[[str], torch.Tensor]
"""Gives the float64 vector of a field. A single is its first element."""


@dataclass(frozen=True, eq=False)
class SparsePass(Program):
    """A pass over the rows of a sparse gradient, with the row program that comes before it."""

    rows: RowProgram | None = None

    @staticmethod
    @cache
    def of(program: Program, rows: RowProgram | None) -> SparsePass:
        return SparsePass(*(getattr(program, each.name) for each in fields(Program)), rows)  # type: ignore[call-arg]


class Operand(NamedTuple):
    """The arrays and cells of one tensor. Its arrays are walked as `rows` rows of `columns` elements."""

    param_index: int  # in the columns
    rows: int
    columns: int
    arrays: dict[str, torch.Tensor]
    addresses: dict[str, int]
    row_index: torch.Tensor | None = None  # for a sparse gradient: its rows belong to these rows of the state

    @classmethod
    def of(cls, param_index: int, rows: int, columns: int, arrays: dict[str, torch.Tensor]) -> Operand:
        return cls(param_index, rows, columns, arrays, {name: held.data_ptr() for name, held in arrays.items()})

    def fitted_to(self, program: Program) -> Operand:
        """As one long row, unless it matters to `program` where rows begin."""
        if self.row_index is None and (self.rows == 1 or isinstance(program, SparsePass)):
            return self
        if program.has_rows or (self.row_index is not None and program.held_arrays):
            return self
        return Operand(self.param_index, 1, self.rows * self.columns, self.arrays, self.addresses)

    @property
    def blocks_a_row(self) -> int:
        return -(-self.columns // BLOCK)


class Binding(Protocol):
    """A program with the operands that it is to run over."""

    def add(self, operands: Sequence[Operand]) -> None: ...

    def items(self, name: str) -> list[Item]:
        """What runs the program over all operands so far. A later `add` does not change these items."""


class Backend(Protocol):
    name: str
    # It takes bare operands, and reads the gradients' addresses from their column, so a plan may keep its items.
    by_address: bool
    # It runs a `SparsePass` whole: it takes the table's bare operand, and finds the rows by `fields.SPARSE_COLUMNS`.
    finds_rows: bool

    def compile(self, program: Program | ScalarProgram, device: torch.device) -> None:
        """Does now all that could fail later, when a step has begun to write."""

    def bind(self, program: Program | ScalarProgram, fields: Fields, device: torch.device) -> Binding: ...


def run_now(
    backend: Backend, program: Program | ScalarProgram, operands: Sequence[Operand], fields: Fields, on: torch.device
) -> None:
    """Binds a program for one use, and runs it."""
    binding = backend.bind(program, fields, on)
    binding.add(operands)
    for item in binding.items(""):
        item.function()


class CellTable:
    """What a scalar kernel is given: the count of tensors, its fields' addresses, and each tensor's index and cells."""

    def __init__(self, program: ScalarProgram, fields: Fields) -> None:
        self.program = program
        self._table = array("q", [0, *(fields(name).data_ptr() for name in program.fields)])

    def add(self, operands: Sequence[Operand]) -> None:
        self._table[0] += len(operands)
        for operand in operands:
            self._table.append(operand.param_index)
            self._table.extend(map(operand.addresses.__getitem__, self.program.cells))

    def table(self) -> array[int]:
        return self._table[:]


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one stretch of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return False
        expected *= size
    return True


def same_order(a: torch.Tensor, b: torch.Tensor) -> bool:
    return all(size == 1 or i == j for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True))


def is_addressable(program: Program, operand: Operand, gradient: torch.Tensor, is_sparse: bool) -> bool:
    """Whether a kernel that walks all arrays from their first address pairs the right elements."""
    tensors = [gradient, *(held for name, held in operand.arrays.items() if name in program.arrays)]
    if any(type(t) is not torch.Tensor or t.is_neg() or t.data_ptr() % t.element_size() for t in tensors):
        return False
    if all(t.is_contiguous() for t in tensors):
        return True
    in_any_order = not (program.has_rows or is_sparse or program.uses("index"))
    return in_any_order and is_dense(gradient) and all(same_order(gradient, t) for t in tensors)
