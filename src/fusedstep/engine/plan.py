"""A plan: checked tensors, buffers, and the recorded launches of a step.

Checking and recording are slow, so a plan is kept for as long as its guards hold. A tensor that has no gradient at one
step stays in the plan, and its launches leave it out. A new plan takes over all slots that still hold.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedstep.backends import choice
from fusedstep.backends.base import Launch
from fusedstep.compiler import passes, rule
from fusedstep.compiler.programs import GRADIENT
from fusedstep.engine import buckets, decide, matrices, result
from fusedstep.engine.buffers import Board
from fusedstep.engine.gradients import Gradients
from fusedstep.engine.guards.checked import Slot
from fusedstep.engine.guards.steady import Guards, Selection
from fusedstep.engine.params import Groups
from fusedstep.engine.record import Batch, Recorder
from fusedstep.engine.shared import SharedMoments
from fusedstep.options import GroupOptions, Settings
from fusedstep.parallel import ranks, shards
from fusedstep.state.convert import Entry
from fusedstep.util import devices, overlap

SINGLES = (
    *("loss_scale", "divisor", "overflowed", "has_weight", "joint_limit"),
    *decide.CARRIED,
    *("seed_high", "seed_low", "spike_threshold", "may_be_template", "limit", "decay"),
)
"""What the host tells each step."""

_SHAPE = ("size", "rows", "columns")


class Mode(NamedTuple):
    """What a Stepper asks of a step. `decide.Policy` explains the first three."""

    over_optimizers: bool = False
    clips_jointly: bool = False
    by_tensor: bool = False
    updates: bool = True  # if not, the plan only measures and decides, for an optimizer that is not ours


class Plan:
    def __init__(
        self,
        groups: Groups,
        settings: Settings,
        mode: Mode,
        state: MutableMapping[Any, Any],
        gradients: Gradients,
        previous: Plan | None,
    ) -> None:
        """Checks and compiles everything first, and only then puts new state into the optimizer."""
        self._param_list, self._statics, self._settings, self._mode = groups.param_list, groups.statics, settings, mode
        self._threads, self._replicas = torch.get_num_threads(), groups.replicas
        self._guards: Guards | None = None
        self._chosen: Selection | None = None  # as the input column has it
        self._options: list[GroupOptions] | None = None  # those that the input columns have
        self._group_of = np.array(self._param_list.groups or [0])
        self.backends: frozenset[str] = frozenset()  # of the tensors with gradients

        staged = self._make_slots(groups, state, gradients, previous)
        # These need no check of their own when the first guards are made.
        self._vouched_for = {self.slots[index] for index in gradients.indices}
        if previous is not None and previous._guards is not None:
            self._vouched_for |= previous._guards.vouched_for(state)
        self._check_overlaps(gradients, lambda slot: staged.get(slot.index) or state.get(slot.param, {}))
        self._make_board(groups)
        self._record(groups)
        self.is_capturable = self.device.type == "cuda" and all(static.capturable for static in self._statics)
        offloaded = (slot for slot in self.slots.values() if self._statics[self._param_list.groups[slot.index]].offload)
        self.offloading = {slot.device for slot in offloaded if slot.device.type == "cuda"}
        self.created = [self.slots[index] for index in staged if not state.get(self.slots[index].param)]
        for index, entry in staged.items():
            live = state.setdefault(self.slots[index].param, {})
            live.clear()
            live.update(entry)

    # Checking

    def _make_slots(
        self, groups: Groups, state: Mapping[Any, Any], gradients: Gradients, previous: Plan | None
    ) -> dict[int, Entry]:
        """Returns the state of the new slots, as it must be."""
        param_list, found = self._param_list, gradients.by_index()
        kept = previous.lend(groups, self._settings, self._mode) if previous else {}
        if not kept:
            for name, param in zip(param_list.names, param_list.params, strict=True):
                shards.check_supported(name, param)
        kept = {
            index: slot
            for index, slot in kept.items()
            if index not in found or slot.holds(state.get(slot.param), found[index], index in gradients.rows)
        }
        used = {slot.device for slot in kept.values()} | {
            shards.local(param_list.params[i]).device for i in found.keys() - kept
        }
        choice.require(self._settings.backend, used)
        self.device = devices.for_verdict(used or {shards.local(param).device for param in param_list.params})
        self.slots: dict[int, Slot] = kept if previous and previous.device == self.device else {}

        staged = {}
        taken = {slot.operand.addresses.get(passes.COUNT) for index, slot in self.slots.items() if index in found}
        for index in sorted(found.keys() - self.slots.keys()):
            param, options = param_list.params[index], groups.options[param_list.groups[index]]
            slot = self.slots[index] = Slot(
                index, param_list.names[index], param, found[index], index in gradients.rows
            )
            if self._mode.updates:
                source = _with_own_count(state.get(param, {}), taken)
                staged[index] = slot.adopt(source, found[index], options, self._settings, self.device)
        self.slots = dict(sorted(self.slots.items()))
        return staged

    def lend(self, groups: Groups, settings: Settings, mode: Mode) -> dict[int, Slot]:
        """The slots that were made for the same parameters and options."""
        if (
            groups.param_list is not self._param_list
            or settings is not self._settings
            or mode.updates != self._mode.updates
        ):
            return {}
        same = [new == old for new, old in zip(groups.statics, self._statics, strict=False)]
        return {index: slot for index, slot in self.slots.items() if same[self._param_list.groups[index]]}

    def _check_overlaps(self, gradients: Gradients, entry_of: Any) -> None:
        slots = [self.slots[index] for index in gradients.indices]
        if overlap.Ranges([span for slot in slots for span in slot.spans]).may_overlap_each_other():
            overlap.check_disjoint(named for slot in slots for named in slot.labelled(entry_of(slot)))

    def admit(
        self, groups: Groups, settings: Settings, mode: Mode, state: Mapping[Any, Any], gradients: Gradients
    ) -> bool:
        """Checks this step's tensors, and writes its input columns. False if the plan no longer holds."""
        if (
            groups.param_list is not self._param_list
            or groups.statics is not self._statics
            or settings is not self._settings
        ):
            return False
        if mode != self._mode or torch.get_num_threads() != self._threads or groups.replicas is not self._replicas:
            return False
        written = None if self._guards is None else self._guards.check(state, gradients)
        if written is None:
            guards = self._new_guards(state, gradients)
            if guards is None or (written := guards.check(state, gradients)) is None:
                return False
        assert self._guards is not None
        if self._guards.chosen is not self._chosen:
            self._chosen = self._guards.chosen
            self.inputs.columns["present"][: len(gradients.present)] = gradients.present
            self.backends = frozenset().union(*map(self.backends_by_place.__getitem__, gradients.indices))
        if groups.options is not self._options:
            self._write_options(groups.options)
        self.tensors.hold(state, gradients, written)
        return True

    def _new_guards(self, state: Mapping[Any, Any], gradients: Gradients) -> Guards | None:
        gradients.normalise()
        found, slots = gradients.by_index(), []
        if not found.keys() <= self.slots.keys():
            return None
        vouched_for, self._vouched_for = self._vouched_for, set()
        for index, slot in self.slots.items():
            if slot in vouched_for or slot.holds(state.get(slot.param), found.get(index), index in gradients.rows):
                slots.append(slot)
            elif index in found:
                return None
        if overlap.Ranges([span for slot in slots for span in slot.spans]).may_overlap_each_other():
            self._check_overlaps(gradients, lambda slot: state.get(slot.param, {}))
            slots = [slot for slot in slots if slot.index in found]  # only these are known to be disjoint
        self._guards = Guards(slots, state, self._param_list.is_plain, self._addresses)
        return self._guards

    # The buffers

    def _make_board(self, groups: Groups) -> None:
        self.board = Board(len(self._param_list.params), self.device)
        own = dict.fromkeys(name for options in groups.statics for name in rule.inputs(options.rule))
        self.inputs = self.board.buffer(SINGLES, [GRADIENT, "present", "lr", "tensor_limit", *own])
        self.verdict = self.board.buffer(result.Head._fields, result.COLUMNS)
        self.progress = self.board.buffer([f"next.{name}" for name in decide.CARRIED], ())
        self.stats = self.board.buffer((), result.STATS) if self._settings.stats else None
        self._addresses = self.inputs.columns[GRADIENT].view(np.int64)

        fixed, indices = self.board.buffer((), ["param_index", "first_element", "ceiling", *_SHAPE]), list(self.slots)
        fixed.columns["ceiling"][:] = math.inf
        fixed.columns["param_index"][indices] = indices
        fixed.columns["first_element"][indices] = [slot.first_element for slot in self.slots.values()]
        fixed.columns["ceiling"][indices] = [slot.ceiling for slot in self.slots.values()]
        for index, slot in self.slots.items():
            for name, number in zip(_SHAPE, (slot.size, *slot.matrices[1:]), strict=True):
                fixed.columns[name][index] = max(number, 1)
        fixed.send()

    def _write_options(self, options: list[GroupOptions]) -> None:
        for refusal in filter(None, (each.refusal for each in options)):
            raise RuntimeError(refusal)
        values = [rule.inputs(each.rule) | {"tensor_limit": each.tensor_limit or math.inf} for each in options]
        for name in set().union(*values):
            self.write_by_group(name, [each.get(name, 0) for each in values])
        self._options = options

    def write_by_group(self, name: str, values: list[float]) -> None:
        column = self.inputs.columns[name]
        column.fill(values[0]) if len(values) == 1 else np.array(values or [0.0]).take(self._group_of, out=column)

    # Recording

    def _record(self, groups: Groups) -> None:
        """`judging` has a list of launches before each exchange with other optimizers, and one after the last."""
        settings, mode = self._settings, self._mode
        mesh = ranks.Mesh([] if self._param_list.is_plain else self._param_list.params, self.device)
        recorder = Recorder(self.board, mesh, settings, self._param_list.params)
        p, slots = settings.clipping.order, list(self.slots.values())

        is_quick = all(slot.gradient.dtype is not torch.float64 for slot in slots)  # which deserve an exact factor

        def measure(slot: Slot) -> Any:
            return passes.measure(slot.gradient.dtype, devices.sum_type(slot.device, slot.gradient.dtype), p, is_quick)

        self.judging: list[list[Launch]] = [recorder.passes(Batch.sort(slots, measure))]
        self.exchanges: list[decide.Exchange] = []
        over_ranks = settings.norm_group is not None
        policy = decide.Policy(
            type(settings.clipping), p, bool(mesh), over_ranks, mode.over_optimizers, mode.clips_jointly, mode.by_tensor
        )
        for stage in decide.decide(policy):
            if not isinstance(stage, decide.Exchange):
                self.judging[-1].append(recorder.for_all(stage))
            elif stage.among != "optimizers":
                self.judging[-1].append(recorder.exchange(stage))
            else:
                self.exchanges.append(stage)
                self.judging.append([])

        self.updating: list[Launch] = []
        if mode.updates:
            self._record_update(recorder, groups)
        if mode.updates and settings.stats:
            self.updating += recorder.passes(Batch.sort(slots, _weigh))
            self.updating += (
                [recorder.exchange(decide.Exchange("mesh", dict.fromkeys(result.STATS, 1)))] if mesh else []
            )
        self.backends_by_place, self.tensors = recorder.backends, recorder.tensors

    def _record_update(self, recorder: Recorder, groups: Groups) -> None:
        param_list, slots, rules = self._param_list, self.slots.values(), set()
        for g, shape in {
            (g, tuple(param.shape)) for g, param in zip(param_list.groups, param_list.params, strict=True)
        }:
            with contextlib.suppress(ValueError):  # the slot refuses it, if it ever has a gradient
                rules.add(self._statics[g].rule.for_shape(shape))
        if self._mode.by_tensor and any(passes.needs(each).all_tensors for each in rules):
            raise ValueError(
                "in_backward=True does not work with a rule that sums over all tensors, such as Prodigy, or Lamb "
                "with a max_grad_norm: that sum is known only after backward"
            )
        clamps = self._settings.clipping.clamps
        outlines = [passes.outline(each, clamps) for each in rules if not passes.needs(each).matrices]
        plain = (slot for slot in slots if not slot.has_scratch)
        self.updating += recorder.passes(Batch.sort(plain, lambda slot: slot.rounds), outlines)
        offloads = any(static.offload for static in self._statics)
        for bucket in buckets.sort((slot for slot in slots if slot.has_scratch), self._replicas, offloads):
            self.updating += recorder.bucket(bucket)
        self.updating += recorder.write_back(slots)
        if workspace := {device: size for device, size in recorder.workspace.items() if device.type != "cpu"}:
            self.judging[-1].append(partial(matrices.reserve, workspace))
        if shared := SharedMoments(rules, groups, self.board.field):
            self.updating = [shared.send, *self.updating, shared.fetch]


def _weigh(slot: Slot) -> Any:
    assert slot.recipe is not None
    return passes.weigh(slot.recipe.weights, slot.recipe.sums, slot.is_sparse)


def _with_own_count(entry: Any, taken: set[int | None]) -> Any:
    """Parameters that were given one count between them each get their own, as each advances it."""
    count = entry.get(passes.COUNT) if isinstance(entry, Mapping) else None
    if type(count) is not torch.Tensor or count.layout is not torch.strided:
        return entry
    if count.data_ptr() in taken:
        return {**entry, passes.COUNT: count.clone()}
    taken.add(count.data_ptr())
    return entry
