"""NovoGrad (Ginsburg et al., arXiv 1905.11286)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, Keywords
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, sqrt, where


@dataclass(frozen=True)
class NovoGradRule(Rule):
    beta1: float
    beta2: float
    eps: float
    weight_decay: float | None
    grad_averaging: bool

    def moments(self) -> tuple[Moment, ...]:
        return Moment("exp_avg"), Moment("exp_avg_sq", Kind.SQUARE, per="tensor")

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        v = s.exp_avg_sq
        square = step.grad_norm * step.grad_norm
        v = s.exp_avg_sq = where(v == 0, square, self.beta2 * v + (1 - self.beta2) * square)
        g = g / (sqrt(v) + self.eps)
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        s.exp_avg = self.beta1 * s.exp_avg + ((1 - self.beta1) * g if self.grad_averaging else g)
        return w - step.lr * s.exp_avg


class NovoGrad(Optimizer):
    """NovoGrad, which applies momentum to gradients that are normalised by one second moment for each tensor.

    A weight w with the gradient g changes as follows:

        v = β₂·v + (1 − β₂)·‖g‖²
        m = β₁·m + g / (√v + ε) + λ·w
        w = w − lr·m

    v starts at the first ‖g‖² that is not zero.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        betas: The decays β₁ and β₂ of the averages m and v.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        grad_averaging: Multiplies what is added to m by 1 − β₁.
        maximize: Maximizes the objective instead of minimizing it.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.NovoGrad([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9400, 1.0800])

    Reference:
        Ginsburg et al., "Stochastic Gradient Methods with Layer-wise Adaptive Moments for Training of Deep Networks",
        arXiv 1905.11286.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.95, 0.98),
        eps: float = 1e-8,
        weight_decay: float = 0,
        grad_averaging: bool = False,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        beta1, beta2 = group.betas()
        return NovoGradRule(
            beta1=beta1,
            beta2=beta2,
            eps=group.number("eps"),
            weight_decay=group.nonzero("weight_decay"),
            grad_averaging=group.flag("grad_averaging"),
        )
