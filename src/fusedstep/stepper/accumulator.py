"""A Stepper's window with its sums, and the moves between them and `.grad` that the strategies are made of."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from fusedstep.engine.engine import Engine
from fusedstep.engine.gradients import Total, as_floats
from fusedstep.engine.step import Given
from fusedstep.parallel.replicas import Contribution, LocalGradients, Replicas
from fusedstep.stepper import screen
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
    shard_sums: bool
    drop_nonfinite: bool

    @functools.cached_property
    def folds_in_backward(self) -> bool:
        return self.sum_format is not None or self.offload_sums

    def needs_sums(self, accumulate: int) -> bool:
        return accumulate > 1 or self.folds_in_backward or self.drop_nonfinite


class Accumulator:
    def __init__(self, replicas: Replicas | None, options: SumOptions, engine: Engine) -> None:
        self.options = options
        self._screen = Screen() if options.drop_nonfinite else None
        self.may_send_early = self._screen is None  # or a micro-batch must be seen whole before any of it is sent
        self._watching: list[Any] = []  # hooks that notice a backward of the user's own while gradients are held
        self._has_other_ranks = replicas is not None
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

    def fold(self, loss: torch.Tensor | None, weight: float) -> None:
        """Takes what is in `.grad` into the window, as a micro-batch."""
        self.add(self.local_gradients.collect(self.params), loss, weight)
        self.clear_gradients()
        self.ownership.reset()

    def fold_held(self, *_: object) -> None:
        if self.window.phase == "held":
            with Uninterrupted():
                are_expected = self.ownership.are_expected
                self.sums.add(self.local_gradients.collect(self.params), self.window.held_weight, self.window.count - 1)
                self.clear_gradients()
                self.ownership.reset()
                # Gradients that were sent are the same on all ranks, so sending them again does not change them.
                self.window.phase, self.window.joined, self.ownership.are_expected = "filling", None, are_expected

    def watch(self) -> None:
        """A further backward would add to the held gradients, so they are taken away just before it does."""
        self._stop_watching()
        found = (self.local_gradients.watch(param, self.fold_held) for param in self.params if is_trained(param))
        self._watching = [watch for watch in found if watch is not None]

    def _stop_watching(self) -> None:
        while self._watching:
            self._watching.pop()[1].remove()

    def differentiate(self, scaled: torch.Tensor, weight: float) -> None:
        """A micro-batch of weight 0 is differentiated too, as other ranks may wait for it, but it gives zeros."""
        self._stop_watching()
        if weight:
            self.ownership.during(scaled.backward)
        elif scaled.requires_grad:
            with contextlib.ExitStack() as hooks:
                for handle in self.local_gradients.mute([*filter(is_trained, self.params)], scaled):
                    hooks.enter_context(handle)
                self.ownership.during(scaled.backward)

    @contextlib.contextmanager
    def folding(self, weight: Callable[[], float]) -> Iterator[Callable[[], None]]:
        """Under `sum_format`, gradients join the sums as they arrive. What it yields adds those that still wait."""
        if not self.options.folds_in_backward:
            yield lambda: None
            return
        micro_batch = self.window.count
        arrivals = Arrivals([*filter(is_trained, self.params)], lambda g: self.sums.add(g, weight(), micro_batch))
        with arrivals.hooked(arrivals.add, self.local_gradients.grad_target):
            yield arrivals.flush
        arrivals.flush()

    def drop_failed_backward(self) -> None:
        self.local_gradients.recover()
        self.clear_gradients()
        self.ownership.reset()

    def lose_window(self) -> None:
        """The micro-batch that failed counts, so that this rank closes the window when the others do."""
        self.window.phase = "lost"
        self.window.add(None, 0)
        self.sums.restart()

    def take_outside_gradients(self, alone: bool) -> bool:
        """As a last micro-batch, of weight 1.

        False if they are all that there is, and the step can read them in place.
        """
        window = self.window
        self.local_gradients.mend()
        if window.has_only_pairs or not (alone or window.count):  # `apply_gradients` leaves `.grad` alone
            return True
        if self.ownership.meet(drops_foreign=bool(window.count)):
            if not (window.count or (self._has_other_ranks and self.local_gradients.peek(self.params))):
                return False
            with Uninterrupted():
                self.fold(None, 1.0)
        return True

    def contribution(self, weight: float = 0, prepare: Callable[[], None] = lambda: None) -> Contribution:
        sums = self.sums
        return Contribution(self.params, lambda: sums.totals, lambda key: as_floats(sums.totals[key]), weight, prepare)

    def send(self, replicas: Replicas) -> None:
        window, tally, dropped = self.window, self.window.tally(), self.window.dropped
        try:
            if self._screen is not None:
                dropped, has_weight = screen.agree(dropped, bool(window.weight), replicas.groups)
                if window.dropped and not window.weight:  # the sums are of a bad micro-batch
                    if has_weight:
                        self.sums.restart()
                    else:
                        tally = tally._replace(weight=1)
            with devices.outside_autograd():
                joined = self.ownership.during(lambda: replicas.send(tally, self.contribution()))
        except BaseException:
            self.drop_failed_backward()  # the sums still have all of it
            raise
        if joined is not None:
            window.phase, window.joined, window.dropped = "sent", joined, dropped

    def source(self) -> tuple[Given, float]:
        """The step's gradients, or None for those in `.grad`, and the weight that they are sums over."""
        window = self.window
        if window.joined is not None or not window.count or self.holds_all():
            return window.kept, 1.0
        if window.phase == "lost":
            return {}, 0.0
        return self.sums.finished(), window.weight or float(bool(window.dropped))

    def holds_all(self) -> bool:
        """Whether `.grad` has the window's only gradients."""
        return self.window.phase == "held" and bool(self.window.held_weight) and not self.sums.totals

    def keep_for_another_try(self) -> None:
        """After a step that raised. Other ranks may have made theirs, so this one must not need to send again."""
        window = self.window
        if window.phase == "held":
            self.watch()
        elif window.phase == "sent" and window.kept is None:
            window.kept = self.local_gradients.find(self.params)
            self.clear_gradients()
