"""RMSprop (Tieleman and Hinton, 2012), centred as in Graves, arXiv 1308.0850."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, maximum, sqrt

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class RMSpropRule(Rule):
    alpha: float
    eps: float
    weight_decay: float | None
    momentum: float | None
    centered: bool

    def moments(self) -> tuple[Moment, ...]:
        # Centring subtracts two moments that may be nearly and low-bit rounding would swamp what is left.
        moments = [Moment("square_avg", Kind.SQUARE, exact=self.centered)]
        moments += [Moment("grad_avg", exact=True)] if self.centered else []
        return (*moments, Moment("momentum_buffer")) if self.momentum is not None else tuple(moments)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        variance = s.square_avg = self.alpha * s.square_avg + (1 - self.alpha) * g * g
        if self.centered:
            mean = s.grad_avg = s.grad_avg + (1 - self.alpha) * (g - s.grad_avg)
            variance = maximum(variance - mean * mean, 2.0**-24 * variance)  # rounding can take it to 0 or below
        direction = g / (sqrt(variance) + self.eps)
        if self.momentum is not None:
            direction = s.momentum_buffer = self.momentum * s.momentum_buffer + direction
        return w - step.lr * direction


class RMSprop(Optimizer):
    """`torch.optim.RMSprop`, fused."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        optional = group.nonzero("weight_decay"), group.nonzero("momentum")
        return RMSpropRule(group.number("alpha", high=1), group.number("eps"), *optional, group.flag("centered"))
