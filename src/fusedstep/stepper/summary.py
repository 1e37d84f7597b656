"""A Stepper's report: its optimizers' reports as one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from fusedstep.engine.outcome import Conclusion, first_reason
from fusedstep.report import StepReport


def summarise(
    conclusions: Mapping[Hashable, Conclusion], loss: float | None, seconds: float, extras: dict[str, Any]
) -> StepReport:
    reports = {key: conclusion.report for key, conclusion in conclusions.items()}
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
