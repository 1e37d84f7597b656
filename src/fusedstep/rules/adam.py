"""Adam (Kingma and Ba, arXiv 1412.6980) and AdamW (Loshchilov and Hutter, arXiv 1711.05101)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, maximum, sqrt
from fusedstep.rules.cautious import agreeing, descend, without_idle_cautions

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class AdamRule(Rule):
    beta1: float
    beta2: float
    eps: float
    l2: float | None  # weight decay, added to the gradient
    decay: float  # weight decay, decoupled
    amsgrad: bool
    eps_hat: bool
    caution: bool = False
    cautious_decay: bool = False

    sparse = True
    four_bits = True

    def moments(self) -> tuple[Moment, ...]:
        both = Moment("exp_avg"), Moment("exp_avg_sq", Kind.SQUARE)
        return (*both, Moment("max_exp_avg_sq", Kind.SQUARE)) if self.amsgrad else both

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        if self.l2 is not None:
            g = g + self.l2 * w
        s.exp_avg = self.beta1 * s.exp_avg + (1 - self.beta1) * g
        s.exp_avg_sq = self.beta2 * s.exp_avg_sq + (1 - self.beta2) * g * g
        if self.amsgrad:
            s.max_exp_avg_sq = maximum(s.max_exp_avg_sq, s.exp_avg_sq)
        update = agreeing(self.direction(s, step), g) if self.caution else self.direction(s, step)
        return descend(w, update, step.lr * self.decay, self.cautious_decay)

    def direction(self, s: State, step: Step) -> Value:
        m, v = s.exp_avg, s.max_exp_avg_sq if self.amsgrad else s.exp_avg_sq
        rate, correction = step.lr / (1 - self.beta1**step.t), sqrt(1 - self.beta2**step.t)
        if self.eps_hat:
            return rate * correction * m / (sqrt(v) + self.eps)
        return rate * m / (sqrt(v) / correction + self.eps)


class Adam(Optimizer):
    """`torch.optim.Adam`, fused. `eps_hat=True` adds ε before the bias correction, as the paper's ε̂ is.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> optimizer = fs.Adam([weight], lr=0.1, clip=1.0)
    >>> weight.grad = torch.tensor([3.0, -4.0])
    >>> optimizer.step()
    >>> weight.detach(), optimizer.report.grad_norm
    (tensor([0.9000, 1.1000]), 5.0)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        eps_hat: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, without_idle_cautions(own_arguments(locals())), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        decoupled = group.flag("decoupled_weight_decay")
        decays, flags = group.decays(decoupled), (group.flag("amsgrad"), group.flag("eps_hat"), *group.cautions())
        if flags[-1] and decays[0] is not None:
            raise ValueError("cautious_decay=True needs decoupled weight decay: use AdamW")
        return AdamRule(*group.betas(), group.number("eps"), *decays, *flags)


class AdamW(Adam):
    """`torch.optim.AdamW`, fused: Adam with its weight decay decoupled from the gradient."""

    _fixed: ClassVar = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        eps_hat: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, **own_arguments(locals()), decoupled_weight_decay=True, **keywords)
