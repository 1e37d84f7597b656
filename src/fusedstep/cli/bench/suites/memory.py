"""What a step allocates, and the peak resident memory of training."""

from __future__ import annotations

import math
import os
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch

import fusedstep
from fusedstep.cli.bench import fresh, gpt2, machine, ours, timing, torch_peers
from fusedstep.cli.bench.results import Case, Figure, Findings, at_most
from fusedstep.cli.bench.suites.formats import FORMATS, Format
from fusedstep.cli.bench.workload import DTYPES, LIMIT, Setup, Workload, elements

TITLE = "what a step allocates, and how far training GPT-2 in bf16 raises a fresh process's resident memory"

_TOKENS = 16  # so few that activations do not hide the optimizer
_MIB = 2**20


def cases(setup: Setup) -> Iterator[Case]:
    n = elements(setup.model.shapes)
    for precision in ("fp32", "bf16"):
        yield Case(f"GPT-2, {precision}", 18 * n, partial(_allocations, setup, DTYPES[precision]))
    if not setup.quick:  # a process takes seconds to start
        yield Case("torch masters", 28 * n, partial(_peaks, {"peak": partial(peak, setup.model, None, False)}))
    for format in FORMATS[-1:] if setup.quick else FORMATS:
        modes = {"peak, in_backward": True} if setup.quick else {"peak": False, "peak, in_backward": True}
        runs = {what: partial(peak, setup.model, format, in_backward) for what, in_backward in modes.items()}
        yield Case(format.name, 22 * n, partial(_peaks, runs))


def _allocations(setup: Setup, dtype: torch.dtype) -> Findings:
    load = Workload(setup.model.shapes, dtype, setup)
    own = ours.enter(load)
    timing.race([own], 1, setup.clock)  # the first step makes the state
    own.prepare()
    size = allocated(own.step)
    yield from own.remarks()
    smallest_matrix = min(math.prod(shape) for shape in load.shapes if len(shape) > 1) * dtype.itemsize
    yield Figure("allocated by a step", size / 1024, "KiB", at_most(smallest_matrix / 1024))


def allocated(work: Callable[[], object]) -> int:
    """The bytes of all of torch's allocations, plus the peak of Python's and NumPy's."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints when it starts and stops
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the profiler's advice about itself
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            tracemalloc.start()
            try:
                work()
                by_python = tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
    assert profile.kineto_results is not None
    events = profile.kineto_results.events()
    return by_python + sum(max(int(event.nbytes()), 0) for event in events if event.name() == "[memory]")


def _peaks(runs: dict[str, partial[int]]) -> Findings:
    if machine.peak_resident() is None:
        yield "peak resident memory is measured on Linux only"
        return
    for what, run in runs.items():
        yield Figure(what, fresh.alone(run) / _MIB, "MiB")


def peak(size: gpt2.Architecture, format: Format | None, in_backward: bool) -> int:
    """For a fresh process. A tiny model trains first, so that libraries and kernels are not counted."""
    _train(gpt2.TINY, format, in_backward)
    before = machine.resident() or 0
    _train(size, format, in_backward)
    return (machine.peak_resident() or 0) - before


def _train(size: gpt2.Architecture, format: Format | None, in_backward: bool) -> None:
    model = gpt2.Model(size, torch.bfloat16)
    optimize = _with_torch(model) if format is None else _with_fusedstep(model, format, in_backward)
    for _ in range(3):
        optimize(model(_TOKENS))


def _with_fusedstep(model: gpt2.Model, format: Format, in_backward: bool) -> Callable[[torch.Tensor], object]:
    clip = fusedstep.clip.LaggedNorm(LIMIT) if in_backward else LIMIT
    optimizer = fusedstep.AdamW(
        model.parameters(), clip=clip, master_weights=format.master_weights, state_format=format.state_format
    )
    return fusedstep.Stepper(optimizer, in_backward=in_backward).optimize


def _with_torch(model: gpt2.Model) -> Callable[[torch.Tensor], object]:
    step = torch_peers.fused_step(list(model.parameters()))

    def optimize(loss: torch.Tensor) -> None:
        loss.backward()
        step()
        model.zero_grad()

    return optimize
