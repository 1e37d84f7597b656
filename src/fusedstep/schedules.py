"""Schedules: pure functions from a step to a factor on the learning rate, or on another number of a group.

An optimizer's `schedule=` asks for step 1 first, and torch's `LambdaLR` for step 0. Schedules multiply with `*`.

>>> schedule = fs.schedules.WarmupConstant(4) * fs.schedules.PiecewiseConstant([5], [1.0, 0.1])
>>> [schedule(step) for step in range(1, 7)]
[0.25, 0.5, 0.75, 1.0, 1.0, 0.1]
"""

from __future__ import annotations

import bisect
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from fusedstep.util import checks

__all__ = [
    "CosineRestarts",
    "PiecewiseConstant",
    "Ramp",
    "WarmupConstant",
    "WarmupCosine",
    "WarmupExponential",
    "WarmupLinear",
    "WarmupRsqrt",
    "WarmupStableDecay",
    "XlmWarmup",
]


class _Schedule:
    """Subclasses keep their options in slots, and inherit an empty `__dict__`.

    `LambdaLR` saves a callable's `__dict__`, and overwrites it on loading. So its checkpoint holds no object that
    `weights_only=True` would refuse, and loading never changes a schedule that something else may share.
    """

    def __call__(self, step: float) -> float:
        return self._factor(checks.number("step", step))

    def __mul__(self, other: Callable[[int], float] | float) -> _Schedule:
        return _Product(self, other) if _is_operand(other) else NotImplemented

    __rmul__ = __mul__

    def _factor(self, k: float) -> float:
        raise NotImplementedError

    def _keep(self, **checked: object) -> None:
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _is_operand(other: object) -> bool:
    return isinstance(other, numbers.Real) or (callable(other) and not isinstance(other, type))


@dataclass(frozen=True, slots=True)
class _Product(_Schedule):
    left: _Schedule
    right: Callable[[int], float] | float

    def __post_init__(self) -> None:
        if not callable(self.right):
            self._keep(right=checks.number("factor", self.right))

    def __call__(self, step: float) -> float:
        # The user's function gets the step as it came: it may index a list with it.
        return self.left(step) * (self.right(step) if callable(self.right) else self.right)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"{self.left!r} * {self.right!r}"

    def __reduce__(self) -> tuple[object, ...]:
        return operator.mul, (self.left, self.right)


@dataclass(frozen=True, slots=True)
class WarmupRsqrt(_Schedule):
    """A line from `start` (1/warmup by default) to 1 at `warmup`, then (warmup/k)^power (arXiv 1706.03762).

    With `warmup=0` it is k^-power, and 1 at step 0.
    """

    warmup: int
    start: float | None = None
    power: float = 0.5

    def __post_init__(self) -> None:
        self._keep(
            warmup=checks.integer("warmup", self.warmup),
            start=None if self.start is None else checks.number("start", self.start),
            power=checks.number("power", self.power),
        )

    def _factor(self, k: float) -> float:
        if k < self.warmup:
            start = 1 / self.warmup if self.start is None else self.start
            return start + (1 - start) * k / self.warmup
        return math.pow(max(self.warmup, 1) / max(k, 1), self.power)


@dataclass(frozen=True, slots=True)
class WarmupExponential(_Schedule):
    """Rises from 1 to `replicas`, then from `start_decay` falls exponentially, past 1/2 at `end_decay`.

    It is the schedule of RNMT+ (arXiv 1804.09849).
    """

    warmup: int
    start_decay: int
    end_decay: int
    replicas: int

    def __post_init__(self) -> None:
        start_decay = checks.integer("start_decay", self.start_decay)
        self._keep(
            warmup=checks.integer("warmup", self.warmup),
            start_decay=start_decay,
            end_decay=checks.integer("end_decay", self.end_decay, low=start_decay + 1),
            replicas=checks.integer("replicas", self.replicas, low=1),
        )

    def _factor(self, k: float) -> float:
        n = self.replicas
        decayed = max(k - self.start_decay, 0) / (self.end_decay - self.start_decay)
        return min(1 + (n - 1) * _ramp(k, self.warmup), n * math.pow(2 * n, -decayed))


@dataclass(frozen=True, slots=True)
class PiecewiseConstant(_Schedule):
    """`factors[i]` up to and including step `boundaries[i]`, and the last factor after the last boundary."""

    boundaries: Sequence[int]
    factors: Sequence[float]

    def __post_init__(self) -> None:
        boundaries = tuple(checks.integer("boundary", b) for b in _items("boundaries", self.boundaries))
        factors = tuple(checks.number("factor", f) for f in _items("factors", self.factors))
        if any(a >= b for a, b in itertools.pairwise(boundaries)):
            raise ValueError(f"invalid boundaries: {list(boundaries)} (they must increase)")
        if len(factors) != len(boundaries) + 1:
            raise ValueError(f"invalid factors: {list(factors)} (there must be one more than boundaries)")
        self._keep(boundaries=boundaries, factors=factors)

    def _factor(self, k: float) -> float:
        return self.factors[bisect.bisect_left(self.boundaries, k)]


@dataclass(frozen=True, slots=True)
class WarmupConstant(_Schedule):
    """A line from 0 to 1 at `warmup`, then 1."""

    warmup: int

    def __post_init__(self) -> None:
        self._keep(warmup=checks.integer("warmup", self.warmup))

    def _factor(self, k: float) -> float:
        return _ramp(k, self.warmup)


@dataclass(frozen=True, slots=True)
class Ramp(_Schedule):
    """A line from `start` at step 0 to `end` at `steps`, then `end`. It suits a momentum or a weight decay."""

    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        self._keep(
            start=checks.number("start", self.start),
            end=checks.number("end", self.end),
            steps=checks.integer("steps", self.steps, low=1),
        )

    def _factor(self, k: float) -> float:
        share = _ramp(k, self.steps)
        return (1 - share) * self.start + share * self.end


@dataclass(frozen=True, slots=True)
class _WarmupDecay(_Schedule):
    warmup: int
    total: int
    floor: float = 0

    def __post_init__(self) -> None:
        warmup = checks.integer("warmup", self.warmup)
        total = checks.integer("total", self.total, low=max(warmup, 1))
        self._keep(warmup=warmup, total=total, floor=checks.number("floor", self.floor, high=1))


@dataclass(frozen=True, slots=True)
class WarmupLinear(_WarmupDecay):
    """A line from 0 to 1 at `warmup`, a line to `floor` at `total`, then `floor`."""

    def _factor(self, k: float) -> float:
        return _ramp(k, self.warmup) * _line(_share(k, self.warmup, self.total), self.floor)


@dataclass(frozen=True, slots=True)
class WarmupCosine(_WarmupDecay):
    """A line from 0 to 1 at `warmup`, half a cosine to `floor` at `total`, then `floor`."""

    def _factor(self, k: float) -> float:
        return _ramp(k, self.warmup) * _cosine(_share(k, self.warmup, self.total), self.floor)


@dataclass(frozen=True, slots=True)
class WarmupStableDecay(_Schedule):
    """A line from 0 to 1 at `warmup`, 1 until the last `decay` steps, a line to `floor` at `total`, then `floor`."""

    warmup: int
    total: int
    decay: int
    floor: float = 0

    def __post_init__(self) -> None:
        warmup, decay = checks.integer("warmup", self.warmup), checks.integer("decay", self.decay)
        total = checks.integer("total", self.total, low=1)
        if warmup + decay > total:
            raise ValueError(f"invalid total: {total} (it must hold warmup={warmup} and decay={decay})")
        self._keep(warmup=warmup, total=total, decay=decay, floor=checks.number("floor", self.floor, high=1))

    def _factor(self, k: float) -> float:
        return _ramp(k, self.warmup) * _line(_share(k, self.total - self.decay, self.total), self.floor)


@dataclass(frozen=True, slots=True)
class CosineRestarts(_Schedule):
    """A line from 0 to 1 at `warmup`, then half cosines from 1 to `floor` (arXiv 1608.03983).

    Cycle i = 0, 1, ... lasts `period * period_mult**i` steps, and is multiplied by `shrink**i`.
    """

    warmup: int
    period: int
    period_mult: float = 1
    shrink: float = 1
    floor: float = 0

    def __post_init__(self) -> None:
        self._keep(
            warmup=checks.integer("warmup", self.warmup),
            period=checks.integer("period", self.period, low=1),
            period_mult=checks.number("period_mult", self.period_mult, low=1),
            shrink=checks.number("shrink", self.shrink, high=1),
            floor=checks.number("floor", self.floor, high=1),
        )

    def _factor(self, k: float) -> float:
        if k < self.warmup:
            return _ramp(k, self.warmup)
        u, growth = k - self.warmup, self.period_mult
        cycle = int(u // self.period if growth == 1 else math.log1p(u * (growth - 1) / self.period) / math.log(growth))
        # At a restart, the logarithm may round to the wrong side.
        cycle += (u >= self._start(cycle + 1)) - (u < self._start(cycle))
        return self.shrink**cycle * _cosine(_share(u, self._start(cycle), self._start(cycle + 1)), self.floor)

    def _start(self, cycle: int) -> float:
        """In steps after the warm-up. Rounding puts 10 x 1.1 at 11, where it was meant to be."""
        growth = self.period_mult
        return round(self.period * (cycle if growth == 1 else (growth**cycle - 1) / (growth - 1)), 6)


@dataclass(frozen=True)
class XlmWarmup(_Schedule):
    """What `from_spec` gives XLM's optimizers: a line from `start` to 1 over the warm-up of `after`, and then `after`.

    XLM counts the updates before this one, so both come a step late.
    """

    start: float
    after: WarmupRsqrt | CosineRestarts

    def _factor(self, k: float) -> float:
        u, warmup = max(k - 1, 0), self.after.warmup
        return self.start + u * (1 - self.start) / warmup if u < warmup else self.after(u)


def _ramp(k: float, warmup: int) -> float:
    return k / warmup if k < warmup else 1.0


def _share(k: float, start: float, end: float) -> float:
    """How much of the way from `start` to `end` lies behind `k`."""
    return 0.0 if k <= start else 1.0 if k >= end else (k - start) / (end - start)


def _line(share: float, floor: float) -> float:
    return (1 - share) + share * floor


def _cosine(share: float, floor: float) -> float:
    return _line((1 - math.cos(math.pi * share)) / 2, floor)


def _items(name: str, values: object) -> list[object]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f"invalid {name}: {values!r} (it must be a list of numbers)")
    return list(values.tolist() if hasattr(values, "tolist") else values)
