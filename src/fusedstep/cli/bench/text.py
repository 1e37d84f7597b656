"""Results as Markdown that also reads well in a terminal."""

from __future__ import annotations

from collections.abc import Sequence

from fusedstep.cli.bench.results import SPEED_UP, Figure, Results, Section

VERDICTS = {None: "", True: "met", False: "NOT MET"}
_TIMES = {
    "fusedstep": "seconds",
    "its host": "host_seconds",
    "its device": "device_seconds",
    "peer": "peer_seconds",
    "peer's host": "peer_host_seconds",
    "peer's device": "peer_device_seconds",
}
_COLUMNS = ("case", "against, or what", *_TIMES, "result", "range", "target", "verdict")
_RIGHT_ALIGNED = (*_TIMES, "result")
_VERSIONED = ("fusedstep", "commit", "torch", "llvmlite", "triton", "python")
_BAR = 30


def one_line(error: Exception) -> str:
    first = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first[:200]}"


def hardware(results: Results) -> str:
    machine = results.machine
    return str(machine["gpu"]) if "gpu" in machine else f"{machine['cpu']}, torch threads: {machine['threads']}"


def heading(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results.machine.items() if name in _VERSIONED)
    caveat = " Quick run: the shapes are tiny, whatever the case is called." if results.quick else ""
    return f"{hardware(results)}; {versions}; --repeats {results.repeats} --runs {results.runs}.{caveat}"


def section(section: Section) -> str:
    return "\n\n".join(filter(None, [f"### {section.suite}: {section.title}", findings(section)]))


def findings(section: Section) -> str:
    rows = [_row(figure) for figure in section.figures]
    for row, above in zip(rows[1:], section.figures, strict=False):
        row[0] = "" if row[0] == above.case else row[0]
    remarks = [f"- {note}" for note in section.notes]
    remarks += [f"- SKIPPED {why}" for why in section.skipped] + [f"- FAILED {why}" for why in section.failed]
    return "\n\n".join(filter(None, [table(_COLUMNS, rows) if rows else "", "\n".join(remarks)]))


def amount(value: float, unit: str) -> str:
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2
    return _with_unit(f"{value:,.{digits}f}", unit)


def _with_unit(number: str, unit: str) -> str:
    return f"{number}{unit}" if unit in (SPEED_UP, "%", "") else f"{number} {unit}"


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return amount(seconds * 1e6, "us") if seconds < 1e-3 else amount(seconds * 1e3, "ms")


def wanted(figure: Figure) -> str:
    target = figure.target
    return f"{'<=' if target.at_most else '>='} {_with_unit(f'{target.bound:g}', figure.unit)}" if target else ""


def _row(figure: Figure) -> list[str]:
    times, result = [_time(getattr(figure, name)) for name in _TIMES.values()], amount(figure.value, figure.unit)
    spread = (
        "" if figure.low is None or figure.high is None else f"{amount(figure.low, '')} to {amount(figure.high, '')}"
    )
    return [figure.case, figure.what, *times, result, spread, wanted(figure), VERDICTS[figure.met]]


def table(names: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Without its empty columns."""
    columns = []
    for name, cells in zip(names, zip(*rows, strict=True), strict=True):
        if any(cells):
            width, right = max(map(len, (name, *cells))), name in _RIGHT_ALIGNED
            rule = "-" * (width - 1) + (":" if right else "-")
            columns.append([cell.rjust(width) if right else cell.ljust(width) for cell in (name, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def summary(results: Results, encoding: str) -> str:
    judged = [figure for figure in results.figures if figure.met is not None]
    missed = [figure for figure in judged if not figure.met]
    tally = f"{len(judged) - len(missed)} of {len(judged)} targets met." if judged else "No target was judged."
    if absent := sum(len(section.skipped) + len(section.failed) for section in results.sections):
        tally += f" Cases skipped or failed: {absent}."
    misses = "\n".join(f"- NOT MET {f.case}: {f.what}: {f.value:.4g}, target {wanted(f)}" for f in missed)
    bars = _bars(results.speed_ups, "█" if "utf" in encoding.lower() else "#") if results.speed_ups else ""
    return "\n\n".join(filter(None, ["### Summary", bars, tally, misses]))


def _bars(figures: Sequence[Figure], block: str) -> str:
    """One scale for all bars. A few very slow peers would flatten the rest, so it ends at 6x."""
    top = min(max(max(f.value, f.target.bound if f.target else 0) for f in figures), 6)
    width = max(len(figure.what) for figure in figures)
    lines, case = ["```text", "The peer's time over fusedstep's; | marks the target, > a bar cut short."], None
    for figure in figures:
        cells = list((block * round(min(figure.value / top, 1) * _BAR)).ljust(_BAR))
        cells.append(">" if figure.value > top else " ")
        if figure.target:
            cells[min(round(figure.target.bound / top * _BAR), _BAR)] = "|"
        if figure.case != case:
            lines.append(case := figure.case)
        result = f"{amount(figure.value, SPEED_UP)} {VERDICTS[figure.met]}".strip()
        lines.append(f"  {figure.what:<{width}} {''.join(cells)} {result}")
    return "\n".join([*lines, "```"])
