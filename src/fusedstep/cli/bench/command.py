"""Checks the arguments, runs the suites and writes the results."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import gc
import importlib
import json
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from fusedstep.cli.bench import SUITES, chart, machine, text
from fusedstep.cli.bench.results import Case, Figure, Results, Section, median
from fusedstep.cli.bench.workload import Setup
from fusedstep.util import checks


def run(args: argparse.Namespace) -> int:
    try:
        setup, names = _read(args)
    except ValueError as error:
        return _complain(error, 2)

    def show(markdown: str) -> None:
        if args.json != "-":
            print(markdown, end="\n\n", flush=True)

    results = Results(machine.describe(setup.device), setup.repeats, setup.quick, runs=setup.runs)
    show(text.heading(results))
    for name in names:
        with _stdout_to_stderr():
            results.sections.append(measure(name, setup))
        show(text.section(results.sections[-1]))
    show(text.summary(results, sys.stdout.encoding or "ascii"))
    try:
        if args.json == "-":
            print(json.dumps(results.as_json(), indent=2))
        elif args.json is not None:
            Path(args.json).write_text(json.dumps(results.as_json(), indent=2) + "\n", encoding="utf-8")
        if args.chart is not None:
            chart.draw(results, Path(args.chart))
    except OSError as error:
        return _complain(error, 1)
    return int(any(section.failed for section in results.sections))


def _complain(error: Exception, status: int) -> int:
    print(f"fusedstep bench: {error}", file=sys.stderr)
    return status


def _read(args: argparse.Namespace) -> tuple[Setup, list[str]]:
    """Refuses now whatever would otherwise fail after minutes of measuring."""
    device = checks.choice("--device", args.device, SUITES)
    names = [checks.choice(f"--suite for {device}", name, SUITES[device]) for name in args.suite or SUITES[device]]
    repeats = checks.integer("--repeats", args.repeats, low=1)
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"--device cuda needs a GPU, and torch {torch.__version__} finds none")
    if args.json not in (None, "-"):
        _check_writable("--json", Path(args.json))
    if args.chart is not None:
        _check_writable("--chart", Path(args.chart))
        chart.check(Path(args.chart))
    runs = checks.integer("--runs", args.runs, low=1)
    return Setup(torch.device(device), repeats, args.quick, runs, not args.no_targets), list(dict.fromkeys(names))


def _check_writable(option: str, path: Path) -> None:
    if os.path.isdir(path):
        raise ValueError(f"cannot write {option} {path}: it is a directory")
    if not os.path.isdir(path.parent):
        raise ValueError(f"cannot write {option} {path}: there is no directory {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ValueError(f"cannot write {option} {path}: permission denied")


def measure(name: str, setup: Setup) -> Section:
    suite = importlib.import_module(f"fusedstep.cli.bench.suites.{name}")
    section, runs = Section(name, suite.TITLE), defaultdict(list)
    for _ in range(setup.runs):
        for case in suite.cases(setup):
            _measure_case(case, setup, section)
    for figure in section.figures:
        runs[figure.case, figure.what].append(figure)
    remarks = (list(dict.fromkeys(each)) for each in (section.notes, section.skipped, section.failed))
    return Section(name, suite.TITLE, list(map(median, runs.values())), *remarks)


def _measure_case(case: Case, setup: Setup, section: Section) -> None:
    """A case that does not fit, or fails, costs no other case its figures."""
    if not setup.quick:
        gc.collect()  # the last case's optimizers may be in reference cycles
    free = machine.free_memory(setup.device)
    if free is not None and free < case.memory:
        sizes = f"it needs {case.memory / 2**30:.1f} GiB and {free / 2**30:.1f} GiB are free"
        section.skipped.append(f"{case.name}: {sizes}")
        return
    print(f"measuring {section.suite}: {case.name}", file=sys.stderr, flush=True)
    try:
        for found in case.measure():
            if isinstance(found, Figure):
                target = found.target if setup.judges and not setup.quick else None
                section.figures.append(dataclasses.replace(found, case=case.name, target=target))
            else:
                section.notes.append(f"{case.name}: {found}")
    except torch.OutOfMemoryError:
        section.skipped.append(f"{case.name}: the device ran out of memory")
    except Exception as error:
        traceback.print_exc()
        section.failed.append(f"{case.name}: {text.one_line(error)}")


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Other libraries print as they build their kernels, some from a child process."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
