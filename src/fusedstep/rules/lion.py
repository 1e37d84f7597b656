"""Lion (Chen et al., arXiv 2302.06675)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, Keywords
from fusedstep.rules import Moment, Rule, State, Step, Value, sign
from fusedstep.rules.cautious import agreeing, descend, without_idle_cautions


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
    """Lion, which moves every weight by the same amount, against the sign of a blend of momentum and gradient.

    It keeps half of Adam's state.

    A weight w with the gradient g changes as follows:

        w = (1 − lr·λ)·w − lr·sign(β₁·m + (1 − β₁)·g)
        m = β₂·m + (1 − β₂)·g

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        betas: The momentum's share β₁ of the blend, and its decay β₂.
        weight_decay: The weight decay λ.
        maximize: Maximizes the objective instead of minimizing it.
        caution: Drops the elements of an update that disagree with the gradient's sign, and scales up the rest.
        cautious_decay: Decays a weight only where the update shrinks it too.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.Lion([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])

    Reference:
        Chen et al., "Symbolic Discovery of Optimization Algorithms", arXiv 2302.06675.
    """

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
        super().__init__(params, without_idle_cautions(own_arguments(locals())), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        beta1, beta2 = group.betas()
        caution, cautious_decay = group.cautions()
        return LionRule(
            beta1=beta1,
            beta2=beta2,
            weight_decay=group.number("weight_decay"),
            caution=caution,
            cautious_decay=cautious_decay,
        )
