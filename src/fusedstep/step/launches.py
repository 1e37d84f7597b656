"""Turns programs into launches, each for a batch of tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fusedstep import backends, devices, wrappers
from fusedstep.backends.base import Backend, Fields, Launch, Operand
from fusedstep.backends.eager import scalars
from fusedstep.compiler.formats.weights import WEIGHT
from fusedstep.compiler.programs import GRADIENT, Program, Round, RowProgram, ScalarProgram
from fusedstep.parallel import ranks, shards
from fusedstep.step.board import Board
from fusedstep.step.decide import Exchange
from fusedstep.step.gradients import Gradients
from fusedstep.step.slot import Slot


class Tensors:
    """Those of the step in hand, for the launches that cannot be bound to addresses once and for all.

    It keeps them alive while kernels use them, and none between steps.
    """

    def __init__(self) -> None:
        self._state: Mapping[Any, Any] = {}
        self._gradients: Gradients | None = None
        self._operands: dict[tuple[int, bool], Operand] = {}
        self.written: list[torch.Tensor] = []

    def hold(self, state: Mapping[Any, Any], gradients: Gradients, written: list[torch.Tensor]) -> None:
        self._state, self._gradients, self._operands, self.written = state, gradients, {}, written

    def release(self) -> None:
        self._state, self._gradients, self._operands, self.written = {}, None, {}, []

    def operands(self, slots: Iterable[Slot], whole: bool = False) -> list[Operand]:
        """Of the slots that have a gradient. With `whole`, they cover a table even if its gradient is sparse."""
        assert self._gradients is not None
        found, operands = self._gradients.by_place(), []
        for slot in slots:
            if (place := slot.place) in found:
                rows = None if whole else self._gradients.rows.get(place)
                if (key := (place, rows is None)) not in self._operands:
                    self._operands[key] = slot.live(self._state.get(slot.param, {}), found[place], rows)
                operands.append(self._operands[key])
        return operands


@dataclass
class Batch:
    """Tensors that share their launches."""

    rounds: list[Round]
    device: torch.device
    on_kernels: bool
    is_sparse: bool
    slots: list[Slot] = field(default_factory=list)

    @classmethod
    def sort(cls, slots: Iterable[Slot], rounds_of: Callable[[Slot], list[Round]]) -> list[Batch]:
        batches: dict[object, Batch] = {}
        for slot in slots:
            rounds, kind = rounds_of(slot), (slot.device, slot.on_kernels, slot.is_sparse)
            if (key := (id(rounds), kind)) not in batches:
                batches[key] = cls(rounds, *kind)
            batches[key].slots.append(slot)
        return list(batches.values())


class Recorder:
    """Compiles all that it records, so that no launch can fail for want of a kernel."""

    def __init__(self, board: Board, mesh: ranks.Mesh, backend: str, norm_group: dist.ProcessGroup | None) -> None:
        self._board, self._mesh, self._backend, self._norm_group = board, mesh, backend, norm_group
        self.tensors = Tensors()
        self.backends: defaultdict[int, set[str]] = defaultdict(set)  # those that make passes, by place

    def passes(self, batches: Sequence[Batch], exchanges: Sequence[Exchange] = ()) -> list[Launch]:
        """All early rounds first, each followed by its exchange if it has one, and then all last rounds."""
        launches: list[Launch] = []
        for k in range(max([len(exchanges), *(len(batch.rounds) - 1 for batch in batches)])):
            launches += [launch for batch in batches if k < len(batch.rounds) - 1 for launch in self._round(batch, k)]
            launches += map(self.exchange, exchanges[k : k + 1])
        return launches + [launch for batch in batches for launch in self._round(batch, -1)]

    def write_back(self, slots: Iterable[Slot]) -> list[Launch]:
        """For the weights that are updated in a copy."""
        opaque = [slot for slot in slots if slot.is_opaque]
        return [partial(_write_back, opaque, self._board.field, self.tensors)] if opaque else []

    def for_all(self, program: ScalarProgram) -> Launch:
        backend = backends.choose(self._backend, program, self._board.device)
        return backend.bind_scalars(program, np.arange(len(self._board.field("present"))), [], self._board.field)

    def exchange(self, exchange: Exchange) -> Launch:
        fields, orders = list(map(self._board.field, exchange.orders)), list(exchange.orders.values())
        if exchange.among == "mesh":
            return partial(self._mesh.join_columns, fields, orders, self._board.field("present"))
        assert self._norm_group is not None
        return partial(ranks.join_singles, [single[0] for single in fields], orders, self._norm_group)

    def _round(self, batch: Batch, k: int) -> list[Launch]:
        each, launches = batch.rounds[k], []
        if each.scalars:
            launches.append(self._scalars(each.scalars, batch))
        if each.rows and each.program:
            launches.append(partial(_run_rows, each.rows, each.program, batch.slots, self._board.field, self.tensors))
        if each.program:
            launches += self._pass(each.program, batch, changes=batch.is_sparse or each.rows is not None)
        return launches

    def _scalars(self, program: ScalarProgram, batch: Batch) -> Launch:
        backend = backends.choose(self._backend, program, self._board.device)
        if not backend.by_address:
            return partial(_bind_scalars, backend, program, batch.slots, self._board.field, self.tensors)
        places, operands = np.array([slot.place for slot in batch.slots]), [slot.operand for slot in batch.slots]
        return backend.bind_scalars(program, places, operands, self._board.field)

    def _pass(self, program: Program, batch: Batch, changes: bool) -> list[Launch]:
        """`changes`: the operands are other ones at each step."""
        backend = backends.choose(self._backend if batch.on_kernels else "torch", program, batch.device)
        for slot in batch.slots:
            self.backends[slot.place].add(backend.name)
        if changes or not backend.by_address:
            return [partial(_bind_pass, backend, program, batch, self._board.field, self.tensors)]
        operands = [slot.operand.fitted_to(program) for slot in batch.slots]
        return backend.bind(program, operands, self._board.field, batch.device)


def _bind_pass(backend: Backend, program: Program, batch: Batch, fields: Fields, tensors: Tensors) -> None:
    operands = tensors.operands(batch.slots, whole=GRADIENT not in program.arrays)
    if len(operands) < len(batch.slots):  # those without a gradient must not keep the totals of an earlier step
        absent = list({slot.place for slot in batch.slots} - {operand.place for operand in operands})
        for name in program.totals:
            fields(name).index_fill_(0, devices.upload(np.array(absent), fields(name).device), 0)
    if operands:
        for launch in backend.bind(program, [operand.fitted_to(program) for operand in operands], fields, batch.device):
            launch()


def _bind_scalars(
    backend: Backend, program: ScalarProgram, slots: list[Slot], fields: Fields, tensors: Tensors
) -> None:
    if operands := tensors.operands(slots):
        backend.bind_scalars(program, np.array([operand.place for operand in operands]), operands, fields)()


def _write_back(slots: list[Slot], fields: Fields, tensors: Tensors) -> None:
    """Writing may round, so a skipped step must not. On a GPU, finding that out waits for the verdict."""
    goes = fields("go").tolist()
    for slot in slots:
        for operand in tensors.operands([slot]) if goes[slot.place] else ():
            wrappers.write_back(shards.local(slot.param), operand.arrays[WEIGHT])


def _run_rows(program: RowProgram, then: Program, slots: list[Slot], fields: Fields, tensors: Tensors) -> None:
    for operand in tensors.operands(slots):
        scalars.run_rows(program, then, operand, fields)
