"""Lion (Chen et al., arXiv 2302.06675)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Moment, Rule, State, Step, Value, sign
from fusedstep.rules.cautious import agreeing, descend, without_idle_cautions

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class LionRule(Rule):
    beta1: float
    beta2: float
    weight_decay: float
    caution: bool = False
    cautious_decay: bool = False

    def moments(self) -> tuple[Moment, ...]:
        return (Moment("exp_avg"),)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        direction = sign(self.beta1 * s.exp_avg + (1 - self.beta1) * g)
        s.exp_avg = self.beta2 * s.exp_avg + (1 - self.beta2) * g
        direction = agreeing(direction, g) if self.caution else direction
        return descend(w, step.lr * direction, step.lr * self.weight_decay, self.cautious_decay)


class Lion(Optimizer):
    """Moves each weight by the rate, in the direction of a blend of momentum and gradient. Its decay is decoupled."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, without_idle_cautions(own_arguments(locals())), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        return LionRule(*group.betas(), group.number("weight_decay"), *group.cautions())
