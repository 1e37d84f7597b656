"""Stochastic gradient descent, with momentum as in Sutskever et al., 2013."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, Keywords
from fusedstep.rules import Moment, Rule, State, Step, Value, where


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
    """Stochastic gradient descent, with or without momentum.

    It has the arguments, defaults and state of `torch.optim.SGD`. It takes sparse gradients.

    A weight w with the gradient g changes as follows:

        g = g + λ·w
        b = μ·b + (1 − τ)·g
        w = w − lr·b

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        momentum: The momentum μ. With 0 there is no buffer.
        dampening: The share τ of each gradient that is left out of the buffer. The first gradient is taken whole.
        weight_decay: The weight decay λ.
        nesterov: Steps along g + μ·b instead of b. It needs momentum, and no dampening.
        maximize: Maximizes the objective instead of minimizing it.
        foreach: Accepted as in the original, and ignored: every step is fused.
        differentiable: Must be False, as autograd cannot see into the kernels.
        fused: Accepted as in the original, and ignored: every step is fused.
        wd_after_momentum: Adds λ·w to the step instead of the gradient, which keeps it out of the buffer.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.SGD([weight], lr=0.1, momentum=0.9)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.7000, 1.4000])

    Reference:
        Sutskever et al., "On the importance of initialization and momentum in deep learning", ICML, 2013.
    """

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
        super().__init__(params, own_arguments(locals()), **keywords)
        check_nesterov(nesterov, momentum, dampening)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        return SGDRule(
            momentum=group.nonzero("momentum"),
            dampening=group.number("dampening"),
            weight_decay=group.nonzero("weight_decay"),
            nesterov=group.flag("nesterov"),
            wd_after_momentum=group.flag("wd_after_momentum"),
        )


def check_nesterov(nesterov: bool, momentum: float, dampening: float) -> None:
    if nesterov and (momentum == 0 or dampening != 0):
        raise ValueError(f"Nesterov momentum requires a momentum and zero dampening, not {momentum} and {dampening}")
