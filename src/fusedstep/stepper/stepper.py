"""The whole step: loss scale, accumulation, several optimizers, loggers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from fusedstep import checks, devices
from fusedstep.engine import interrupts, ranks, step
from fusedstep.engine.decide import Scaling
from fusedstep.engine.outcome import Conclusion, Outcome
from fusedstep.engine.roster import read_pairs
from fusedstep.loss_scale import LossScale
from fusedstep.optimizers.base import uncompiled
from fusedstep.report import StepReport
from fusedstep.stepper import in_backward as backward_mode
from fusedstep.stepper import replicas, saving
from fusedstep.stepper.members import Members, Optimizers
from fusedstep.stepper.reporter import Reporter
from fusedstep.stepper.scaler import Scaler
from fusedstep.stepper.window import Window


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
        self._members = Members(optimizers)
        self._accumulate = checks.integer("accumulate", accumulate, low=1)
        self._scaler = Scaler(loss_scale)
        self._reporter = Reporter(loggers)
        self._in_backward = checks.flag("in_backward", in_backward)
        self._model = model
        self._attach(Window())

    def _attach(self, window: Window) -> None:
        self._replicas = replicas.find(self._model, self._accumulate)
        self._holders = self._replicas or replicas.Holders()
        self._members.name_after(self._model)
        self._check_mode()
        if len(self._members.owners) > 1:
            self._members.check_disjoint()
        self._open(window)

    @property
    def report(self) -> StepReport | None:
        """The last step's report; None before the first."""
        return self._reporter.last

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
        self._notice_dtypes()
        return self._scaler.apply(loss)

    @uncompiled
    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor = 1) -> None:
        """Adds a micro-batch to the window. One of weight 0 adds nothing, whatever its loss."""
        weight = self._admit(weight)
        _check_loss(loss, weight)
        with torch.enable_grad():
            scaled = self.scale(loss)
        if self._in_backward:
            self._members.as_step(lambda: self._update_in_backward(scaled, loss, weight))
        elif self._replicas and self._closes() and loss.requires_grad and self._replicas.will_sync():
            self._backward_across_ranks(self._replicas, scaled, loss, weight)
        else:
            self._backward_here(scaled, loss, weight)

    @uncompiled
    def apply_gradients(
        self, pairs: Iterable[Any], weight: float | torch.Tensor = 1, *, extras: Mapping[str, Any] | None = None
    ) -> StepReport | None:
        """`optimize` for gradients made by hand from `scale(loss)`, as `(gradient, parameter)` pairs."""
        weight, window = self._admit(weight), self._window
        if self._replicas and self._replicas.name == "FSDP2":
            raise ValueError("apply_gradients does not work with an FSDP2 model, whose gradients come from backward")
        given = read_pairs(pairs, dict.fromkeys(map(id, self._members.params())))
        self._notice_dtypes()
        window.extras.update(extras or {})
        if self._accumulate == 1 and not (self._replicas or window.count):
            return self._step(given if weight else {}, 1.0 if weight else 0.0)
        with interrupts.uninterrupted():
            window.fold(given, weight)
            window.add(None, weight)
            self._set_sync()
        return self.step() if window.count >= self._accumulate else None

    @uncompiled
    def step(self) -> StepReport:
        """Closes the window: one update from all that it holds. It also clears the gradients."""
        window = self._window
        if self._replicas and window.joined is None:
            self._replicas.send(window, self._members.params())
        if window.joined is not None or not window.count:
            return self._step(None, 1.0)
        if window.held and not window.sums:
            return self._step(None, 1.0)
        self._fold_held()
        if window.loss_sum is not None and (by_hand := self._holders.take(self._members.params())):
            window.fold(by_hand, 1.0)  # from a backward of the caller's own, as in an empty window
            window.add(None, 1.0)
        return self._step(window.sums, window.weight)

    def flush(self) -> StepReport | None:
        """Closes a short window, if there is one. With several ranks, all must call it."""
        window = self._window
        if self._replicas and window.joined is None:
            self._replicas.send(window, self._members.params())
        report = self.step() if window.count or window.joined else None
        self._reporter.log(wait=True)
        step.announce(self._members.owners, wait=True)
        return report

    def state_dict(self) -> dict[str, Any]:
        """The optimizers, the loss scale and a half-filled window."""
        self._admit(1)
        self._notice_dtypes()
        return saving.save(self._members, self._scaler, self._window)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint. One that does not fit is refused, with nothing changed."""
        with interrupts.uninterrupted():
            window = saving.load(self._members, self._scaler, state_dict)
            self._holders.take(self._members.params())
            self._open(window)

    def __getstate__(self) -> dict[str, Any]:
        self._admit(1)
        self._scaler.value()
        sums = [self._window.sums.get(id(param)) for param in self._members.params()]
        return vars(self) | {"_replicas": None, "_holders": None, "sums": sums}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        sums = zip(self._members.params(), vars(self).pop("sums"), strict=True)
        self._window.sums = {id(param): total for param, total in sums if total is not None}
        self._attach(self._window)

    # Filling the window

    def _open(self, window: Window) -> None:
        self._window = window
        self._done: list[Conclusion] | None = None  # set once a backward has made the updates itself
        self._set_sync()

    def _closes(self) -> bool:
        """Whether the coming micro-batch is the window's last."""
        return self._window.count + 1 >= self._accumulate

    def _set_sync(self) -> None:
        """DDP reads this in the forward, so it is set a micro-batch ahead."""
        if self._replicas:
            self._replicas.set_sync(self._closes())

    def _notice_dtypes(self) -> None:
        if self._scaler.is_automatic and not self._window.count:
            has_half = any(param.dtype is torch.float16 for param in self._members.params())
            self._scaler.notice(has_half or bool(self._replicas and self._replicas.computes_in_half))

    def _check_mode(self) -> None:
        if self._in_backward:
            backward_mode.check(self._members.owners, self._accumulate, self._replicas, self._model is not None)
            self._members.check_disjoint()

    def _admit(self, weight: float | torch.Tensor) -> float:
        """Makes room for another micro-batch."""
        weight, engine = checks.number("weight", weight), self._members.owners[0]._engine
        if self._window.joined is not None or self._done is not None:
            raise RuntimeError("the last backward closed the window: call step() first, or raise `accumulate`")
        if weight != 1 and self._model is None and ranks.are_several() and engine.settings.norm_group is None:
            engine.warn_once("weights", "micro-batch weights are summed over ranks only with Stepper(model=...)")
        self._fold_held()
        return weight

    def _fold_held(self) -> None:
        if self._window.held is not None:
            with interrupts.uninterrupted():
                self._window.fold(self._holders.take(self._members.params()), self._window.held)
                self._window.held = None

    def _differentiate(self, scaled: torch.Tensor, weight: float) -> None:
        """A micro-batch of weight 0 is differentiated too, as other ranks may wait for it, but it gives zeros."""
        with contextlib.ExitStack() as hooks:
            for holder in () if weight else map(self._holders.holder, self._members.params()):
                if holder is not None and holder.requires_grad:
                    hooks.enter_context(holder.register_hook(lambda gradient: gradient.clone().zero_()))
            if scaled.requires_grad:
                scaled.backward()

    def _backward_here(self, scaled: torch.Tensor, loss: torch.Tensor, weight: float) -> None:
        if self._replicas:
            self._replicas.set_sync(False)
        try:
            self._differentiate(scaled, weight)
            with interrupts.uninterrupted():
                self._window.add(loss, weight)
                self._window.held = weight
                if self._accumulate > 1 or self._replicas:
                    self._fold_held()
        except BaseException:
            if self._window.held is None:
                self._holders.take(self._members.params())  # half a backward is of no use
            raise
        finally:
            self._set_sync()

    def _backward_across_ranks(
        self, across: replicas.Replicas, scaled: torch.Tensor, loss: torch.Tensor, weight: float
    ) -> None:
        self._window.add(loss, weight)
        share = across.prepare_backward(self._window, self._members.params())
        with torch.enable_grad():
            self._differentiate(scaled * devices.move(share * weight, scaled.device), weight)

    def _update_in_backward(self, scaled: torch.Tensor, loss: torch.Tensor, weight: float) -> None:
        self._check_mode()
        surveys, scaling = step.begin(self._members.owners), self._scaling(1.0 if weight else 0.0)
        outcomes: list[list[Outcome]] = [[] for _ in surveys]
        try:
            if weight:
                backward_mode.run(scaled, surveys, scaling, outcomes)
        except BaseException:
            self._holders.take(self._members.params())
            if any(outcomes):
                self._scaler.follow(step.conclude(surveys, outcomes, scaling))
            raise
        self._window.add(loss, weight)
        self._done = step.conclude(surveys, outcomes, scaling)

    # Closing it

    def _scaling(self, divisor: float) -> Scaling:
        joined = self._window.joined
        has_weight = joined.share > 0 if joined else None if divisor else False
        return Scaling(self._scaler.value(), divisor or 1.0, has_weight=has_weight)

    def _step(self, given: Mapping[int, torch.Tensor] | None, divisor: float) -> StepReport:
        """`given` stands in for `.grad`. `divisor` is the weight that the gradients are sums over."""

        def close() -> None:
            conclusions = self._done or self._members.step(given, self._scaling(divisor))
            self._scaler.follow(conclusions)
            self._reporter.add(dict(zip(self._members.by_key, conclusions, strict=True)), self._window)
            if given is None or self._done:
                for param in self._members.params():
                    param.grad = None
            self._open(Window())

        if self._done:  # its hooks have fired already
            interrupts.uninterrupted()(close)()
        else:
            self._members.as_step(close)
        try:
            self._reporter.log(wait=False)
        finally:
            step.announce(self._members.owners)
        assert self._reporter.last is not None
        return self._reporter.last


def _check_loss(loss: object, weight: float) -> None:
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"the loss must be a tensor, not {type(loss).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(f"the loss must be one floating-point number, not {loss.dtype} of shape {list(loss.shape)}")
    if weight and not loss.requires_grad:
        raise ValueError("the loss does not require grad: was it computed under no_grad, or detached?")
