"""AdEMAMix (Pagliardini, Ablin and Grangier, arXiv 2409.03137)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, Keywords
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, exp, lerp, log, minimum, sqrt, where


@dataclass(frozen=True)
class AdEMAMixRule(Rule):
    beta1: float | None
    beta2: float
    beta3: float
    alpha: float
    beta3_warmup: float | None
    alpha_warmup: float | None
    eps: float
    weight_decay: float

    def moments(self) -> tuple[Moment, ...]:
        both = Moment("exp_avg_slow"), Moment("exp_avg_sq", Kind.SQUARE)
        return both if self.beta1 is None else (Moment("exp_avg_fast"), *both)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        m = g
        beta3 = self._beta3(step)
        alpha = self.alpha if self.alpha_warmup is None else self.alpha * minimum(step.t / self.alpha_warmup, 1)
        if self.beta1 is not None:
            s.exp_avg_fast = lerp(g, s.exp_avg_fast, self.beta1)
            m = s.exp_avg_fast / (1 - self.beta1**step.t)
        s.exp_avg_slow = lerp(g, s.exp_avg_slow, beta3)
        s.exp_avg_sq = lerp(g * g, s.exp_avg_sq, self.beta2)
        root = sqrt(s.exp_avg_sq) / sqrt(1 - self.beta2**step.t)
        return w * (1 - step.lr * self.weight_decay) - step.lr * (m + alpha * s.exp_avg_slow) / (root + self.eps)

    def _beta3(self, step: Step) -> Value | float:
        """During its warm-up, the slow average's half-life grows linearly from the fast one's."""
        if self.beta3_warmup is None:
            return self.beta3
        first, last = (1 / log(beta + 1e-8) for beta in (0 if self.beta1 is None else self.beta1, self.beta3))
        return where(step.t < self.beta3_warmup, exp(1 / lerp(first, last, step.t / self.beta3_warmup)), self.beta3)


class AdEMAMix(Optimizer):
    """AdamW with a second, very slow average of the gradient, which pays off in long runs.

    It has the arguments, defaults and state of the authors' implementation.

    At its t-th update, a weight w with the gradient g changes as follows:

        m = β₁·m + (1 − β₁)·g
        v = β₂·v + (1 − β₂)·g²
        s = β₃·s + (1 − β₃)·g
        m̂ = m / (1 − β₁ᵗ)
        v̂ = v / (1 − β₂ᵗ)
        w = (1 − lr·λ)·w − lr·(m̂ + α·s) / (√v̂ + ε)

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        betas: The decays β₁, β₂ and β₃ of the averages m, v and s. With β₁ = 0, m takes no memory.
        alpha: The weight α of the slow average.
        beta3_warmup: The number of updates over which the half-life of s grows from that of m. None is no warm-up.
        alpha_warmup: The number of updates over which α rises linearly from 0. None is no warm-up.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        maximize: Maximizes the objective instead of minimizing it.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.AdEMAMix([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])

    Reference:
        Pagliardini, Ablin and Grangier, "The AdEMAMix Optimizer: Better, Faster, Older", arXiv 2409.03137.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        beta1, beta2, beta3 = group.fractions("betas", 3)
        return AdEMAMixRule(
            beta1=beta1 or None,
            beta2=beta2,
            beta3=beta3,
            alpha=group.number("alpha"),
            beta3_warmup=None if group["beta3_warmup"] is None else group.nonzero("beta3_warmup"),
            alpha_warmup=None if group["alpha_warmup"] is None else group.nonzero("alpha_warmup"),
            eps=group.number("eps"),
            weight_decay=group.number("weight_decay"),
        )
