"""Prodigy (Mishchenko and Defazio, arXiv 2306.06101): Adam that estimates its own rate, d."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, Keywords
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
        starts = {"d": self.d0, "d_max": self.d0, "d_numerator": 0.0, "d_denom": 0.0, "d_hat": self.d0, "k": 0.0}
        shared = (Moment(key, initial=start, per="optimizer") for key, start in starts.items())
        return (*own, *shared) if self.beta1 is None else (Moment("exp_avg"), *own, *shared)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        d = s.d
        t = s.k + 1
        beta1 = 0.0 if self.beta1 is None else self.beta1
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

        rate = where(denominator > 0, rate, 0)
        m = s.d * g if self.beta1 is None else s.exp_avg
        return w * (1 - rate * self.decay) - rate * m / (sqrt(s.exp_avg_sq) + s.d * self.eps)


class Prodigy(Optimizer):
    """Prodigy, which is Adam with a learning rate d that it estimates itself.

    It has the arguments and defaults of `prodigyopt`, and loads its checkpoints. The "d" of each parameter group shows
    the present estimate.

    A weight w with the gradient g changes as follows:

        γ = lr·d
        m = β₁·m + (1 − β₁)·d·g
        v = β₂·v + (1 − β₂)·(d·g)²
        r = β₃·r + γ·d / d0·Σ g·(w₀ − w)
        s = β₃·s + γ·d / d0·g
        d = max(d, d_coef·r / Σ |s|)
        w = (1 − γ·λ)·w − γ·m / (√v + d·ε)

    w₀ is the weight at the start, and each Σ runs over all elements of all parameters.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: A factor on the estimate. Leave it at 1, or schedule it.
        betas: The decays β₁ and β₂ of the averages m and v.
        beta3: The decay β₃ of r and s. None is √β₂.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        decouple: With False, λ·w is added to the gradient instead.
        use_bias_correction: Multiplies γ by Adam's bias correction.
        safeguard_warmup: Uses d in place of γ in s, so that a warm-up does not inflate the estimate.
        d0: The first estimate.
        d_coef: A factor on the estimate, which is the option to tune. All groups share it and `growth_rate`.
        growth_rate: The largest factor by which d may grow in one update.
        fsdp_in_use: Accepted as in the original, and ignored: sharded parameters are recognised.
        slice_p: Sums over every `slice_p`-th element only. This saves no memory, which `state_format` does.
        maximize: Maximizes the objective instead of minimizing it.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.zeros(2))
        >>> optimizer = fs.Prodigy([weight])
        >>> for _ in range(20):
        ...     weight.grad = weight.detach() - 1
        ...     optimizer.step()
        >>> optimizer.param_groups[0]["d"] > 1e-3  # it began at 1e-6
        True

    Reference:
        Mishchenko and Defazio, "Prodigy: An Expeditiously Adaptive Parameter-Free Learner", arXiv 2306.06101.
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
        super().__init__(params, own | estimate, **keywords)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        first, last = self.param_groups[0], self.param_groups[-1]
        for key in ("d_coef", "growth_rate"):
            if last[key] != first[key]:
                message = f"{key} has no effect in a later group, as all groups share the first one's estimate d"
                warnings.warn(f"{message}: give the group an lr of its own", stacklevel=2)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        is_unbounded = isinstance(growth := checks.unboxed(group["growth_rate"]), float) and growth == math.inf
        beta1, beta2 = group.betas()
        l2, decay = group.decays(group.flag("decouple"))
        return ProdigyRule(
            beta1=beta1 or None,
            beta2=beta2,
            beta3=math.sqrt(beta2) if group["beta3"] is None else group.number("beta3", high=1),
            eps=group.number("eps", above=True),
            l2=l2,
            decay=decay,
            d0=group.number("d0", above=True),
            d_coef=group.number("d_coef", above=True),
            growth_rate=math.inf if is_unbounded else group.number("growth_rate", above=True),
            bias_correction=group.flag("use_bias_correction"),
            safeguard_warmup=group.flag("safeguard_warmup"),
            slice_p=checks.integer("slice_p", group["slice_p"], low=1),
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
