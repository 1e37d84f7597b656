"""Adagrad (Duchi, Hazan and Singer, 2011)."""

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
class AdagradRule(Rule):
    lr_decay: float
    eps: float
    initial: float
    weight_decay: float | None

    sparse = True

    def moments(self) -> tuple[Moment, ...]:
        return (Moment("sum", Kind.SQUARE, self.initial),)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        s.sum = s.sum + g * g
        return w - step.lr / (1 + (step.count - 1) * self.lr_decay) * g / (sqrt(s.sum) + self.eps)


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`, fused. Its state is made at a parameter's first update, not at construction."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        numbers = group.number("lr_decay"), group.number("eps"), group.number("initial_accumulator_value")
        return AdagradRule(*numbers, group.nonzero("weight_decay"))
