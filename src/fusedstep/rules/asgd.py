"""Averaged stochastic gradient descent (Polyak and Juditsky, 1992)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, maximum, where

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class ASGDRule(Rule):
    lambd: float
    alpha: float
    t0: float
    weight_decay: float | None

    def moments(self) -> tuple[Moment, ...]:
        eta, mu = Moment("eta", Kind.MAGNITUDE, "lr", per="tensor"), Moment("mu", Kind.MAGNITUDE, 1.0, per="tensor")
        return eta, mu, Moment("ax", exact=True)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        w = w * (1 - self.lambd * s.eta) - s.eta * g
        s.ax = where(s.mu == 1, w, s.ax + s.mu * (w - s.ax))
        s.eta = step.lr / (1 + self.lambd * step.lr * step.t) ** self.alpha  # for the next step
        s.mu = 1 / maximum(step.t - self.t0, 1)
        return w


class ASGD(Optimizer):
    """`torch.optim.ASGD`, fused. The average is the state's "ax"."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        return ASGDRule(group.number("lambd"), group.number("alpha"), group.number("t0"), group.nonzero("weight_decay"))
