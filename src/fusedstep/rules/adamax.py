"""Adamax (Kingma and Ba, arXiv 1412.6980, section 7)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, maximum

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class AdamaxRule(Rule):
    beta1: float
    beta2: float
    eps: float
    weight_decay: float | None

    def moments(self) -> tuple[Moment, ...]:
        return Moment("exp_avg"), Moment("exp_inf", Kind.MAGNITUDE)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        s.exp_avg = self.beta1 * s.exp_avg + (1 - self.beta1) * g
        s.exp_inf = maximum(self.beta2 * s.exp_inf, abs(g) + self.eps)
        return w - self.direction(s, step)

    def direction(self, s: State, step: Step) -> Value:
        return step.lr / (1 - self.beta1**step.t) * (s.exp_avg / s.exp_inf)


class Adamax(Optimizer):
    """`torch.optim.Adamax`, fused."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        return AdamaxRule(*group.betas(), group.number("eps"), group.nonzero("weight_decay"))
