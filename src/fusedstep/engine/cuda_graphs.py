"""Steps that are captured in CUDA graphs.

A graph's replay runs no Python. So the step's inputs are frozen in a pinned block that the graph uploads, the progress
is carried on the device, and the graph ends by writing a log to that block, which the host reads when somebody looks.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
import torch

from fusedstep.compat import internals
from fusedstep.engine.decide import CARRIED
from fusedstep.engine.guards.scan import fingerprint
from fusedstep.engine.params import Groups
from fusedstep.engine.plan import SINGLES, Plan
from fusedstep.engine.result import Report, Verdict
from fusedstep.options import Settings
from fusedstep.parallel import shards
from fusedstep.state.store import Store
from fusedstep.util import devices

State = Mapping[Any, Any]

WARM_UP = "its state and its kernels must exist first: apply one ordinary step with these tensors and options"
_SPARE_BLOCKS = 16  # pinned memory cannot be allocated during a capture


def refuse(what: str, why: str) -> NoReturn:
    raise RuntimeError(f"{what} cannot be captured in a CUDA graph: {why}")


def refuse_stepper() -> None:
    if devices.is_capturing():
        refuse("a Stepper", "the host keeps its window and its loss scale; capture the optimizer's own step()")


def without_tensor_rates(param_groups: Sequence[dict[str, Any]], settings: Settings) -> list[dict[str, Any]]:
    """Groups that can be read with no wait. It refuses the options that need the host at each step."""
    if settings.schedule is not None:
        refuse("schedule=", "it is Python; give lr as a CUDA tensor, and set that between replays")
    for name in ("spike_guard", "ema_warmup", "ema_buffers", "norm_group"):
        if getattr(settings, name):
            refuse(f"{name}=", "it needs the host at every step")
    for group in param_groups:
        if not group.get("capturable"):
            refuse("a step with capturable=False", "pass capturable=True to the optimizer")
        for key, value in group.items():
            parts = value if isinstance(value, tuple | list) and key != "params" else [value]
            tensors = [part for part in parts if isinstance(part, torch.Tensor)]
            if key == "lr" and not all(rate.is_cuda for rate in tensors):
                refuse("a rate in a CPU tensor", "a replay would not see it change; put it on the GPU")
            if tensors and key != "lr" and not str(key).endswith("_lr"):  # those are a scheduler's notes
                refuse(f"a tensor as {key}", "only lr may change between replays")
    return [group | {"lr": 0.0} if isinstance(group.get("lr"), torch.Tensor) else group for group in param_groups]


def check_tensors(plan: Plan) -> None:
    for slot in plan.slots.values():
        what = f"the step of {slot.name}"
        if slot.device.type != "cuda" or (slot.device != plan.device and plan.device.type == "cuda"):
            refuse(what, f"it is on {slot.device}, and all parameters must be on one GPU")
        if shards.is_distributed(slot.param):
            refuse(what, "it is a DTensor, whose norm needs a collective")
        if slot.is_sparse or (slot.layout and any(each.rows for each in slot.rounds)):
            refuse(what, "it is updated row by row, for a sparse gradient or is_embedding=True")
        if "torch" in plan.backends_by_place[slot.index]:
            refuse(what, "it runs on the torch back end, and only Triton's kernels can be captured")


def _logged(plan: Plan) -> list[torch.Tensor]:
    return [buffer.tensor for buffer in (plan.inputs, plan.verdict, plan.stats) if buffer is not None]


class _Capture:
    """It keeps alive all that its graph writes. Make it when the plan has admitted the step."""

    def __init__(self, plan: Plan, groups: Groups, settings: Settings, state: State, block: torch.Tensor) -> None:
        self._plan, self._groups, self._settings, self._backends = plan, copy.copy(groups), settings, plan.backends
        self._slots = [slot for slot in plan.slots.values() if plan.inputs.columns["present"][slot.index]]
        self._entries = {slot.param: dict(state[slot.param]) for slot in self._slots}
        self._held = [tensor.detach() for tensor in self._written(state)]
        self._inputs, self.log = block.tensor_split([len(plan.inputs.tensor)])
        self.is_scaled = False

    @property
    def serial(self) -> float:
        """The number of its last replay, among those of all the optimizer's graphs."""
        return float(self.log.numpy()[0])

    def _written(self, state: State) -> list[torch.Tensor]:
        return [tensor for slot in self._slots for tensor in slot.watched(state.get(slot.param, {}))]

    def is_stale(self, state: State) -> bool:
        """Whether the optimizer now has other weights or state than those that the graph writes."""
        try:
            return fingerprint(self._written(state)) != fingerprint(self._held)
        except (KeyError, TypeError, AttributeError, RuntimeError):  # something that is no dense tensor is there
            return True

    def disarm(self) -> None:
        """From now on its replays find no gradients, and write nothing."""
        self._plan.inputs.columns_in(self._inputs.numpy())["present"].fill(0)
        self._slots, self._entries, self._held = [], {}, []

    def restore_state(self, store: Store) -> None:
        """The warm-up may turn out to have been skipped, which takes back the state that it made."""
        for param, entry in self._entries.items():
            if not store.state.get(param):
                store.put(param, entry)

    def book(self, store: Store) -> Report:
        """Books its last replay, on top of the progress which that replay began with."""
        ends = np.cumsum(list(map(len, _logged(self._plan))))
        inputs, numbers, *stats = np.split(self.log.numpy()[1:].copy(), ends[:-1])
        record: Any = store.progress
        step, skips, last_norm = (float(inputs[SINGLES.index(name)]) for name in CARRIED)
        record.update(step=int(step), skips=int(skips), last_norm=last_norm)
        used = dict(
            zip(self._groups.param_list.groups, self._plan.inputs.columns_in(inputs)["lr"].tolist(), strict=False)
        )
        rates = [used.get(g, rate) for g, rate in enumerate(self._groups.rates)]
        report = Report(store, record, self._settings, self._groups, rates, np.inf, None, self.is_scaled)
        verdict = Verdict(numbers.tobytes(), self._backends)
        verdict.stats = stats[0].tobytes() if stats else None
        report.add(verdict, {}, had_gradients=True)
        report.book()
        return report


class Graphs:
    """Those of one optimizer. Nothing tells it that a graph is gone, so it keeps every capture."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with devices.outside_autograd():
            self._carried = torch.zeros(len(CARRIED), dtype=torch.float64, device=device)
            self._serial = torch.zeros(1, dtype=torch.float64, device=device)
        self._plan: Plan | None = None
        self._spare: list[torch.Tensor] = []
        self._captures: list[_Capture] = []
        self._unseen: list[_Capture] = []  # made since the host last looked
        self._booked = 0.0  # the serial number of the last replay that the host knows
        self._news: Report | None = None

    def follow(self, plan: Plan) -> None:
        """After an ordinary step of this plan, which can then be captured."""
        self._carried.copy_(devices.move(plan.progress.tensor, self.device))
        self._plan, self._news = plan, None
        size = len(plan.inputs.tensor) + len(self._serial) + sum(map(len, _logged(plan)))
        if len(self._spare) < _SPARE_BLOCKS or len(self._spare[0]) != size:
            with devices.outside_autograd():
                blocks = torch.zeros(_SPARE_BLOCKS, size, dtype=torch.float64, device=devices.CPU)
                self._spare = list(devices.pinned(blocks))

    def follows(self, plan: Plan | None) -> bool:
        return plan is not None and plan is self._plan and plan.device == self.device

    def capture(
        self,
        prepare: Callable[[], None],
        rates: Sequence[object],
        groups: Groups,
        settings: Settings,
        store: Store,
        is_scaled: bool,
    ) -> None:
        """`prepare` has the last plan admit the step, and sends its inputs. `rates` are those of the groups."""
        plan = self._plan
        assert plan is not None
        if not self._spare:
            refuse("this step", f"after {_SPARE_BLOCKS} captures in a row, an ordinary step must come first")
        block, field = self._spare.pop(), plan.board.field
        try:
            with plan.inputs.staged_in(block[: len(plan.inputs.tensor)]):
                prepare()
            capture = _Capture(plan, groups, settings, store.state, block)
            capture.is_scaled = is_scaled
            internals.copy_all(list(map(field, CARRIED)), self._carried.split(1))
            _write_rates(field("lr"), [rates[g] for g in groups.param_list.groups])
            for launch in (*plan.judging[0], *plan.updating):
                launch()
            self._carried.copy_(plan.progress.tensor)
            capture.log.copy_(torch.cat([self._serial.add_(1), *_logged(plan)]), non_blocking=True)
        finally:
            plan.tensors.release()
        self._captures.append(capture)
        self._unseen.append(capture)
        store.watch(self._settle)

    def _settle(self, store: Store) -> None:
        torch.cuda.synchronize(self.device)  # a replay may be on any stream
        while self._unseen:
            self._unseen.pop().restore_state(store)
        last = max(self._captures, key=attrgetter("serial"))
        if last.serial > self._booked:
            self._booked, self._news = last.serial, last.book(store)

    def take_report(self, store: Store) -> Report | None:
        """Of the last replay, if that came after the last report."""
        if self._captures:
            store.settle()
        news, self._news = self._news, None
        return news

    def disarm_stale(self, store: Store) -> bool:
        """Whether there were any."""
        stale = [capture for capture in self._captures if capture.is_stale(store.state)]
        for capture in stale:
            capture.disarm()
        return bool(stale)


def _write_rates(column: torch.Tensor, rates: list[object]) -> None:
    """One copy for each run of tensors that share a tensor as their rate."""
    for _, run in groupby(range(len(rates)), lambda index: id(rates[index])):
        indices = list(run)
        if isinstance(rate := rates[indices[0]], torch.Tensor):
            column[indices[0] : indices[-1] + 1].copy_(rate.detach().reshape(()))
