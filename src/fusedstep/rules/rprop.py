"""Resilient propagation (Riedmiller and Braun, 1993)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, clamp, sign, where
from fusedstep.util import checks

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class RpropRule(Rule):
    shrink: float
    grow: float
    smallest: float
    largest: float

    def moments(self) -> tuple[Moment, ...]:
        return Moment("prev"), Moment("step_size", Kind.MAGNITUDE, "lr", exact=True)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        trend = sign(g) * s.prev
        factor = where(trend > 0, self.grow, where(trend < 0, self.shrink, 1))
        s.step_size = clamp(s.step_size * factor, self.smallest, self.largest)
        s.prev = where(trend < 0, 0, g)
        return w - sign(s.prev) * s.step_size


class Rprop(Optimizer):
    """`torch.optim.Rprop`, fused. The rate is only the first step size."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        (shrink, grow), (smallest, largest) = group.items("etas", 2), group.items("step_sizes", 2)
        return RpropRule(
            checks.number("etas[0]", shrink, high=1, above=True, below=True),
            checks.number("etas[1]", grow, low=1, above=True),
            checks.number("step_sizes[0]", smallest),
            math.inf if largest == math.inf else checks.number("step_sizes[1]", largest),
        )
