"""Prodigy (Mishchenko and Defazio, arXiv 2306.06101): Adam that estimates its own rate, d."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusedstep.optimizer import Keywords, Optimizer, own_arguments
from fusedstep.options import Group
from fusedstep.rules import (
    Kind,
    Moment,
    Rule,
    State,
    Step,
    Value,
    every,
    lerp,
    maximum,
    minimum,
    sqrt,
    sum_over_tensors,
    total,
    where,
)
from fusedstep.util import checks

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True)
class ProdigyRule(Rule):
    beta1: float | None
    beta2: float
    beta3: float
    eps: float
    l2: float | None
    decay: float
    d0: float
    d_coef: float
    growth_rate: float
    bias_correction: bool
    safeguard_warmup: bool
    slice_p: int

    def moments(self) -> tuple[Moment, ...]:
        own = Moment("exp_avg_sq", Kind.SQUARE), Moment("s"), Moment("p0", initial="weight", exact=True)
        shared = (Moment(key, per="optimizer") for key in ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k"))
        return (*own, *shared) if self.beta1 is None else (Moment("exp_avg"), *own, *shared)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        d, t, beta1 = s.d, s.k + 1, 0.0 if self.beta1 is None else self.beta1
        rate = d * step.lr * (sqrt(1 - self.beta2**t) / (1 - beta1**t) if self.bias_correction else 1)
        if self.l2 is not None:
            g = g + self.l2 * w
        learns = step.lr > 0  # at a rate of 0, a group's moments stand still
        if self.beta1 is not None:
            s.exp_avg = lerp(d * g, s.exp_avg, where(learns, beta1, 1))
        s.exp_avg_sq = lerp((d * g) ** 2, s.exp_avg_sq, where(learns, self.beta2, 1))
        seen = g if self.slice_p == 1 else where(every(self.slice_p), g, 0)
        s.s = where(learns, self.beta3, 1) * s.s + d / self.d0 * (d * learns if self.safeguard_warmup else rate) * seen

        numerator = self.beta3 * s.d_numerator + sum_over_tensors("gain", d / self.d0 * rate * total(seen * (s.p0 - w)))
        denominator = sum_over_tensors("size", learns * total(abs(s.s)))
        estimate = self.d_coef * numerator / denominator
        start = where(d == self.d0, maximum(d, estimate), d)
        largest = maximum(s.d_max, estimate)
        new = {"d": minimum(largest, start * self.growth_rate), "d_max": largest, "d_numerator": numerator}
        for key, value in (new | {"d_denom": denominator, "d_hat": estimate, "k": t}).items():
            setattr(s, key, where(denominator > 0, value, getattr(s, key)))

        rate, m = where(denominator > 0, rate, 0), s.d * g if self.beta1 is None else s.exp_avg
        return w * (1 - rate * self.decay) - rate * m / (sqrt(s.exp_avg_sq) + s.d * self.eps)


class Prodigy(Optimizer):
    """Leave `lr` at 1, or schedule it. Each group's "d" is the present estimate.

    `fsdp_in_use` is not needed, and `slice_p` thins the estimate's sums but saves no memory: `state_format` does.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        own = own_arguments(locals())
        estimate = {"d": d0, "d_max": d0, "d_hat": d0, "d_numerator": 0.0, "d_denom": 0.0, "k": 0}
        super().__init__(params, own | estimate, keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        is_unbounded = isinstance(growth := checks.unboxed(group["growth_rate"]), float) and growth == math.inf
        beta1, beta2 = group.betas()
        return ProdigyRule(
            beta1 or None,
            beta2,
            math.sqrt(beta2) if group["beta3"] is None else group.number("beta3", high=1),
            group.number("eps", above=True),
            *group.decays(group.flag("decouple")),
            group.number("d0", above=True),
            group.number("d_coef", above=True),
            math.inf if is_unbounded else group.number("growth_rate", above=True),
            group.flag("use_bias_correction"),
            group.flag("safeguard_warmup"),
            checks.integer("slice_p", group["slice_p"], low=1),
        )

    @classmethod
    def _migrate(cls, entry: dict[str, Any], group: dict[str, Any], param: Tensor) -> dict[str, Any]:
        """The original's "s" and "p0" are flat and sliced, and its "p0" is one 0 for a tensor that began as zeros."""
        kept = range(0, param.numel(), checks.integer("slice_p", group["slice_p"], low=1))
        for key in ("s", "p0"):
            value = entry.get(key)
            if isinstance(value, Tensor) and value.shape != param.shape and value.shape in ((), (len(kept),)):
                whole = value.new_zeros(param.numel())
                whole[:: kept.step] = value
                entry[key] = whole.view(param.shape)
        return entry
