"""BERT's Adam (Devlin et al., arXiv 1810.04805), with the arguments and state of pytorch-pretrained-bert."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.backends.torch.vectors import number
from fusedstep.optimizer import Optimizer, own_arguments
from fusedstep.options import Group, GroupOptions, KeywordsButSchedule
from fusedstep.rules import Kind, Moment, Number, Rule, State, Step, Value, cos, maximum, minimum, sqrt, where
from fusedstep.util import checks

_SCHEDULES = ("warmup_linear", "warmup_constant", "warmup_cosine")


@dataclass(frozen=True)
class BertAdamRule(Rule):
    b1: float
    b2: float
    e: float
    weight_decay: float
    warmup: float
    t_total: float
    schedule: str | None
    corrects_bias: bool

    sparse = True

    def moments(self) -> tuple[Moment, ...]:
        return Moment("next_m"), Moment("next_v", Kind.SQUARE)

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        s.next_m = self.b1 * s.next_m + (1 - self.b1) * g
        s.next_v = self.b2 * s.next_v + (1 - self.b2) * g * g
        return w * (1 - self._rate(step) * self.weight_decay) - self.direction(s, step)

    def direction(self, s: State, step: Step) -> Value:
        return self._rate(step) * s.next_m / (sqrt(s.next_v) + self.e)

    def _rate(self, step: Step) -> Value:
        rate = step.lr if self.schedule is None else step.lr * self._factor(step.count)
        return rate * sqrt(1 - self.b2**step.t) / (1 - self.b1**step.t) if self.corrects_bias else rate

    def _factor(self, count: Number) -> Value:
        x = maximum(count - 1, 0) / self.t_total
        done = minimum(x, 1)
        after = {"warmup_linear": 1 - done, "warmup_cosine": (1 + cos(math.pi * done)) / 2}.get(str(self.schedule), 1.0)
        return where(x < self.warmup, x / self.warmup, after)

    def own_factor(self, count: int) -> float:
        return 1.0 if self.schedule is None else number(self._factor(count))


class BertAdam(Optimizer):
    """BERT's Adam: no bias correction, decoupled weight decay, a built-in schedule, and each tensor clipped alone.

    It has the arguments, defaults and state of pytorch-pretrained-bert's, and takes sparse gradients.

    At its t-th update, a weight w with the gradient g changes as follows:

        g = g·min(max_grad_norm / ‖g‖, 1)
        m = b1·m + (1 − b1)·g
        v = b2·v + (1 − b2)·g²
        w = w − lr·schedule((t − 1) / t_total)·(m / (√v + e) + λ·w)

    In a group with `is_embedding=True`, only rows with a gradient move, each with a bias correction of its own.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        lr: The learning rate.
        warmup: The share of `t_total` over which the learning rate rises, or -1 for none.
        t_total: The number of updates in the run, or -1 for a constant learning rate.
        schedule: What follows the warm-up: "warmup_linear", "warmup_constant" or "warmup_cosine". A function from the
            number of an update to a factor, or a dict of them, replaces the built-in schedule.
        b1: The decay of the average m.
        b2: The decay of the average v.
        e: Keeps the divisor above zero.
        weight_decay: The weight decay λ.
        max_grad_norm: A limit on each tensor's gradient norm, or -1 for none. `clip` needs -1.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer = fs.BertAdam([weight], lr=0.1)
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> optimizer.step()
        >>> weight.detach()
        tensor([0.6828, 1.3152])

    Reference:
        Devlin et al., "BERT: Pre-training of Deep Bidirectional Transformers for Language Understanding", arXiv
        1810.04805.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str | Callable[[int], float] | Mapping[str, Callable[[int], float]] | None = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
        **keywords: Unpack[KeywordsButSchedule],
    ) -> None:
        defaults = own_arguments(locals())
        if isinstance(schedule, Mapping) and "lr" not in schedule and t_total != -1:
            raise ValueError("a dict as schedule= replaces the built-in one, so with t_total it needs the key 'lr'")
        if callable(schedule) or isinstance(schedule, Mapping):
            super().__init__(params, defaults | {"schedule": None}, schedule=schedule, **keywords)
        else:
            super().__init__(params, defaults, **keywords)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        warmup = -1.0 if group.number("warmup", low=-1) == -1 else group.number("warmup", high=1, below=True)
        t_total = -1.0 if group.number("t_total", low=-1) == -1 else group.number("t_total", above=True)
        name = group["schedule"]
        if name is not None:
            checks.choice("schedule", name, _SCHEDULES)
        built_in = isinstance(name, str) and t_total > 0 and group.settings.schedule is None
        return BertAdamRule(
            b1=group.number("b1", high=1, below=True),
            b2=group.number("b2", high=1, below=True),
            e=group.number("e"),
            weight_decay=group.number("weight_decay"),
            warmup=warmup,
            t_total=t_total,
            schedule=name if built_in else None,
            corrects_bias=checks.flag("is_embedding", group.get("is_embedding", False)),
        )

    @classmethod
    def _options(cls, group: Group) -> GroupOptions:
        limit = None if group.number("max_grad_norm", low=-1) in (-1, 0) else group.number("max_grad_norm")
        if limit is not None and (clip := group.settings.clip) is not None:
            raise ValueError(f"clip={clip} needs max_grad_norm=-1, not {limit}: gradients would be clipped twice")
        return dataclasses.replace(super()._options(group), tensor_limit=limit)

    @classmethod
    def _migrate(cls, entry: dict[str, Any], group: dict[str, Any], param: torch.Tensor) -> dict[str, Any]:
        """The original keeps six float vectors for an embedding's rows, two of them b1 and b2 to the power n + 1."""
        if "b1_correction" not in entry:
            return entry
        rows = len(param) if param.dim() else 0
        counts = torch.full((rows,), math.nan, dtype=torch.float64, device="cpu")
        for beta in ("b2", "b1"):  # b1 gives the finer count, until its power underflows
            power = entry.get(f"{beta}_correction")
            if not isinstance(power, torch.Tensor) or not power.is_floating_point() or power.numel() != rows:
                raise ValueError(f"invalid state '{beta}_correction': it must be {rows} floating-point numbers")
            usable = power.cpu().reshape(rows) >= torch.finfo(power.dtype).tiny
            if group[beta]:
                counts = (power.cpu().reshape(rows).double().log() / math.log(group[beta]) - 1).where(usable, counts)
        # Where both have underflowed, the row has been touched so often that no correction is left to make.
        counts = counts.nan_to_num(2.0**30).round().clamp(min=0).long()
        return {key: entry[key] for key in ("step", "next_m", "next_v") if key in entry} | {"row_step": counts}
