"""The loss scale, which keeps small fp16 gradients from vanishing."""

from __future__ import annotations

from dataclasses import dataclass

from fusedstep.util import checks


@dataclass(frozen=True)
class LossScale:
    """A dynamic scale: divided by `factor` after `hysteresis` overflows, multiplied after `interval` updates in a row.

    It stays within `minimum` and `maximum`. Its present value belongs to the Stepper, and is saved with it.
    """

    init: float = 2.0**16
    interval: int = 2000
    factor: float = 2
    minimum: float = 1
    maximum: float = 2.0**24
    hysteresis: int = 1

    def __post_init__(self) -> None:
        minimum = checks.number("minimum", self.minimum, above=True)
        maximum = checks.number("maximum", self.maximum, low=minimum)
        vars(self).update(
            init=checks.number("init", self.init, low=minimum, high=maximum),
            interval=checks.integer("interval", self.interval, low=1),
            factor=checks.number("factor", self.factor, low=1, above=True),
            minimum=minimum,
            maximum=maximum,
            hysteresis=checks.integer("hysteresis", self.hysteresis, low=1),
        )


@dataclass(frozen=True)
class ScaleState:
    scale: float
    updates: int = 0  # in a row, since the scale last grew
    overflows: int = 0  # since the scale last changed

    def __post_init__(self) -> None:
        checks.number("loss scale", self.scale, above=True)
        checks.integer("count of updates", self.updates)
        checks.integer("count of overflows", self.overflows)

    def after_overflow(self, policy: LossScale) -> ScaleState:
        if self.overflows + 1 < policy.hysteresis:
            return ScaleState(self.scale, 0, self.overflows + 1)
        return ScaleState(max(self.scale / policy.factor, policy.minimum))

    def after_update(self, policy: LossScale) -> ScaleState:
        if self.updates + 1 < policy.interval:
            return ScaleState(self.scale, self.updates + 1, self.overflows)
        return ScaleState(min(self.scale * policy.factor, policy.maximum))

    def after_spike(self) -> ScaleState:
        return ScaleState(self.scale, 0, self.overflows)
