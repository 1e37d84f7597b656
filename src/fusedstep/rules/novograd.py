"""NovoGrad (Ginsburg et al., arXiv 1905.11286)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, sqrt, where

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
        v, square = s.exp_avg_sq, step.grad_norm * step.grad_norm
        v = s.exp_avg_sq = where(v == 0, square, self.beta2 * v + (1 - self.beta2) * square)
        g = g / (sqrt(v) + self.eps)
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        s.exp_avg = self.beta1 * s.exp_avg + ((1 - self.beta1) * g if self.grad_averaging else g)
        return w - step.lr * s.exp_avg


class NovoGrad(Optimizer):
    """Momentum on gradients normalised by one second moment a tensor, which starts at the first non-zero ‖g‖²."""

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
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        decay = group.nonzero("weight_decay")
        return NovoGradRule(*group.betas(), group.number("eps"), decay, group.flag("grad_averaging"))
