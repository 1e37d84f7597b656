"""The ways in which a backward's gradients reach the step. A Stepper chooses one when it is made."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from fusedstep.engine.engine import conclude
from fusedstep.parallel.replicas import Joined, Replicas, Tally
from fusedstep.stepper import in_backward
from fusedstep.stepper.accumulator import Accumulator
from fusedstep.stepper.optimizer_set import OptimizerSet
from fusedstep.stepper.scaler import Scaler
from fusedstep.stepper.window import Window
from fusedstep.util import devices
from fusedstep.util.signals import Uninterrupted


class MicroBatch(NamedTuple):
    scaled: torch.Tensor  # the loss to differentiate
    loss: torch.Tensor
    weight: float
    has_outside_gradients: bool  # in `.grad` already, and they join this micro-batch
    is_last: bool  # the step follows at once


class Summing:
    """Each backward stays on its rank, and its gradients join the sums. Those are sent when the window closes."""

    def __init__(self, accumulator: Accumulator, replicas: Replicas | None) -> None:
        self._accumulator = accumulator
        self._replicas = replicas

    def add(self, batch: MicroBatch) -> None:
        """If it raises, the caller calls `abort`."""
        accumulator, replicas = self._accumulator, self._replicas
        if replicas:
            replicas.hold_back(True)
        try:
            with accumulator.folding(lambda: batch.weight) as fold_waiting:
                if replicas and batch.is_last and accumulator.may_send_early:
                    if self._add_and_send(replicas, batch, fold_waiting):
                        return
                else:
                    accumulator.differentiate(batch.scaled, batch.weight)
            with Uninterrupted():
                accumulator.fold(batch.loss, batch.weight)
        finally:
            if replicas:
                replicas.hold_back(False)

    def _add_and_send(self, replicas: Replicas, batch: MicroBatch, fold_waiting: Callable[[], None]) -> bool:
        """False if the window is still to be sent, and the gradients are still to be added to it."""
        accumulator = self._accumulator
        window = accumulator.window.copy()
        window.add(batch.loss, batch.weight)
        backward = functools.partial(accumulator.differentiate, weight=batch.weight)
        own = accumulator.contribution(batch.weight, fold_waiting)
        send = functools.partial(replicas.send_during, backward, batch.scaled, window.tally(), own)
        window.joined = accumulator.ownership.during(send)
        if window.joined is not None:
            window.phase = "sent"
            accumulator.window = window
        return window.joined is not None

    def abort(self) -> None:
        """After a backward that raised. Half a backward is of no use."""
        accumulator = self._accumulator
        if accumulator.window.phase in ("held", "sent"):  # a signal handler has raised, after all was done
            return
        accumulator.drop_failed_backward()
        if accumulator.options.folds_in_backward:
            accumulator.lose_window()

    def close(self, alone: bool) -> None:
        """Brings all that the window has into its sums, and under DDP or FSDP2 on into `.grad`."""
        if self._accumulator.take_outside_gradients(alone) and self._replicas:
            self._accumulator.send(self._replicas)


class InPlace(Summing):
    """In one process without accumulation, the step reads `.grad` itself."""

    def add(self, batch: MicroBatch) -> None:
        accumulator = self._accumulator
        accumulator.differentiate(batch.scaled, batch.weight)
        filled = accumulator.window.copy()
        filled.phase, filled.held_weight = "held", batch.weight
        filled.add(batch.loss, batch.weight)
        accumulator.window = filled  # in one assignment, so that no signal needs holding back


class SendingAtOnce(Summing):
    """Without accumulation there are no sums, and the one backward sends its gradients as it goes."""

    _replicas: Replicas

    def add(self, batch: MicroBatch) -> None:
        accumulator, replicas, weight = self._accumulator, self._replicas, batch.weight
        if not (batch.loss.requires_grad and replicas.sends_in_backward()):
            return super().add(batch)
        window = dataclasses.replace(accumulator.window, phase="held", held_weight=weight)
        window.add(batch.loss, weight)
        params = accumulator.params
        joined = replicas.join(window.tally(), params, [param.requires_grad for param in params])
        share = joined.share * weight
        for gradient in replicas.peek(params).values() if batch.has_outside_gradients else ():
            if weight:
                gradient.detach().mul_(devices.move(share, gradient.device))
            else:
                gradient.detach().zero_()
        backward = functools.partial(accumulator.differentiate, weight=weight)
        window.joined = replicas.backward_and_send(_weighted(batch, joined), backward, joined)
        accumulator.window = window


class SummingShards(Summing):
    """FSDP2 reduces each backward, so the ranks' micro-batches count as one, of their mean weight.

    Every rank then has the same window, as if it were one process, and closing it sends nothing.
    """

    _replicas: Replicas

    def add(self, batch: MicroBatch) -> None:
        accumulator, replicas = self._accumulator, self._replicas
        joined = _join_alone(replicas, batch, accumulator)
        # The first gradients come well after these numbers, so reading them then does not leave a GPU idle.
        on_host, size = devices.Readback(joined.totals), replicas.rank_and_size[1]
        total = functools.cache(lambda: Tally(*on_host.result().tolist()))
        with accumulator.folding(lambda: total().weight / size):
            backward = functools.partial(accumulator.differentiate, weight=batch.weight)
            replicas.backward_and_send(_weighted(batch, joined), backward, joined)
        loss = torch.tensor(total().loss_sum / (total().weight or 1), dtype=torch.float64, device=devices.CPU)
        with Uninterrupted():
            accumulator.fold(loss, total().weight / size)

    def close(self, alone: bool) -> None:
        self._accumulator.take_outside_gradients(alone)


class Updating(Summing):
    """The backward itself updates each bucket of tensors."""

    def __init__(
        self, accumulator: Accumulator, replicas: Replicas | None, optimizers: OptimizerSet, scaler: Scaler
    ) -> None:
        super().__init__(accumulator, replicas)
        self._optimizers = optimizers
        self._scaler = scaler

    def add(self, batch: MicroBatch) -> None:
        self._optimizers.as_step(functools.partial(self._update, batch))

    def _update(self, batch: MicroBatch) -> None:
        accumulator, replicas = self._accumulator, self._replicas
        joined = _join_alone(replicas, batch, accumulator) if replicas else None
        steps = self._optimizers.begin(self._scaler.known_inputs(1.0 if batch.weight or joined else 0.0, joined))

        def update(loss: torch.Tensor) -> None:
            with in_backward.updating(loss, self._optimizers.all, steps):
                accumulator.differentiate(loss, batch.weight)

        try:
            if replicas and joined:
                replicas.backward_and_send(_weighted(batch, joined), update, joined)
            elif batch.weight:
                update(batch.scaled)
        except BaseException:
            if any(own.results for own in steps):
                self._scaler.follow(conclude(steps))
            raise
        window = accumulator.window
        window.add(batch.loss, batch.weight)
        window.phase, window.joined, window.results = "applied", joined, conclude(steps)

    def abort(self) -> None:
        if self._accumulator.window.phase != "applied":
            super().abort()

    def close(self, alone: bool) -> None:
        self._accumulator.take_outside_gradients(alone)


def _join_alone(replicas: Replicas, batch: MicroBatch, accumulator: Accumulator) -> Joined:
    """Joins the ranks' weights of this one micro-batch."""
    window = Window()
    window.add(batch.loss, batch.weight)
    return replicas.join(window.tally(), accumulator.params, ())


def _weighted(batch: MicroBatch, joined: Joined) -> torch.Tensor:
    """The loss whose gradient, averaged over the ranks, is that of their joined batch."""
    return batch.scaled * devices.move(joined.share * batch.weight, batch.scaled.device)
