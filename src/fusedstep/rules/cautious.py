"""Cautious updates (Liang et al., arXiv 2411.16085) and cautious weight decay (Chen et al., arXiv 2510.12402)."""

from __future__ import annotations

from typing import Any

from fusedstep.options import CAUTIONS
from fusedstep.rules import Value, maximum, mean, sign, where


def agreeing(update: Value, g: Value) -> Value:
    """The update where it has the gradient's sign, scaled up to make good the rest.

    A zero gradient agrees with nothing. An update that has cancelled to exactly 0 is a tie, which counts as agreeing.
    """
    agrees = (update * sign(g) >= 0) & (g != 0)
    return where(agrees, update, 0) / maximum(mean(agrees), 1e-3)


def descend(w: Value, update: Value, shrinkage: Value, cautious_decay: bool) -> Value:
    """Subtracts the update, and decays the weight: if cautiously, only where the update shrinks it too."""
    decayed = w * (1 - shrinkage)
    return (where(update * sign(w) >= 0, decayed, w) if cautious_decay else decayed) - update


def without_idle_cautions(options: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in CAUTIONS or value is not False}
