"""Adadelta (Zeiler, arXiv 1212.5701)."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, KeywordsButCapturable
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, sqrt


@dataclass(frozen=True)
class AdadeltaRule(Rule):
    rho: float
    eps: float
    weight_decay: float | None

    def moments(self) -> tuple[Moment, ...]:
        return Moment("square_avg", Kind.SQUARE), Moment("acc_delta", Kind.SQUARE)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.weight_decay is not None:
            g = g + self.weight_decay * w
        s.square_avg = self.rho * s.square_avg + (1 - self.rho) * g * g
        delta = sqrt(s.acc_delta + self.eps) / sqrt(s.square_avg + self.eps) * g
        s.acc_delta = self.rho * s.acc_delta + (1 - self.rho) * delta * delta
        return w - step.lr * delta


class Adadelta(Optimizer):
    """Adadelta, which scales each step by the size of recent steps over that of recent gradients.

    It has the arguments, defaults and state of `torch.optim.Adadelta`.

    A weight w with the gradient g changes as follows:

        g = g + λ·w
        v = ρ·v + (1 − ρ)·g²
        δ = √(u + ε) / √(v + ε)·g
        u = ρ·u + (1 − ρ)·δ²
        w = w − lr·δ

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        rho: The decay ρ of the averages v and u.
        eps: The ε under both roots. It also sets the size of the first steps.
        weight_decay: The weight decay λ.
        foreach: Accepted as in the original, and ignored: every step is fused.
        capturable: Allows the step to be captured in a CUDA graph.
        maximize: Maximizes the objective instead of minimizing it.
        differentiable: Must be False, as autograd cannot see into the kernels.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.Adadelta([weight])
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.9968, 1.0032])

    Reference:
        Zeiler, "ADADELTA: An Adaptive Learning Rate Method", arXiv 1212.5701.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[KeywordsButCapturable],
    ) -> None:
        super().__init__(params, own_arguments(locals()), **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        return AdadeltaRule(
            rho=group.number("rho", high=1),
            eps=group.number("eps"),
            weight_decay=group.nonzero("weight_decay"),
        )
