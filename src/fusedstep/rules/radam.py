"""RAdam (Liu et al., arXiv 1908.03265): Adam with a warm-up that follows from the variance of its divisor."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, KeywordsButCapturable
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, lerp, sqrt, where


@dataclass(frozen=True)
class RAdamRule(Rule):
    beta1: float
    beta2: float
    eps: float
    l2: float | None
    decay: float

    def moments(self) -> tuple[Moment, ...]:
        return Moment("exp_avg"), Moment("exp_avg_sq", Kind.SQUARE)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.l2 is not None:
            g = g + self.l2 * w
        s.exp_avg = lerp(g, s.exp_avg, self.beta1)
        s.exp_avg_sq = lerp(g * g, s.exp_avg_sq, self.beta2)
        correction = 1 - self.beta2**step.t
        limit = 2 / (1 - self.beta2) - 1
        rho = limit - 2 * step.t * self.beta2**step.t / correction
        rectifier = sqrt(correction * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
        rate = step.lr / (1 - self.beta1**step.t) * where(rho > 5, rectifier, 1)
        return w * (1 - step.lr * self.decay) - rate * s.exp_avg / where(rho > 5, sqrt(s.exp_avg_sq) + self.eps, 1)


class RAdam(Optimizer):
    """RAdam, which is Adam with a warm-up that follows from the variance of its divisor.

    It has the arguments, defaults and state of `torch.optim.RAdam`.

    At its t-th update, a weight w with the gradient g changes as follows:

        g = g + λ·w
        m = β₁·m + (1 − β₁)·g
        v = β₂·v + (1 − β₂)·g²
        m̂ = m / (1 − β₁ᵗ)
        v̂ = v / (1 − β₂ᵗ)
        ρ∞ = 2 / (1 − β₂) − 1
        ρ = ρ∞ − 2·t·β₂ᵗ / (1 − β₂ᵗ)
        r = √((ρ − 4)·(ρ − 2)·ρ∞ / ((ρ∞ − 4)·(ρ∞ − 2)·ρ))
        w = w − lr·r·m̂ / (√v̂ + ε / √(1 − β₂ᵗ))    if ρ > 5
        w = w − lr·m̂                              otherwise

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        betas: The decays β₁ and β₂ of the averages m and v.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        decoupled_weight_decay: Shrinks the weight by 1 − lr·λ, as AdamW does, instead of adding λ·w to the gradient.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.
        capturable: Allows the step to be captured in a CUDA graph.
        differentiable: Must be False, as autograd cannot see into the kernels.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.RAdam([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.7000, 1.4000])

    Reference:
        Liu et al., "On the Variance of the Adaptive Learning Rate and Beyond", arXiv 1908.03265.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[KeywordsButCapturable],
    ) -> None:
        super().__init__(params, own_arguments(locals()), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        beta1, beta2 = group.betas()
        l2, decay = group.decays(group.flag("decoupled_weight_decay"))
        return RAdamRule(beta1=beta1, beta2=beta2, eps=group.number("eps"), l2=l2, decay=decay)
