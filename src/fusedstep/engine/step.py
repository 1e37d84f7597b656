"""A step in progress: it fills in the inputs, has the tensors checked, runs the plan, and takes its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeAlias

import torch

from fusedstep.compat import internals
from fusedstep.compiler.fields import Inputs
from fusedstep.compiler.formats import noise
from fusedstep.engine import scheduling
from fusedstep.engine.gradients import Gradients, Total
from fusedstep.engine.guards.scan import mark_written
from fusedstep.engine.plan import Meeting, Plan
from fusedstep.engine.planner import Planner
from fusedstep.engine.record import Mode, Recorder
from fusedstep.engine.result import BucketedResult, Result, StepContext
from fusedstep.options import Settings
from fusedstep.parallel import ranks
from fusedstep.spike_guard import threshold
from fusedstep.state.progress import Progress, read_history
from fusedstep.util import checks, devices

if TYPE_CHECKING:
    from fusedstep.engine.engine import Engine

Given: TypeAlias = Mapping[int, Total] | None
"""Gradients by their parameter's `id`, or None for those in `.grad`."""

KnownInputs: TypeAlias = Mapping[str, float | torch.Tensor]
"""What a caller knows of the gradients, such as their loss scale, by the names in `Inputs`."""


def inputs_of(settings: Settings, record: Progress, may_be_template: bool) -> Inputs:
    """What the host tells the step that follows this progress."""
    guard = settings.spike_guard
    seed_high, seed_low = noise.halves(record["seed"])
    return Inputs(
        step=record["step"],
        skips=record["skips"],
        last_norm=record["last_norm"],
        seed_high=seed_high,
        seed_low=seed_low,
        spike_threshold=math.inf if guard is None else threshold(guard, read_history(record["accepted"])),
        may_be_template=may_be_template,
        clip_limit=settings.clipping.limit,
        ema_decay=settings.decay(record["step"] + 1) if settings.ema_warmup else settings.ema or 0,
    )


def scheduled(rates: list[float], groups: list[dict[str, Any]], settings: Settings, record: Progress) -> list[float]:
    """The groups' rates at the step that follows this progress."""
    schedule, step = settings.schedule, record["step"] + 1
    if not callable(schedule):
        return scheduling.rates(schedule or {}, groups, rates, step)
    factor = checks.number(f"schedule factor at step {step}", schedule(step))
    return [rate * factor for rate in rates]


class OptimizerStep:
    """One optimizer's step. Inside backward it is run once for each bucket of gradients, and otherwise once."""

    # `prepare` sets these.
    planner: Planner
    recorder: Recorder
    plan: Plan
    _from_tensors: Mapping[str, torch.Tensor] = {}  # inputs that the device reads, as the host would have to wait

    def __init__(self, engine: Engine, param_groups: list[dict[str, Any]], known: KnownInputs, mode: Mode) -> None:
        settings, groups, store = engine.settings, engine.groups, engine.store
        record = store.follow(param_groups) if mode.updates else store.progress
        groups.read(param_groups, settings, record)
        self.engine = engine
        self.results: list[Result] = []  # one for each run
        self._record = record
        self._known = known
        self._mode = mode
        self._created: dict[int, torch.Tensor] = {}  # the parameters that were given state for this run, by index
        rates = groups.rates
        self._rates = rates if settings.schedule is None else scheduled(rates, param_groups, settings, record)
        self._inputs = inputs_of(settings, record, may_be_template=not any(rates) and store.is_empty())
        if known:
            self._from_tensors = {name: value for name, value in known.items() if isinstance(value, torch.Tensor)}
            numbers: dict[str, Any] = {name: known[name] for name in known.keys() - self._from_tensors.keys()}
            self._inputs = self._inputs._replace(**numbers)

    def prepare(self, given: Given, from_tensors: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()) -> None:
        """Has the tensors checked, and writes the inputs. `from_tensors` is as in `Buffers.write`."""
        gradients = Gradients(self.engine.groups.param_list, given)
        self.planner = self.engine.planner_for(self._mode, gradients, self._rates, self._created)
        self.recorder = self.planner.recorder
        self.plan = self.recorder.plan
        self._present = gradients.present
        buffers = self.recorder.buffers
        if self._from_tensors:
            from_tensors = [*from_tensors, *((buffers.field(name), x) for name, x in self._from_tensors.items())]
        buffers.write(self._inputs, from_tensors)

    @property
    def is_scaled(self) -> bool:
        return "loss_scale" in self._known or "overflowed" in self._known

    def read_factor(self) -> float | None:
        """At the last meeting: what turns the gradients into the clipped, true ones; None on a skip. It waits."""
        applied, factor = (self.recorder.buffers.field(name)[0].item() for name in ("applied", "factor"))
        return factor if applied else None

    def follow_moves(self, given: Given) -> Callable[[], None]:
        """After users' code has run at the last meeting. Returns the rest of the step, for the tensors as they are."""
        recorder, plan, present = self.recorder, self.plan, self._present
        inputs = recorder.buffers.inputs.host.tobytes()
        if self._mode.updates:
            self.prepare(given)
        if self._present != present:
            raise RuntimeError("a hook of another optimizer has set or cleared gradients in the middle of the step")
        if self.plan is plan:
            if recorder.buffers.inputs.host.tobytes() != inputs:  # a gradient has another address
                Plan(recorder.buffers.upload()).run()
            return lambda: plan.run(len(plan.meetings))
        return self.recorder.resumed_from(recorder).run

    def finish(self) -> None:
        """After the plan has run."""
        written = self.recorder.tensors.written if self._mode.updates else []
        param_list = self.engine.groups.param_list
        if written and not param_list.is_plain:  # a DTensor and its shard have a version counter each
            written = [*written, *compress(param_list.params, self._present)]
        buffers = self.recorder.buffers
        result = Result(self.planner.context, self._record, self._inputs, self._rates, buffers.take_result())
        if not result.is_known or result.verdict.applied:
            mark_written(written)
        result.is_expected = True in self._present
        result.created, self._created = self._created, {}
        if self._known and self.is_scaled:
            result.is_scaled = True
            if not result.is_known or self._mode.by_tensor or self._mode.over_optimizers:  # another may be unknown
                result.flags = [torch.cat([buffers.field("applied"), buffers.field("nonfinite")])]
        self.results.append(result)
        self.recorder.tensors.release()  # inside backward, this frees the gradients

    def result(self) -> Result:
        """Of all its runs."""
        if len(self.results) == 1:
            result = self.results[0]
        else:
            context = StepContext.of(self.engine.store, self.engine.settings, self.engine.groups, frozenset())
            result = BucketedResult(context, self._record, self._inputs, self._rates, self.results)
            result.is_scaled = self.is_scaled
            result.is_expected = any(each.is_expected for each in self.results)
        result.is_expected |= "has_weight" in self._known
        return result

    def abandon(self) -> None:
        self.engine.store.retract(self._created.values())
        self._created = {}
        if hasattr(self, "recorder"):
            self.recorder.tensors.release()


def run(steps: Sequence[OptimizerStep], given: Given, at_last_meeting: Callable[[], None] | None = None) -> None:
    """Updates all of these optimizers, or none. Call it with signals held back.

    `at_last_meeting` is called after the verdict, before anything is written. Users' code in it may move any tensor.
    """
    try:
        for step in steps:
            step.prepare(given)
        meetings = steps[0].plan.meetings
        for section, meeting in enumerate(meetings):
            for step in steps:
                step.plan.run(section)
            _meet(steps, meeting)
        if at_last_meeting is None:
            for step in steps:
                step.plan.run(len(meetings))
        else:
            at_last_meeting()
            for rest in [step.follow_moves(given) for step in steps]:
                rest()
    except BaseException:
        for step in steps:
            step.abandon()
        raise
    for step in steps:
        step.finish()


def _meet(steps: Sequence[OptimizerStep], meeting: Meeting) -> None:
    if not meeting.orders:
        return
    buffers = [step.recorder.buffers for step in steps]
    singles = [[each.field(name)[0] for name in meeting.orders] for each in buffers]
    device = devices.for_verdict(each.device for each in buffers)
    gathered = torch.stack([devices.move(torch.stack(own), device) for own in singles])
    joined = ranks.join(gathered, list(meeting.orders.values()))
    for each, own in zip(buffers, singles, strict=True):
        internals.copy_all(own, devices.move(joined, each.device).unbind())
