"""A step: check the plan's guards, write its inputs, and run its launches."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch

from fusedstep import spike_guard
from fusedstep.compat import internals
from fusedstep.compiler.formats import noise
from fusedstep.engine import cuda_graphs, decide
from fusedstep.engine.gradients import Gradients
from fusedstep.engine.guards.scan import mark_written
from fusedstep.engine.params import Groups
from fusedstep.engine.plan import SINGLES, Mode, Plan
from fusedstep.engine.result import Report, Verdict
from fusedstep.options import Settings
from fusedstep.parallel import ranks
from fusedstep.report import DivergedError, LazyReport, StepReport
from fusedstep.state import progress
from fusedstep.state.store import Store
from fusedstep.util import devices
from fusedstep.util.signals import Uninterrupted

Given = Mapping[int, torch.Tensor] | None
"""Gradients by their parameter's `id`, or None for those in `.grad`."""

_ALONE = Mode()


class Scaling(NamedTuple):
    """How the gradients at hand differ from the true ones, and what is known of them. These are the first `SINGLES`."""

    loss_scale: float | torch.Tensor | None = None
    divisor: float | torch.Tensor = 1.0  # the gradients are sums over this much weight
    overflowed: torch.Tensor | None = None
    has_weight: torch.Tensor | bool | None = None  # false if no rank had anything in the window
    joint_limit: float | None = None


_NEUTRAL = Scaling(1.0, 1.0, 0.0, True, math.inf)  # type: ignore[arg-type]


class Engine:
    """What an optimizer keeps between steps. It is one object, as some trainers' wrappers keep attribute writes."""

    def __init__(self, settings: Settings, groups: Groups) -> None:
        self.settings, self.groups = settings, groups
        self.store = Store(settings.seed)
        self.lock = threading.RLock()  # a second thread waits for the first one's step
        self._last: Report | None = None
        self._published: StepReport | None = None
        self._plan: Plan | None = None
        self._unannounced: Report | None = None
        self._view: str | None = None
        self._warned: set[str] = set()
        self._graphs: cuda_graphs.Graphs | None = None  # once there has been a capturable step

    @property
    def report(self) -> StepReport | None:
        if self._graphs is not None:
            self._catch_up(self._graphs)
        if self._published is None and self._last is not None:
            self._published = LazyReport(self._last.write)
        return self._published

    @property
    def view(self) -> str | None:
        """The name of the context that has put other values in place of the weights."""
        return self._view

    def step(self, param_groups: list[dict[str, Any]], given: Given, scaling: Scaling) -> None:
        with self.lock:
            if devices.is_capturing():
                return self._capture(param_groups, given, scaling)
            if self._graphs is not None:
                self._catch_up(self._graphs)
            if self._unannounced is not None:
                announce([self], wait=True)
            with Uninterrupted():
                replay = Replay(self, param_groups, scaling, _ALONE)
                run([replay], given)
                self.conclude(replay.report)
            if self._unannounced is not None:
                announce([self])

    def _capture(self, param_groups: list[dict[str, Any]], given: Given, scaling: Scaling) -> None:
        readable = cuda_graphs.without_tensor_rates(param_groups, self.settings)
        if self._plan is not None:
            cuda_graphs.check_tensors(self._plan)
        if self._graphs is None or not self._graphs.follows(self._plan):
            cuda_graphs.refuse("this step", cuda_graphs.WARM_UP)
        replay, rates = Replay(self, readable, scaling, _ALONE), [group["lr"] for group in param_groups]
        prepare = functools.partial(replay.prepare, given)
        self._graphs.capture(prepare, rates, self.groups, self.settings, self.store, replay.report.is_scaled)

    def _catch_up(self, captured: cuda_graphs.Graphs) -> None:
        if (report := captured.take_report(self.store)) is not None:
            self._last, self._published, self._unannounced = report, None, report

    def _disarm_stale_graphs(self) -> None:
        if self._graphs is not None and self._graphs.disarm_stale(self.store):
            message = (
                "the optimizer has new state or weights, so its CUDA graphs now change nothing: capture them again"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def admit(self, mode: Mode, gradients: Gradients) -> Plan:
        """The plan for these gradients: the last one if it still holds."""
        if self._view is not None:
            raise RuntimeError(f"cannot step inside `with {self._view}():`, which restores the weights on leaving")
        plan, context = self._plan, (self.groups, self.settings, mode, self.store.state, gradients)
        if plan is None or not plan.admit(*context):
            if devices.is_capturing():
                cuda_graphs.refuse("this step", cuda_graphs.WARM_UP)
            gradients.normalise()
            with devices.outside_autograd():
                plan = self._plan = Plan(*context, plan)
            self.store.note_created({slot.index: slot.param for slot in plan.created})
            if not plan.admit(*context):
                raise RuntimeError("a weight or its state changed while the step was being planned")
            self._disarm_stale_graphs()
        return plan

    def conclude(self, report: Report) -> None:
        self._last, self._published, self._unannounced = report, None, report
        if not report.is_known:
            self.store.expect(report.book)
        elif report.book():
            self._unannounced = None
        if (plan := self._plan) is not None and plan.offloading:
            updates = [torch.cuda.current_stream(device).record_event() for device in plan.offloading]
            self.store.expect(functools.partial(_book_after, updates, report))
        if plan is not None and (plan.is_capturable or self._graphs is not None):
            self._graphs = self._graphs or cuda_graphs.Graphs(plan.device)
            self._graphs.follow(plan)
        if self.settings.ema_buffers is not None:  # on a GPU this waits for the verdict
            report.book()
            if report.reason is None:
                self.store.buffers.advance(self.settings, self.store.progress["step"])

    def complain(self, wait: bool) -> DivergedError | None:
        """Gives the last step's warning and returns its error, if the host has its verdict or may wait for it."""
        report = self._unannounced
        if report is None or not (wait or report.is_known):
            return None
        self._unannounced = None
        return report.complain(self.warn_once)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def attach(self, model: torch.nn.Module, overrides_names: bool = False) -> None:
        """Learns from the model its parameters' names, their order, and which of them other ranks have too."""
        self.groups.attach(model, overrides_names)

    def configure(self, settings: Settings) -> None:
        self.settings = settings

    def forget_the_last_step(self) -> None:
        """After a load, when neither its plan nor its complaints apply."""
        if self._graphs is not None:
            self._catch_up(self._graphs)
        self._plan = self._unannounced = None
        self._disarm_stale_graphs()

    @contextlib.contextmanager
    def showing(self, view: str) -> Iterator[None]:
        """While other values stand in for the weights, no step may run."""
        if self._view is not None:
            raise RuntimeError(f"{view}() cannot be entered inside {self._view}()")
        self._view = view
        try:
            yield
        finally:
            self._view = None


class Replay:
    """One optimizer's step in progress. Inside backward it is run once for each bucket of gradients, else once."""

    def __init__(self, engine: Engine, param_groups: list[dict[str, Any]], scaling: Scaling, mode: Mode) -> None:
        settings, groups, store = engine.settings, engine.groups, engine.store
        record = store.follow(param_groups) if mode.updates else store.progress
        groups.read(param_groups, settings)
        factor = 1 if settings.schedule is None else settings.factor(record["step"] + 1)
        self.engine, self._mode = engine, mode
        self._rates = groups.rates if factor == 1 else [rate * factor for rate in groups.rates]
        threshold = math.inf
        if settings.spike_guard is not None:
            threshold = spike_guard.threshold(settings.spike_guard, progress.read_history(record["accepted"]))

        self._singles: list[Any] = list(_NEUTRAL)
        self._on_device: dict[str, torch.Tensor] = {}  # reading these would wait
        for k, value in enumerate(scaling):
            if type(value) in (float, bool):
                self._singles[k] = value
            elif value is not None:
                self._on_device[SINGLES[k]] = torch.as_tensor(value, device=getattr(value, "device", devices.CPU))
        may_be_template = not any(groups.rates) and store.is_empty()
        self._singles += [
            record["step"],
            record["skips"],
            record["last_norm"],
            *noise.halves(record["seed"]),
            threshold,
        ]
        decay = settings.decay(record["step"] + 1) if settings.ema_warmup else settings.ema or 0
        self._singles += [may_be_template, settings.clipping.limit, decay]
        is_scaled = scaling.loss_scale is not None or scaling.overflowed is not None
        self.report = Report(store, record, settings, groups, self._rates, threshold, scaling.loss_scale, is_scaled)
        self.report.is_expected = scaling.has_weight is not None

    def prepare(self, given: Given) -> None:
        """All that can fail comes here, before anything is written."""
        gradients = Gradients(self.engine.groups.param_list, given)
        plan = self.plan = self.engine.admit(self._mode, gradients)
        self._present = gradients.present
        plan.write_by_group("lr", self._rates)
        plan.inputs.send(*self._singles)
        for name, value in self._on_device.items():
            plan.board.field(name).copy_(devices.move(value.detach().reshape(1), plan.device))

    def judge(self, part: int) -> None:
        for launch in self.plan.judging[part]:
            launch()

    def fetch_verdict(self) -> None:
        """Before the update is launched, so that the host can learn the verdict while the update still runs."""
        plan = self.plan
        self._verdict = Verdict(plan.verdict.fetch(), plan.backends)
        if self.report.is_scaled and not plan.board.is_host:
            self._verdict.flags = torch.cat([plan.board.field("applied"), plan.board.field("nonfinite")])

    def follow_moves(self, given: Given) -> None:
        """After users' code has run. The verdict stands, but the update is bound to the tensors as they are now."""
        if self._mode.updates:
            judged, present = self.plan, self._present
            self.prepare(given)
            if self._present != present:
                raise RuntimeError("a hook of another optimizer has set or cleared gradients in the middle of the step")
            for name in decide.FOR_THE_UPDATE if self.plan is not judged else ():
                self.plan.board.field(name).copy_(judged.board.field(name))

    def update(self) -> None:
        plan, verdict = self.plan, self._verdict
        for launch in plan.updating:
            launch()
        if plan.stats is not None:
            verdict.stats = plan.stats.fetch()
        if plan.updating and (not verdict.is_known or verdict.head.applied):
            mark_written(plan.tensors.written)
            if not self.engine.groups.param_list.is_plain:  # a DTensor and its shard have a version counter each
                mark_written(list(compress(self.engine.groups.param_list.params, self._present)))
        self.report.add(verdict, self.engine.store.take_created(), True in self._present)
        plan.tensors.release()  # inside backward, this frees the gradients

    def abandon(self) -> None:
        store = self.engine.store
        store.retract(store.take_created().values())
        if hasattr(self, "plan"):
            self.plan.tensors.release()

    def read_factor(self) -> float | None:
        """Waits for the verdict. What turns the gradients into the clipped, true ones; None on a skip."""
        return self.plan.board.field("factor")[0].item() if self._verdict.head.applied else None


def run(replays: Sequence[Replay], given: Given, between: Callable[[], None] | None = None) -> None:
    """Updates all of these optimizers, or none. Call it with signals held back.

    `between` is called after the verdict, before anything is written. Users' code in it may move any tensor.
    """
    try:
        _judge(replays, given)
        if between is not None:
            between()
            for replay in replays:
                replay.follow_moves(given)
    except BaseException:
        for replay in replays:
            replay.abandon()
        raise
    for replay in replays:
        replay.update()


def _judge(replays: Sequence[Replay], given: Given) -> None:
    for replay in replays:
        replay.prepare(given)
    for part, exchange in enumerate([*replays[0].plan.exchanges, None]):
        for replay in replays:
            replay.judge(part)
        if exchange is not None:
            own = [[replay.plan.board.field(name)[0] for name in exchange.orders] for replay in replays]
            device = devices.for_verdict(replay.plan.device for replay in replays)
            gathered = torch.stack([devices.move(torch.stack(singles), device) for singles in own])
            joined = ranks.join(gathered, list(exchange.orders.values()))
            for replay, singles in zip(replays, own, strict=True):
                internals.copy_all(singles, devices.move(joined, replay.plan.device).unbind())
    for replay in replays:
        replay.fetch_verdict()


def _book_after(updates: Sequence[torch.cuda.Event], report: Report) -> None:
    """The host reads offloaded state with no wait of its own, so a look at the store waits for the whole update."""
    for update in updates:
        update.synchronize()
    report.book()


def finish(replays: Sequence[Replay]) -> list[Report]:
    reports = [replay.report for replay in replays]
    is_expected = any(report.is_expected for report in reports)  # an optimizer may be idle while another is not
    for replay in replays:
        replay.report.is_expected = is_expected
        replay.engine.conclude(replay.report)
    return reports


def announce(engines: Sequence[Engine], wait: bool = False) -> None:
    """Gives the warnings and the error of the last step, if the host has its verdict or may `wait` for it."""
    failure = None
    for engine in engines:
        if (error := engine.complain(wait)) is not None and (
            failure is None or len(error.tensors) > len(failure.tensors)
        ):
            failure = error
    if failure is not None:
        raise failure
