"""Scalars and histograms in TensorBoard's event files."""

from __future__ import annotations

import io
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fusedstep.diagnose.metrics import scalars
from fusedstep.parallel import shards
from fusedstep.report import StepReport
from fusedstep.util import checks, devices, text

_BINS = 64
_CHUNK = 2**18
_OF_ANY_STEP = ("loss", "loss_scale", "skipped", "steps_per_second", "extras")


class TensorBoard:
    """Writes scalars at every step, and a histogram of each parameter every `histograms` updates (None: never).

    Each logger makes a new event file in `logdir`. That is open only while a report is written: nothing waits in a
    buffer or on a thread, and there is nothing to close.
    """

    _size: int | None = None  # of the file, up to the end of its last whole record

    def __init__(self, logdir: str | os.PathLike[str], histograms: int | None = 100) -> None:
        self._histograms = None if histograms is None else checks.integer("histograms", histograms, low=1)
        try:
            import tensorboard.summary.writer.record_writer  # noqa: F401
        except ImportError as error:
            raise ImportError("the TensorBoard logger needs tensorboard: pip install tensorboard") from error
        if "://" in os.fspath(logdir):
            raise ValueError(f"invalid logdir: {logdir!r} (it must be a local directory)")
        directory = Path(logdir).expanduser().absolute()
        directory.mkdir(parents=True, exist_ok=True)
        self._begin(directory)
        self._write()

    def __call__(self, report: StepReport) -> None:
        values: list[dict[str, Any]] = [{"tag": tag, "simple_value": x} for tag, x in _scalars(report).items()]
        if report.applied and self._histograms is not None and report.step % self._histograms == 0:
            histograms = ((name, _histogram(param)) for name, param in report.parameters.items())
            values += [{"tag": f"weights/{name}", "histo": histogram} for name, histogram in histograms if histogram]
        values = [value | {"tag": text.encodable(value["tag"])} for value in values]
        # A reader stops at half a record, and then goes on with the next file.
        if self._size != (self._path.stat().st_size if self._path.exists() else 0):
            self._begin(self._path.parent)
        self._write({"step": report.step, "summary": {"value": values}})

    def _begin(self, directory: Path) -> None:
        # TensorBoard reads the files in the order of their names.
        self._path, self._size = directory / f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}", 0

    def _write(self, *events: dict[str, Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        # In version 2, a step that repeats (a skip) does not make the reader drop what it has.
        data, header = io.BytesIO(), [] if self._size else [{"file_version": "brain.Event:2"}]
        for fields in (*header, *events):
            RecordWriter(data).write(Event(wall_time=time.time(), **fields).SerializeToString())
        with self._path.open("ab") as file:
            file.write(data.getvalue())
        self._size = (self._size or 0) + data.tell()


def _scalars(report: StepReport) -> dict[str, float]:
    figures = scalars(report)
    if report.applied:
        return figures
    # A skip has the last update's step, whose figures it must not overdraw.
    kept = {tag: x for tag, x in figures.items() if tag.partition("/")[0] in _OF_ANY_STEP}
    return kept | {"skipped_grad_norm": report.grad_norm}


def _histogram(param: torch.Tensor) -> dict[str, Any] | None:
    """Of the finite elements that this rank holds, a complex one counting as two; None if there are none."""
    bounds = [bound.item() for values in _finite_chunks(param) for bound in values.aminmax()]
    if not bounds:
        return None
    low, high = min(bounds), max(bounds)
    width = high / _BINS - low / _BINS
    bins = _BINS if width else 1
    counts, total, squares = torch.zeros(bins, dtype=torch.int64, device=devices.CPU), 0.0, 0.0
    for values in _finite_chunks(param):
        counts += ((values - low) / (width or 1)).clamp_(max=bins - 1).long().bincount(minlength=bins)
        total, squares = total + values.sum().item(), squares + values.dot(values).item()
    return {
        "min": low,
        "max": high,
        "num": counts.sum().item(),
        "sum": total,
        "sum_squares": squares,
        "bucket_limit": [*(low + width * i for i in range(1, bins)), high],
        "bucket": counts.tolist(),
    }


def _finite_chunks(param: torch.Tensor) -> Iterator[torch.Tensor]:
    """In float64, a piece at a time: a whole copy of a large table might not fit."""
    for chunk in () if param.is_meta else shards.real(param.detach().resolve_conj()).reshape(-1).split(_CHUNK):
        values = chunk.cpu().double()
        if (finite := values.isfinite()).any():
            yield values if finite.all() else values[finite]
