"""Stochastic gradient descent, with momentum as in Sutskever et al., 2013."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Moment, Rule, State, Step, Value, where

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class SGDRule(Rule):
    momentum: float | None
    dampening: float
    weight_decay: float | None
    nesterov: bool
    wd_after_momentum: bool

    sparse = True
    saves_count = False

    def moments(self) -> tuple[Moment, ...]:
        return () if self.momentum is None else (Moment("momentum_buffer"),)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.weight_decay is not None and not self.wd_after_momentum:
            g = g + self.weight_decay * w
        if self.momentum is not None:
            share = where(step.count == 1, 1, 1 - self.dampening)  # the first gradient is taken whole
            buffer = s.momentum_buffer = self.momentum * s.momentum_buffer + share * g
            g = g + self.momentum * buffer if self.nesterov else buffer
        if self.weight_decay is not None and self.wd_after_momentum:
            g = g + self.weight_decay * w
        return w - step.lr * g

    def direction(self, s: State, step: Step) -> Value | None:
        return None if self.momentum is None else step.lr * s.momentum_buffer


class SGD(Optimizer):
    """`torch.optim.SGD`, fused. `wd_after_momentum=True` keeps the weight decay out of the momentum buffer."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        wd_after_momentum: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)
        check_nesterov(nesterov, momentum, dampening)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        numbers = group.nonzero("momentum"), group.number("dampening"), group.nonzero("weight_decay")
        return SGDRule(*numbers, group.flag("nesterov"), group.flag("wd_after_momentum"))


def check_nesterov(nesterov: bool, momentum: float, dampening: float) -> None:
    if nesterov and (momentum == 0 or dampening != 0):
        raise ValueError(f"Nesterov momentum requires a momentum and zero dampening, not {momentum} and {dampening}")
