"""The kinds of gradient clipping. Each applies to the true gradient: after unscaling and averaging."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusedstep import checks

__all__ = ["GlobalNorm", "LaggedNorm", "PerTensorNorm", "Value"]


@dataclass(frozen=True)
class _Clip:
    limit: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", _positive("clip limit", self.limit))


def _positive(name: str, value: object) -> float:
    return math.inf if value == math.inf else checks.number(name, value, above=True)


@dataclass(frozen=True)
class GlobalNorm(_Clip):
    """Scales all gradients by one factor, so that their joint `p`-norm is at most `limit`."""

    p: float = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "p", _positive("norm order p", self.p))


@dataclass(frozen=True)
class PerTensorNorm(_Clip):
    """Scales each tensor's gradient so that its own L2 norm is at most `limit`."""


@dataclass(frozen=True)
class LaggedNorm(_Clip):
    """Scales by the factor that the previous step's global L2 norm called for, and holds each tensor to `limit`.

    It needs no gradient but the tensor's own, so it works with `Stepper(in_backward=True)`.
    """


@dataclass(frozen=True)
class Value(_Clip):
    """Clamps every element to ±`limit`."""
