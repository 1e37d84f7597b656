"""Takes each backward's gradients into a Stepper's window, and has them ready for its step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from fusedstep.engine.engine import Engine
from fusedstep.engine.gradients import Total, as_floats
from fusedstep.engine.step import Given
from fusedstep.parallel.replicas import LocalGradients, Replicas
from fusedstep.stepper.arrivals import Arrivals, is_trained
from fusedstep.stepper.ownership import Ownership
from fusedstep.stepper.screen import Screen
from fusedstep.stepper.sums import Sums
from fusedstep.stepper.window import Window
from fusedstep.util import devices
from fusedstep.util.signals import Uninterrupted


@dataclasses.dataclass(frozen=True)
class SumOptions:
    """The Stepper's keywords of these names."""

    sum_format: str | None
    offload_sums: bool
    drop_nonfinite: bool

    @property
    def folds_in_backward(self) -> bool:
        return self.sum_format is not None or self.offload_sums


class Accumulator:
    def __init__(self, replicas: Replicas | None, accumulate: int, options: SumOptions, engine: Engine) -> None:
        self._replicas = replicas
        self._folds_in_backward = options.folds_in_backward
        self._screen = Screen() if options.drop_nonfinite else None
        self.needs_no_sums = accumulate == 1 and not (replicas or self._folds_in_backward or self._screen)
        self._watching: list[Any] = []  # hooks that notice a backward of the user's own while gradients are held
        self.local_gradients = replicas or LocalGradients()
        self.window = Window()
        self.sums = Sums(engine, options.sum_format, options.offload_sums)
        self.ownership = Ownership(self.local_gradients, engine.warn_once)
        self.params: list[torch.Tensor] = []

    def open(self, window: Window, totals: Mapping[int, Total]) -> None:
        self.window = window
        self.sums.restart(totals)
        self.ownership.reset()
        self._stop_watching()

    def follow(self, params: list[torch.Tensor]) -> None:
        if params is not self.params:
            self.params = params
            self.sums.follow(params)
        self.ownership.watch(params)

    def clear_gradients(self) -> None:
        self.local_gradients.clear(self.params)

    def add(self, gradients: Mapping[int, torch.Tensor], loss: torch.Tensor | None, weight: float) -> None:
        """Takes a micro-batch into the window. Call it with signals held back.

        While a window has only micro-batches that were dropped, its sums are the last of those. If it closes so, its
        step is skipped and explained as any other with such gradients.
        """
        window = self.window
        is_dropped = self._screen is not None and weight and not self._screen.passes(self.params, gradients)
        if weight and window.dropped and not window.weight:
            self.sums.restart()
        if not (is_dropped and window.weight):
            self.sums.add(gradients, weight, window.count)
        if is_dropped:
            window.dropped += (window.count,)
        window.add(loss, 0 if is_dropped else weight)

    def _fold(self, loss: torch.Tensor | None, weight: float) -> None:
        """Takes what is in `.grad` into the window, as a micro-batch."""
        self.add(self.local_gradients.collect(self.params), loss, weight)
        self.clear_gradients()
        self.ownership.reset()

    def fold_held(self, *_: object) -> None:
        if self.window.held is not None:
            with Uninterrupted():
                are_expected = self.ownership.are_expected
                self.sums.add(self.local_gradients.collect(self.params), self.window.held, self.window.count - 1)
                self.clear_gradients()
                self.ownership.reset()
                # Gradients that were sent are the same on all ranks, so sending them again does not change them.
                self.window.held, self.window.joined, self.ownership.are_expected = None, None, are_expected

    def watch(self) -> None:
        """A further backward would add to the held gradients, so they are taken away just before it does."""
        self._stop_watching()
        found = (self.local_gradients.watch(param, self.fold_held) for param in self.params if is_trained(param))
        self._watching = [watch for watch in found if watch is not None]

    def _stop_watching(self) -> None:
        while self._watching:
            self._watching.pop()[1].remove()

    def _differentiate(self, scaled: torch.Tensor, weight: float) -> None:
        """A micro-batch of weight 0 is differentiated too, as other ranks may wait for it, but it gives zeros."""
        self._stop_watching()
        if weight:
            self.ownership.during(scaled.backward)
            return
        with contextlib.ExitStack() as hooks:
            for param in filter(is_trained, self.params):
                if (handle := self.local_gradients.mute(param)) is not None:
                    hooks.enter_context(handle)
            if scaled.requires_grad:
                self.ownership.during(scaled.backward)

    def _differentiate_into_sums(self, scaled: torch.Tensor, weight: float) -> None:
        add = functools.partial(self.sums.add, weight=weight, micro_batch=self.window.count)
        arrivals = Arrivals([*filter(is_trained, self.params)], add)
        with arrivals.hooked(arrivals.add):
            self._differentiate(scaled, weight)
        arrivals.flush()

    def drop_failed_backward(self) -> None:
        """Half a backward is of no use."""
        self.local_gradients.recover()
        self.clear_gradients()
        self.ownership.reset()

    def backward_here(self, scaled: torch.Tensor, loss: torch.Tensor, weight: float) -> None:
        window = self.window
        if self._replicas:
            self._replicas.hold_back(True)
        try:
            if self._folds_in_backward:
                self._differentiate_into_sums(scaled, weight)
            else:
                self._differentiate(scaled, weight)
            if self.needs_no_sums:  # the step may then read `.grad` itself
                filled = window.copy()
                filled.held = weight
                filled.add(loss, weight)
                self.window = filled  # in one assignment, so that no signal needs holding back
            else:
                with Uninterrupted():
                    self._fold(loss, weight)
        except BaseException:
            if self.window.held is None:
                self.drop_failed_backward()
            raise
        finally:
            if self._replicas:
                self._replicas.hold_back(False)

    def backward_across_ranks(
        self, across: Replicas, scaled: torch.Tensor, loss: torch.Tensor, weight: float, has_outside_gradients: bool
    ) -> None:
        window = dataclasses.replace(self.window, held=weight)
        window.add(loss, weight)
        joined = across.join(window.tally(), self.params, [param.requires_grad for param in self.params])
        share = joined.share * weight
        try:
            outside = across.peek(self.params) if has_outside_gradients else {}
            for gradient in outside.values():  # they join this micro-batch
                if weight:
                    gradient.detach().mul_(devices.move(share, gradient.device))
                else:
                    gradient.detach().zero_()
            scaled = scaled * devices.move(share, scaled.device)
            window.joined = across.backward_and_send(scaled, lambda root: self._differentiate(root, weight), joined)
            self.window = window
        except BaseException:
            if self.window is not window:
                self.drop_failed_backward()
            raise

    def gather(self, alone: bool) -> None:
        """Brings all that the window has into its sums, and under DDP or FSDP2 on into `.grad`."""
        window = self.window
        if self._replicas:
            self._replicas.mend()
        # `apply_gradients` leaves `.grad` alone. In an empty window, the step reads it in place.
        if (
            not window.has_only_pairs
            and (alone or window.count)
            and self.ownership.meet(drops_foreign=bool(window.count))
        ):
            if not (window.count or (self._replicas and self._replicas.peek(self.params))):
                return
            with Uninterrupted():
                self._fold(None, 1.0)
        if across := self._replicas:
            try:
                with devices.outside_autograd():
                    totals = {key: as_floats(total) for key, total in self.sums.totals.items()}
                    send = functools.partial(across.send, window.tally(), self.params, totals)
                    window.joined = self.ownership.during(send)
            except BaseException:
                self.drop_failed_backward()  # the sums still have all of it
                raise

    def source(self) -> tuple[Given, float]:
        """The step's gradients, or None for those in `.grad`, and the weight that they are sums over."""
        window = self.window
        if window.joined is not None or not window.count or (window.held and not self.sums.totals):
            return window.kept, 1.0
        return self.sums.finished(), window.weight or float(bool(window.dropped))

    def keep_for_another_try(self) -> None:
        """After a step that raised. Other ranks may have made theirs, so this one must not need to send again."""
        window = self.window
        if window.held is not None:
            self.watch()
        elif window.joined is not None and window.kept is None:
            window.kept = self.local_gradients.find(self.params)
            self.clear_gradients()
