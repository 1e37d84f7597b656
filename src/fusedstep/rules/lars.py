"""LARS (You, Gitman and Ginsburg, arXiv 1708.03888), with the options of timm's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Moment, Rule, State, Step, Value, minimum, norm, where
from fusedstep.rules.sgd import SGDRule, check_nesterov

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
            g = (minimum(trust / step.lr, 1) if self.trust_clip else trust) * (g + self.weight_decay * w)
        return SGDRule(self.momentum, self.dampening, None, self.nesterov, False).update(w, g, s, step)


class Lars(Optimizer):
    """SGD, with each tensor's gradient scaled to the norm of its weights."""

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
        super().__init__(params, own_arguments(locals()), keywords)
        check_nesterov(nesterov, momentum, dampening)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        dampening, decay, trust, eps = map(group.number, ("dampening", "weight_decay", "trust_coeff", "eps"))
        flags = group.flag("always_adapt") or decay != 0, group.flag("nesterov"), group.flag("trust_clip")
        return LarsRule(group.nonzero("momentum"), dampening, decay, trust, eps, *flags)
