"""NAdam (Dozat, 2016): Adam with Nesterov's momentum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, lerp, sqrt

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class NAdamRule(Rule):
    beta1: float
    beta2: float
    eps: float
    l2: float | None
    decay: float
    momentum_decay: float

    def moments(self) -> tuple[Moment, ...]:
        product = Moment("mu_product", Kind.MAGNITUDE, 1.0, per="tensor")
        return Moment("exp_avg"), Moment("exp_avg_sq", Kind.SQUARE), product

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.l2 is not None:
            g = g + self.l2 * w
        mu, next_mu = (self.beta1 * (1 - 0.5 * 0.96 ** (t * self.momentum_decay)) for t in (step.t, step.t + 1))
        s.mu_product = s.mu_product * mu
        s.exp_avg, s.exp_avg_sq = lerp(g, s.exp_avg, self.beta1), lerp(g * g, s.exp_avg_sq, self.beta2)
        now, ahead = step.lr * (1 - mu) / (1 - s.mu_product), step.lr * next_mu / (1 - s.mu_product * next_mu)
        root = sqrt(s.exp_avg_sq) / sqrt(1 - self.beta2**step.t)
        return w * (1 - step.lr * self.decay) - (now * g + ahead * s.exp_avg) / (root + self.eps)


class NAdam(Optimizer):
    """`torch.optim.NAdam`, fused."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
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
        decays = group.decays(group.flag("decoupled_weight_decay"))
        return NAdamRule(*group.betas(), group.number("eps"), *decays, group.number("momentum_decay"))
