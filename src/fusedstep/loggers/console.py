"""A line of text for each step."""

from __future__ import annotations

import math
import sys
from typing import TextIO

from fusedstep.diagnose.metrics import plain
from fusedstep.report import StepReport
from fusedstep.util import checks, text

_MOST_RATES = 3


class Console:
    """Prints every `every`-th update, every skip and every non-finite loss, to `file` or else to standard output."""

    _is_torn = False  # the last write failed, and may have left half a line

    def __init__(self, every: int = 1, *, file: TextIO | None = None) -> None:
        self._every = checks.integer("every", every, low=1)
        if file is not None and not hasattr(file, "write"):
            raise ValueError(f"invalid file: {file!r} (it must be open for writing text, as sys.stderr is)")
        self._file = file

    def __call__(self, report: StepReport) -> None:
        is_usual = report.applied and not (report.cause or report.dropped)
        is_usual &= report.loss is None or math.isfinite(report.loss)
        if is_usual and report.step % self._every:
            return
        line, file = "\n" * self._is_torn + f"{_line(report)}\n", sys.stdout if self._file is None else self._file
        self._is_torn = True
        try:
            print(text.encodable(line, getattr(file, "encoding", None) or "utf-8"), end="", file=file, flush=True)
        except UnicodeEncodeError:  # a stream need not say what its encoding is
            print(text.encodable(line, "ascii"), end="", file=file, flush=True)
        self._is_torn = False


def _line(report: StepReport) -> str:
    extras = plain(report.extras)
    fields = [f"epoch {_shown(extras.pop('epoch'))}"] if "epoch" in extras else []
    fields.append(f"step {report.step}")
    if report.loss is not None:
        fields.append(f"loss {_shown(report.loss)}")
    fields += [f"lr {_rates(report.lr)}", f"grad norm {_shown(report.grad_norm)}"]
    if report.loss_scale != 1:
        fields.append(f"loss scale {report.loss_scale:.10g}")
    fields += [f"{key} {_shown(value)}" for key, value in extras.items()]
    if report.seconds is not None:
        fields.append(f"{report.seconds:.3f} s")
    if not report.applied:
        fields.append(f"skipped: {report.cause or report.reason}")
    elif report.cause:  # inside backward, each tensor has its own verdict
        fields.append(f"partly skipped: {report.cause}")
    elif report.dropped:
        fields.append(f"micro-batches dropped: {', '.join(map(str, report.dropped))}")
    return text.one_line(" | ".join(fields))


def _shown(value: object) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _rates(rates: tuple[float, ...]) -> str:
    distinct = dict.fromkeys(map(_shown, rates))
    if len(distinct) <= _MOST_RATES:
        return " ".join(distinct)
    return f"{_shown(min(rates))} to {_shown(max(rates))} ({len(rates)} groups)"
