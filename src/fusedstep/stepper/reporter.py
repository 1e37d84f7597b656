"""A Stepper's reports: its optimizers' as one, and their way to the loggers."""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fusedstep.diagnose import suspects
from fusedstep.engine.result import NO_TROUBLE, Result, diagnose, first_reason
from fusedstep.parallel.replicas import Tally
from fusedstep.report import LazyReport, StepReport
from fusedstep.stepper.window import Window
from fusedstep.util import devices


class Reporter:
    def __init__(self, loggers: Iterable[Callable[[StepReport], object]]) -> None:
        self.loggers = [loggers] if callable(loggers) else list(loggers)
        for logger in self.loggers:
            if not callable(logger) or isinstance(logger, type):
                raise ValueError(f"invalid logger: {logger!r} (it must be a callable that takes a report)")
        self.last: StepReport | None = None
        self._is_known = True  # whether the host has the last step's verdict
        self._unlogged: list[StepReport] = []
        self._clock = time.perf_counter()

    def add(self, parts: Mapping[Hashable, Result], window: Window) -> None:
        joined, loss_sum, own_weight = window.joined, window.loss_sum, window.loss_weight
        found = loss_sum if joined is None else joined.totals
        numbers = devices.Readback(found.reshape(-1)) if isinstance(found, torch.Tensor) else found
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        extras, is_lost, is_joined = window.extras, window.phase == "lost", joined is not None

        def read_tally() -> Tally:
            figures = numbers.result().tolist() if isinstance(numbers, devices.Readback) else [numbers]
            return Tally(*figures) if is_joined else Tally(figures[0], own_weight, 0, 0, is_lost)

        def read_loss() -> float | None:
            tally = read_tally()
            return float(tally.loss_sum / tally.loss_weight) if tally.loss_weight else None

        self._is_known = True
        for part in parts.values():
            self._is_known &= part.is_known
            part.read_loss = read_loss
            if len(parts) > 1:
                part.peers = {key: weakref.ref(peer) for key, peer in parts.items()}
        of_window: dict[str, Any] = {"seconds": seconds, "extras": extras, "dropped": window.dropped}
        self.last = LazyReport(lambda: _summarise(parts, read_loss(), bool(read_tally().is_lost), of_window))
        if self.loggers:
            self._unlogged.append(self.last)

    def log(self, wait: bool) -> None:
        """A logger would wait for the device, so without `wait` a report that is not known yet is kept for later."""
        while len(self._unlogged) > (0 if wait or self._is_known else 1):
            report = self._unlogged.pop(0)
            with contextlib.ExitStack() as calls:  # one that raises does not silence the others
                for logger in reversed(self.loggers):
                    calls.callback(logger, report)


def _summarise(
    parts: Mapping[Hashable, Result], loss: float | None, is_lost: bool, of_window: dict[str, Any]
) -> StepReport:
    reports = {key: part.report() for key, part in parts.items()}
    own: Sequence[StepReport] = list(reports.values())
    unique = suspects.namer(report.parameters for report in own)
    is_troubled = any(part.is_troubled for part in parts.values())
    diagnosis = diagnose(parts, loss) if is_troubled else NO_TROUBLE
    reason = "failed backward" if is_lost else first_reason({report.reason for report in own})
    factors = [report.clip_factor for report in own if report.clip_factor is not None]
    return StepReport(
        applied=reason is None,
        reason=reason,
        step=max(report.step for report in own),
        grad_norm=own[0].grad_norm if len(own) == 1 else math.hypot(*(part.verdict.l2_norm for part in parts.values())),
        clip_factor=min(factors, default=None),
        lr=tuple(rate for report in own for rate in report.lr),
        loss_scale=own[0].loss_scale,
        nonfinite=tuple(unique(key, name) for key, report in reports.items() for name in report.nonfinite),
        backends=tuple(sorted({name for report in own for name in report.backends})),
        parameters={unique(key, name): p for key, report in reports.items() for name, p in report.parameters.items()},
        tensors={unique(key, name): s for key, report in reports.items() for name, s in report.tensors.items()},
        optimizers=reports,
        loss=loss,
        suspects=diagnosis.suspects,
        cause=diagnosis.cause,
        **of_window,
    )
