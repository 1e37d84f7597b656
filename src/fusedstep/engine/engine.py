"""What an optimizer keeps between steps, and the way into a step."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import Any

import torch

from fusedstep.compat import modes, splitters
from fusedstep.compiler import passes
from fusedstep.engine import cuda_graphs
from fusedstep.engine.gradients import Gradients
from fusedstep.engine.params import Groups
from fusedstep.engine.plan import Plan
from fusedstep.engine.planner import Planner
from fusedstep.engine.record import Mode
from fusedstep.engine.replay import Replay
from fusedstep.engine.result import Result, StepContext
from fusedstep.engine.step import Given, KnownInputs, OptimizerStep, run
from fusedstep.options import Settings
from fusedstep.report import LazyReport, StepReport
from fusedstep.state.store import Store
from fusedstep.util import devices
from fusedstep.util.signals import Uninterrupted

ALONE = Mode()
_NO_SUMS = "sum_format and offload_sums save no memory here: they need a Stepper, FusedTrainer or FusedStepMixin"


class Engine:
    """It is one object, as some trainers' wrappers keep the attributes that are written to an optimizer."""

    def __init__(self, settings: Settings, groups: Groups) -> None:
        self.settings = settings
        self.groups = groups
        self.store = Store(settings.seed)
        self.history = splitters.GroupHistory()
        self.lock = threading.RLock()  # a second thread waits for the first one's step
        self.view: str | None = None  # the name of the context that has put other values in place of the weights
        self.planner: Planner | None = None
        self.replay: Replay | None = None  # the short cut to that planner's plan, while nothing else has used it
        self._steady_context: StepContext | None = None
        self._steady_steps = 0  # ordinary ones in a row, with the same gradients present and the same options
        self.last: Result | None = None
        self._report: StepReport | None = None  # of the last result, once somebody has asked for it
        self._warned: set[str] = set()
        self.sums_asked_for: dict[str, Any] = {}  # a spec's `sum_format` and `offload_sums`, for whoever runs backward
        self._gradient_source: Callable[[], Given] | None = None
        self._graphs: cuda_graphs.Graphs | None = None  # once there has been a capturable step

    @property
    def plan(self) -> Plan | None:
        """That of the last step. Printing it shows what a step does."""
        return None if self.planner is None else self.planner.plan

    @property
    def report(self) -> StepReport | None:
        self._follow_graphs()
        if self.replay is not None and self.store.pending:  # a signal handler has raised just after its native call
            self.store.settle()
        if self._report is None and self.last is not None:
            self._report = LazyReport(self.last.report)
        return self._report

    def attach(self, model: torch.nn.Module, overrides_names: bool = False) -> None:
        """Learns from the model its parameters' names, their order, and which of them other ranks have too."""
        self.groups.attach(model, overrides_names)
        self._drop_replay()

    def configure(self, settings: Settings) -> None:
        if settings is not self.settings:
            self.settings = settings
            self._drop_replay()

    def read_gradients_from(self, source: Callable[[], Given] | None) -> None:
        """Has `step()` take its gradients from `source`, in place of `.grad`."""
        self._gradient_source = source
        self._drop_replay()

    # A step

    def step(self, param_groups: list[dict[str, Any]], given: Given, known: KnownInputs) -> None:
        modes.refuse_fake("a step")
        with self.lock:
            if devices.is_capturing():
                return self._capture(param_groups, given, known)
            if self._graphs is not None:
                self._follow_graphs()
            if self.last is not None and not self.last.is_announced:
                announce([self], wait=True)
            is_plain = given is None and not known
            replay = self.replay if is_plain else None
            if replay is None or not replay.run(param_groups, self.conclude):
                with Uninterrupted():
                    if self._gradient_source is not None and given is None:
                        given, is_plain = self._gradient_source(), False
                    elif self.sums_asked_for:
                        self.warn_once("sums", _NO_SUMS)
                    step = OptimizerStep(self, param_groups, known, ALONE)
                    run([step], given)
                    self.conclude(step.result())
                    if is_plain:
                        self.offer_replay(param_groups)
            if self.last is not None and not self.last.is_announced and self.last.is_known:
                announce([self])

    def offer_replay(self, param_groups: list[dict[str, Any]]) -> None:
        """After an ordinary step from `.grad`. It tries ever more rarely while attempts come to nothing."""
        assert self.planner is not None
        self._steady_steps = self._steady_steps + 1 if self.planner.context is self._steady_context else 1
        self._steady_context = self.planner.context
        if self._steady_steps > 1 and self._steady_steps.bit_count() == 1 and not self.planner.is_on_gpu:
            self.replay = Replay.of(self.planner, self.store, param_groups)

    def _drop_replay(self) -> None:
        if self.replay is not None:
            if self.replay.has_paid_off:
                self._steady_steps = 0
            self.replay.cancel()
            self.replay = None

    def planner_for(
        self, mode: Mode, gradients: Gradients, rates: list[float], created: dict[int, torch.Tensor]
    ) -> Planner:
        """One whose plan is ready to run on these gradients. The parameters that it gives state join `created`."""
        if self.view is not None:
            raise RuntimeError(f"cannot step inside `with {self.view}():`, which restores the weights on leaving")
        self._drop_replay()
        planner, state = self.planner, self.store.state
        is_served = planner is not None and planner.serves(self.settings, mode)
        if planner is not None and is_served and planner.check(state, gradients, rates):
            return planner
        if devices.is_capturing():
            cuda_graphs.refuse("this step", cuda_graphs.WARM_UP)
        if planner is None or not is_served:
            if mode.updates:
                self._refuse_split_groups()
            planner = self.planner = Planner(self.store, self.groups, self.settings, mode, planner)
        for _ in range(2):  # first for new tensors, and then for those that have changed
            with modes.set_aside():
                created |= planner.extend(state, gradients)
            if planner.check(state, gradients, rates):
                break
        else:
            raise RuntimeError("a weight or its state changed while the step was being planned")
        self._disarm_stale_graphs()
        return planner

    def _refuse_split_groups(self) -> None:
        settings, statics = self.settings, self.groups.statics
        over_groups = {
            "clipping": settings.needs_global_norm,
            "the schedule": settings.schedule is not None or bool(settings.ema_warmup),
            "the rule's sums over all tensors": any(passes.needs(each.rule).all_tensors for each in statics),
        }
        over_tensors = over_groups | {
            "clipping": settings.needs_global_norm or not (settings.clip is None or settings.clipping.clamps),
            "the schedule": False,
            "the rule, which needs whole tensors,": any(
                passes.needs(each.rule).whole_tensor or passes.cell_keys(each.rule) or each.tensor_limit is not None
                for each in statics
            ),
        }
        causes = (next(compress(found, found.values()), None) for found in (over_tensors, over_groups))
        self.history.check(self.groups.shared_numbers.groups, *causes)

    def conclude(self, result: Result) -> None:
        """Commits a step's result to the store, or queues it there if the host does not have it yet."""
        self.last = result
        self._report = None
        if result.is_known:
            result.commit()
        else:
            self.store.pending.append(result.commit)
        planner = self.planner  # in the short cut, a signal handler may drop it at any moment
        if planner is not None and planner.is_on_gpu:
            recorder = planner.recorder
            # The host reads offloaded state with no wait of its own, so a look at the store waits for the update.
            for device in recorder.offloading:
                self.store.pending.append(torch.cuda.current_stream(device).record_event().synchronize)
            if recorder.is_capturable or self._graphs is not None:
                self._graphs = self._graphs or cuda_graphs.Graphs(recorder.buffers.device)
                self._graphs.follow(recorder)
        if self.settings.ema_buffers is not None:  # on a GPU this waits for the verdict
            result.commit()
            if result.reason is None:
                self.store.buffers.advance(self.settings, self.store.progress["step"])

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def forget_the_last_step(self) -> None:
        """After a load, when neither its plan nor its complaints apply."""
        self._follow_graphs()
        self._drop_replay()
        self.planner = None
        if self.last is not None:
            self.last.is_announced = True
        self._disarm_stale_graphs()

    @contextlib.contextmanager
    def showing(self, view: str) -> Iterator[None]:
        """While other values stand in for the weights, no step may run."""
        if self.view is not None:
            raise RuntimeError(f"{view}() cannot be entered inside {self.view}()")
        self.view = view
        self._drop_replay()
        try:
            yield
        finally:
            self.view = None

    # CUDA graphs

    def _capture(self, param_groups: list[dict[str, Any]], given: Given, known: KnownInputs) -> None:
        readable = cuda_graphs.without_tensor_rates(param_groups, self.settings)
        planner = self.planner
        if planner is None or planner.plan is None:
            cuda_graphs.refuse("this step", cuda_graphs.WARM_UP)
        cuda_graphs.check_plan(planner.recorder)
        if self._graphs is None or not self._graphs.follows(planner.recorder):
            cuda_graphs.refuse("this step", cuda_graphs.WARM_UP)
        step = OptimizerStep(self, readable, known, ALONE)
        self._graphs.capture(step, given, [group["lr"] for group in param_groups])

    def _follow_graphs(self) -> None:
        if self._graphs is not None and (result := self._graphs.take_result(self.store)) is not None:
            self.last = result
            self._report = None

    def _disarm_stale_graphs(self) -> None:
        if self._graphs is not None and self._graphs.disarm_stale(self.store):
            message = (
                "the optimizer has new state or weights, so its CUDA graphs now change nothing: capture them again"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def conclude(steps: Sequence[OptimizerStep]) -> list[Result]:
    """Ends the steps that a Stepper's optimizers have taken together."""
    results = [step.result() for step in steps]
    is_expected = any(result.is_expected for result in results)  # an optimizer may be idle while another is not
    for step, result in zip(steps, results, strict=True):
        result.is_expected = is_expected
        step.engine.conclude(result)
    return results


def announce(engines: Sequence[Engine], wait: bool = False) -> None:
    """Gives the warnings and the error of the last step, if the host has its verdict or may `wait` for it."""
    failure = None
    for engine in engines:
        result = engine.last
        if result is None or result.is_announced or not (wait or result.is_known):
            continue
        error = result.complain(engine.warn_once)
        if error is not None and (failure is None or len(error.tensors) > len(failure.tensors)):
            failure = error
    if failure is not None:
        raise failure
