"""A plan: the checked tensors of a step, sorted into batches that share a launch.

Checking and sorting are slow, so a plan is kept. It holds no tensor's memory, only a fingerprint of every address,
shape, stride and dtype that its launches rely on, and it is used again only while that fingerprint holds.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import torch

from fusedstep import backends, clip, devices, programs
from fusedstep.backends.base import Backend, Launch, Operand
from fusedstep.engine import entries, overlap, ranks, shards
from fusedstep.engine.core import Survey
from fusedstep.engine.gradients import Gradients, shape_error
from fusedstep.engine.layout import COUNT, ROW_COUNTS, Layout
from fusedstep.engine.roster import Roster
from fusedstep.formats import floats
from fusedstep.formats.weights import WEIGHT
from fusedstep.tracing.program import Program

_T = torch.Tensor
_LOOK = (attrgetter("dtype"), attrgetter("shape"), _T.stride)
_WRITTEN = (_T.data_ptr, *_LOOK)
_READ = (*_LOOK, attrgetter("device"), _T.is_neg)


def _fingerprint(tensors: Sequence[torch.Tensor], probes: Sequence[Any]) -> list[list[Any]]:
    return [list(map(probe, tensors)) for probe in probes]


@dataclass(frozen=True)
class _Slot:
    layout: Layout
    gradient: tuple[Any, ...]  # its fingerprint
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

    def finish(self, roster: Roster, verdict_device: torch.device) -> None:
        self.index = np.array(self.members)
        self.device_index = devices.upload(self.index, verdict_device)
        self.groups, self.group_of = np.unique([roster.groups[i] for i in self.members], return_inverse=True)
        self.places = np.array([roster.places[i] for i in self.members])
        self.first_elements = np.array([shards.first_element(roster.params[i]) for i in self.members])

    def pick(self, items: list[Any]) -> list[Any]:
        return items if len(self.members) == len(items) else [items[i] for i in self.members]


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
        self.device = devices.for_verdict(used or {shards.local(param).device for param in roster.params})

        self._slots: dict[int, _Slot] = {}
        staged = {i: self._bind(survey, i, gradients, earlier.get(i)) for i in self._members}
        operands = {i: self._slots[i].layout.operand(roster.params[i], staged[i]) for i in self._members}
        written = [
            (roster.names[i] if key == WEIGHT else f"{key!r} of {roster.names[i]}", array)
            for i, operand in operands.items()
            for key, array in operand.arrays.items()
        ]
        overlap.check_disjoint(written)
        self._ranges = overlap.Ranges(array for _, array in written)
        self.batches = self._sort(survey, operands, gradients)
        self.mesh = ranks.Mesh(roster.params, self.device)
        self._publish(survey, staged)

    def _bind(self, survey: Survey, i: int, gradients: Gradients, earlier: _Slot | None) -> entries.Entry:
        name, param, options = self.roster.names[i], self.roster.params[i], survey.options[self.roster.groups[i]]
        source, weight, gradient = survey.state.get(param, {}), shards.real(param), gradients.tensors[i]
        sparse = i in gradients.rows
        if sparse and not options.rule.sparse:
            raise ValueError(f"the gradient of {name} is sparse, which this optimizer does not take")
        if gradient is None:
            assert earlier is not None
            look = (earlier.gradient[0], *(probe(weight) for probe in _READ[1:]))
        else:
            if not sparse and gradient.shape != weight.shape:
                raise shape_error(name, gradient, weight)
            if gradient.device != weight.device:
                raise ValueError(f"{name} is on {weight.device}, but its gradient is on {gradient.device}")
            overlap.check_storage(f"the gradient of {name}", gradient)
            look = self._look(gradient, sparse)
        layout = Layout.of(param, options, self._settings.ema is not None, sparse or ROW_COUNTS in source)
        if layout.by_row and not shards.keeps_rows_whole(param):
            raise ValueError(f"{name} is updated row by row, so it can be sharded along dimension 0 only")
        self._slots[i] = _Slot(layout, look, 0 if sparse else overlap.extent(weight if gradient is None else gradient))
        return entries.Adopter(name, param, source).bind(options.rule, layout)

    @staticmethod
    def _look(gradient: torch.Tensor, sparse: bool) -> tuple[Any, ...]:
        dtype, shape, stride, device, negated = (probe(gradient) for probe in _READ)
        return (
            (dtype, ("sparse", shape[1:]), None, device, negated) if sparse else (dtype, shape, stride, device, negated)
        )

    def _sort(self, survey: Survey, operands: dict[int, Operand], gradients: Gradients) -> list[Batch]:
        batches: dict[object, Batch] = {}
        recipes: dict[object, tuple[programs.Recipe, Program]] = {}
        for i, operand in operands.items():
            slot, group, weight = self._slots[i], self.roster.groups[i], operand.arrays[WEIGHT]
            layout, options = slot.layout, survey.options[group]
            kind = (group, layout, slot.gradient[0], weight.device)
            if kind not in recipes:
                recipe = programs.Recipe(
                    rule=options.rule.static(),
                    weights=layout.weights,
                    moments=layout.moments,
                    gradient=slot.gradient[0],
                    maximize=options.maximize,
                    clamps=isinstance(self._settings.clip, clip.Value),
                    averages=layout.averages,
                    stats=devices.sum_type(weight.device) if self._settings.stats else None,
                    some_rows=layout.by_row and options.is_embedding,
                    gated=not devices.is_host(self.device),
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
            batch.finish(self.roster, self.device)
        return list(batches.values())

    def _publish(self, survey: Survey, staged: dict[int, entries.Entry]) -> None:
        """Each count, and each per-tensor moment, becomes a view of one vector that a step updates at once."""
        size = len(self.roster.params)
        self.counts = np.zeros(size, np.int64)
        self.carried: dict[str, torch.Tensor] = {}
        counts = torch.from_numpy(self.counts).unbind()
        self._holders: dict[str, list[int]] = defaultdict(list)
        self.created: list[torch.Tensor] = []  # parameters that had no state before this plan
        self._is_member = np.zeros(size, bool)
        self._is_member[self._members] = True
        ceilings = np.full(max(size, 1), np.inf)
        for k, (i, entry) in enumerate(staged.items()):
            param, rule = self.roster.params[i], survey.options[self.roster.groups[i]].rule
            self.counts[i], entry[COUNT] = int(entry[COUNT]), counts[i]
            for key in programs.per_tensor_keys(rule):
                if key not in self.carried:
                    self.carried[key] = torch.zeros(size, dtype=torch.float64, device=self.device)
                entry[key] = self.carried[key][i].copy_(devices.move(entry[key], self.device))
            rows = [ROW_COUNTS] if ROW_COUNTS in entry else []
            for key in [COUNT, *programs.per_tensor_keys(rule), *self._slots[i].layout.keys(), *rows]:
                self._holders[key].append(k)
            largest = torch.finfo(floats.arithmetic(param.dtype.to_real())).max
            ceilings[i] = 0.99 * largest**0.5 if rule.squares else largest
            if not survey.state.get(param):
                self.created.append(param)
            live = survey.state.setdefault(param, {})
            live.clear()
            live.update(entry)
        self.ceilings = devices.upload(ceilings, self.device)
        self._params = [self.roster.params[i] for i in self._members]
        self._looks = [self._slots[i].gradient for i in self._members]
        self._extents = np.zeros(size, np.int64)
        self._extents[self._members] = [self._slots[i].extent for i in self._members]
        self._known = self._observe(survey)[0]

    def _observe(self, survey: Survey) -> tuple[list[Any], list[torch.Tensor]]:
        """The fingerprint of all weights and state, and the arrays of the state."""
        held = list(map(survey.state.get, self._params))
        marks, arrays = [list(map(len, held))], []  # type: ignore[arg-type]
        for key, holders in self._holders.items():
            tensors = list(map(itemgetter(key), held if len(holders) == len(held) else [held[k] for k in holders]))
            if key == COUNT or key in self.carried:  # the plan owns this memory, so the address says it all
                marks += _fingerprint(tensors, [_T.data_ptr])
            else:
                arrays += tensors
        arrays = shards.all_local(arrays)
        weights = shards.all_local(self._params)
        return [*marks, *_fingerprint(arrays, _WRITTEN), *_fingerprint(weights, (*_WRITTEN, _T.is_neg))], arrays

    def still_holds(self, survey: Survey, roster: Roster, gradients: Gradients) -> list[torch.Tensor] | None:
        """The arrays of the state if nothing that the plan relies on has changed, else None."""
        if roster is not self.roster or survey.engine.settings is not self._settings or survey.statics != self._statics:
            return None
        if (gradients.present & ~self._is_member).any():
            return None
        try:
            known, arrays = self._observe(survey)
        except (KeyError, TypeError, AttributeError, RuntimeError):  # the state is no longer what was put there
            return None
        if known != self._known:
            return None
        if len(self._members) == len(roster.params) and gradients.present.all() and not gradients.rows:
            same = list(zip(*_fingerprint(gradients.tensors, _READ), strict=True)) == self._looks
        else:
            same = all(
                self._look(gradients.tensors[i], i in gradients.rows) == self._slots[i].gradient
                for i in np.flatnonzero(gradients.present).tolist()
            )
        return arrays if same else None

    def protect(self, survey: Survey, gradients: Gradients) -> bool:
        """Copies each gradient that lies in memory which the step writes. Returns whether there was one."""
        starts = np.array(backends.base.addresses(gradients.tensors), np.int64)
        extents = self._extents * gradients.present
        for i in np.flatnonzero((starts == 0) & (extents > 0)).tolist():
            overlap.check_storage(f"the gradient of {self.roster.names[i]}", gradients.tensors[i])
        copied = False
        for i in np.flatnonzero(self._ranges.may_overlap(starts, extents)).tolist():
            if any(overlap.share_memory(gradients.tensors[i], array) for array in self._written(survey)):
                gradients.tensors[i], copied = gradients.tensors[i].clone(), True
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
        operands = [self.operand(survey, i) for i in batch.members]
        if (rows := gradients.rows.get(batch.members[0])) is not None:
            operands = [dataclasses.replace(operands[0], rows=len(rows), row_index=rows)]
        if not program.stores:  # it reads the gradient alone, in any order
            operands = [Operand({}, 1, operand.rows * operand.columns) for operand in operands]
        backend = backends.confirm(self._settings.backend, batch.backend, program, batch.device)
        prepared = backend, backend.prepare(program, operands, batch.device)
        if backend.by_address and rows is None:
            batch.launches[program] = prepared
        return prepared

    def retract(self, survey: Survey) -> None:
        """Takes back the state that was made for a step which did not happen."""
        for param in self.created:
            survey.state.pop(param, None)
        self.created = []


def check_weight(name: str, param: torch.Tensor) -> None:
    weight = shards.local(param)
    if weight.dtype not in (*floats.DTYPES, torch.complex64, torch.complex128):
        raise ValueError(f"{name} has dtype {weight.dtype}, which cannot be trained")
    if weight.layout is not torch.strided or weight.is_nested:
        raise ValueError(f"{name} has layout {weight.layout}; only dense parameters can be trained")
    if weight.is_neg() or weight.is_conj():
        raise ValueError(f"{name} is a lazily negated or conjugated view: call resolve_neg() or resolve_conj() on it")
    overlap.check_storage(name, weight)
