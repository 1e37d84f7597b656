"""Turns programs into launches, each for a batch of tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from fusedstep.backends import choice
from fusedstep.backends.base import Backend, Fields, Launch, Operand
from fusedstep.backends.torch import vectors
from fusedstep.compiler import passes
from fusedstep.compiler.formats.weights import WEIGHT
from fusedstep.compiler.programs import GRADIENT, Program, Round, RowProgram, ScalarProgram
from fusedstep.engine.buckets import Bucket
from fusedstep.engine.buffers import Board
from fusedstep.engine.decide import Exchange
from fusedstep.engine.gradients import Gradients
from fusedstep.engine.guards.checked import Slot
from fusedstep.engine.matrices import Entries, Runner
from fusedstep.options import Settings
from fusedstep.parallel import ranks, shards
from fusedstep.util import devices, wrappers


class Tensors:
    """Those of the step in hand, for the launches that cannot be bound to addresses once and for all.

    It keeps them alive while kernels use them, and none between steps.
    """

    def __init__(self, params: Sequence[torch.Tensor]) -> None:
        self._params = params
        self._entries: Entries | None = None
        self._state: Mapping[Any, Any] = {}
        self._gradients: Gradients | None = None
        self._operands: dict[tuple[int, bool], Operand] = {}
        self.written: list[torch.Tensor] = []

    def hold(self, state: Mapping[Any, Any], gradients: Gradients, written: list[torch.Tensor]) -> None:
        self._state, self._gradients, self._operands, self.written = state, gradients, {}, written
        self._entries = None

    def release(self) -> None:
        self._state, self._gradients, self._operands, self._entries, self.written = {}, None, {}, None, []

    def entries(self) -> Entries:
        if self._entries is None:
            assert self._gradients is not None
            self._entries = {index: self._state.get(self._params[index], {}) for index in self._gradients.indices}
        return self._entries

    def operands(self, slots: Iterable[Slot], whole: bool = False) -> list[Operand]:
        """Of the slots that have a gradient. With `whole`, they cover a table even if its gradient is sparse."""
        assert self._gradients is not None
        found, operands = self._gradients.by_index(), []
        for slot in slots:
            if (index := slot.index) in found:
                rows = None if whole else self._gradients.rows.get(index)
                if (key := (index, rows is None)) not in self._operands:
                    self._operands[key] = slot.live(self._state.get(slot.param, {}), found[index], rows)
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
    scratch: dict[int, dict[str, torch.Tensor]] = field(default_factory=dict)  # by place

    @classmethod
    def sort(cls, slots: Iterable[Slot], rounds_of: Callable[[Slot], list[Round]]) -> list[Batch]:
        batches: dict[object, Batch] = {}
        for slot in slots:
            rounds, kind = rounds_of(slot), (slot.device, slot.on_kernels, slot.is_sparse)
            if (key := (id(rounds), kind)) not in batches:
                batches[key] = cls(rounds, *kind)
            batches[key].slots.append(slot)
        return list(batches.values())

    def ready(self, operand: Operand, program: Program) -> Operand:
        if arrays := self.scratch.get(operand.param_index):
            addresses = operand.addresses | {name: array.data_ptr() for name, array in arrays.items()}
            operand = operand._replace(arrays=operand.arrays | arrays, addresses=addresses)
        return operand.fitted_to(program)


class Recorder:
    """Compiles all that it records, so that no launch can fail for want of a kernel."""

    def __init__(self, board: Board, mesh: ranks.Mesh, settings: Settings, params: Sequence[torch.Tensor]) -> None:
        self._board, self._mesh, self._backend, self._norm_group = board, mesh, settings.backend, settings.norm_group
        self.tensors = Tensors(params)
        self.workspace: defaultdict[torch.device, int] = defaultdict(int)  # bytes that launches allocate
        self.backends: defaultdict[int, set[str]] = defaultdict(set)  # those that make passes, by place

    def passes(self, batches: Sequence[Batch], outlines: Sequence[list[Round]] = ()) -> list[Launch]:
        """All early rounds first, each followed by what joins its results, and then all last rounds.

        `outlines` are the rounds of all tensors' rules. All ranks must join alike, whichever gradients they have.
        """
        launches: list[Launch] = []
        for k in range(max(map(len, [[], *outlines, *(batch.rounds for batch in batches)])) - 1):
            launches += [launch for batch in batches if k < len(batch.rounds) - 1 for launch in self._round(batch, k)]
            launches += self._join([rounds[k] for rounds in outlines if k < len(rounds) - 1])
        return launches + [launch for batch in batches for launch in self._round(batch, -1)]

    def write_back(self, slots: Iterable[Slot]) -> list[Launch]:
        """For the weights that are updated in a copy."""
        opaque = [slot for slot in slots if slot.is_opaque]
        return [partial(_write_back, opaque, self._board.field, self.tensors)] if opaque else []

    def bucket(self, bucket: Bucket) -> list[Launch]:
        """All its rounds, as the next bucket takes over the scratch."""
        runner = Runner(bucket, self._board.field, self.tensors.entries)
        self.workspace[bucket.device] = max(self.workspace[bucket.device], runner.workspace)
        batches, launches = Batch.sort(bucket.slots, lambda slot: slot.rounds), list[Launch]([runner.begin])
        scratch = bucket.scratch_by_place()
        for batch in batches:
            batch.scratch = scratch
        for each in bucket.rounds:
            launches += [self._scalars(each.scalars, batch) for batch in batches] if each.scalars else []
            launches += [partial(runner.run, each.matrices)] if each.matrices else []
            for batch in batches:
                launches += self._pass(each.program, batch, changes=False) if each.program else []
            launches += self._join([each]) if each is not bucket.rounds[-1] else []
        return launches

    def _join(self, rounds: Sequence[Round]) -> list[Launch]:
        totals = sorted({name for each in rounds if each.program for name in each.program.totals})
        launches = [self.exchange(Exchange("mesh", dict.fromkeys(totals, 1)))] if totals and self._mesh else []
        if parts := tuple(sorted({name for each in rounds for name in each.joins})):
            launches.append(self.for_all(program := passes.sum_over_tensors(parts)))
            if self._norm_group is not None:
                launches.append(self.exchange(Exchange("ranks", dict.fromkeys(program.singles, 1))))
        return launches

    def for_all(self, program: ScalarProgram) -> Launch:
        backend = choice.choose(self._backend, program, self._board.device)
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
        backend = choice.choose(self._backend, program, self._board.device)
        if not backend.by_address:
            return partial(_bind_scalars, backend, program, batch.slots, self._board.field, self.tensors)
        indices, operands = np.array([slot.index for slot in batch.slots]), [slot.operand for slot in batch.slots]
        return backend.bind_scalars(program, indices, operands, self._board.field)

    def _pass(self, program: Program, batch: Batch, changes: bool) -> list[Launch]:
        """`changes`: the operands are other ones at each step."""
        backend = choice.choose(self._backend if batch.on_kernels else "torch", program, batch.device)
        for slot in batch.slots:
            self.backends[slot.index].add(backend.name)
        if changes or not backend.by_address:
            return [partial(_bind_pass, backend, program, batch, self._board.field, self.tensors)]
        operands = [batch.ready(slot.operand, program) for slot in batch.slots]
        return backend.bind(program, operands, self._board.field, batch.device)


def _bind_pass(backend: Backend, program: Program, batch: Batch, fields: Fields, tensors: Tensors) -> None:
    operands = tensors.operands(batch.slots, whole=GRADIENT not in program.arrays)
    if len(operands) < len(batch.slots):  # those without a gradient must not keep the totals of an earlier step
        absent = list({slot.index for slot in batch.slots} - {operand.param_index for operand in operands})
        for name in program.totals:
            fields(name).index_fill_(0, devices.upload(np.array(absent), fields(name).device), 0)
    if operands:
        for launch in backend.bind(program, [batch.ready(each, program) for each in operands], fields, batch.device):
            launch()


def _bind_scalars(
    backend: Backend, program: ScalarProgram, slots: list[Slot], fields: Fields, tensors: Tensors
) -> None:
    if operands := tensors.operands(slots):
        backend.bind_scalars(program, np.array([operand.param_index for operand in operands]), operands, fields)()


def _write_back(slots: list[Slot], fields: Fields, tensors: Tensors) -> None:
    """Writing may round, so a skipped step must not. On a GPU, finding that out waits for the verdict."""
    goes = fields("go").tolist()
    for slot in slots:
        for operand in tensors.operands([slot]) if goes[slot.index] else ():
            wrappers.write_back(shards.local(slot.param), operand.arrays[WEIGHT])


def _run_rows(program: RowProgram, then: Program, slots: list[Slot], fields: Fields, tensors: Tensors) -> None:
    for operand in tensors.operands(slots):
        vectors.run_rows(program, then, operand, fields)
