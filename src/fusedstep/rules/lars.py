"""LARS (You, Gitman and Ginsburg, arXiv 1708.03888), with the options of timm's."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, Keywords
from fusedstep.rules import Moment, Rule, State, Step, Value, minimum, norm, where
from fusedstep.rules.sgd import SGDRule, check_nesterov


@dataclass(frozen=True)
class LarsRule(Rule):
    momentum: float | None
    dampening: float
    weight_decay: float
    trust_coeff: float
    eps: float
    adapts: bool
    nesterov: bool
    trust_clip: bool

    saves_count = False

    def moments(self) -> tuple[Moment, ...]:
        return () if self.momentum is None else (Moment("momentum_buffer"),)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.adapts:
            trust = self.trust_coeff * norm(w) / (step.grad_norm + self.weight_decay * norm(w) + self.eps)
            trust = where((norm(w) > 0) & (step.grad_norm > 0), trust, 1)
            step.report("trust_ratio", trust)
            g = (minimum(trust / step.lr, 1) if self.trust_clip else trust) * (g + self.weight_decay * w)
        sgd = SGDRule(
            momentum=self.momentum,
            dampening=self.dampening,
            weight_decay=None,
            nesterov=self.nesterov,
            wd_after_momentum=False,
        )
        return sgd.update(w, g, s, step)


class Lars(Optimizer):
    """LARS, which is SGD with each tensor's gradient scaled to the norm of its weights. It suits very large batches.

    It has the arguments, defaults and state of timm's `Lars`.

    A weight w with the gradient g changes as follows:

        q = trust_coeff·‖w‖ / (‖g‖ + λ·‖w‖ + ε)
        g = q·(g + λ·w)
        b = μ·b + (1 − τ)·g
        w = w − lr·b

    The trust ratio q is 1 where ‖w‖ or ‖g‖ is 0.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        momentum: The momentum μ. With 0 there is no buffer.
        dampening: The share τ of each gradient that is left out of the buffer. The first gradient is taken whole.
        weight_decay: The weight decay λ.
        nesterov: Steps along g + μ·b instead of b. It needs momentum, and no dampening.
        trust_coeff: The factor on the trust ratio.
        eps: The ε that keeps the divisor above zero.
        trust_clip: Uses min(q / lr, 1) in place of q, as LARC does.
        always_adapt: Applies the trust ratio in groups without weight decay too.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.Lars([weight], momentum=0.9, weight_decay=1e-4)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9992, 1.0011])

    Reference:
        You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks", arXiv 1708.03888.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coeff: float = 0.001,
        eps: float = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), **keywords)
        check_nesterov(nesterov, momentum, dampening)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        weight_decay = group.number("weight_decay")
        return LarsRule(
            momentum=group.nonzero("momentum"),
            dampening=group.number("dampening"),
            weight_decay=weight_decay,
            trust_coeff=group.number("trust_coeff"),
            eps=group.number("eps"),
            adapts=group.flag("always_adapt") or weight_decay != 0,
            nesterov=group.flag("nesterov"),
            trust_clip=group.flag("trust_clip"),
        )
