"""What the benchmark finds: figures, each perhaps with a target."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

SPEED_UP = "x"


class GpuSeconds(float):
    """The time of a step on a GPU, with that of each side alone. A step that waits for the device has neither."""

    host: float | None = None
    device: float | None = None


def device_alone(seconds: float) -> float | None:
    return seconds.device if isinstance(seconds, GpuSeconds) else None


@dataclass(frozen=True)
class Target:
    bound: float
    at_most: bool = False


def at_least(bound: float | None) -> Target | None:
    return None if bound is None else Target(bound)


def at_most(bound: float) -> Target:
    return Target(bound, at_most=True)


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str
    target: Target | None = None
    seconds: float | None = None  # fusedstep's median, where the value comes from one
    peer_seconds: float | None = None
    case: str = ""
    low: float | None = None  # the range of `value` over several runs
    high: float | None = None
    host_seconds: float | None = None  # on a GPU: the two times above, for the host alone and for the device alone
    device_seconds: float | None = None
    peer_host_seconds: float | None = None
    peer_device_seconds: float | None = None

    def __post_init__(self) -> None:
        for prefix, seconds in (("", self.seconds), ("peer_", self.peer_seconds)):
            if isinstance(seconds, GpuSeconds):
                vars(self).update({f"{prefix}host_seconds": seconds.host, f"{prefix}device_seconds": seconds.device})

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.value <= self.target.bound if self.target.at_most else self.value >= self.target.bound


def median(runs: Sequence[Figure]) -> Figure:
    """One figure as the middle run found it, with the range of all. Of two middle runs, the one less in our favour."""
    ordered = sorted(runs, key=lambda figure: figure.value)
    middle = ordered[(len(runs) - (runs[0].unit == SPEED_UP)) // 2]
    return middle if len(runs) == 1 else dataclasses.replace(middle, low=ordered[0].value, high=ordered[-1].value)


def speed_up(peer: str, seconds: float, peer_seconds: float, target: float | None = None) -> Figure:
    return Figure(peer, peer_seconds / seconds, SPEED_UP, at_least(target), seconds, peer_seconds)


Findings: TypeAlias = Iterator["Figure | str"]
"""Figures, and notes for the reader."""


@dataclass(frozen=True)
class Case:
    name: str
    memory: int  # the bytes that it needs, roughly
    measure: Callable[[], Findings]


@dataclass
class Section:
    suite: str
    title: str
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)


@dataclass
class Results:
    machine: dict[str, str | int]
    repeats: int
    quick: bool
    sections: list[Section] = field(default_factory=list)
    runs: int = 1

    @property
    def figures(self) -> list[Figure]:
        return [figure for section in self.sections for figure in section.figures]

    @property
    def speed_ups(self) -> list[Figure]:
        return [figure for figure in self.figures if figure.unit == SPEED_UP]

    def as_json(self) -> dict[str, Any]:
        tree = dataclasses.asdict(self)
        for section, branch in zip(self.sections, tree["sections"], strict=True):
            for figure, leaf in zip(section.figures, branch["figures"], strict=True):
                leaf["met"] = figure.met
        return tree

    @classmethod
    def from_json(cls, tree: dict[str, Any]) -> Results:
        sections = [Section(**each | {"figures": [*map(_figure, each["figures"])]}) for each in tree["sections"]]
        return dataclasses.replace(cls(**tree), sections=sections)


def _figure(leaf: dict[str, Any]) -> Figure:
    target = leaf.get("target") and Target(**leaf["target"])
    return Figure(**{key: value for key, value in leaf.items() if key not in ("met", "target")}, target=target)
