"""LAMB (You et al., arXiv 1904.00962), with the options of timm's."""

from __future__ import annotations

from dataclasses import dataclass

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
    lerp,
    maximum,
    minimum,
    norm,
    sqrt,
    sum_over_tensors,
    where,
)
from fusedstep.rules.cautious import agreeing
from fusedstep.util import checks


@dataclass(frozen=True)
class LambRule(Rule):
    beta1: float
    beta2: float
    eps: float
    l2: float | None  # weight decay, added to the direction
    decay: float  # weight decay, decoupled
    decay_rate: float | None  # the rate at which the decoupled decay is as given; it goes with the rate's square
    max_grad_norm: float | None
    adapts: bool
    bias_correction: bool
    grad_averaging: bool
    trust_clip: bool
    caution: bool

    def moments(self) -> tuple[Moment, ...]:
        return Moment("exp_avg"), Moment("exp_avg_sq", Kind.SQUARE)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.max_grad_norm is not None:
            g = g / maximum(sqrt(sum_over_tensors("squares", step.grad_norm**2)) / self.max_grad_norm, 1)
        s.exp_avg = self.beta1 * s.exp_avg + ((1 - self.beta1) * g if self.grad_averaging else g)
        s.exp_avg_sq = lerp(g * g, s.exp_avg_sq, self.beta2)
        m = s.exp_avg
        root = sqrt(s.exp_avg_sq)
        if self.bias_correction:
            m = m / (1 - self.beta1**step.t)
            root = root / sqrt(1 - self.beta2**step.t)
        u = agreeing(m / (root + self.eps), g) if self.caution else m / (root + self.eps)
        w = w * (1 - self.decay * (step.lr if self.decay_rate is None else step.lr**2 / self.decay_rate))
        if self.l2 is not None:
            u = u + self.l2 * w
        if not self.adapts:
            return w - step.lr * u
        trust = where((norm(w) > 0) & (norm(u) > 0), norm(w) / norm(u), 1)
        step.report("trust_ratio", trust)
        return w - step.lr * (minimum(trust, 1) if self.trust_clip else trust) * u


class Lamb(Optimizer):
    """LAMB, which is Adam with each tensor's step scaled to the norm of its weights. It suits very large batches.

    It has the arguments, defaults and state of timm's `Lamb`.

    At its t-th update, a weight w with the gradient g changes as follows:

        g = g / max((the norm of all gradients) / max_grad_norm, 1)
        m = β₁·m + (1 − β₁)·g
        v = β₂·v + (1 − β₂)·g²
        m̂ = m / (1 − β₁ᵗ)
        v̂ = v / (1 − β₂ᵗ)
        u = m̂ / (√v̂ + ε) + λ·w
        w = w − lr·‖w‖ / ‖u‖·u

    The trust ratio ‖w‖ / ‖u‖ is 1 where either norm is 0.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        bias_correction: With False, m and v are used as they are.
        betas: The decays β₁ and β₂ of the averages m and v.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        grad_averaging: With False, m takes the whole gradient, without the factor 1 − β₁.
        max_grad_norm: A limit on the norm of all gradients together, or None.
        trust_clip: Caps the trust ratio at 1.
        always_adapt: Applies the trust ratio in groups without weight decay too.
        caution: Drops the elements of an update that disagree with the gradient's sign, and scales up the rest.
        decoupled_decay: Shrinks the weight by 1 − lr·λ instead of adding λ·w to u.
        corrected_weight_decay: Scales the decoupled decay by the learning rate's share of its first value.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.Lamb([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.8990, 1.0990])

    Reference:
        You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes", arXiv 1904.00962.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()) | {"full_lr": checks.unboxed(lr)}, **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        beta1, beta2 = group.betas()
        l2, decay = group.decays(group.flag("decoupled_decay"))
        return LambRule(
            beta1=beta1,
            beta2=beta2,
            eps=group.number("eps"),
            l2=l2,
            decay=decay,
            decay_rate=group.number("full_lr", above=True) if group.flag("corrected_weight_decay") else None,
            max_grad_norm=None if group["max_grad_norm"] is None else group.number("max_grad_norm", above=True),
            adapts=group.flag("always_adapt") or group.number("weight_decay") != 0,
            bias_correction=group.flag("bias_correction"),
            grad_averaging=group.flag("grad_averaging"),
            trust_clip=group.flag("trust_clip"),
            caution=group.flag("caution"),
        )
