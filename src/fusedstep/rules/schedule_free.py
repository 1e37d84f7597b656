"""Schedule-free AdamW and SGD (Defazio et al., arXiv 2405.15682).

There are three points: the fast iterate z, its average x, and between them the one where gradients are taken. In
training the weights are that third point, and x follows from them and z.
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.compat import internals
from fusedstep.optimizer import Optimizer, engine_of, own_arguments
from fusedstep.options import Group, GroupOptions, Keywords
from fusedstep.rules import Kind, Moment, Rule, State, Step, Value, lerp, maximum, minimum, sqrt, where
from fusedstep.util import checks
from fusedstep.weights import evaluation


@dataclass(frozen=True)
class SGDScheduleFreeRule(Rule):
    beta: float
    weight_decay: float
    warmup_steps: float
    r: float
    weight_lr_power: float

    def moments(self) -> tuple[Moment, ...]:
        cells = (Moment(key, Kind.MAGNITUDE, per="tensor") for key in ("lr_max", "weight_sum"))
        return Moment("z", initial="weight", exact=True), *cells

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        rate = step.lr * minimum(step.t / self.warmup_steps, 1)
        s.lr_max = maximum(s.lr_max, rate)
        weight = step.t**self.r * s.lr_max**self.weight_lr_power
        s.weight_sum = s.weight_sum + weight
        share = where(s.weight_sum > 0, weight / s.weight_sum, 0)
        u = g + self.weight_decay * w
        w = w + share * (s.z - w) - rate * (1 - self.beta * (1 - share)) * u
        s.z = s.z - rate * u
        return w

    def own_factor(self, count: int) -> float:
        return min(count / self.warmup_steps, 1) if self.warmup_steps else 1.0


@dataclass(frozen=True)
class AdamWScheduleFreeRule(SGDScheduleFreeRule):
    beta2: float
    eps: float

    def moments(self) -> tuple[Moment, ...]:
        return *super().moments(), Moment("exp_avg_sq", Kind.SQUARE)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        s.exp_avg_sq = lerp(g * g, s.exp_avg_sq, self.beta2)
        return super().update(w, g / (sqrt(s.exp_avg_sq) / sqrt(1 - self.beta2**step.t) + self.eps), s, step)


class ScheduleFree(Optimizer):
    """It starts in training mode. Call `eval()` before evaluating or saving the model, and `train()` to go on."""

    _unscheduled = ("momentum", "betas[0]")  # the average is not stored, but worked out with this number

    @internals.uncompiled
    def eval(self) -> None:
        """Puts the average in place of the weights: of all of them, or after an error, of none."""
        evaluation.switch(engine_of(self), self.param_groups, train_mode=False)

    @internals.uncompiled
    def train(self) -> None:
        """Puts back the weights, bit for bit. One that was changed in between goes on from its new value."""
        evaluation.switch(engine_of(self), self.param_groups, train_mode=True)

    @classmethod
    def _options(cls, group: Group) -> GroupOptions:
        refusal = f"{cls.__name__} is in evaluation mode: call optimizer.train() before the next step"
        return dataclasses.replace(super()._options(group), refusal=None if group.flag("train_mode") else refusal)

    @classmethod
    def _migrate(cls, entry: dict[str, Any], group: dict[str, Any], param: Tensor) -> dict[str, Any]:
        """The original keeps these in the group."""
        if not entry or not {"k", "lr_max", "weight_sum"} <= group.keys():
            return entry
        return {"step": group["k"], "lr_max": max(group["lr_max"], 0), "weight_sum": group["weight_sum"]} | entry


def _shared_options(group: Group) -> dict[str, float]:
    return {
        "weight_decay": group.number("weight_decay"),
        "warmup_steps": group.number("warmup_steps"),
        "r": group.number("r", low=-math.inf),
        "weight_lr_power": group.number("weight_lr_power", low=-math.inf),
    }


class AdamWScheduleFree(ScheduleFree):
    """AdamW that needs a warm-up, but no decay of the learning rate and no fixed number of steps.

    It has the arguments and defaults of `schedulefree`, and loads its checkpoints.

    At its t-th update, a weight w with the gradient g changes as follows:

        v = β₂·v + (1 − β₂)·g²
        u = g / (√(v / (1 − β₂ᵗ)) + ε) + λ·w
        γ = lr·min(t / warmup_steps, 1)
        c = tʳ·(the largest γ so far)ᵖ
        z = z − γ·u
        x = x + c / (the sum of all c so far)·(z − x)
        w = β₁·x + (1 − β₁)·z

    Gradients are taken at w, but the model to evaluate is the average x. Call `eval()` before you evaluate or save the
    model, and `train()` before the next step. It starts in training mode.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        betas: The share β₁ of the average x in w, and the decay β₂ of v.
        eps: The ε that keeps the divisor above zero.
        weight_decay: The weight decay λ.
        warmup_steps: The number of updates over which the learning rate rises linearly to `lr`.
        r: The power of t in an update's weight c in the average.
        weight_lr_power: The power p of the largest learning rate so far in that weight.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.AdamWScheduleFree([weight], lr=0.1)
        >>> for _ in range(2):
        ...     weight.grad = torch.tensor([3.0, -4.0])
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> weight.detach()
        tensor([0.8500, 1.1500])
        >>> optimizer.train()
        >>> weight.detach()
        tensor([0.8450, 1.1550])

    Reference:
        Defazio et al., "The Road Less Scheduled", arXiv 2405.15682.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()) | {"train_mode": True}, **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        beta, beta2 = group.betas()
        beta = checks.number("betas[0]", beta, above=True)
        return AdamWScheduleFreeRule(beta=beta, beta2=beta2, eps=group.number("eps"), **_shared_options(group))


class SGDScheduleFree(ScheduleFree):
    """SGD that needs a warm-up, but no decay of the learning rate and no fixed number of steps.

    It has the arguments and defaults of `schedulefree`, and loads its checkpoints.

    At its t-th update, a weight w with the gradient g changes as follows:

        u = g + λ·w
        γ = lr·min(t / warmup_steps, 1)
        c = tʳ·(the largest γ so far)ᵖ
        z = z − γ·u
        x = x + c / (the sum of all c so far)·(z − x)
        w = β·x + (1 − β)·z

    Gradients are taken at w, but the model to evaluate is the average x. Call `eval()` before you evaluate or save the
    model, and `train()` before the next step. It starts in training mode.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        momentum: The share β of the average x in w.
        weight_decay: The weight decay λ.
        warmup_steps: The number of updates over which the learning rate rises linearly to `lr`.
        r: The power of t in an update's weight c in the average.
        weight_lr_power: The power p of the largest learning rate so far in that weight.
        foreach: Accepted as in the original, and ignored: every step is fused.
        maximize: Maximizes the objective instead of minimizing it.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.SGDScheduleFree([weight], lr=0.1)
        >>> for _ in range(2):
        ...     weight.grad = torch.tensor([3.0, -4.0])
        ...     optimizer.step()
        >>> optimizer.eval()
        >>> weight.detach()
        tensor([0.5500, 1.6000])
        >>> optimizer.train()
        >>> weight.detach()
        tensor([0.5350, 1.6200])

    Reference:
        Defazio et al., "The Road Less Scheduled", arXiv 2405.15682.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2,
        foreach: bool | None = True,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        super().__init__(params, own_arguments(locals()) | {"train_mode": True}, **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        beta = group.number("momentum", high=1, above=True, below=True)
        return SGDScheduleFreeRule(beta=beta, **_shared_options(group))
