"""LAMB (You et al., arXiv 1904.00962), with the options of timm's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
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

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
        m, root = s.exp_avg, sqrt(s.exp_avg_sq)
        if self.bias_correction:
            m, root = m / (1 - self.beta1**step.t), root / sqrt(1 - self.beta2**step.t)
        u = agreeing(m / (root + self.eps), g) if self.caution else m / (root + self.eps)
        w = w * (1 - self.decay * (step.lr if self.decay_rate is None else step.lr**2 / self.decay_rate))
        if self.l2 is not None:
            u = u + self.l2 * w
        if not self.adapts:
            return w - step.lr * u
        trust = where((norm(w) > 0) & (norm(u) > 0), norm(w) / norm(u), 1)
        return w - step.lr * (minimum(trust, 1) if self.trust_clip else trust) * u


class Lamb(Optimizer):
    """Adam, with each tensor's step scaled to the norm of its weights. `max_grad_norm` clips the global norm."""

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
        super().__init__(params, own_arguments(locals()) | {"full_lr": checks.unboxed(lr)}, keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        l2, decay = group.decays(group.flag("decoupled_decay"))
        return LambRule(
            *group.betas(),
            group.number("eps"),
            l2,
            decay,
            group.number("full_lr", above=True) if group.flag("corrected_weight_decay") else None,
            None if group["max_grad_norm"] is None else group.number("max_grad_norm", above=True),
            group.flag("always_adapt") or group.number("weight_decay") != 0,
            *map(group.flag, ("bias_correction", "grad_averaging", "trust_clip", "caution")),
        )
