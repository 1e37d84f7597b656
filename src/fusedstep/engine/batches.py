"""Turns programs into a plan's items, each for a batch of tensors that share their kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

import torch

from fusedstep.backends import choice
from fusedstep.backends.base import Backend, Binding, Operand, SparsePass, run_now
from fusedstep.backends.items import HostCall, Item
from fusedstep.backends.torch import vectors
from fusedstep.compiler.programs import GRADIENT, Program, Round, ScalarProgram
from fusedstep.engine.buffers import Buffers

LiveOperands: TypeAlias = Callable[[Mapping[int, object], bool], list[Operand]]
"""Gives the operands, with this step's own tensors, of those among some indices that have a gradient.

Its second argument says whether they are to cover a whole table even where its gradient is sparse.
"""

_BY_ROW = "is updated row by row, for a sparse gradient or is_embedding=True"
_ON_TORCH = "runs on the torch back end, and only Triton's kernels can be captured"


@dataclass(frozen=True)
class Binder:
    """What all batches of one plan bind their programs with."""

    backend: str  # as `backend=` names it
    buffers: Buffers
    live_operands: LiveOperands

    def for_all(self, program: ScalarProgram, name: str, count: int) -> list[Item]:
        """Runs a program that needs no tensor's state over all `count` parameters."""
        self.buffers.declare(program.written_fields)
        backend = choice.choose(self.backend, program, self.buffers.device)
        binding = backend.bind(program, self.buffers.field, self.buffers.device)
        binding.add([Operand(index, 0, 0, {}, {}) for index in range(count)])
        return binding.items(name)


@dataclass
class _Bound:
    """One program of a batch."""

    backend: Backend
    binding: Binding | None  # None where its operands are other ones at each step
    count: int = 0  # the tensors that `items` cover
    items: list[Item] = field(default_factory=list)


class Batch:
    """It only grows. It compiles all that it records, so that no item can fail for want of a kernel."""

    def __init__(
        self, binder: Binder, rounds: list[Round], device: torch.device, on_kernels: bool, is_sparse: bool
    ) -> None:
        self.rounds = rounds
        self.names: dict[int, str] = {}  # of its tensors, by their index
        self.backends: set[str] = set()  # those that make its passes
        self._binder = binder
        self._device = device
        self._on_kernels = on_kernels
        self._is_sparse = is_sparse
        self._operands: list[Operand] = []
        self._scratch: dict[int, dict[str, torch.Tensor]] = {}
        self._bound: dict[Program | ScalarProgram, _Bound] = {}

    def add(self, name: str, operand: Operand, scratch: dict[str, torch.Tensor] | None = None) -> None:
        """`operand` is bare. `scratch` has the tensor's own part of each scratch array."""
        self.names[operand.param_index] = name
        if scratch:
            self._scratch[operand.param_index] = scratch
        self._operands.append(self._with_scratch(operand))

    def scalars(self, number: int, label: str) -> list[Item]:
        """The scalar program of the round with this number, if it has one."""
        program = self.rounds[number].scalars
        return [] if program is None else self._items(program, f"{label}, scalars", self._binder.buffers.device)

    def passes(self, number: int, label: str) -> list[Item]:
        """The row program and the pass of the round with this number."""
        each = self.rounds[number]
        if each.program is None:
            return []
        is_sparse = self._is_sparse and GRADIENT in each.program.arrays
        program = SparsePass.of(each.program, each.rows) if is_sparse else each.program
        items = self._items(program, label, self._device, is_by_row=is_sparse or each.rows is not None)
        if each.rows is None or self._bound[program].binding is not None:
            return items
        return [HostCall(self._named(f"{label}, rows"), partial(self._run_rows, each), self._why(_BY_ROW)), *items]

    def _items(
        self, program: Program | ScalarProgram, label: str, device: torch.device, is_by_row: bool = False
    ) -> list[Item]:
        if program not in self._bound:
            self._bound[program] = self._bind(program, device, is_by_row)
        bound = self._bound[program]
        if bound.count == len(self._operands):
            return bound.items
        if bound.binding is None:
            name = f"{self._named(label)}, bound anew on the {bound.backend.name} back end"
            run = partial(self._bind_and_run, bound.backend, program, device)
            bound.items = [HostCall(name, run, self._why(_BY_ROW if is_by_row else _ON_TORCH))]
        else:
            bound.binding.add(_fitted(self._operands[bound.count :], program))
            bound.items = bound.binding.items(self._named(label))
        bound.count = len(self._operands)
        return bound.items

    def _bind(self, program: Program | ScalarProgram, device: torch.device, is_by_row: bool) -> _Bound:
        buffers, is_pass = self._binder.buffers, isinstance(program, Program)
        buffers.declare(program.written_fields)
        for name in program.fields:
            buffers.field(name)  # raises now, if it is to raise at all
        backend = choice.choose("torch" if is_pass and not self._on_kernels else self._binder.backend, program, device)
        if is_pass:
            self.backends.add(backend.name)
        is_kept = backend.finds_rows if isinstance(program, SparsePass) else backend.by_address and not is_by_row
        return _Bound(backend, backend.bind(program, buffers.field, device) if is_kept else None)

    def _named(self, label: str) -> str:
        first, others = next(iter(self.names.values())), len(self.names) - 1
        return f"{label}: {first} and {others} more" if others else f"{label}: {first}"

    def _why(self, reason: str) -> str:
        return f"{next(iter(self.names.values()))} {reason}"

    def _with_scratch(self, operand: Operand) -> Operand:
        scratch = self._scratch.get(operand.param_index)
        if scratch is None:
            return operand
        addresses = operand.addresses | {name: array.data_ptr() for name, array in scratch.items()}
        return operand._replace(arrays=operand.arrays | scratch, addresses=addresses)

    def _bind_and_run(self, backend: Backend, program: Program | ScalarProgram, device: torch.device) -> None:
        is_whole = isinstance(program, Program) and GRADIENT not in program.arrays
        if operands := self._binder.live_operands(self.names, is_whole):
            ready = _fitted([*map(self._with_scratch, operands)], program)
            run_now(backend, program, ready, self._binder.buffers.field, device)

    def _run_rows(self, each: Round) -> None:
        assert each.rows is not None and each.program is not None
        for operand in self._binder.live_operands(self.names, False):
            vectors.run_rows(each.rows, each.program, operand, self._binder.buffers.field)


def _fitted(operands: Sequence[Operand], program: Program | ScalarProgram) -> Sequence[Operand]:
    return [operand.fitted_to(program) for operand in operands] if isinstance(program, Program) else operands


class BatchSet:
    """Sorts tensors into batches."""

    def __init__(self, binder: Binder) -> None:
        self._binder = binder
        self._batches: dict[object, Batch] = {}

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches.values())

    def find(self, rounds: list[Round], device: torch.device, on_kernels: bool, is_sparse: bool = False) -> Batch:
        key = id(rounds), device, on_kernels, is_sparse
        if key not in self._batches:
            self._batches[key] = Batch(self._binder, rounds, device, on_kernels, is_sparse)
        return self._batches[key]
