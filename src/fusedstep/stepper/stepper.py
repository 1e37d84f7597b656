"""The whole step: loss scale, accumulation, several optimizers, loggers."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist

from fusedstep import checks, devices
from fusedstep.engine import interrupts, overlap, shards, step
from fusedstep.engine.decide import Scaling
from fusedstep.engine.outcome import Conclusion, Outcome
from fusedstep.engine.roster import Roster, read_pairs
from fusedstep.loss_scale import LossScale
from fusedstep.optimizers.base import Optimizer, as_step
from fusedstep.report import LazyReport, StepReport
from fusedstep.stepper import in_backward as backward_mode
from fusedstep.stepper import replicas, saving
from fusedstep.stepper.plain import Plain
from fusedstep.stepper.scaler import Scaler
from fusedstep.stepper.summary import summarise
from fusedstep.stepper.window import Window

Optimizers = torch.optim.Optimizer | Iterable[torch.optim.Optimizer] | Mapping[str, torch.optim.Optimizer]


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
    ) -> None:
        self._members = _members(optimizers)
        self._owners = list(self._members.values())
        self._accumulate = checks.integer("accumulate", accumulate, low=1)
        self._scaler = Scaler(loss_scale)
        self._loggers = [loggers] if callable(loggers) else list(loggers)
        for logger in self._loggers:
            if not callable(logger) or isinstance(logger, type):
                raise ValueError(f"invalid logger: {logger!r} (it must be a callable that takes a report)")
        self._replicas = replicas.find(model)
        self._holders = self._replicas or replicas.Holders()
        self._model = model
        self._in_backward = checks.flag("in_backward", in_backward)
        if self._in_backward:
            backward_mode.check(self._owners, self._accumulate, self._replicas, model is not None)
        self._name_tensors()
        self._checked: list[int] = []
        self._check_disjoint()

        self._window = Window()
        self._joined: replicas.Joined | None = None  # set once the window's gradients have been reduced
        self._done: list[Conclusion] | None = None  # set once a backward has made the updates itself
        self._unlogged: list[StepReport] = []
        self._report: StepReport | None = None
        self._is_known = True  # whether the host has the last step's verdict
        self._clock = time.perf_counter()
        self._open_window()

    @property
    def report(self) -> StepReport | None:
        """The last step's report; None before the first."""
        return self._report

    def optimize(
        self, loss: torch.Tensor, weight: float | torch.Tensor = 1, *, extras: Mapping[str, Any] | None = None
    ) -> StepReport | None:
        """`backward`, then `step` if the window is full. `loss` is a mean over `weight` items."""
        extras = dict(extras or {})
        self.backward(loss, weight)
        self._window.extras.update(extras)
        return self.step() if self._window.count >= self._accumulate else None

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to differentiate."""
        if not self._window.count:
            self._scaler.notice(self._params())
        return self._scaler.apply(loss)

    @torch._disable_dynamo
    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor = 1) -> None:
        """Adds a micro-batch to the window. One of weight 0 adds nothing, whatever its loss."""
        weight = self._admit(weight)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            shown = (
                f"a {loss.dtype} tensor of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
            )
            raise ValueError(f"the loss must be a floating-point tensor with one element, not {shown}")
        if weight and not loss.requires_grad:
            raise ValueError("the loss does not require grad: was it computed under no_grad, or detached?")
        with torch.enable_grad():
            scaled = self.scale(loss)
        closing = self._window.count + 1 >= self._accumulate
        if self._in_backward:
            self._update_in_backward(scaled, loss, weight)
        elif self._replicas is not None and closing and loss.requires_grad and self._replicas.will_sync():
            self._close_across_ranks(self._replicas, scaled, loss, weight)
        else:
            self._local_backward(scaled, loss, weight)

    @torch._disable_dynamo
    def apply_gradients(
        self, pairs: Iterable[Any], weight: float | torch.Tensor = 1, *, extras: Mapping[str, Any] | None = None
    ) -> StepReport | None:
        """`optimize` for gradients made by hand from `scale(loss)`, as `(gradient, parameter)` pairs."""
        weight = self._admit(weight)
        if self._replicas is not None and self._replicas.name == "FSDP2":
            raise ValueError("apply_gradients does not work with an FSDP2 model, whose gradients come from backward")
        given = read_pairs(pairs, dict.fromkeys(map(id, self._params())))
        window = self._window
        if not window.count:
            self._scaler.notice(self._params())
        window.extras.update(extras or {})
        if self._accumulate == 1 and self._replicas is None and not window.count:
            return self._step(given if weight else {}, 1.0)
        with interrupts.uninterrupted():
            window.fold(given, weight)
            window.add(None, weight)
            self._set_sync()
        return self.step() if window.count >= self._accumulate else None

    @torch._disable_dynamo
    def step(self) -> StepReport:
        """Closes the window: one update from all that it holds. It also clears the gradients."""
        window = self._window
        if self._replicas is not None and self._joined is None:
            self._send(self._replicas, self._join(self._replicas))
        if self._joined is not None or not window.count:
            return self._step(None, 1.0)
        if window.held is not None and not window.sums:
            return self._step(None, 1.0 if window.held else None)
        self._fold_held()
        return self._step(window.sums, window.weight or None)

    def flush(self) -> StepReport | None:
        """Closes a short window, if there is one. With several ranks, all must call it."""
        has_window = self._window.count > 0
        if self._replicas is not None and self._joined is None:
            joined = self._join(self._replicas)
            if has_window := bool(joined.count > 0):
                self._send(self._replicas, joined)
        report = self.step() if has_window else None
        self._log(wait=True)
        step.announce(self._owners, wait=True)
        return report

    def state_dict(self) -> dict[str, Any]:
        """The optimizers, the loss scale and a half-filled window."""
        self._admit(1)
        self._scaler.value()
        return saving.save(self._members, self._scaler.state, self._window)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint. One that does not fit is refused, with nothing changed."""
        with interrupts.uninterrupted():
            scale, window = saving.load(self._members, state_dict)
            self._scaler.restore(scale)
            self._holders.take(self._params())
            self._open_window(window)

    # Filling the window

    def _params(self) -> list[torch.Tensor]:
        return [param for roster in self._rosters() for param in roster.params]

    def _rosters(self) -> list[Roster]:
        return [owner._engine.roster(owner.param_groups) for owner in self._owners]

    def _name_tensors(self) -> None:
        if self._model is not None:
            names = {id(param): name for name, param in self._model.named_parameters()}
            for owner in self._owners:
                owner._engine.use_names(names)

    def _open_window(self, window: Window | None = None) -> None:
        self._window, self._joined, self._done = window or Window(), None, None
        self._set_sync()

    def _set_sync(self) -> None:
        """DDP reads this in the forward, so it is set a micro-batch ahead."""
        if self._replicas is not None:
            self._replicas.set_sync(self._window.count + 1 >= self._accumulate)

    def _admit(self, weight: float | torch.Tensor) -> float:
        """Makes room for another micro-batch."""
        weight = checks.number("weight", weight)
        if self._joined is not None or self._done is not None:
            raise RuntimeError("the last backward closed the window: call step() first")
        if weight != 1 and self._model is None and dist.is_available() and dist.is_initialized():
            engine = self._owners[0]._engine
            if dist.get_world_size() > 1 and engine.settings.norm_group is None:
                engine.warn_once("weights", "micro-batch weights are summed over ranks only with Stepper(model=...)")
        self._fold_held()
        return weight

    def _fold_held(self) -> None:
        if self._window.held is not None:
            with interrupts.uninterrupted():
                self._window.fold(self._holders.take(self._params()), self._window.held)
                self._window.held = None

    def _local_backward(self, scaled: torch.Tensor, loss: torch.Tensor, weight: float) -> None:
        if self._replicas is not None:
            self._replicas.set_sync(False)
        try:
            self._differentiate(scaled, weight)
        except BaseException:
            self._holders.take(self._params())  # half a backward is of no use
            self._set_sync()
            raise
        with interrupts.uninterrupted():
            self._window.add(loss, weight)
            self._window.held = weight
            if self._accumulate > 1 or self._replicas is not None:
                self._fold_held()
            self._set_sync()

    def _differentiate(self, scaled: torch.Tensor, weight: float) -> None:
        """A micro-batch of weight 0 is differentiated too, as other ranks may wait for it, but it gives zeros."""
        with contextlib.ExitStack() as hooks:
            for holder in () if weight else map(self._holders.holder, self._params()):
                if holder is not None and holder.requires_grad:
                    hooks.enter_context(holder.register_hook(_zeros))
            if scaled.requires_grad:
                scaled.backward()

    def _close_across_ranks(
        self, ranks: replicas.Replicas, scaled: torch.Tensor, loss: torch.Tensor, weight: float
    ) -> None:
        params = self._params()
        self._window.add(loss, weight)
        self._joined = ranks.join(self._window, params, closing=True)
        ranks.preload(self._window, params, self._joined)
        share = devices.move(self._joined.share * weight, scaled.device)
        with torch.enable_grad():
            self._differentiate(scaled * share, weight)

    def _join(self, ranks: replicas.Replicas) -> replicas.Joined:
        if not self._window.count:
            ranks.catch_up()
        return ranks.join(self._window, self._params(), closing=False)

    def _send(self, ranks: replicas.Replicas, joined: replicas.Joined) -> None:
        if joined.count > 0:
            ranks.send(self._window, self._params(), joined)
            self._joined = joined

    def _update_in_backward(self, scaled: torch.Tensor, loss: torch.Tensor, weight: float) -> None:
        def update() -> None:
            backward_mode.check(self._owners, self._accumulate, self._replicas, self._model is not None)
            self._check_disjoint()
            surveys, scaling = step.begin(self._owners), self._scaling(1.0 if weight else None)
            outcomes: list[list[Outcome]] = [[] for _ in surveys]
            try:
                if weight:
                    backward_mode.run(scaled, surveys, scaling, outcomes)
            except BaseException:
                self._holders.take(self._params())
                if any(outcomes):
                    self._scaler.follow(step.conclude(surveys, outcomes, scaling))
                raise
            self._window.add(loss, weight)
            self._done = step.conclude(surveys, outcomes, scaling)

        self._as_step(update)

    # Closing it

    def _scaling(self, divisor: float | None) -> Scaling:
        has_weight: torch.Tensor | bool | None = None if divisor else False
        if self._joined is not None:
            has_weight = self._joined.share > 0
        return Scaling(self._scaler.value(), divisor or 1.0, has_weight=has_weight)

    def _as_step(self, work: Callable[[], None]) -> None:
        """Does `work` between the step hooks of all fused optimizers. A plain one fires its own."""

        def whole() -> None:
            with interrupts.uninterrupted():
                work()

        wrapped: Callable[[], None] = whole
        for owner in reversed(self._owners):
            if isinstance(owner, Optimizer):
                wrapped = functools.partial(as_step, owner, wrapped)
        wrapped()

    def _step(self, given: Mapping[int, torch.Tensor] | None, divisor: float | None) -> StepReport:
        """`given` stands in for `.grad`. `divisor` is the weight that it sums over; None if there is no weight."""

        def update() -> None:
            self._check_disjoint()
            scaling = self._scaling(divisor)
            with contextlib.ExitStack() as delegates:
                for owner in self._owners:
                    if isinstance(owner, Plain):
                        delegates.enter_context(owner.expecting(given, scaling))
                conclusions = step.step(self._owners, given, scaling)
            self._finish(conclusions, clear=given is None)

        if self._done is None:
            self._as_step(update)
        else:
            with interrupts.uninterrupted():
                self._finish(self._done, clear=True)
        assert self._report is not None
        try:
            self._log(wait=False)
        finally:
            step.announce(self._owners)
        return self._report

    def _finish(self, conclusions: list[Conclusion], clear: bool) -> None:
        self._scaler.follow(conclusions)
        window, joined = self._window, self._joined
        mean = window.mean_loss() if joined is None else joined.loss
        has_loss = None if joined is None else devices.Readback(joined.loss_weight)
        loss = None if mean is None else devices.Readback(mean)
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        by_key, extras = dict(zip(self._members, conclusions, strict=True)), window.extras

        def write() -> StepReport:
            known = loss is not None and (has_loss is None or has_loss.result() > 0)
            return summarise(by_key, loss.result().item() if loss and known else None, seconds, extras)

        self._report = LazyReport(write)
        self._is_known = all(conclusion.is_known for conclusion in conclusions)
        self._unlogged += [self._report] if self._loggers else []
        for param in self._params() if clear else ():
            param.grad = None
        self._open_window()

    def _log(self, wait: bool) -> None:
        """A logger would wait for the device, so a report that is not known yet is logged at the next step."""
        while len(self._unlogged) > (0 if wait or self._is_known else 1):
            report = self._unlogged.pop(0)
            with contextlib.ExitStack() as calls:  # one that raises does not silence the others
                for logger in reversed(self._loggers):
                    calls.callback(logger, report)

    def _check_disjoint(self) -> None:
        """An optimizer checks its own tensors, but only when it steps them together."""
        if len(self._owners) == 1 and not self._in_backward:
            return
        weights = shards.all_local(self._params())
        if (addresses := [weight.data_ptr() for weight in weights]) != self._checked:
            names = [
                f"{key}/{name}"
                for key, roster in zip(self._members, self._rosters(), strict=True)
                for name in roster.names
            ]
            overlap.check_disjoint((name, w) for name, w in zip(names, weights, strict=True) if not w.is_meta)
            self._checked = addresses


def _zeros(gradient: torch.Tensor) -> torch.Tensor:
    return gradient.clone().zero_()  # keeps a sparse gradient sparse


def _members(optimizers: Optimizers) -> dict[Hashable, Optimizer | Plain]:
    given: dict[Any, Any]
    if isinstance(optimizers, Mapping):
        given = dict(optimizers)
    else:
        given = dict(enumerate(optimizers if isinstance(optimizers, Iterable) else [optimizers]))
    if not given:
        raise ValueError("a Stepper needs at least one optimizer")
    for optimizer in given.values():
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"a Stepper takes torch.optim.Optimizer instances, not {type(optimizer).__name__}")
    return {key: member if isinstance(member, Optimizer) else Plain(member) for key, member in given.items()}
