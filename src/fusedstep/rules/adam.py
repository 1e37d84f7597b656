"""Adam (Kingma and Ba, arXiv 1412.6980) and AdamW (Loshchilov and Hutter, arXiv 1711.05101)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, KeywordsButCapturable
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, maximum, sqrt
from fusedstep.rules.cautious import agreeing, descend, without_idle_cautions


@dataclass(frozen=True)
class AdamRule(Rule):
    beta1: float
    beta2: float
    eps: float
    l2: float | None  # weight decay, added to the gradient
    decay: float  # weight decay, decoupled
    amsgrad: bool
    eps_hat: bool
    caution: bool = False
    cautious_decay: bool = False

    sparse = True
    four_bits = True

    def moments(self) -> tuple[Moment, ...]:
        both = Moment("exp_avg"), Moment("exp_avg_sq", Kind.SQUARE)
        return (*both, Moment("max_exp_avg_sq", Kind.SQUARE)) if self.amsgrad else both

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.l2 is not None:
            g = g + self.l2 * w
        s.exp_avg = self.beta1 * s.exp_avg + (1 - self.beta1) * g
        s.exp_avg_sq = self.beta2 * s.exp_avg_sq + (1 - self.beta2) * g * g
        if self.amsgrad:
            s.max_exp_avg_sq = maximum(s.max_exp_avg_sq, s.exp_avg_sq)
        update = agreeing(self.direction(s, step), g) if self.caution else self.direction(s, step)
        return descend(w, update, step.lr * self.decay, self.cautious_decay)

    def direction(self, s: State, step: Step) -> Value:
        m = s.exp_avg
        v = s.max_exp_avg_sq if self.amsgrad else s.exp_avg_sq
        rate = step.lr / (1 - self.beta1**step.t)
        correction = sqrt(1 - self.beta2**step.t)
        if self.eps_hat:
            return rate * correction * m / (sqrt(v) + self.eps)
        return rate * m / (sqrt(v) / correction + self.eps)


class Adam(Optimizer):
    """Adam, which divides the gradient's moving average by the root of that of its square.

    It has the arguments, defaults and state of `torch.optim.Adam`. It takes sparse gradients.

    At its t-th update, a weight w with the gradient g changes as follows:

        g = g + λ·w
        m = β₁·m + (1 − β₁)·g
        v = β₂·v + (1 − β₂)·g²
        m̂ = m / (1 − β₁ᵗ)
        v̂ = v / (1 − β₂ᵗ)
        w = w − lr·m̂ / (√v̂ + ε)

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        betas: The decays β₁ and β₂ of the averages m and v.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        amsgrad: Divides by the largest v so far instead of the present one.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.
        capturable: Allows the step to be captured in a CUDA graph.
        differentiable: Must be False, as autograd cannot see into the kernels.
        fused: Accepted as in the original, and ignored: every step is fused.
        decoupled_weight_decay: Shrinks the weight by 1 − lr·λ, as AdamW does, instead of adding λ·w to the gradient.
        eps_hat: Adds ε before the bias correction of v, as with the ε̂ of Adam's paper.
        caution: Drops the elements of an update that disagree with the gradient's sign, and scales up the rest.
        cautious_decay: Decays a weight only where the update shrinks it too. The decay must be decoupled.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.Adam([weight], lr=0.1, clip=1.0)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach(), optimizer.report.grad_norm
        (tensor([0.9000, 1.1000]), 5.0)

    Reference:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", arXiv 1412.6980.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        eps_hat: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **keywords: Unpack[KeywordsButCapturable],
    ) -> None:
        super().__init__(params, without_idle_cautions(own_arguments(locals())), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        beta1, beta2 = group.betas()
        l2, decay = group.decays(group.flag("decoupled_weight_decay"))
        caution, cautious_decay = group.cautions()
        if cautious_decay and l2 is not None:
            raise ValueError("cautious_decay=True needs decoupled weight decay: use AdamW")
        return AdamRule(
            beta1=beta1,
            beta2=beta2,
            eps=group.number("eps"),
            l2=l2,
            decay=decay,
            amsgrad=group.flag("amsgrad"),
            eps_hat=group.flag("eps_hat"),
            caution=caution,
            cautious_decay=cautious_decay,
        )


class AdamW(Adam):
    """Adam with its weight decay decoupled from the gradient.

    It has the arguments, defaults and state of `torch.optim.AdamW`. It takes sparse gradients.

    At its t-th update, a weight w with the gradient g changes as follows:

        m = β₁·m + (1 − β₁)·g
        v = β₂·v + (1 − β₂)·g²
        m̂ = m / (1 − β₁ᵗ)
        v̂ = v / (1 − β₂ᵗ)
        w = (1 − lr·λ)·w − lr·m̂ / (√v̂ + ε)

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        betas: The decays β₁ and β₂ of the averages m and v.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        amsgrad: Divides by the largest v so far instead of the present one.
        maximize: Maximizes the objective instead of minimizing it.
        foreach: Accepted as in the original, and ignored: every step is fused.
        capturable: Allows the step to be captured in a CUDA graph.
        differentiable: Must be False, as autograd cannot see into the kernels.
        fused: Accepted as in the original, and ignored: every step is fused.
        eps_hat: Adds ε before the bias correction of v, as with the ε̂ of Adam's paper.
        caution: Drops the elements of an update that disagree with the gradient's sign, and scales up the rest.
        cautious_decay: Decays a weight only where the update shrinks it too.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.AdamW([weight], lr=0.1, weight_decay=0.1, clip=1.0)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach(), optimizer.report.grad_norm
        (tensor([0.8900, 1.0900]), 5.0)

    Reference:
        Loshchilov and Hutter, "Decoupled Weight Decay Regularization", arXiv 1711.05101.
    """

    _fixed: ClassVar = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        eps_hat: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **keywords: Unpack[KeywordsButCapturable],
    ) -> None:
        super().__init__(params, **own_arguments(locals()), decoupled_weight_decay=True, **keywords)
