"""RMSprop (Tieleman and Hinton, 2012), centred as in Graves, arXiv 1308.0850."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, KeywordsButCapturable
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, maximum, sqrt


@dataclass(frozen=True)
class RMSpropRule(Rule):
    alpha: float
    eps: float
    weight_decay: float | None
    momentum: float | None
    centered: bool

    def moments(self) -> tuple[Moment, ...]:
        # Centring subtracts two moments that may be nearly equal, and low-bit rounding would swamp what is left.
        moments = [Moment("square_avg", Kind.SQUARE, exact=self.centered)]
        moments += [Moment("grad_avg", exact=True)] if self.centered else []
        return (*moments, Moment("momentum_buffer")) if self.momentum is not None else tuple(moments)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        variance = s.square_avg = self.alpha * s.square_avg + (1 - self.alpha) * g * g
        if self.centered:
            mean = s.grad_avg = s.grad_avg + (1 - self.alpha) * (g - s.grad_avg)
            variance = maximum(variance - mean * mean, 2.0**-24 * variance)  # rounding can take it to 0 or below
        direction = g / (sqrt(variance) + self.eps)
        if self.momentum is not None:
            direction = s.momentum_buffer = self.momentum * s.momentum_buffer + direction
        return w - step.lr * direction


class RMSprop(Optimizer):
    """RMSprop, which divides each gradient by the root of the moving average of its square.

    It has the arguments, defaults and state of `torch.optim.RMSprop`.

    A weight w with the gradient g changes as follows:

        g = g + λ·w
        v = α·v + (1 − α)·g²
        b = μ·b + g / (√v + ε)
        w = w − lr·b

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        alpha: The decay α of the average v.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        momentum: The momentum μ. With 0 there is no buffer.
        centered: Subtracts the square of the gradient's own average from v, which leaves its variance.
        capturable: Allows the step to be captured in a CUDA graph.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.
        differentiable: Must be False, as autograd cannot see into the kernels.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.RMSprop([weight], lr=0.01)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])

    Reference:
        Tieleman and Hinton, lecture 6.5 of "Neural Networks for Machine Learning", 2012. The centred form is from
        Graves, arXiv 1308.0850.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[KeywordsButCapturable],
    ) -> None:
        super().__init__(params, own_arguments(locals()), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        return RMSpropRule(
            alpha=group.number("alpha", high=1),
            eps=group.number("eps"),
            weight_decay=group.nonzero("weight_decay"),
            momentum=group.nonzero("momentum"),
            centered=group.flag("centered"),
        )
