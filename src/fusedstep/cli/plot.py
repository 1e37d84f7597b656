"""`fusedstep plot`: draws a log that `JsonLines` wrote."""

from __future__ import annotations

import argparse
import json
import math
import sys
import warnings
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fusedstep.util import text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_KINDS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
_MOST_LABELS = 40
_MOST_COLUMNS = 1000  # of the map of tensors; each shows the largest norm among its steps
_LONGEST_NAME = 48
_LARGEST = 1e100  # an axis overflows near the end of float64's range
_LINE, _SKIPS = "#2a7ab0", {"nonfinite": "#d1495b", "spike": "#e69f00"}


class Record(NamedTuple):
    step: int
    skip: str | None  # its reason
    loss: float
    rates: tuple[float, ...]
    grad_norm: float
    names: tuple[str, ...]  # of the tensors that have statistics
    norms: np.ndarray  # of their gradients


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", type=Path, metavar="LOG", help="a file that fusedstep.loggers.JsonLines wrote")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="a PNG, SVG or PDF (default: LOG as .png)")


def run(args: argparse.Namespace) -> int:
    try:
        records = read(args.log)
        output = args.output or args.log.with_suffix(".png")
        _save(records, args.log, output)
    except ValueError as error:
        _note(str(error))
        return 1
    skips = sum(record.skip is not None for record in records)
    line = text.one_line(f"wrote {output} (updates: {len(records) - skips:,}, skips: {skips:,})")
    print(text.encodable(line, sys.stdout.encoding or "utf-8"))
    return 0


def _note(message: str) -> None:
    print(f"fusedstep plot: {text.one_line(message)}", file=sys.stderr)


def read(path: Path) -> list[Record]:
    """Where a resumed run has logged steps again, the later records stand."""
    records: list[Record] = []
    damaged: list[str] = []
    names: dict[tuple[str, ...], tuple[str, ...]] = {}  # so that the records share them
    replaced = 0
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                try:
                    record = _record(json.loads(line))
                except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
                    damaged += [str(number)] if line.strip() else []
                    continue
                while records and records[-1].step >= record.step + (record.skip is not None):
                    replaced += bool(records.pop())
                records.append(record._replace(names=names.setdefault(record.names, record.names)))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if not records:
        raise ValueError(f"{path} has no record of a step: it should be a file that fusedstep.loggers.JsonLines wrote")
    if damaged:
        _note(f"passed over damaged line{'s' * (len(damaged) > 1)} {text.listed(damaged, 10)}")
    if replaced:
        _note(f"the log goes back to an earlier step, so later records replace {replaced:,} of the earlier ones")
    return records


def _record(fields: Any) -> Record:
    if type(step := fields["step"]) is not int or not 0 <= step < 2**53:
        raise ValueError("not a step")
    tensors = fields.get("tensors") or {}
    return Record(
        step,
        None if fields["applied"] else str(fields.get("reason")),
        _number(fields.get("loss")),
        tuple(map(_number, fields["lr"])),
        _number(fields["grad_norm"]),
        tuple(tensors),
        np.array([_number(stats["grad_norm"]) for stats in tensors.values()]),
    )


def _number(value: Any) -> float:
    number = math.nan if value is None else float(value)
    return max(min(number, _LARGEST), -_LARGEST) if math.isfinite(number) else math.nan


def _save(records: list[Record], log: Path, output: Path) -> None:
    if output.suffix.lower()[1:] not in _KINDS:
        raise ValueError(f"cannot write {output}: its name must end in one of .{', .'.join(_KINDS)}")
    try:
        if output.exists() and output.samefile(log):
            raise ValueError(f"{output} is the log itself: name another file with --output")
        output.parent.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            draw(records, log.name).savefig(output, dpi=130)
    except ImportError:
        raise ValueError("it needs matplotlib: pip install matplotlib") from None
    except OSError as error:
        raise ValueError(f"cannot write {output}: {error.strerror}") from None


def draw(records: list[Record], title: str) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    updates = [record for record in records if record.skip is None]
    names = dict.fromkeys(chain.from_iterable(dict.fromkeys(record.names for record in records)))
    rows = {name: row for row, name in enumerate(names)}
    heights = [2, 1.3, 2, *([1 + 0.13 * min(len(rows), _MOST_LABELS)] if rows else [])]
    figure = Figure(figsize=(10, 0.8 + sum(heights)), layout="constrained")
    figure.suptitle(text.one_line(title), parse_math=False)
    panels = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    steps, style = [record.step for record in updates], {"linewidth": 1, "marker": "." if len(updates) < 50 else ""}

    loss, rate, norm = panels[:3]
    loss.plot(steps, [record.loss for record in updates], color=_LINE, **style)
    for group in range(max((len(record.rates) for record in updates), default=0)):
        rate.plot(steps, [r.rates[group] if group < len(r.rates) else math.nan for r in updates], color=_LINE, **style)
    norm.plot(steps, [record.grad_norm for record in updates], color=_LINE, **style)
    if any(record.grad_norm > 0 for record in updates):
        norm.set_yscale("log", nonpositive="mask")
    for axes, label in ((loss, "loss"), (rate, "rate"), (norm, "gradient norm")):
        axes.set_ylabel(label)
        axes.spines[["top", "right"]].set_visible(False)
    _mark_skips(records, loss, norm)
    if rows:
        _map_tensors(records, rows, figure, panels[3])
    panels[-1].set_xlabel("updates applied")
    panels[-1].xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def _mark_skips(records: list[Record], loss: Axes, norm: Axes) -> None:
    """A skip lies between two updates."""
    for reason in dict.fromkeys(record.skip for record in records if record.skip is not None):
        skips, colour = [record for record in records if record.skip == reason], _SKIPS.get(reason, "grey")
        places, label = [record.step + 0.5 for record in skips], f"skipped: {_label(reason)} ({len(skips):,})"
        for axes in (loss, norm):
            axes.vlines(places, 0, 1, transform=axes.get_xaxis_transform(), color=colour, linewidth=0.8, label=label)
        norm.plot(places, [record.grad_norm for record in skips], "x", color=colour)
    if loss.collections:
        for entry in loss.legend(loc="upper right", fontsize=8).get_texts():
            entry.set_parse_math(False)


def _map_tensors(records: list[Record], rows: dict[str, int], figure: Figure, axes: Axes) -> None:
    from matplotlib.colors import LogNorm

    first, span = records[0].step, records[-1].step - records[0].step + 1
    columns = min(span, _MOST_COLUMNS)
    grid = np.full((len(rows), columns), math.nan)
    places = {names: [rows[name] for name in names] for names in {record.names for record in records}}
    for record in records:
        cells = places[record.names], (record.step - first) * columns // span
        grid[cells] = np.fmax(grid[cells], record.norms)
    shown = np.ma.masked_where(~(grid > 0), grid)
    scale = LogNorm() if shown.count() else LogNorm(0.1, 1)
    extent = first - 0.5, first + span - 0.5, len(rows) - 0.5, -0.5
    image = axes.imshow(shown, norm=scale, aspect="auto", interpolation="nearest", extent=extent)
    labelled = list(rows)[:: math.ceil(len(rows) / _MOST_LABELS)]
    axes.set_yticks([rows[name] for name in labelled], list(map(_label, labelled)), fontsize=7, parse_math=False)
    figure.colorbar(image, ax=axes, label="each tensor's gradient norm")


def _label(name: str) -> str:
    name = text.one_line(name)
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
