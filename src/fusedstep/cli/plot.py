"""`fusedstep plot`: draws a log that `JsonLines` wrote."""

from __future__ import annotations

import argparse
import math
import sys
import warnings
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fusedstep.cli import log_file
from fusedstep.cli.log_file import Record
from fusedstep.util import text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_KINDS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")
_MOST_LABELS = 40
_MOST_CELLS = 1000  # along a side of the map of tensors; a cell shows the largest norm among its steps and tensors
_MOST_RATES = 100  # of more groups, this many are drawn, evenly spaced
_LONGEST_NAME = 48
_MOST_REASONS = 8  # for skips, in the legend
_LINE, _SKIPS = "#2a7ab0", {"nonfinite": "#d1495b", "spike": "#e69f00"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"A log may have {log_file.LIMITS}."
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
    return log_file.read(path, _note)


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
    groups = max((len(record.rates) for record in updates), default=1)
    for group in range(0, groups, groups // (_MOST_RATES + 1) + 1):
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
    by_reason: dict[str, list[Record]] = {}
    for record in records:
        if record.skip is not None:
            has_room = record.skip in by_reason or len(by_reason) < _MOST_REASONS
            by_reason.setdefault(record.skip if has_room else "other", []).append(record)
    for reason, skips in by_reason.items():
        colour = _SKIPS.get(reason, "grey")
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
    height, width = min(len(rows), _MOST_CELLS), min(span, _MOST_CELLS)
    grid = np.full((height, width), math.nan)
    places = {
        names: np.array([rows[name] * height // len(rows) for name in names], dtype=np.intp)
        for names in {record.names for record in records}
    }
    for record in records:
        np.fmax.at(grid[:, (record.step - first) * width // span], places[record.names], record.norms)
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
