"""The kinds of gradient clipping. Each applies to the true gradient: after unscaling and averaging."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from fusedstep.compiler import values
from fusedstep.compiler.values import Number, minimum
from fusedstep.util import checks

__all__ = ["GlobalNorm", "LaggedNorm", "PerTensorNorm", "Value"]


def factor(limit: Number, norm: Number) -> values.Value:
    """What brings `norm` down to `limit`."""
    # torch adds 1e-6 to the norm. That is kept for its results' sake, but never so as to distort a tiny limit.
    return minimum(limit / (norm + minimum(1e-6, 1e-4 * limit)), 1)


@dataclass(frozen=True)
class Clip:
    """No clipping. A kind of clipping overrides what it needs of this; the two factors are traced."""

    limit: float

    clamps: ClassVar[bool] = False  # each element is held to the limit
    uses_global_norm: ClassVar[bool] = False  # of this step or of an earlier one
    needs_all_gradients: ClassVar[bool] = False  # before any tensor can be updated

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", _positive("clip limit", self.limit))

    @property
    def order(self) -> float:
        """Of the global norm that is clipped and reported."""
        return 2

    @staticmethod
    def own_factor(limit: Number, norm: Number, last_global_norm: Number) -> Number:
        """For a tensor whose gradient has this L2 norm."""
        return 1

    @staticmethod
    def shared_factor(limit: Number, global_norm: Number) -> Number:
        return 1


def _positive(name: str, value: object) -> float:
    return math.inf if value == math.inf else checks.number(name, value, above=True)


NONE = Clip(math.inf)


@dataclass(frozen=True)
class GlobalNorm(Clip):
    """Scales all gradients by one factor, so that their joint `p`-norm is at most `limit`."""

    p: float = 2

    uses_global_norm = needs_all_gradients = True

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "p", _positive("norm order p", self.p))

    @property
    def order(self) -> float:
        return self.p

    @staticmethod
    def shared_factor(limit: Number, global_norm: Number) -> Number:
        return factor(limit, global_norm)


@dataclass(frozen=True)
class PerTensorNorm(Clip):
    """Scales each tensor's gradient so that its own L2 norm is at most `limit`."""

    @staticmethod
    def own_factor(limit: Number, norm: Number, last_global_norm: Number) -> Number:
        return factor(limit, norm)


@dataclass(frozen=True)
class LaggedNorm(Clip):
    """Scales by the factor that the previous step's global L2 norm called for, and holds each tensor to `limit`.

    It needs no gradient but the tensor's own, so it works with `Stepper(in_backward=True)`.
    """

    uses_global_norm = True

    @staticmethod
    def own_factor(limit: Number, norm: Number, last_global_norm: Number) -> Number:
        return minimum(factor(limit, norm), factor(limit, last_global_norm))


@dataclass(frozen=True)
class Value(Clip):
    """Clamps every element to ±`limit`."""

    clamps = True
