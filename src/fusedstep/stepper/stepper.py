"""The whole step: loss scale, accumulation, several optimizers, loggers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any, Literal

import torch

from fusedstep.clip import GlobalNorm
from fusedstep.compat import internals, modes, old_pickles
from fusedstep.compiler.formats import sum_formats
from fusedstep.engine import cuda_graphs
from fusedstep.engine.gradients import StoredSum, Total, read_pairs
from fusedstep.engine.step import Given
from fusedstep.loss_scale import LossScale, ScaleState
from fusedstep.parallel import ddp, fsdp, fsdp_public, ranks
from fusedstep.parallel.replicas import Replicas
from fusedstep.report import StepReport
from fusedstep.stepper import refusals, saving, strategies
from fusedstep.stepper.accumulator import Accumulator, SumOptions
from fusedstep.stepper.optimizer_set import Optimizers, OptimizerSet
from fusedstep.stepper.reporter import Reporter
from fusedstep.stepper.scaler import Scaler
from fusedstep.stepper.strategies import MicroBatch
from fusedstep.stepper.window import Window
from fusedstep.util import checks
from fusedstep.util.signals import Uninterrupted

_AS_IT_IS = contextlib.nullcontext()
_dtype = attrgetter("dtype")
_PICKLED = ("count", "weight", "loss_sum", "loss_weight", "phase", "dropped", "extras")  # of the window
_CLOSED = "the last backward closed the window: call step() first, or raise `accumulate`"
_as_batch = functools.partial(tuple.__new__, MicroBatch)  # without a Python call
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
        sum_format: "fp32", "bf16" or "int8": add each gradient to a sum in this format as it arrives, and free it.
            A backward that raises then costs the window.
        offload_sums: keep a GPU's sums in host memory. Without a `sum_format` it implies "fp32".
        shard_sums: under FSDP2, let each backward reduce its gradients, and keep only this rank's shard of the sums.
        drop_nonfinite: leave out a micro-batch whose gradient is not finite, and step on the others.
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
        sum_format: Literal["fp32", "bf16", "int8"] | None = None,
        offload_sums: bool = False,
        shard_sums: bool = False,
        drop_nonfinite: bool = False,
    ) -> None:
        before = set(vars(self))
        self._accumulate = checks.integer("accumulate", accumulate, low=1)
        self._in_backward = checks.flag("in_backward", in_backward)
        self._clip = _limit(clip)
        self._sum_options = SumOptions(
            None if sum_format is None else checks.choice("sum_format", sum_format, sum_formats.MODES),
            checks.flag("offload_sums", offload_sums),
            checks.flag("shard_sums", shard_sums),
            checks.flag("drop_nonfinite", drop_nonfinite),
        )
        self._optimizers = OptimizerSet(optimizers, self._in_backward, self._clip is not None)
        if not self._sum_options.folds_in_backward:
            asked = {key: value for each in self._optimizers.all for key, value in each.engine.sums_asked_for.items()}
            self._sum_options = dataclasses.replace(self._sum_options, **asked)
        self._scaler = Scaler(loss_scale)
        self._reporter = Reporter(loggers)
        if model is not None and not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._model = model
        self._needs_sums = self._sum_options.needs_sums(self._accumulate)
        self._takes_gradients_early = self._in_backward or self._sum_options.folds_in_backward
        self._replicas = None if model is None else self._find_replicas(model)
        if model is not None:
            self._optimizers.attach(model)
        self._check_mode()
        if len(self._optimizers.all) > 1:
            self._optimizers.check_disjoint()

        self._lock = threading.RLock()
        engine = self._optimizers.all[0].engine
        self._accumulator = Accumulator(self._replicas, self._sum_options, engine)
        self._strategy = self._choose_strategy()
        if self._replicas and self._needs_sums:
            refusals.warn_of_whole_sums(self._optimizers, self._replicas, self._sum_options)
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
            self._accumulator.window.extras.update(extras)
            return self.step() if self._accumulator.window.count >= self._accumulate else None

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to differentiate."""
        with self._lock:
            self._look()
            if self._replicas:
                self._replicas.look_at(loss)
            self._notice_dtypes()
            self._accumulator.ownership.drop_foreign()
            self._accumulator.ownership.are_expected = True
            if self._replicas:
                self._replicas.hold_back(self._needs_sums)
            return self._scaler.apply(loss)

    @internals.uncompiled
    def backward(self, loss: torch.Tensor, weight: float | torch.Tensor = 1) -> None:
        """Adds a micro-batch to the window. One of weight 0 adds nothing, whatever its loss."""
        with self._lock:
            replicas, accumulator = self._replicas, self._accumulator
            if replicas and isinstance(loss, torch.Tensor):
                replicas.look_at(loss)
            weight = self._make_room(weight)
            _check_loss(loss, weight)
            if replicas and replicas.sends_in_backward() and accumulator.window.weight:
                raise RuntimeError(_CLOSED)
            if replicas and replicas.mend():
                raise RuntimeError("an earlier backward raised, and FSDP2 had not recovered: compute the loss again")
            has_outside_gradients = accumulator.ownership.meet(drops_foreign=True)
            if self._takes_gradients_early:
                self._check_mode()
            is_last = self._steps_at_once and accumulator.window.count + 1 >= self._accumulate
            with _AS_IT_IS if torch.is_grad_enabled() else torch.enable_grad():
                batch = _as_batch((self._scaler.apply(loss), loss, weight, has_outside_gradients, is_last))
                try:
                    self._strategy.add(batch)
                except BaseException as error:
                    self._after_failure(is_last and isinstance(error, Exception))
                    raise
            if not self._steps_at_once and accumulator.window.phase == "held":
                accumulator.watch()

    @internals.uncompiled
    def apply_gradients(
        self, pairs: Iterable[Any], weight: float | torch.Tensor = 1, *, extras: Mapping[str, Any] | None = None
    ) -> StepReport | None:
        """`optimize` for gradients made by hand from `scale(loss)`, as `(gradient, parameter)` pairs."""
        with self._lock:
            weight, window = self._make_room(weight), self._accumulator.window
            if self._replicas and self._replicas.name == "FSDP2":
                raise ValueError(
                    "apply_gradients does not work with an FSDP2 model, whose gradients come from backward"
                )
            given = read_pairs(pairs, dict.fromkeys(map(id, self._accumulator.params)))
            window.extras.update(extras or {})
            if not (self._needs_sums or self._replicas) and not window.count:
                return self._step((given, 1.0) if weight else ({}, 0.0))
            with Uninterrupted():
                self._accumulator.add(given, None, weight)
                window.has_pairs = True
            self._accumulator.ownership.are_expected = False
            return self.step() if window.count >= self._accumulate else None

    @internals.uncompiled
    def step(self) -> StepReport:
        """Closes the window: one update from all that it holds. It also clears the gradients."""
        with self._lock:
            window = self._accumulator.window
            if self._is_stepping:
                raise RuntimeError(_STEPPING)
            if window.joined is None and window.phase != "applied" and not self._accumulator.holds_all():
                self._gather()
            return self._step()

    def flush(self) -> StepReport | None:
        """Closes a short window, if there is one. With several ranks, all must call it."""
        with self._lock:
            if self._replicas and self._accumulator.window.joined is None and not self._is_stepping:
                self._gather(alone=False)
            report = self.step() if self._accumulator.window.count or self._accumulator.window.joined else None
            self._reporter.log(wait=True)
            self._optimizers.announce(wait=True)
            return report

    def state_dict(self) -> dict[str, Any]:
        """The optimizers, the loss scale and a half-filled window."""
        with self._lock:
            self._make_room(1)
            window, totals = self._accumulator.window, self._accumulator.sums.finished()
            return saving.save(self._optimizers, self._scaler, window, totals, self._replicas)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint. One that does not fit is refused, with nothing changed."""
        with self._lock, Uninterrupted():
            if self._is_stepping:
                raise RuntimeError(_STEPPING)
            self._look()
            sums, obstacle = self._accumulator.sums, self._obstacle()
            window, totals = saving.load(self._optimizers, self._scaler, sums, state_dict, self._replicas, obstacle)
            self._accumulator.clear_gradients()
            self._open(window, totals)

    def __getstate__(self) -> dict[str, Any]:
        """It names no internal class, so that any later release can open it."""
        self._make_room(1)
        self._scaler.value()
        optimizer_set, scale, window = self._optimizers.by_key, self._scaler.state, self._accumulator.window
        arguments: dict[str, Any] = {
            "optimizers": {key: managed.given for key, managed in optimizer_set.items()},
            "model": self._model,
        }
        arguments |= {"accumulate": self._accumulate, "in_backward": self._in_backward, "clip": self._clip}
        arguments |= dataclasses.asdict(self._sum_options)
        totals = map(self._accumulator.sums.finished().get, map(id, self._accumulator.params))
        return {
            "arguments": arguments | {"loss_scale": self._scaler.choice, "loggers": self._reporter.loggers},
            "progress": {
                key: managed.engine.store.progress for key, managed in optimizer_set.items() if not managed.is_fused
            },
            "scale": scale and dataclasses.asdict(scale),
            "window": {key: getattr(window, key) for key in _PICKLED},
            "sums": [StoredSum.parts_of(total) if isinstance(total, StoredSum) else total for total in totals],
            "report": self.report,
            "attributes": {key: value for key, value in vars(self).items() if key not in self._own_attributes},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = old_pickles.stepper(state)
        Stepper.__init__(self, **state["arguments"])
        vars(self).update(state["attributes"])
        for key, record in state["progress"].items():
            self._optimizers.by_key[key].engine.store.replace(record=record)
        self._scaler.restore(state["scale"] and ScaleState(**state["scale"]))
        self._reporter.last = state["report"]
        totals = {
            id(param): self._accumulator.sums.adopt(param, *total) if isinstance(total, tuple) else total
            for param, total in zip(self._accumulator.params, state["sums"], strict=True)
            if total is not None
        }
        self._open(Window(**state["window"]), totals)

    # Filling the window

    def _open(self, window: Window, totals: Mapping[int, Total] = {}) -> None:
        self._accumulator.open(window, totals)
        self._steps_at_once = False

    def _look(self) -> None:
        """Follows changes to the parameters."""
        self._accumulator.follow(self._optimizers.params())

    def _find_replicas(self, model: torch.nn.Module) -> Replicas | None:
        reduces_each_backward = self._in_backward or (self._sum_options.shard_sums and self._needs_sums)
        found = fsdp_public.find(model, self._optimizers.params()) if reduces_each_backward else None
        return found or fsdp.find(model, self._needs_sums) or ddp.find(model, self._needs_sums)

    def _choose_strategy(self) -> strategies.Summing:
        accumulator, replicas = self._accumulator, self._replicas
        if self._in_backward:
            return strategies.Updating(accumulator, replicas, self._optimizers, self._scaler)
        if self._needs_sums:
            kind = strategies.SummingShards if self._sum_options.shard_sums else strategies.Summing
            return kind(accumulator, replicas)
        return (strategies.SendingAtOnce if replicas else strategies.InPlace)(accumulator, replicas)

    def _check_mode(self) -> None:
        refusals.check(
            self._optimizers,
            self._replicas,
            self._sum_options,
            accumulate=self._accumulate,
            in_backward=self._in_backward,
            clips=self._clip is not None,
            has_model=self._model is not None,
        )

    def _obstacle(self) -> str | None:
        """Why this Stepper could not go on with a half-filled window."""
        if self._in_backward:
            return "in_backward=True keeps no sums"
        if self._replicas and self._replicas.sends_in_backward():
            return f"with accumulate=1, {self._replicas.name} sends each backward's gradients at once"
        return None

    def _make_room(self, weight: float | torch.Tensor) -> float:
        """Makes room for another micro-batch."""
        cuda_graphs.refuse_stepper()
        modes.refuse_fake("a Stepper")
        weight, engine = checks.number("weight", weight), self._optimizers.all[0].engine
        if self._is_stepping:
            raise RuntimeError(_STEPPING)
        if self._accumulator.window.joined is not None or self._accumulator.window.phase == "applied":
            raise RuntimeError(_CLOSED)
        may_be_ddp = weight != 1 and self._model is None and ranks.are_several()
        if may_be_ddp and (engine.settings.norm_group is None or self._optimizers.zeros):
            engine.warn_once("weights", "micro-batch weights are summed over ranks only with Stepper(model=...)")
        self._look()
        self._accumulator.fold_held()
        self._notice_dtypes()
        return weight

    def _notice_dtypes(self) -> None:
        if self._scaler.is_automatic and not self._accumulator.window.count:
            has_half = torch.float16 in map(_dtype, self._accumulator.params)
            computes_in_half = self._replicas.computes_in_half if self._replicas else False
            if has_half or computes_in_half is not None:
                self._scaler.notice(has_half or bool(computes_in_half))

    def _after_failure(self, is_last: bool) -> None:
        """A lost window is closed at once, unless other ranks may know nothing of it and go on filling theirs."""
        self._strategy.abort()
        if self._accumulator.window.phase != "lost":
            return
        if self._replicas is None or self._replicas.fails_together:
            with Uninterrupted():
                try:
                    self._step()
                finally:
                    self._open(Window())
        elif is_last:
            self.step()

    # Closing it

    def _gather(self, alone: bool = True) -> None:
        self._look()
        self._accumulator.fold_held()
        self._notice_dtypes()
        self._strategy.close(alone)

    def _step(self, source: tuple[Given, float] | None = None) -> StepReport:
        def close() -> None:
            # Only now, as a hook may have moved the gradients.
            window = self._accumulator.window
            given, divisor = source or ((None, 1.0) if window.results else self._accumulator.source())
            self._is_stepping = True
            try:
                results = window.results or self._optimizers.step(
                    given, self._scaler.known_inputs(divisor, window.joined, self._clip)
                )
            finally:
                self._is_stepping = False
            self._scaler.follow(results, has_dropped=bool(self._accumulator.window.dropped))
            self._reporter.add(dict(zip(self._optimizers.by_key, results, strict=True)), self._accumulator.window)
            if given is None:
                self._accumulator.clear_gradients()
            self._open(Window())
            if self._replicas:
                self._replicas.drop_copies()

        try:
            if self._accumulator.window.results:  # its hooks have fired already
                with Uninterrupted():
                    close()
            else:
                self._optimizers.as_step(close)
        except BaseException:
            self._accumulator.keep_for_another_try()
            raise
        try:
            self._reporter.log(wait=False)
        finally:
            self._optimizers.announce()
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
