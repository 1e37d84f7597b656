"""RAdam (Liu et al., arXiv 1908.03265): Adam with a warm-up that follows from the variance of its divisor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, lerp, sqrt, where

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class RAdamRule(Rule):
    beta1: float
    beta2: float
    eps: float
    l2: float | None
    decay: float

    def moments(self) -> tuple[Moment, ...]:
        return Moment("exp_avg"), Moment("exp_avg_sq", Kind.SQUARE)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.l2 is not None:
            g = g + self.l2 * w
        s.exp_avg, s.exp_avg_sq = lerp(g, s.exp_avg, self.beta1), lerp(g * g, s.exp_avg_sq, self.beta2)
        correction, limit = 1 - self.beta2**step.t, 2 / (1 - self.beta2) - 1
        rho = limit - 2 * step.t * self.beta2**step.t / correction
        rectifier = sqrt(correction * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        rate = step.lr / (1 - self.beta1**step.t) * where(rho > 5, rectifier, 1)
        return w * (1 - step.lr * self.decay) - rate * s.exp_avg / where(rho > 5, sqrt(s.exp_avg_sq) + self.eps, 1)


class RAdam(Optimizer):
    """`torch.optim.RAdam`, fused."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        return RAdamRule(*group.betas(), group.number("eps"), *group.decays(group.flag("decoupled_weight_decay")))
