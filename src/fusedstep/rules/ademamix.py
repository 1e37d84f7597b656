"""AdEMAMix (Pagliardini, Ablin and Grangier, arXiv 2409.03137)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, exp, lerp, log, minimum, sqrt, where

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class AdEMAMixRule(Rule):
    beta1: float | None
    beta2: float
    beta3: float
    alpha: float
    beta3_warmup: float | None
    alpha_warmup: float | None
    eps: float
    weight_decay: float

    def moments(self) -> tuple[Moment, ...]:
        both = Moment("exp_avg_slow"), Moment("exp_avg_sq", Kind.SQUARE)
        return both if self.beta1 is None else (Moment("exp_avg_fast"), *both)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        m, beta3 = g, self._beta3(step)
        alpha = self.alpha if self.alpha_warmup is None else self.alpha * minimum(step.t / self.alpha_warmup, 1)
        if self.beta1 is not None:
            s.exp_avg_fast = lerp(g, s.exp_avg_fast, self.beta1)
            m = s.exp_avg_fast / (1 - self.beta1**step.t)
        s.exp_avg_slow, s.exp_avg_sq = lerp(g, s.exp_avg_slow, beta3), lerp(g * g, s.exp_avg_sq, self.beta2)
        root = sqrt(s.exp_avg_sq) / sqrt(1 - self.beta2**step.t)
        return w * (1 - step.lr * self.weight_decay) - step.lr * (m + alpha * s.exp_avg_slow) / (root + self.eps)

    def _beta3(self, step: Step) -> Value | float:
        """During its warm-up, the slow average's half-life grows linearly from the fast one's."""
        if self.beta3_warmup is None:
            return self.beta3
        first, last = (1 / log(beta + 1e-8) for beta in (0 if self.beta1 is None else self.beta1, self.beta3))
        return where(step.t < self.beta3_warmup, exp(1 / lerp(first, last, step.t / self.beta3_warmup)), self.beta3)


class AdEMAMix(Optimizer):
    """AdamW with a second, very slow average of the gradient, which it adds `alpha` times."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()), keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        beta1, beta2, beta3 = group.fractions("betas", 3)
        slow, rise = (None if group[key] is None else group.nonzero(key) for key in ("beta3_warmup", "alpha_warmup"))
        alpha, eps, decay = map(group.number, ("alpha", "eps", "weight_decay"))
        return AdEMAMixRule(beta1 or None, beta2, beta3, alpha, slow, rise, eps, decay)
