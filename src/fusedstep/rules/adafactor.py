"""Adafactor (Shazeer and Stern, arXiv 1804.04235), in torch's form."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from operator import pos
from typing import Literal

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, Keywords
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


@dataclass(frozen=True)
class AdafactorRule(Rule):
    beta2_decay: float
    eps1: float | None  # None: the precision of the arithmetic
    eps2: float
    d: float
    weight_decay: float
    form: Literal["factored", "vector", "points"] = "factored"  # the last has matrices of one element each

    def for_shape(self, shape: tuple[int, ...]) -> Rule:
        return dataclasses.replace(
            self, form="vector" if len(shape) < 2 else "points" if shape[-2:] == (1, 1) else "factored"
        )

    def moments(self) -> tuple[Moment, ...]:
        if self.form == "points":  # as of a 1x1 convolution, whose rows and columns are its elements
            return Moment("row_var", Kind.SQUARE, exact=True), Moment("col_var", Kind.SQUARE, exact=True)
        if self.form == "factored":
            return Moment("row_var", Kind.SQUARE, per="row"), Moment("col_var", Kind.SQUARE, per="column")
        return (Moment("variance", Kind.SQUARE),)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        share = step.t**self.beta2_decay
        eps1 = step.precision if self.eps1 is None else self.eps1
        if self.form != "vector":
            along, across = (row_mean, column_mean) if self.form == "factored" else (pos, pos)
            s.row_var = lerp(s.row_var, along(g * g), share)
            s.col_var = lerp(s.col_var, across(g * g), share)
            root = sqrt(s.row_var / maximum(across(s.row_var), eps1)) * sqrt(s.col_var)
        else:
            s.variance = lerp(s.variance, g * g, share)
            root = sqrt(s.variance)
        u = g / maximum(root, eps1)
        rate = maximum(norm(w) / sqrt(step.size), self.eps2) * minimum(step.lr, 1 / sqrt(step.t))
        return w * (1 - step.lr * self.weight_decay) - rate / maximum(norm(u) / (sqrt(step.size) * self.d), 1) * u


class Adafactor(Optimizer):
    """Adafactor, which keeps one second moment for each row and column of a matrix, and none for an element.

    It has the arguments, defaults and state of `torch.optim.Adafactor`.

    At its t-th update, a weight w with the gradient g changes as follows:

        s = t^beta2_decay
        r = (1 − s)·r + s·(the mean of g² in each row)
        c = (1 − s)·c + s·(the mean of g² in each column)
        v = r·c / max(mean(r), ε₁)
        u = g / max(√v, ε₁)
        w = (1 − lr·λ)·w − max(RMS(w), ε₂)·min(lr, 1 / √t)·u / max(RMS(u) / d, 1)

    A vector keeps v for each element instead. RMS is the root of the mean square over the tensor.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The largest step, relative to the size of the weights.
        beta2_decay: The exponent, at most 0, by which a new gradient's share s falls.
        eps: The floors ε₁ and ε₂. An ε₁ of None is the precision of the arithmetic.
        d: The RMS above which an update is scaled down.
        weight_decay: The weight decay λ.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.Adafactor([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])

    Reference:
        Shazeer and Stern, "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost", arXiv 1804.04235.
    """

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
        super().__init__(params, own_arguments(locals()), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        eps1, eps2 = group.items("eps", 2)
        return AdafactorRule(
            beta2_decay=group.number("beta2_decay", low=-math.inf, high=0),
            eps1=None if eps1 is None else checks.number("eps[0]", eps1),
            eps2=checks.number("eps[1]", eps2),
            d=group.number("d", low=1),
            weight_decay=group.number("weight_decay"),
        )
