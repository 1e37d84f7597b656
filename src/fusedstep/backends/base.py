"""What a plan hands to a back end, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch

from fusedstep.compiler.programs import Program, ScalarProgram
from fusedstep.compiler.values import BLOCK

Launch: TypeAlias = Callable[[], object]
Fields: TypeAlias = Callable[[str], torch.Tensor]
"""Gives the float64 vector of a field. A single is its first element."""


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
        return cls(param_index, rows, columns, arrays, {name: array.data_ptr() for name, array in arrays.items()})

    def bare(self) -> Operand:
        """With its addresses alone, so that it keeps no memory alive."""
        return self._replace(arrays={})

    def fitted_to(self, program: Program) -> Operand:
        """As one long row, unless it matters to `program` where rows begin."""
        if program.has_rows or (self.row_index is not None and program.held_arrays):
            return self
        return Operand(self.param_index, 1, self.rows * self.columns, self.arrays, self.addresses)

    @property
    def blocks_a_row(self) -> int:
        return -(-self.columns // BLOCK)


class Backend(Protocol):
    name: str
    by_address: (
        bool  # it takes bare operands, and reads gradients' addresses from their column, so launches may be kept
    )

    def compile(self, program: Program | ScalarProgram, device: torch.device) -> None:
        """Does now all that could fail later, when a step has begun to write."""

    def bind(
        self, program: Program, operands: Sequence[Operand], fields: Fields, device: torch.device
    ) -> list[Launch]: ...

    def bind_scalars(
        self, program: ScalarProgram, indices: np.ndarray, operands: Sequence[Operand], fields: Fields
    ) -> Launch:
        """`operands` has the cells of each of `indices`; it may be empty if the program has none."""


def cell_table(program: ScalarProgram, indices: np.ndarray, operands: Sequence[Operand], fields: Fields) -> np.ndarray:
    """What a scalar kernel is given: the count of tensors, its fields' addresses, and each tensor's index and cells."""
    records = np.column_stack([indices, *([operand.addresses[name] for operand in operands] for name in program.cells)])
    head = [len(indices), *(fields(name).data_ptr() for name in program.fields)]
    return np.concatenate([head, records.ravel()], dtype=np.int64, casting="unsafe")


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
    tensors = [gradient, *(array for name, array in operand.arrays.items() if name in program.arrays)]
    if any(type(t) is not torch.Tensor or t.is_neg() or t.data_ptr() % t.element_size() for t in tensors):
        return False
    if all(t.is_contiguous() for t in tensors):
        return True
    in_any_order = not (program.has_rows or is_sparse)
    return in_any_order and is_dense(gradient) and all(same_order(gradient, t) for t in tensors)
