"""What the import and the first step cost in a fresh process."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import torch

from fusedstep.cli.bench import fresh, gpt2, ours, timing
from fusedstep.cli.bench.results import Case, Figure, Findings, at_most
from fusedstep.cli.bench.workload import DTYPES, Setup, Workload, elements

TITLE = "importing, and the first step of clipping and AdamW in a fresh process"


def cases(setup: Setup) -> Iterator[Case]:
    yield Case("import fusedstep", 0, _import)
    for precision in ("fp32",) if setup.quick else ("fp32", "bf16"):  # a process takes seconds to start
        yield Case(precision, 22 * elements(setup.model.shapes), partial(_measure, setup, DTYPES[precision]))


def _import() -> Findings:
    script = "import time, torch; t = time.perf_counter(); import fusedstep; print(time.perf_counter() - t)"
    seconds = float(subprocess.check_output([sys.executable, "-c", script]))
    yield Figure("on top of torch's own", seconds, "s", at_most(0.3))


def _measure(setup: Setup, dtype: torch.dtype) -> Findings:
    # Kernels do not depend on shapes. A tiny model's first step compiles them, and has next to no state to allocate.
    with tempfile.TemporaryDirectory() as cache:
        [cold] = fresh.alone(partial(first_steps, setup, dtype, cache, [gpt2.TINY]))
        warm, allocating = fresh.alone(partial(first_steps, setup, dtype, cache, [gpt2.TINY, setup.model]))
    yield Figure("compiling, with an empty cache", cold, "s", at_most(5))
    yield Figure("loading, with a warm cache", warm, "s", at_most(0.5))
    yield Figure("then GPT-2's first step, which allocates its state", allocating, "s")


def first_steps(setup: Setup, dtype: torch.dtype, cache: str, models: list[gpt2.Architecture]) -> list[float]:
    """For a fresh process: the seconds of a new optimizer's first step on each model in turn."""
    os.environ["FUSEDSTEP_CACHE_DIR"] = cache
    entered = (ours.enter(Workload(model.shapes, dtype, setup)) for model in models)
    return [timing.race([own], 1, setup.clock, warm_up=0)[own] for own in entered]
