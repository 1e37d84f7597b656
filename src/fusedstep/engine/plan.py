"""A plan: the checked tensors of a step, sorted into batches that share a launch.

Checking and sorting are slow, so a plan is kept. It has a fingerprint of every address, shape, stride and dtype that
its launches rely on, and it is used again only while that fingerprint holds.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fusedstep import backends, clip, devices, programs
from fusedstep.backends import base
from fusedstep.backends.base import Backend, Launch, Operand
from fusedstep.engine import entries, overlap, pool, ranks, shards
from fusedstep.engine.core import Engine, Survey
from fusedstep.engine.fingerprint import Fingerprint, Look
from fusedstep.engine.gradients import Familiar, Gradients, shape_error
from fusedstep.engine.layout import COUNT, ROW_COUNTS, Layout
from fusedstep.engine.roster import Roster
from fusedstep.formats import floats
from fusedstep.formats.weights import WEIGHT
from fusedstep.tracing.program import Program


@dataclass(frozen=True)
class _Slot:
    layout: Layout
    gradient: Look
    extent: int  # the gradient's, in bytes


@dataclass(eq=False)
class Batch:
    """Tensors that one launch takes."""

    recipe: programs.Recipe
    device: torch.device
    backend: Backend
    members: list[int] = field(default_factory=list)  # places in the roster
    by_row: bool = False  # then there is one member
    launches: dict[Program, tuple[Backend, Launch]] = field(default_factory=dict)

    def finish(self, roster: Roster, place: devices.Place) -> None:
        first, last = self.members[0], self.members[-1]
        is_run = last - first + 1 == len(self.members)
        self.index: Any = slice(first, last + 1) if is_run else np.array(self.members)
        self.placed_index = self.index if is_run else place.put(self.index)
        self.groups, self.group_of = np.unique([roster.groups[i] for i in self.members], return_inverse=True)
        self.places = np.array([roster.places[i] for i in self.members])
        self.first_elements = np.array([shards.first_element(roster.params[i]) for i in self.members])

    def pick(self, gradients: Gradients) -> base.Gradients:
        if len(self.members) == len(gradients.tensors):
            return base.Gradients(gradients.tensors, gradients.addresses)
        return base.Gradients([gradients.tensors[i] for i in self.members], gradients.addresses[self.index])


class Plan:
    def __init__(self, survey: Survey, roster: Roster, gradients: Gradients, previous: Plan | None) -> None:
        """Checks everything first, and only then puts new state into the optimizer."""
        self.roster = roster
        self._settings = survey.engine.settings
        self._statics = survey.statics
        # A tensor whose gradient comes and goes stays in the plan, so that the plan stays too.
        earlier: dict[int, _Slot] = {}
        if previous is not None and list(map(id, previous.roster.params)) == list(map(id, roster.params)):
            earlier = {i: slot for i, slot in previous._slots.items() if survey.state.get(roster.params[i])}
        self._members = sorted({*np.flatnonzero(gradients.present).tolist(), *earlier})
        for name, param in zip(roster.names, roster.params, strict=True):
            shards.check_supported(name, param)
        for i in self._members:
            check_weight(roster.names[i], roster.params[i])
        used = {shards.local(roster.params[i]).device for i in self._members}
        backends.require(self._settings.backend, used)
        self.place = devices.Place(devices.for_verdict(used or {shards.local(p).device for p in roster.params}))

        # Parameters whose state was made for a step that is not yet known to have happened.
        self.created: list[torch.Tensor] = list(previous.created) if previous else []
        self._slots: dict[int, _Slot] = {}
        staged = {i: self._bind(survey, i, gradients, earlier.get(i)) for i in self._members}
        pool.pack(
            (entry, key)
            for i, entry in staged.items()
            for key in self._slots[i].layout.arrays
            if entry[key] is not survey.state.get(roster.params[i], {}).get(key)
        )
        operands = {i: self._slots[i].layout.operand(roster.params[i], staged[i]) for i in self._members}
        written = [
            (roster.names[i] if key == WEIGHT else f"{key!r} of {roster.names[i]}", array)
            for i, operand in operands.items()
            for key, array in operand.arrays.items()
        ]
        overlap.check_disjoint(written)
        self._ranges = overlap.Ranges([array for _, array in written])
        self.batches = self._sort(survey, operands, gradients)
        self.mesh = ranks.Mesh(roster.params, self.place)
        self._publish(survey, staged)

    def _bind(self, survey: Survey, i: int, gradients: Gradients, earlier: _Slot | None) -> entries.Entry:
        name, param, options = self.roster.names[i], self.roster.params[i], survey.options[self.roster.groups[i]]
        source, weight, gradient = survey.state.get(param, {}), shards.real(param), gradients.tensors[i]
        sparse = i in gradients.rows
        if sparse and not options.rule.sparse:
            raise ValueError(f"the gradient of {name} is sparse, which this optimizer does not take")
        if gradient is None:
            assert earlier is not None
            look = Look.of(weight)._replace(dtype=earlier.gradient.dtype)
        else:
            if not sparse and gradient.shape != weight.shape:
                raise shape_error(name, gradient, weight)
            if gradient.device != weight.device:
                raise ValueError(f"{name} is on {weight.device}, but its gradient is on {gradient.device}")
            overlap.check_storage(f"the gradient of {name}", gradient)
            look = gradients.look(i)
        layout = Layout.of(param, options, self._settings.ema is not None, sparse or ROW_COUNTS in source)
        if layout.by_row and not shards.keeps_rows_whole(param):
            raise ValueError(f"{name} is updated row by row, so it can be sharded along dimension 0 only")
        self._slots[i] = _Slot(layout, look, 0 if sparse else overlap.extent(weight if gradient is None else gradient))
        return entries.Adopter(name, param, source).bind(options.rule, layout)

    def _sort(self, survey: Survey, operands: dict[int, Operand], gradients: Gradients) -> list[Batch]:
        batches: dict[object, Batch] = {}
        recipes: dict[object, tuple[programs.Recipe, Program]] = {}
        for i, operand in operands.items():
            slot, group, weight = self._slots[i], self.roster.groups[i], operand.arrays[WEIGHT]
            layout, options = slot.layout, survey.options[group]
            kind = (group, layout, slot.gradient.dtype, weight.device)
            if kind not in recipes:
                recipe = programs.Recipe(
                    rule=options.rule.static(),
                    weights=layout.weights,
                    moments=layout.moments,
                    gradient=slot.gradient.dtype,
                    maximize=options.maximize,
                    clamps=isinstance(self._settings.clip, clip.Value),
                    averages=layout.averages,
                    stats=devices.sum_type(weight.device) if self._settings.stats else None,
                    some_rows=layout.by_row and options.is_embedding,
                    gated=not self.place.is_host,
                )
                recipes[kind] = recipe, programs.update(recipe)
            recipe, program = recipes[kind]
            gradient = weight if gradients.tensors[i] is None else gradients.tensors[i]
            backend = backends.choose(self._settings.backend, program, operand, gradient)
            key = i if layout.by_row else (program, weight.device, backend)
            if key not in batches:
                batches[key] = Batch(recipe, weight.device, backend, by_row=layout.by_row)
            batches[key].members.append(i)
        for batch in batches.values():
            batch.finish(self.roster, self.place)
        return list(batches.values())

    def _publish(self, survey: Survey, staged: dict[int, entries.Entry]) -> None:
        """Each count, and each per-tensor moment, becomes a view of one vector that a step updates at once."""
        survey.engine.note_change()
        size = len(self.roster.params)
        self.counts = np.zeros(size, np.int64)
        self.carried: dict[str, devices.Numbers] = {}
        counts = torch.from_numpy(self.counts).unbind()
        keys = []
        ceilings = np.full(max(size, 1), np.inf)
        for i, entry in staged.items():
            param, rule = self.roster.params[i], survey.options[self.roster.groups[i]].rule
            self.counts[i], entry[COUNT] = int(entry[COUNT]), counts[i]
            for key in programs.per_tensor_keys(rule):
                if key not in self.carried:
                    self.carried[key] = self.place.put(np.zeros(size))
                entry[key] = devices.tensor(self.carried[key])[i].copy_(devices.move(entry[key], self.place.device))
            keys.append([COUNT, ROW_COUNTS, *programs.per_tensor_keys(rule), *self._slots[i].layout.arrays])
            largest = torch.finfo(floats.arithmetic(param.dtype.to_real())).max
            ceilings[i] = 0.99 * largest**0.5 if rule.squares else largest
            if not survey.state.get(param):
                self.created.append(param)
            live = survey.state.setdefault(param, {})
            live.clear()
            live.update(entry)
        self.ceilings = self.place.put(ceilings)
        self._extents = np.zeros(size, np.int64)
        self._extents[self._members] = [self._slots[i].extent for i in self._members]
        self._fingerprint = Fingerprint([self.roster.params[i] for i in self._members], survey.state, keys)
        self.familiar: Familiar | None = None

    def still_holds(self, survey: Survey, roster: Roster, gradients: Gradients) -> list[torch.Tensor] | None:
        """None if anything that the plan relies on has changed. Otherwise, what to bump the state's versions with."""
        if roster is not self.roster or survey.engine.settings is not self._settings or survey.statics != self._statics:
            return None
        if gradients.recognised_by is None or gradients.recognised_by is not self.familiar:
            places = np.flatnonzero(gradients.present).tolist()
            if not all(i in self._slots and gradients.look(i) == self._slots[i].gradient for i in places):
                return None
            self.familiar = gradients.remember()
        return self._fingerprint.check(survey.state, survey.engine.epoch)

    def protect(self, survey: Survey, gradients: Gradients) -> bool:
        """Copies each gradient that lies in memory which the step writes. Returns whether there was one."""
        suspects = self._ranges.may_overlap(gradients.tensors, gradients.addresses, self._extents) & gradients.present
        copied = False
        for i in suspects.nonzero()[0].tolist():
            overlap.check_storage(f"the gradient of {self.roster.names[i]}", gradients.tensors[i])
            if any(overlap.share_memory(gradients.tensors[i], array) for array in self._written(survey)):
                gradients.copy(i)
                copied = True
        return copied

    def _written(self, survey: Survey) -> Iterator[torch.Tensor]:
        for i in self._members:
            yield from self.operand(survey, i).arrays.values()

    def operand(self, survey: Survey, i: int) -> Operand:
        param = self.roster.params[i]
        return self._slots[i].layout.operand(param, survey.state[param])

    def launch(self, survey: Survey, batch: Batch, program: Program, gradients: Gradients) -> tuple[Backend, Launch]:
        if program in batch.launches:
            return batch.launches[program]
        rows = gradients.rows.get(batch.members[0])
        if program.stores:
            operands = [self.operand(survey, i) for i in batch.members]
            if rows is not None:
                operands = [dataclasses.replace(operands[0], rows=len(rows), row_index=rows)]
        elif rows is None:  # it reads the gradient alone, in any order
            operands = [Operand({}, 1, math.prod(self._slots[i].gradient.shape)) for i in batch.members]
        else:
            operands = [Operand({}, 1, gradients.tensors[batch.members[0]].numel())]
        backend = backends.confirm(self._settings.backend, batch.backend, program, batch.device)
        prepared = backend, backend.prepare(program, operands, batch.device)
        if backend.by_address and rows is None:
            batch.launches[program] = prepared
        return prepared

    def retract(self, engine: Engine) -> None:
        """Takes back the state that was made for a step which did not happen."""
        for param in self.created:
            engine.state.pop(param, None)
            engine.note_change()
        self.created = []


def check_weight(name: str, param: torch.Tensor) -> None:
    weight = shards.local(param)
    if weight.dtype not in (*floats.DTYPES, torch.complex64, torch.complex128):
        raise ValueError(f"{name} has dtype {weight.dtype}, which cannot be trained")
    if weight.layout is not torch.strided or weight.is_nested:
        raise ValueError(f"{name} has layout {weight.layout}; only dense parameters can be trained")
    if weight.is_neg() or weight.is_conj():
        raise ValueError(f"{name} is a lazily negated or conjugated view: call resolve_neg() or resolve_conj() on it")
    if weight.is_inference():
        raise ValueError(f"{name} was made in inference mode, so it cannot be trained: clone it")
    overlap.check_storage(name, weight)
