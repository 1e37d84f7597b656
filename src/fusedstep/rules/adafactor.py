"""Adafactor (Shazeer and Stern, arXiv 1804.04235), in torch's form."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import (
    Kind,
    Moment,
    Rule,
    State,
    Step,
    Value,
    column_mean,
    lerp,
    maximum,
    minimum,
    norm,
    row_mean,
    sqrt,
)
from fusedstep.util import checks

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class AdafactorRule(Rule):
    beta2_decay: float
    eps1: float | None  # None: the precision of the arithmetic
    eps2: float
    d: float
    weight_decay: float
    factored: bool = True

    def for_shape(self, shape: tuple[int, ...]) -> Rule:
        return dataclasses.replace(self, factored=len(shape) > 1)

    def moments(self) -> tuple[Moment, ...]:
        if self.factored:
            return Moment("row_var", Kind.SQUARE, per="row"), Moment("col_var", Kind.SQUARE, per="column")
        return (Moment("variance", Kind.SQUARE),)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        share, eps1 = step.t**self.beta2_decay, step.precision if self.eps1 is None else self.eps1
        if self.factored:
            s.row_var, s.col_var = lerp(s.row_var, row_mean(g * g), share), lerp(s.col_var, column_mean(g * g), share)
            root = sqrt(s.row_var / maximum(column_mean(s.row_var), eps1)) * sqrt(s.col_var)
        else:
            s.variance = lerp(s.variance, g * g, share)
            root = sqrt(s.variance)
        u = g / maximum(root, eps1)
        rate = maximum(norm(w) / sqrt(step.size), self.eps2) * minimum(step.lr, 1 / sqrt(step.t))
        return w * (1 - step.lr * self.weight_decay) - rate / maximum(norm(u) / (sqrt(step.size) * self.d), 1) * u


class Adafactor(Optimizer):
    """`torch.optim.Adafactor`, fused. A matrix keeps one number for each row and column, and none for an element."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        eps1, eps2 = group.items("eps", 2)
        return AdafactorRule(
            group.number("beta2_decay", low=-math.inf, high=0),
            None if eps1 is None else checks.number("eps[0]", eps1),
            checks.number("eps[1]", eps2),
            group.number("d", low=1),
            group.number("weight_decay"),
        )
