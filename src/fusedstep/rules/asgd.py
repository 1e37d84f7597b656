"""Averaged stochastic gradient descent (Polyak and Juditsky, 1992)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, KeywordsButCapturable
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, maximum, where


@dataclass(frozen=True)
class ASGDRule(Rule):
    lambd: float
    alpha: float
    t0: float
    weight_decay: float | None

    def moments(self) -> tuple[Moment, ...]:
        eta = Moment("eta", Kind.MAGNITUDE, initial="lr", per="tensor")
        mu = Moment("mu", Kind.MAGNITUDE, initial=1.0, per="tensor")
        return eta, mu, Moment("ax", exact=True)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        w = w * (1 - self.lambd * s.eta) - s.eta * g
        s.ax = where(s.mu == 1, w, s.ax + s.mu * (w - s.ax))
        s.eta = step.lr / (1 + self.lambd * step.lr * step.t) ** self.alpha  # for the next step
        s.mu = 1 / maximum(step.t - self.t0, 1)
        return w


class ASGD(Optimizer):
    """Stochastic gradient descent with a falling learning rate, which also keeps an average of the weights.

    It has the arguments, defaults and state of `torch.optim.ASGD`.

    At its t-th update, a weight w with the gradient g changes as follows:

        g = g + λ·w
        w = (1 − lambd·η)·w − η·g
        a = a + μ·(w − a)
        η = lr / (1 + lambd·lr·t)^α
        μ = 1 / max(t − t0, 1)

    η starts at `lr`, and μ at 1. The average a is `optimizer.state[param]["ax"]`.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        lambd: How fast the learning rate falls. It shrinks the weights too.
        alpha: The power α by which the learning rate falls.
        t0: The update after which averaging begins.
        weight_decay: The weight decay λ.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.
        differentiable: Must be False, as autograd cannot see into the kernels.
        capturable: Allows the step to be captured in a CUDA graph.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.ASGD([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.7000, 1.4000])

    Reference:
        Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **keywords: Unpack[KeywordsButCapturable],
    ) -> None:
        super().__init__(params, own_arguments(locals()), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        return ASGDRule(
            lambd=group.number("lambd"),
            alpha=group.number("alpha"),
            t0=group.number("t0"),
            weight_decay=group.nonzero("weight_decay"),
        )
