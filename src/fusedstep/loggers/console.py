"""A line of text for each step."""

from __future__ import annotations

import math
import sys
from typing import TextIO

from fusedstep import checks
from fusedstep.loggers.values import plain
from fusedstep.report import StepReport

_MOST_NAMES = 3


class Console:
    """Prints every `every`-th update, every skip and every non-finite loss, to `file` or else to standard output."""

    def __init__(self, every: int = 1, *, file: TextIO | None = None) -> None:
        self._every = checks.integer("every", every, low=1)
        if file is not None and not hasattr(file, "write"):
            raise ValueError(f"invalid file: {file!r} (it must be open for writing text, as sys.stderr is)")
        self._file = file

    def __call__(self, report: StepReport) -> None:
        is_usual = report.applied and (report.loss is None or math.isfinite(report.loss))
        if not is_usual or report.step % self._every == 0:
            print(_line(report), file=sys.stdout if self._file is None else self._file, flush=True)


def _line(report: StepReport) -> str:
    extras = plain(report.extras)
    fields = [f"epoch {_text(extras.pop('epoch'))}"] if "epoch" in extras else []
    fields.append(f"step {report.step}")
    if report.loss is not None:
        fields.append(f"loss {_text(report.loss)}")
    fields += [f"lr {' '.join(map(_text, dict.fromkeys(report.lr)))}", f"grad norm {_text(report.grad_norm)}"]
    if report.loss_scale != 1:
        fields.append(f"loss scale {report.loss_scale:.10g}")
    fields += [f"{key} {_text(value)}" for key, value in extras.items()]
    if report.seconds is not None:
        fields.append(f"{report.seconds:.3f} s")
    if not report.applied:
        fields.append(f"skipped: {report.reason}{_culprits(report.nonfinite)}")
    return " | ".join(fields)


def _text(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else " ".join(str(value).split())


def _culprits(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return f" in {', '.join(names[:_MOST_NAMES])}{more}" if names else ""
