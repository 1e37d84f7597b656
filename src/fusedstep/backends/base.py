"""What the engine hands to a back end, and what it gets back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch

from fusedstep.tracing.program import GRADIENT, Program
from fusedstep.tracing.value import BLOCK


class Gradients(NamedTuple):
    """One for each operand. A tensor with no gradient has None, and the address 0."""

    tensors: Sequence[torch.Tensor | None]
    addresses: np.ndarray

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor | None]) -> Gradients:
        return cls(tensors, np.array([0 if t is None else t.data_ptr() for t in tensors], np.int64))


@dataclass(frozen=True)
class Operand:
    """The arrays of one tensor. They have one shape, and are walked as `rows` rows of `columns` elements.

    An array with a number a block has `rows` x `blocks_a_row` of them. `rows` is 1, or the size of dimension 0.
    """

    arrays: dict[str, torch.Tensor]  # all but the gradient
    rows: int
    columns: int
    by_row: bool = False  # each row has its own scalars; such an operand is launched alone
    row_index: torch.Tensor | None = None  # for a sparse gradient: its `rows` rows belong to these of the arrays

    @property
    def blocks_a_row(self) -> int:
        return -(-self.columns // BLOCK)


class Launch(Protocol):
    """A compiled program, bound to its operands."""

    def __call__(self, gradients: Gradients, scalars: torch.Tensor) -> torch.Tensor:
        """Runs on each operand whose gradient is not None, and returns the float64 totals, a row for each operand.

        `scalars` is a contiguous float64 table with a row for each operand, or for each row of a `by_row` operand.
        """


class Backend(Protocol):
    name: str
    by_address: bool  # its launches hold addresses and no tensors, so they may be kept while the addresses hold

    def takes(self, program: Program, operand: Operand, gradient: torch.Tensor) -> bool: ...

    def prepare(self, program: Program, operands: Sequence[Operand], device: torch.device) -> Launch: ...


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


def is_addressable(program: Program, operand: Operand, gradient: torch.Tensor) -> bool:
    """Whether a kernel that walks all arrays from their first address pairs the right elements."""
    tensors = [gradient, *operand.arrays.values()]
    if any(type(t) is not torch.Tensor or t.is_neg() or t.data_ptr() % t.element_size() for t in tensors):
        return False
    if all(t.is_contiguous() for t in tensors):
        return True
    in_any_order = not (program.has_blocks or operand.by_row)
    return in_any_order and is_dense(gradient) and all(same_order(gradient, t) for t in tensors)


def array_order(program: Program) -> list[str]:
    """The order of a program's addresses in a table: the gradient first."""
    return [GRADIENT, *(name for name in program.arrays if name != GRADIENT)]
