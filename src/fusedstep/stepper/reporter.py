"""A Stepper's reports: its optimizers' as one, and their way to the loggers."""

from __future__ import annotations

import contextlib
import math
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from fusedstep import devices
from fusedstep.engine.outcome import Conclusion, first_reason
from fusedstep.report import LazyReport, StepReport
from fusedstep.stepper.window import Window


class Reporter:
    def __init__(self, loggers: Iterable[Callable[[StepReport], object]]) -> None:
        self._loggers = [loggers] if callable(loggers) else list(loggers)
        for logger in self._loggers:
            if not callable(logger) or isinstance(logger, type):
                raise ValueError(f"invalid logger: {logger!r} (it must be a callable that takes a report)")
        self.last: StepReport | None = None
        self._is_known = True  # whether the host has the last step's verdict
        self._unlogged: list[StepReport] = []
        self._clock = time.perf_counter()

    def add(self, conclusions: Mapping[Hashable, Conclusion], window: Window) -> None:
        totals = None if (found := window.loss_totals()) is None else devices.Readback(found)
        now = time.perf_counter()
        seconds, extras, self._clock = now - self._clock, window.extras, now

        def write() -> StepReport:
            loss, weight = (0, 0) if totals is None else totals.result().tolist()
            return _summarise(conclusions, loss / weight if weight else None, seconds, extras)

        self.last = LazyReport(write)
        self._is_known = all(conclusion.is_known for conclusion in conclusions.values())
        if self._loggers:
            self._unlogged.append(self.last)

    def log(self, wait: bool) -> None:
        """A logger would wait for the device, so without `wait` a report that is not known yet is kept for later."""
        while len(self._unlogged) > (0 if wait or self._is_known else 1):
            report = self._unlogged.pop(0)
            with contextlib.ExitStack() as calls:  # one that raises does not silence the others
                for logger in reversed(self._loggers):
                    calls.callback(logger, report)


def _summarise(
    conclusions: Mapping[Hashable, Conclusion], loss: float | None, seconds: float, extras: dict[str, Any]
) -> StepReport:
    reports = {key: conclusion.write() for key, conclusion in conclusions.items()}
    own: Sequence[StepReport] = list(reports.values())
    uses = Counter(name for report in own for name in report.parameters)

    def unique(key: Hashable, name: str) -> str:
        return name if uses[name] == 1 else f"{key}/{name}"

    reason = first_reason({report.reason for report in own})
    factors = [report.clip_factor for report in own if report.clip_factor is not None]
    return StepReport(
        applied=reason is None,
        reason=reason,
        step=max(report.step for report in own),
        grad_norm=own[0].grad_norm if len(own) == 1 else math.hypot(*(c.l2_norm for c in conclusions.values())),
        clip_factor=min(factors, default=None),
        lr=tuple(rate for report in own for rate in report.lr),
        loss_scale=own[0].loss_scale,
        nonfinite=tuple(unique(key, name) for key, report in reports.items() for name in report.nonfinite),
        backends=tuple(sorted({name for report in own for name in report.backends})),
        parameters={unique(key, name): p for key, report in reports.items() for name, p in report.parameters.items()},
        tensors={unique(key, name): s for key, report in reports.items() for name, s in report.tensors.items()},
        optimizers=reports,
        loss=loss,
        seconds=seconds,
        extras=extras,
    )
