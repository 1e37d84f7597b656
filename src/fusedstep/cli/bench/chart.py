"""The speed-ups as an image."""

from __future__ import annotations

from pathlib import Path

from fusedstep.cli.bench import text
from fusedstep.cli.bench.results import SPEED_UP, Results

_COLOURS = {True: "#2a7ab0", False: "#d1495b", None: "#a9b4bd"}


def check(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ValueError("--chart needs matplotlib: pip install matplotlib") from error
    kinds = sorted(FigureCanvasBase.get_supported_filetypes().keys() & {"png", "svg", "pdf", "jpg", "jpeg", "webp"})
    if path.suffix.lower()[1:] not in kinds:
        raise ValueError(f"cannot write --chart {path}: its name must end in one of .{', .'.join(kinds)}")


def draw(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figures = results.speed_ups
    image = Figure(figsize=(11, 1.5 + 0.26 * len(figures)), layout="constrained")
    axes = image.subplots()
    for row, figure in enumerate(figures):
        axes.barh(row, figure.value - 1, left=1, color=_COLOURS[figure.met])
        if figure.low is not None and figure.high is not None:
            axes.plot([figure.low, figure.high], [row, row], color="#444444", linewidth=1)
        bound = figure.target.bound if figure.target else 1
        if figure.target:
            axes.plot([bound, bound], [row - 0.4, row + 0.4], color="black")
        label = f" {text.amount(figure.value, SPEED_UP)} {text.VERDICTS[figure.met]}"
        axes.text(max(figure.high or figure.value, bound, 1), row, label, va="center", fontsize=8)
    if not figures:
        axes.text(0.5, 0.5, "These suites measure no speed-up.", ha="center", transform=axes.transAxes)
    values = [1.0, *(f.value for f in figures), *(f.target.bound for f in figures if f.target)]
    axes.set_xlim(min(values) / 1.2, max(values) * 1.6)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(figures)), [f"{figure.case}: {figure.what}" for figure in figures], fontsize=8)
    axes.set_ylim(max(len(figures), 1) - 0.4, -0.6)
    axes.set_xlabel(
        "the peer's time over fusedstep's" + " (a black mark is the target)" * any(f.target for f in figures)
    )
    axes.spines[["top", "right"]].set_visible(False)
    image.suptitle(f"One optimizer step on {text.hardware(results)}{' (quick run)' if results.quick else ''}")
    image.savefig(path, dpi=130)
