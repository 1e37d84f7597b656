"""Skips steps whose gradient norm is an outlier."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fusedstep.util import checks

_PATIENCE = 8
_LEAST_DEVIATION = 0.1  # of the log norm: after a run of equal norms, any jitter would be an outlier


@dataclass(frozen=True)
class SpikeGuard:
    """Skips a step whose log gradient norm is over `sigmas` deviations above the mean of the last `window` accepted.

    The first `warmup` steps are all accepted. After 8 spikes in a row the level is taken to have changed: those 8
    become the history, and the warm-up runs again from there. The history belongs to the optimizer and is saved with
    it, so one guard may serve several.
    """

    sigmas: float = 6
    window: int = 128
    warmup: int = 20

    def __post_init__(self) -> None:
        object.__setattr__(self, "sigmas", checks.number("sigmas", self.sigmas, above=True))
        object.__setattr__(self, "window", checks.integer("window", self.window, low=2))
        object.__setattr__(self, "warmup", checks.integer("warmup", self.warmup))


def threshold(guard: SpikeGuard, accepted: list[float]) -> float:
    """The norm above which a step is a spike, given the log norms of accepted steps."""
    if len(accepted) < max(guard.warmup, 2):
        return math.inf
    recent = np.array(accepted[-guard.window :])
    return math.exp(min(recent.mean() + guard.sigmas * max(recent.std(), _LEAST_DEVIATION), 709))


def observe(guard: SpikeGuard, accepted: list[float], rejected: list[float], norm: float, spike: bool) -> None:
    """Adds one step's norm to the two histories, in place."""
    if not 0 < norm < math.inf:
        return
    if not spike:
        accepted.append(math.log(norm))
        del accepted[: -max(guard.window, guard.warmup)]
        rejected.clear()
        return
    rejected.append(math.log(norm))
    if len(rejected) >= _PATIENCE:
        accepted[:] = rejected
        rejected.clear()
