"""Adamax (Kingma and Ba, arXiv 1412.6980, section 7)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, KeywordsButCapturable
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, maximum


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
    """Adamax, which is Adam with a decaying maximum of the gradient's size as its divisor.

    It has the arguments, defaults and state of `torch.optim.Adamax`.

    At its t-th update, a weight w with the gradient g changes as follows:

        g = g + λ·w
        m = β₁·m + (1 − β₁)·g
        u = max(β₂·u, |g| + ε)
        w = w − lr / (1 − β₁ᵗ)·m / u

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        betas: The decays β₁ of the average m, and β₂ of the maximum u.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.
        differentiable: Must be False, as autograd cannot see into the kernels.
        capturable: Allows the step to be captured in a CUDA graph.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.Adamax([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])

    Reference:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv 1412.6980, section 7.
    """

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
        **keywords: Unpack[KeywordsButCapturable],
    ) -> None:
        super().__init__(params, own_arguments(locals()), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        beta1, beta2 = group.betas()
        return AdamaxRule(
            beta1=beta1,
            beta2=beta2,
            eps=group.number("eps"),
            weight_decay=group.nonzero("weight_decay"),
        )
