"""BERT's Adam (Devlin et al., arXiv 1810.04805), with the arguments and state of pytorch-pretrained-bert."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch
from torch.optim.optimizer import ParamsT

from fusedstep.backends.torch.vectors import number
from fusedstep.optimizer import CommonKeywords, Keywords, Optimizer, own_arguments
from fusedstep.options import Group, GroupOptions
from fusedstep.rules import Kind, Moment, Number, Rule, State, Step, Value, cos, maximum, minimum, sqrt, where
from fusedstep.util import checks

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
    """Adam with no bias correction, decoupled decay, a built-in schedule, and each tensor clipped on its own.

    `schedule` is one of the original's names, or a function of the step as in the other optimizers. In a group with
    `is_embedding=True`, only rows with a gradient move, each with its own bias correction.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str | Callable[[int], float] | None = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
        **keywords: Unpack[CommonKeywords],
    ) -> None:
        defaults, settings = own_arguments(locals()), cast(Keywords, keywords)
        if callable(schedule):
            defaults["schedule"], settings["schedule"] = None, schedule
        super().__init__(params, defaults, settings)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        warmup = -1.0 if group.number("warmup", low=-1) == -1 else group.number("warmup", high=1, below=True)
        t_total = -1.0 if group.number("t_total", low=-1) == -1 else group.number("t_total", above=True)
        name = group["schedule"]
        if name is not None:
            checks.choice("schedule", name, _SCHEDULES)
        built_in = isinstance(name, str) and t_total > 0 and group.settings.schedule is None
        b1, b2 = (group.number(key, high=1, below=True) for key in ("b1", "b2"))
        numbers = b1, b2, group.number("e"), group.number("weight_decay"), warmup, t_total
        is_embedding = checks.flag("is_embedding", group.get("is_embedding", False))
        return BertAdamRule(*numbers, name if built_in else None, is_embedding)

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
