"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, Keywords
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, sqrt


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
    """Adagrad, which divides each gradient by the root of the sum of its squares so far.

    It has the arguments, defaults and state of `torch.optim.Adagrad`. Its state is made at a parameter's first update,
    not at construction. It takes sparse gradients.

    At its t-th update, a weight w with the gradient g changes as follows:

        g = g + λ·w
        s = s + g²
        w = w − lr / (1 + (t − 1)·lr_decay)·g / (√s + ε)

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        lr_decay: How fast the learning rate falls with the count of updates.
        weight_decay: The weight decay λ.
        initial_accumulator_value: The value at which the sum s starts.
        eps: The ε that keeps the divisor above zero.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.
        differentiable: Must be False, as autograd cannot see into the kernels.
        fused: Accepted as in the original, and ignored: every step is fused.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.Adagrad([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])

    Reference:
        Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization", JMLR,
        2011.
    """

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
        super().__init__(params, own_arguments(locals()), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        return AdagradRule(
            lr_decay=group.number("lr_decay"),
            eps=group.number("eps"),
            initial=group.number("initial_accumulator_value"),
            weight_decay=group.nonzero("weight_decay"),
        )
