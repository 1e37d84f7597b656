"""Keeps a plan in line with the tensors: it checks them at each step, and extends the plan or records it anew.

A tensor joins the plan with its first gradient. At a step where it has none it stays there, and kernels leave it out.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from fusedstep.backends import choice
from fusedstep.compiler import passes, rule
from fusedstep.compiler.programs import GRADIENT
from fusedstep.engine.gradients import Gradients
from fusedstep.engine.guards import scan, steady
from fusedstep.engine.guards.checked import CheckedTensor
from fusedstep.engine.guards.checker import Checker, with_own_count
from fusedstep.engine.guards.steady import Guards, Selection
from fusedstep.engine.params import Groups
from fusedstep.engine.plan import Plan
from fusedstep.engine.record import Mode, Recorder
from fusedstep.engine.result import StepContext
from fusedstep.options import GroupOptions, Settings
from fusedstep.parallel import shards
from fusedstep.state.convert import Entry
from fusedstep.state.store import Store
from fusedstep.util import devices


class Planner:
    """It serves one list of parameters, with one set of static options. Call `extend` before anything else."""

    recorder: Recorder
    context: StepContext  # for the result of the step that was last checked
    _guards: Guards
    # What the input columns hold.
    _chosen: Selection | None
    _options: list[GroupOptions] | None
    _rates: list[float] | None

    def __init__(self, store: Store, groups: Groups, settings: Settings, mode: Mode, previous: Planner | None) -> None:
        self._store = store
        self._groups = groups
        self._param_list = groups.param_list
        self._statics = groups.statics
        self._replicas = groups.replicas
        self._settings = settings
        self._mode = mode
        self._threads = torch.get_num_threads()
        self._group_of = np.array(self._param_list.groups or [0])
        self._checker: Checker | None = None
        self._is_recorded = False
        self.checked: dict[int, CheckedTensor] = {}
        self.device: torch.device | None = None  # where the step is decided
        self.is_on_gpu = False  # any of its tensors
        if previous is not None:
            self._take_over(previous)
        if not self.checked:
            for name, param in zip(self._param_list.names, self._param_list.params, strict=True):
                shards.check_supported(name, param)

    def _take_over(self, previous: Planner) -> None:
        """The tensors that were checked for the same parameters and options need no second check."""
        if previous._param_list is not self._param_list or previous._settings is not self._settings:
            return
        if previous._mode.updates == self._mode.updates:
            is_same = [new == old for new, old in zip(self._statics, previous._statics, strict=False)]
            groups = self._param_list.groups
            self.checked = {index: tensor for index, tensor in previous.checked.items() if is_same[groups[index]]}
            self.device = previous.device

    @property
    def plan(self) -> Plan | None:
        return self.recorder.plan if self._is_recorded else None

    def serves(self, settings: Settings, mode: Mode) -> bool:
        groups = self._groups
        return (
            groups.param_list is self._param_list
            and groups.statics is self._statics
            and groups.replicas is self._replicas
            and settings is self._settings
            and mode == self._mode
            and torch.get_num_threads() == self._threads
        )

    # At each step

    def check(self, state: Mapping[Any, Any], gradients: Gradients, rates: list[float]) -> bool:
        """Checks this step's tensors, and writes its input columns. False if the plan must be extended first."""
        if not self._is_recorded:
            return False
        guards, recorder = self._guards, self.recorder
        if guards.may_be_stale and self._has_stale_tensors(state):
            return False
        if recorder.shares_matrices and not recorder.follows_trainable(gradients.present):
            return False
        written = guards.check(state, gradients)
        if written is None:
            return False
        if guards.chosen is not self._chosen:
            self._write_selection(guards.chosen)
        if self._groups.options is not self._options:
            self._write_options(self._groups.options)
        self.write_rates(rates)
        recorder.tensors.hold(state, gradients, written)
        return True

    def check_natively(
        self, state: Mapping[Any, Any], gradients: Gradients
    ) -> tuple[list[torch.Tensor], scan.Locator] | None:
        """If the last step's tensors are ordinary and unchanged: those that it wrote, and what finds the gradients."""
        chosen = self._chosen
        if chosen is None or not self._param_list.is_plain or self._groups.is_volatile:
            return None
        if not chosen.locator.locate(gradients.tensors):
            return None
        written = self._guards.check(state, gradients)
        return None if written is None or self._guards.chosen is not chosen else (written, chosen.locator)

    def write_rates(self, rates: list[float]) -> None:
        if rates != self._rates:
            self._rates = None  # in case a signal handler raises before the column is whole
            self._write_by_group("lr", rates)
            self._rates = rates

    def _has_stale_tensors(self, state: Mapping[Any, Any]) -> bool:
        self._guards.may_be_stale = False
        self._is_recorded = all(tensor.holds(state.get(tensor.param)) for tensor in self.checked.values())
        return not self._is_recorded

    def _write_selection(self, chosen: Selection | None) -> None:
        assert chosen is not None
        column = self.recorder.buffers.inputs.columns["present"]
        column.fill(0)
        column[chosen.indices] = 1
        backends = self.recorder.backends_of(chosen.indices)
        self.context = StepContext.of(self._store, self._settings, self._groups, backends, self.recorder.reported)
        self._chosen = chosen

    def _write_options(self, options: list[GroupOptions]) -> None:
        for refusal in filter(None, (each.refusal for each in options)):
            raise RuntimeError(refusal)
        values = [rule.inputs(each.rule) | {"tensor_limit": each.tensor_limit or math.inf} for each in options]
        for name in set().union(*values):
            self._write_by_group(name, [each.get(name, 0) for each in values])
        if any(type(each.rule).for_shape is not rule.Rule.for_shape for each in options):
            self._write_by_shape(options)
        self._options = options
        self.context = self.context._replace(options=options)

    def _write_by_shape(self, options: list[GroupOptions]) -> None:
        """A rule may have other run-time values for a tensor of some shape."""
        columns, kinds = self.recorder.buffers.inputs.columns, defaultdict(list)
        for index, tensor in self.checked.items():
            kinds[self._param_list.groups[index], tensor.param.shape].append(index)
        for (group, _), indices in kinds.items():
            first = self.checked[indices[0]]
            for name, value in rule.inputs(options[group].for_param(first.name, first.param).rule).items():
                columns[name][indices] = value

    def _write_by_group(self, name: str, values: list[float]) -> None:
        column = self.recorder.buffers.inputs.columns[name]
        if len(values) == 1:
            column.fill(values[0])
        else:
            np.array(values or [0.0]).take(self._group_of, out=column)

    # When the check fails

    def extend(self, state: MutableMapping[Any, Any], gradients: Gradients) -> dict[int, torch.Tensor]:
        """Brings every tensor that has a gradient into the plan. Returns the parameters whose state is new, by index.

        It checks and compiles everything first, and only then puts the new state into the optimizer.
        """
        gradients.normalise()
        found = gradients.by_index()
        # Where tensors are new, that is taken for the reason. The next check finds out if there is another.
        can_extend = self._is_recorded and not found.keys() <= self.checked.keys()
        self._is_recorded = False  # so an error from here on leaves no half of a plan
        if not can_extend:
            self.checked = {i: tensor for i, tensor in self.checked.items() if self._holds(i, state, gradients)}
        can_extend &= self._choose_device([index for index in found if index not in self.checked], can_extend)
        new, staged = self._check_new(state, gradients)
        if not can_extend:  # before any state is converted; the guards would find it only afterwards
            entries = {index: staged.get(index) or state.get(self._param_list.params[index], {}) for index in found}
            steady.check_disjoint([new.get(index) or self.checked[index] for index in found], entries)

        joining = list(new.values())
        can_extend = can_extend and self.recorder.follows_trainable(gradients.present)
        if not (can_extend and all(map(self.recorder.expects, joining))):
            joining = [tensor for _, tensor in sorted((self.checked | new).items())]
            if self._replicas or not self._param_list.is_plain:  # so that a frozen matrix has no owner
                joining = [tensor for tensor in joining if tensor.param.requires_grad or tensor.index in found]
            self.checked = {}
            self._start_afresh(joining)
        self.checked.update((tensor.index, tensor) for tensor in joining)
        self.recorder.add(joining)
        self._guards.add(joining)
        if any(type(each.rule).for_shape is not rule.Rule.for_shape for each in self._statics):
            self._options = None  # the new tensors have yet to get theirs
        self.is_on_gpu = any(device.type == "cuda" for device in self.recorder.devices)

        created = {}
        for index, entry in staged.items():
            live = state.setdefault(new[index].param, {})
            if not live:
                created[index] = new[index].param
            live.clear()
            live.update(entry)
        self._is_recorded = True
        return created

    def _holds(self, index: int, state: Mapping[Any, Any], gradients: Gradients) -> bool:
        tensor = self.checked[index]
        if gradients.present[index] and not tensor.expects(gradients):
            return False
        return tensor.holds(state.get(tensor.param))

    def _choose_device(self, new: list[int], can_extend: bool) -> bool:
        """Returns whether the step is decided where it was. If not, the counts must move, so all is checked anew."""
        params = self._param_list.params
        used = {shards.local(params[index]).device for index in new}
        used |= self.recorder.devices if can_extend else {tensor.device for tensor in self.checked.values()}
        if can_extend and used and used == self.recorder.devices:
            return True
        choice.require(self._settings.backend, used)
        device = devices.for_verdict(used or {shards.local(param).device for param in params})
        is_same, self.device = device == self.device, device
        if not is_same:
            self.checked = {}
        if not is_same or self._checker is None:
            self._checker = Checker(self._settings, device)
        return is_same

    def _check_new(
        self, state: Mapping[Any, Any], gradients: Gradients
    ) -> tuple[dict[int, CheckedTensor], dict[int, Entry]]:
        """The tensors that have a gradient and are not in the plan, and their state as it must be."""
        assert self._checker is not None
        param_list, found = self._param_list, gradients.by_index()
        counts = {
            self.checked[index].operand.addresses.get(passes.COUNT) for index in found.keys() & self.checked.keys()
        }
        new, staged = {}, {}
        for index in found:
            if index in self.checked:
                continue
            param = param_list.params[index]
            facts = index, param_list.names[index], param, gradients
            if self._mode.updates:
                options = self._groups.options[param_list.groups[index]]
                source = with_own_count(state.get(param, {}), counts)
                new[index], staged[index] = self._checker.check(*facts, source, options)
            else:
                new[index] = CheckedTensor(*facts)
        return new, staged

    def _start_afresh(self, tensors: list[CheckedTensor]) -> None:
        assert self.device is not None
        self.recorder = Recorder(self._groups, self._settings, self._mode, self.device, self.checked, tensors)
        addresses = self.recorder.buffers.inputs.columns[GRADIENT].view(np.int64)
        self._guards = Guards(len(self._param_list.params), self._param_list.is_plain, addresses)
        self._chosen = None
        self._options = None
        self._rates = None
