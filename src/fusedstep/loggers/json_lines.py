"""A JSON object for each step."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

from fusedstep.diagnose.metrics import plain, steps_per_second
from fusedstep.report import StepReport

_FIELDS = ("step", "applied", "reason", "grad_norm", "clip_factor", "lr", "nonfinite")
_SHARED_FIELDS = ("loss", "loss_scale", "seconds", "backends", "tensors", "extras")


class JsonLines:
    """Appends a line to `path` for each report. JSON has no NaN or infinity, so they are written as strings.

    The file is open only while a line is written: nothing waits in a buffer, and there is nothing to close.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).expanduser().absolute()
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.open("ab").close()  # a path that cannot be written fails now, not after the first step

    def __call__(self, report: StepReport) -> None:
        record = _fields(report, _FIELDS + _SHARED_FIELDS) | {"steps_per_second": steps_per_second(report)}
        record["tensors"] = {name: vars(stats) for name, stats in report.tensors.items()}  # with the rule's own numbers
        if report.cause:
            record |= _fields(report, ("suspects", "cause"))
        if report.dropped:
            record |= _fields(report, ("dropped",))
        if len(report.optimizers) > 1:
            record["optimizers"] = {key: _fields(own, _FIELDS) for key, own in report.optimizers.items()}
        line = json.dumps(_finite(plain(record)), allow_nan=False)
        with self._path.open("ab") as file:
            file.write(b"\n" * self._ends_mid_line() + f"{line}\n".encode())

    def _ends_mid_line(self) -> bool:
        """As a failed write, or a run that was killed, may leave the file."""
        if not self._path.is_file() or not self._path.stat().st_size:
            return False
        with self._path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read() != b"\n"


def _fields(report: StepReport, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(report, name) for name in names}


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    # "NaN", "Infinity" and "-Infinity", which both Python's float() and JavaScript's Number() read.
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
