"""Adadelta (Zeiler, arXiv 1212.5701)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, sqrt

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class AdadeltaRule(Rule):
    rho: float
    eps: float
    weight_decay: float | None

    def moments(self) -> tuple[Moment, ...]:
        return Moment("square_avg", Kind.SQUARE), Moment("acc_delta", Kind.SQUARE)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        s.square_avg = self.rho * s.square_avg + (1 - self.rho) * g * g
        delta = sqrt(s.acc_delta + self.eps) / sqrt(s.square_avg + self.eps) * g
        s.acc_delta = self.rho * s.acc_delta + (1 - self.rho) * delta * delta
        return w - step.lr * delta


class Adadelta(Optimizer):
    """`torch.optim.Adadelta`, fused."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        return AdadeltaRule(group.number("rho", high=1), group.number("eps"), group.nonzero("weight_decay"))
