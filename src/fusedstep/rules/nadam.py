"""NAdam (Dozat, 2016): Adam with Nesterov's momentum."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, KeywordsButCapturable
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, lerp, sqrt


@dataclass(frozen=True)
class NAdamRule(Rule):
    beta1: float
    beta2: float
    eps: float
    l2: float | None
    decay: float
    momentum_decay: float

    def moments(self) -> tuple[Moment, ...]:
        product = Moment("mu_product", Kind.MAGNITUDE, 1.0, per="tensor")
        return Moment("exp_avg"), Moment("exp_avg_sq", Kind.SQUARE), product

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.l2 is not None:
            g = g + self.l2 * w
        mu, next_mu = (self.beta1 * (1 - 0.5 * 0.96 ** (t * self.momentum_decay)) for t in (step.t, step.t + 1))
        s.mu_product = s.mu_product * mu
        s.exp_avg = lerp(g, s.exp_avg, self.beta1)
        s.exp_avg_sq = lerp(g * g, s.exp_avg_sq, self.beta2)
        now = step.lr * (1 - mu) / (1 - s.mu_product)
        ahead = step.lr * next_mu / (1 - s.mu_product * next_mu)
        root = sqrt(s.exp_avg_sq) / sqrt(1 - self.beta2**step.t)
        return w * (1 - step.lr * self.decay) - (now * g + ahead * s.exp_avg) / (root + self.eps)


class NAdam(Optimizer):
    """NAdam, which is Adam with Nesterov's momentum.

    It has the arguments, defaults and state of `torch.optim.NAdam`.

    At its t-th update, a weight w with the gradient g changes as follows:

        g = g + λ·w
        m = β₁·m + (1 − β₁)·g
        v = β₂·v + (1 − β₂)·g²
        μ(t) = β₁·(1 − 0.96^(t·momentum_decay) / 2)
        P = P·μ(t)
        m̂ = μ(t + 1)·m / (1 − P·μ(t + 1)) + (1 − μ(t))·g / (1 − P)
        w = w − lr·m̂ / (√(v / (1 − β₂ᵗ)) + ε)

    The product P starts at 1.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        betas: The decays β₁ and β₂ of the averages m and v.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        momentum_decay: How fast the momentum μ rises from β₁ / 2 to β₁.
        decoupled_weight_decay: Shrinks the weight by 1 − lr·λ, as AdamW does, instead of adding λ·w to the gradient.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.
        capturable: Allows the step to be captured in a CUDA graph.
        differentiable: Must be False, as autograd cannot see into the kernels.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.NAdam([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.8944, 1.1056])

    Reference:
        Dozat, "Incorporating Nesterov Momentum into Adam", ICLR workshop, 2016.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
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
        return NAdamRule(
            beta1=beta1,
            beta2=beta2,
            eps=group.number("eps"),
            l2=l2,
            decay=decay,
            momentum_decay=group.number("momentum_decay"),
        )
