"""Tensors of one shape, side by side in a bucket's scratch, and the part of them that one step works on."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedstep.compat import internals
from fusedstep.compiler.matrix_calls import MatrixShape
from fusedstep.compiler.programs import Round
from fusedstep.compiler.rule import sides_of
from fusedstep.engine.buffers import Buffers
from fusedstep.engine.guards.scan import Look
from fusedstep.engine.step_tensors import StepTensors
from fusedstep.parallel import placement, shards
from fusedstep.parallel.placement import Placement


class MatrixTensor(NamedTuple):
    """A trainable tensor whose rule works on matrices. It need not have had a gradient."""

    param_index: int
    param: Any
    rounds: list[Round]  # of its outline
    view: tuple[int, ...]  # of the whole tensor, as (*batch, rows, columns)
    look: Look  # of this rank's part

    @property
    def shape(self) -> tuple[int, int, int]:
        """As matrices, rows and columns."""
        return math.prod(self.view[:-2]), self.view[-2], self.view[-1]


class Stack:
    def __init__(self, first: MatrixTensor, strides: tuple[int, ...]) -> None:
        self.members: list[MatrixTensor] = []
        self.shape = first.shape
        self.local = shards.local(first.param).shape
        self.strides = strides
        self.scratch: dict[str, Tensor] = {}  # each [members, *local]
        self.hands: list[int] = []  # how many of the members each owner has
        self.placement = Placement.of(first.param)
        self.window = self.placement.window(self.shape)
        self.window_sides = None if self.window is None else [side.stop - side.start for side in self.window]
        self._first = first
        self._batch_dims = placement.batch_dims(first.param.shape, first.view)
        self._for_calls: dict[MatrixShape | None, Placement] = {None: self.placement.below(self._batch_dims)}
        # An owner has all matrices of a tensor, unless ranks were given different ones, as they are experts.
        self.own_matrices = math.prod([*self.local[: self._batch_dims], *first.view[self._batch_dims : -2]])

    @property
    def size(self) -> int:
        """Padded, so that the next stack is aligned."""
        return -(-len(self.members) * self.local.numel() // 64) * 64

    @property
    def cost(self) -> int:
        """Of one member's matrix products."""
        _, rows, columns = self.shape
        return max(self.own_matrices * rows * columns * min(rows, columns), 1)

    def sides(self, shape: MatrixShape | None) -> tuple[int, int]:
        """Of a matrix that has this shape, or the weight's."""
        return self.shape[1:] if shape is None else sides_of(shape, *self.shape[1:])

    def for_calls(self, shape: MatrixShape | None) -> Placement:
        """Where the elements of such matrices lie, among the ranks that have parts of this rank's matrices."""
        if shape not in self._for_calls:
            param, view = self._first.param, self._first.view
            found = Placement(whole := (*view[:-2], *self.sides(shape)))
            if shards.is_distributed(param):
                found = Placement.on_mesh(whole, param.device_mesh, placement.beside(param, view))
            self._for_calls[shape] = found.below(self._batch_dims)
        return self._for_calls[shape]

    def hands_of(self, members: Sequence[int]) -> list[int]:
        """How many of these members, which are in order, each owner has."""
        if len(members) == len(self.members):
            return self.hands
        ends = [bisect_left(members, end) for end in accumulate(self.hands, initial=0)]
        return [end - start for start, end in pairwise(ends)]


class StackInStep:
    """`chosen` are the members that the step works on, and `present` those of them that have a gradient here."""

    def __init__(
        self,
        stack: Stack,
        chosen: list[int],
        present: list[int],
        indices: Tensor,
        buffers: Buffers,
        tensors: StepTensors,
    ) -> None:
        """`indices` has each member's parameter's index."""
        self.stack = stack
        self.chosen = chosen
        self.present = present
        self._indices = indices
        self._buffers = buffers
        self._tensors = tensors

    def column(self, name: str) -> Tensor:
        """The chosen members' numbers."""
        return self._buffers.field(name).index_select(0, rows_of(self._indices, self.chosen))

    def moments(self, key: str) -> list[Tensor]:
        """Of those that are present."""
        return [self._tensors.entry(self.stack.members[k].param_index)[key] for k in self.present]

    def clear_absent(self, name: str) -> None:
        for k in set(self.chosen).difference(self.present) if len(self.present) < len(self.chosen) else ():
            self.stack.scratch[name][k].zero_()


def rows_of(stacked: Tensor, rows: Sequence[int]) -> Tensor:
    """Of rows that are in order. It is a view if they follow each other."""
    if len(rows) == stacked.shape[0]:
        return stacked
    return stacked[rows[0] : rows[-1] + 1] if _follow_each_other(rows) else torch.stack([stacked[k] for k in rows])


def write_rows(stacked: Tensor, rows: Sequence[int], values: Tensor) -> None:
    if not _follow_each_other(rows):
        internals.copy_all([stacked[k] for k in rows], values.unbind())
    elif (target := rows_of(stacked, rows)).data_ptr() != values.data_ptr():  # or they were computed in their place
        target.copy_(values)


def _follow_each_other(rows: Sequence[int]) -> bool:
    return rows[-1] - rows[0] + 1 == len(rows)
