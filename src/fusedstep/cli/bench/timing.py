"""Times contenders in turn, so that a machine's changing mood falls on all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

Clock: TypeAlias = Callable[[Callable[[], object]], float]
"""Does the work, and returns the seconds that it took."""


@dataclass(frozen=True, eq=False)
class Contender:
    name: str
    prepare: Callable[[], object]  # not timed: it stands for the backward pass
    step: Callable[[], object]


def wall_clock(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def cuda_clock(work: Callable[[], object]) -> float:
    """The device is idle at the first event, so the time that Python takes to launch the kernels counts."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def race(contenders: Sequence[Contender], rounds: int, clock: Clock, warm_up: int = 2) -> dict[Contender, float]:
    """The median seconds of each. Every round starts one contender later than the last."""
    times: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    for number in range(warm_up + rounds):
        first = number % len(contenders)
        for contender in [*contenders[first:], *contenders[:first]]:
            contender.prepare()
            times[contender].append(clock(contender.step))
    return {contender: statistics.median(seconds[warm_up:]) for contender, seconds in times.items()}


def fastest(forms: Sequence[Contender], clock: Clock) -> Contender:
    """Picks among ways to do the same step by a short race of their own."""
    medians = race(forms, 3, clock, warm_up=1)
    return min(forms, key=medians.__getitem__)
