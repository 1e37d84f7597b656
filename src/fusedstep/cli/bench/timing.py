"""Times contenders in turn, so that a machine's changing mood falls on all alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from fusedstep.cli.bench.results import GpuSeconds

_CYCLES = 3e9  # a second, which is more than any GPU makes
_ROUNDS_APART = 7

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


def apart(work: Callable[[], object], hold: float) -> tuple[float, float] | None:
    """The seconds of the host alone and of the device alone: the device spins while the host queues all the work.

    It is None if the device began sooner, as it does if the work waits for it, or takes the host over `hold` seconds.
    """
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    torch.cuda._sleep(int(hold * _CYCLES))
    start.record()
    host = wall_clock(work)
    end.record()
    began_sooner = start.query()
    end.synchronize()
    return None if began_sooner else (host, float(start.elapsed_time(end)) / 1e3)


def with_sides(contender: Contender, both: float, repeats: int) -> GpuSeconds:
    """`both`, with the medians of a few more steps, in which the host and the device are timed apart."""
    seconds, found, rounds = GpuSeconds(both), [], min(repeats, _ROUNDS_APART)
    for _ in range(rounds):
        contender.prepare()
        if sides := apart(contender.step, 1.5 * both + 1e-3):
            found.append(sides)
    if 2 * len(found) > rounds:
        seconds.host, seconds.device = map(statistics.median, zip(*found, strict=True))
    return seconds


def race(contenders: Sequence[Contender], rounds: int, clock: Clock, warm_up: int = 2) -> dict[Contender, float]:
    """The median seconds of each. On a GPU, a few more rounds then time the host and the device apart."""
    medians = _in_turn(contenders, rounds, clock, warm_up)
    if clock is not cuda_clock:
        return medians
    return {each: with_sides(each, both, rounds) for each, both in medians.items()}


def _in_turn(contenders: Sequence[Contender], rounds: int, clock: Clock, warm_up: int) -> dict[Contender, float]:
    """Every round starts one contender later than the last."""
    times: dict[Contender, list[float]] = {contender: [] for contender in contenders}
    for number in range(warm_up + rounds):
        first = number % len(contenders)
        for contender in [*contenders[first:], *contenders[:first]]:
            contender.prepare()
            times[contender].append(clock(contender.step))
    return {contender: statistics.median(seconds[warm_up:]) for contender, seconds in times.items()}


def fastest(forms: Sequence[Contender], clock: Clock) -> Contender:
    """Picks among ways to do the same step by a short race of their own."""
    medians = _in_turn(forms, 3, clock, warm_up=1)
    return min(forms, key=medians.__getitem__)
