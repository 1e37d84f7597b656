"""What an optimizer remembers besides each parameter's state.

It is one dict, which every parameter group holds under `KEY`. The groups are the only place that survives both
distributed checkpoints and ZeroRedundancyOptimizer, whose load goes round the optimizer's own.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping
from typing import TypedDict

from fusedstep.util import checks

KEY = "fusedstep"
KEYWORDS = "keywords"  # in the live entry only: the names of those that the optimizer was given
VERSION = 2
_LONGEST_HISTORY = 2**24  # characters


class Progress(TypedDict):
    version: int
    step: int  # updates applied
    skips: int  # in a row
    seed: int
    last_norm: float  # the L2 norm at the last update, for LaggedNorm; 0 before the first
    # SpikeGuard's log norms, as text: distributed checkpoints cannot load a list that is longer than their template's.
    accepted: str
    rejected: str


def start(seed: int, step: int = 0) -> Progress:
    return Progress(version=VERSION, step=step, skips=0, seed=seed, last_norm=0.0, accepted="", rejected="")


def count(value: object) -> int:
    found = checks.integer("step count", checks.unboxed(value))
    if found > 2**53:
        raise ValueError(f"invalid step count: {checks.shown(found)} (it must be at most 2**53)")
    return found


def check_version(saved: object, what: str) -> None:
    version = checks.integer(f"{what}'s format version", saved, low=1)
    if version > VERSION:
        found = checks.shown(version)
        raise ValueError(f"{what} has format version {found}, but this fusedstep reads up to {VERSION}: upgrade it")


def read(saved: object) -> Progress:
    """A checked copy."""
    if not isinstance(saved, Mapping):
        raise ValueError(f"a group's {KEY!r} entry is a {type(saved).__name__}, not a dict")
    check_version(saved.get("version"), "the checkpoint")
    if missing := Progress.__annotations__.keys() - saved.keys():
        raise ValueError(f"a group's {KEY!r} entry lacks {', '.join(sorted(missing))}")
    return Progress(
        version=VERSION,
        step=count(saved["step"]),
        skips=checks.integer("count of skips", saved["skips"]),
        seed=checks.integer("seed", saved["seed"]),
        last_norm=checks.number("last_norm", saved["last_norm"]),
        accepted=write_history(read_history(saved["accepted"])),
        rejected=write_history(read_history(saved["rejected"])),
    )


def read_history(text: object) -> list[float]:
    if isinstance(text, str) and len(text) > _LONGEST_HISTORY:
        raise ValueError(f"invalid spike guard history: it has over {_LONGEST_HISTORY:,} characters")
    with contextlib.suppress(ValueError):
        if isinstance(text, str) and all(map(math.isfinite, history := list(map(float, text.split())))):
            return history
    raise ValueError(f"invalid spike guard history: {checks.shown(text)}")


def write_history(history: list[float]) -> str:
    return " ".join(map(repr, history))
