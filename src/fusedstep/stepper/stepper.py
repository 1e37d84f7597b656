"""The whole step: loss scale, accumulation, several optimizers, loggers."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any, Literal

import torch

from fusedstep import checks, internals, legacy
from fusedstep.clip import GlobalNorm
from fusedstep.interrupts import Uninterrupted
from fusedstep.loss_scale import LossScale, ScaleState
from fusedstep.parallel import ddp, fsdp, ranks
from fusedstep.report import StepReport
from fusedstep.step import graphs, replay
from fusedstep.step.gradients import read_pairs
from fusedstep.step.replay import Given, Scaling
from fusedstep.step.report import Report
from fusedstep.stepper import in_backward as backward_mode
from fusedstep.stepper import saving
from fusedstep.stepper.intake import Intake
from fusedstep.stepper.members import Members, Optimizers
from fusedstep.stepper.reporter import Reporter
from fusedstep.stepper.scaler import Scaler
from fusedstep.stepper.window import Window

_dtype = attrgetter("dtype")
_CLOSED = "the last backward closed the window: call step() first, or raise `accumulate`"
_STEPPING = "the Stepper is in the middle of a step: a plain optimizer's hook cannot use it, so do that after step()"


class Stepper:
    """Takes losses, and updates the weights once every `accumulate` of them.

    >>> model = torch.nn.Linear(4, 1)
    >>> stepper = fs.Stepper(fs.AdamW(model.parameters(), clip=1.0), accumulate=2)
    >>> stepper.optimize(model(torch.ones(3, 4)).mean(), weight=3) is None
    True
    >>> stepper.optimize(model(torch.ones(5, 4)).mean(), weight=5).applied
    True

    Args:
        optimizers: one, a list, or a dict by name. Each clips by its own limit; a skip in one skips them all.
        accumulate: micro-batches in a window.
        loss_scale: "auto" (dynamic if any parameter is fp16, else none), None, a fixed number or a `LossScale`.
        model: names the tensors, and lets the Stepper hold back DDP's and FSDP2's traffic within a window.
        loggers: callables that are given each report.
        in_backward: update each tensor as its gradient arrives, and free that gradient.
        clip: a limit on one L2 norm over all the optimizers' gradients, plain optimizers' included.
    """

    def __init__(
        self,
        optimizers: Optimizers,
        *,
        accumulate: int = 1,
        loss_scale: Literal["auto"] | float | LossScale | None = "auto",
        model: torch.nn.Module | None = None,
        loggers: Iterable[Callable[[StepReport], object]] = (),
        in_backward: bool = False,
        clip: float | None = None,
    ) -> None:
        before = set(vars(self))
        self._accumulate = checks.integer("accumulate", accumulate, low=1)
        self._in_backward = checks.flag("in_backward", in_backward)
        self._clip = _limit(clip)
        self._members = Members(optimizers, self._in_backward, self._clip is not None)
        self._scaler = Scaler(loss_scale)
        self._reporter = Reporter(loggers)
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._model = model
        self._replicas = (
            None if model is None else fsdp.find(model, self._accumulate) or ddp.find(model, self._accumulate)
        )
        self._members.learn_from(model)
        self._check_mode()
        if len(self._members.all) > 1:
            self._members.check_disjoint()

        self._lock = threading.RLock()
        engine = self._members.all[0].engine
        self._intake = Intake(self._replicas, self._accumulate, engine.settings.backend, engine.warn_once)
        self._is_stepping = False
        self._look()
        self._open(Window())
        self._own_attributes = {*vars(self), "_own_attributes"} - before  # the others are a subclass's

    @property
    def report(self) -> StepReport | None:
        """The last step's report; None before the first."""
        return self._reporter.last

    @internals.uncompiled
    def optimize(
        self, loss: torch.Tensor, weight: float | torch.Tensor = 1, *, extras: Mapping[str, Any] | None = None
    ) -> StepReport | None:
        """`backward`, then `step` if the window is full. `loss` is a mean over `weight` items."""
        extras = dict(extras or {})
        with self._lock:
            self._steps_at_once = True
            try:
                self.backward(loss, weight)
            finally:
                self._steps_at_once = False
            self._intake.window.extras.update(extras)
            return self.step() if self._intake.window.count >= self._accumulate else None

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to differentiate."""
        with self._lock:
            self._look()
            self._notice_dtypes()
            self._intake.strays.drop_foreign()
            self._intake.strays.are_expected = True
            if self._replicas:
                self._replicas.hold_back(self._accumulate > 1)
            return self._scaler.apply(loss)

    @internals.uncompiled
    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor = 1) -> None:
        """Adds a micro-batch to the window. One of weight 0 adds nothing, whatever its loss."""
        with self._lock:
            weight = self._admit(weight)
            _check_loss(loss, weight)
            across = self._replicas if self._replicas and self._replicas.sends_in_backward() else None
            if across and self._intake.window.weight:
                raise RuntimeError(_CLOSED)
            if self._replicas and self._replicas.mend():
                raise RuntimeError("an earlier backward raised, and FSDP2 had not recovered: compute the loss again")
            has_strays = self._intake.strays.meet(drops_foreign=True)
            with contextlib.nullcontext() if torch.is_grad_enabled() else torch.enable_grad():
                scaled = self._scaler.apply(loss)
                if self._in_backward:
                    self._members.as_step(lambda: self._update_in_backward(scaled, loss, weight))
                elif across and loss.requires_grad:
                    self._intake.backward_across_ranks(across, scaled, loss, weight, has_strays)
                else:
                    self._intake.backward_here(scaled, loss, weight)
            if not self._steps_at_once and self._intake.window.held is not None:
                self._intake.watch()

    @internals.uncompiled
    def apply_gradients(
        self, pairs: Iterable[Any], weight: float | torch.Tensor = 1, *, extras: Mapping[str, Any] | None = None
    ) -> StepReport | None:
        """`optimize` for gradients made by hand from `scale(loss)`, as `(gradient, parameter)` pairs."""
        with self._lock:
            weight, window = self._admit(weight), self._intake.window
            if self._replicas and self._replicas.name == "FSDP2":
                raise ValueError(
                    "apply_gradients does not work with an FSDP2 model, whose gradients come from backward"
                )
            given = read_pairs(pairs, dict.fromkeys(map(id, self._intake.params)))
            window.extras.update(extras or {})
            if self._accumulate == 1 and not (self._replicas or window.count):
                return self._step((given, 1.0) if weight else ({}, 0.0))
            with Uninterrupted():
                self._intake.sums.add(given, weight)
                window.add(None, weight)
                window.has_pairs = True
            self._intake.strays.are_expected = False
            return self.step() if window.count >= self._accumulate else None

    @internals.uncompiled
    def step(self) -> StepReport:
        """Closes the window: one update from all that it holds. It also clears the gradients."""
        with self._lock:
            window = self._intake.window
            if self._is_stepping:
                raise RuntimeError(_STEPPING)
            if self._done is None and window.joined is None and not (window.held and not self._intake.sums.totals):
                self._gather()
            return self._step()

    def flush(self) -> StepReport | None:
        """Closes a short window, if there is one. With several ranks, all must call it."""
        with self._lock:
            if self._replicas and self._intake.window.joined is None and not self._is_stepping:
                self._gather(alone=False)
            report = self.step() if self._intake.window.count or self._intake.window.joined else None
            self._reporter.log(wait=True)
            self._members.announce(wait=True)
            return report

    def state_dict(self) -> dict[str, Any]:
        """The optimizers, the loss scale and a half-filled window."""
        with self._lock:
            self._admit(1)
            return saving.save(
                self._members, self._scaler, self._intake.window, self._intake.sums.totals, self._replicas
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint. One that does not fit is refused, with nothing changed."""
        with self._lock, Uninterrupted():
            if self._is_stepping:
                raise RuntimeError(_STEPPING)
            self._look()
            window, totals = saving.load(self._members, self._scaler, state_dict, self._replicas, self._obstacle())
            self._intake.clear_gradients()
            self._open(window, totals)

    def __getstate__(self) -> dict[str, Any]:
        """It names no internal class, so that any later release can open it."""
        self._admit(1)
        self._scaler.value()
        members, scale, window = self._members.by_key, self._scaler.state, self._intake.window
        arguments: dict[str, Any] = {
            "optimizers": {key: member.optimizer for key, member in members.items()},
            "model": self._model,
        }
        arguments |= {"accumulate": self._accumulate, "in_backward": self._in_backward, "clip": self._clip}
        return {
            "arguments": arguments | {"loss_scale": self._scaler.choice, "loggers": self._reporter.loggers},
            "progress": {key: member.engine.store.progress for key, member in members.items() if not member.is_fused},
            "scale": scale and dataclasses.asdict(scale),
            "window": {key: getattr(window, key) for key in ("count", "weight", "loss_sum", "loss_weight", "extras")},
            "sums": [self._intake.sums.totals.get(id(param)) for param in self._intake.params],
            "report": self.report,
            "attributes": {key: value for key, value in vars(self).items() if key not in self._own_attributes},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = legacy.stepper(state)
        Stepper.__init__(self, **state["arguments"])
        vars(self).update(state["attributes"])
        for key, record in state["progress"].items():
            self._members.by_key[key].engine.store.replace(record=record)
        self._scaler.restore(state["scale"] and ScaleState(**state["scale"]))
        self._reporter.last = state["report"]
        sums = zip(self._intake.params, state["sums"], strict=True)
        self._open(Window(**state["window"]), {id(param): total for param, total in sums if total is not None})

    # Filling the window

    def _open(self, window: Window, totals: Mapping[int, torch.Tensor] = {}) -> None:
        self._intake.open(window, totals)
        self._done: list[Report] | None = None  # set once a backward has made the updates itself
        self._steps_at_once = False

    def _look(self) -> None:
        """Follows changes to the parameters."""
        self._intake.follow(self._members.params())

    def _check_mode(self) -> None:
        if self._in_backward:
            has_model, clips = self._model is not None, self._clip is not None
            backward_mode.check(self._members.all, self._accumulate, self._replicas, has_model, clips)
            self._members.check_disjoint()

    def _obstacle(self) -> str | None:
        """Why this Stepper could not go on with a half-filled window."""
        if self._in_backward:
            return "in_backward=True keeps no sums"
        if self._replicas and self._replicas.sends_in_backward():
            return f"with accumulate=1, {self._replicas.name} sends each backward's gradients at once"
        return None

    def _admit(self, weight: float | torch.Tensor) -> float:
        """Makes room for another micro-batch."""
        graphs.refuse_stepper()
        weight, engine = checks.number("weight", weight), self._members.all[0].engine
        if self._is_stepping:
            raise RuntimeError(_STEPPING)
        if self._intake.window.joined is not None or self._done is not None:
            raise RuntimeError(_CLOSED)
        if weight != 1 and self._model is None and ranks.are_several() and engine.settings.norm_group is None:
            engine.warn_once("weights", "micro-batch weights are summed over ranks only with Stepper(model=...)")
        self._look()
        self._intake.fold_held()
        self._notice_dtypes()
        return weight

    def _notice_dtypes(self) -> None:
        if self._scaler.is_automatic and not self._intake.window.count:
            has_half = torch.float16 in map(_dtype, self._intake.params)
            self._scaler.notice(has_half or bool(self._replicas and self._replicas.computes_in_half))

    def _update_in_backward(self, scaled: torch.Tensor, loss: torch.Tensor, weight: float) -> None:
        self._check_mode()
        replays = self._members.begin(self._scaling(1.0 if weight else 0.0))
        try:
            if weight:
                self._intake.strays.during(lambda: backward_mode.run(scaled, self._members.all, replays))
        except BaseException:
            self._intake.drop_failed_backward()
            if any(own.report.verdicts for own in replays):
                self._scaler.follow(replay.finish(replays))
            raise
        self._intake.window.add(loss, weight)
        self._done = replay.finish(replays)

    # Closing it

    def _gather(self, alone: bool = True) -> None:
        self._look()
        self._intake.fold_held()
        self._notice_dtypes()
        self._intake.gather(alone)

    def _scaling(self, divisor: float) -> Scaling:
        joined = self._intake.window.joined
        has_weight = joined.share > 0 if joined else None if divisor else False
        return Scaling(self._scaler.value(), divisor or 1.0, None, has_weight, self._clip)

    def _step(self, source: tuple[Given, float] | None = None) -> StepReport:
        def close() -> None:
            # Only now, as a hook may have moved the gradients.
            given, divisor = source or ((None, 1.0) if self._done else self._intake.source())
            self._is_stepping = True
            try:
                reports = self._done or self._members.step(given, self._scaling(divisor))
            finally:
                self._is_stepping = False
            self._scaler.follow(reports)
            self._reporter.add(dict(zip(self._members.by_key, reports, strict=True)), self._intake.window)
            if given is None:
                self._intake.clear_gradients()
            self._open(Window())
            if self._replicas:
                self._replicas.drop_copies()

        try:
            if self._done:  # its hooks have fired already
                with Uninterrupted():
                    close()
            else:
                self._members.as_step(close)
        except BaseException:
            self._intake.keep_for_another_try()
            raise
        try:
            self._reporter.log(wait=False)
        finally:
            self._members.announce()
        assert self._reporter.last is not None
        return self._reporter.last


def _limit(clip: object) -> float | None:
    if isinstance(clip, GlobalNorm) and clip.p == 2:
        return clip.limit
    return None if clip is None else GlobalNorm(clip).limit  # type: ignore[arg-type]


def _check_loss(loss: object, weight: float) -> None:
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"the loss must be a tensor, not {type(loss).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(f"the loss must be one floating-point number, not {loss.dtype} of shape {list(loss.shape)}")
    if weight and not loss.requires_grad:
        raise ValueError("the loss does not require grad: was it computed under no_grad, or detached?")
