"""Resilient propagation (Riedmiller and Braun, 1993)."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, KeywordsButCapturable
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, clamp, sign, where
from fusedstep.util import checks


@dataclass(frozen=True)
class RpropRule(Rule):
    shrink: float
    grow: float
    smallest: float
    largest: float

    def moments(self) -> tuple[Moment, ...]:
        return Moment("prev"), Moment("step_size", Kind.MAGNITUDE, "lr", exact=True)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        trend = sign(g) * s.prev
        factor = where(trend > 0, self.grow, where(trend < 0, self.shrink, 1))
        s.step_size = clamp(s.step_size * factor, self.smallest, self.largest)
        s.prev = where(trend < 0, 0, g)
        return w - sign(s.prev) * s.step_size


class Rprop(Optimizer):
    """Resilient propagation, in which each weight's step grows for as long as its gradient keeps its sign.

    It has the arguments, defaults and state of `torch.optim.Rprop`. It is meant for gradients of the whole data set.

    A weight w with the gradient g changes as follows:

        δ = min(η₊·δ, largest)              if g has the sign of the last g
        δ = max(η₋·δ, smallest), and g = 0  if it has the other sign
        w = w − δ·sign(g)

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The first step size δ. It has no effect after that.
        etas: The factors η₋ and η₊ by which a step size shrinks and grows.
        step_sizes: The smallest and the largest step size.
        capturable: Allows the step to be captured in a CUDA graph.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.
        differentiable: Must be False, as autograd cannot see into the kernels.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.Rprop([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])

    Reference:
        Riedmiller and Braun, "A Direct Adaptive Method for Faster Backpropagation Learning: The RPROP Algorithm", 1993.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[KeywordsButCapturable],
    ) -> None:
        super().__init__(params, own_arguments(locals()), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        shrink, grow = group.items("etas", 2)
        smallest, largest = group.items("step_sizes", 2)
        return RpropRule(
            shrink=checks.number("etas[0]", shrink, high=1, above=True, below=True),
            grow=checks.number("etas[1]", grow, low=1, above=True),
            smallest=checks.number("step_sizes[0]", smallest),
            largest=math.inf if largest == math.inf else checks.number("step_sizes[1]", largest),
        )
