"""An optimizer's options, validated: those of the whole optimizer, and those of one group."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist

from fusedstep import clip
from fusedstep.backends import choice
from fusedstep.clip import NONE, Clip
from fusedstep.compiler.rule import Rule, static
from fusedstep.spike_guard import SpikeGuard
from fusedstep.util import checks


@dataclass(frozen=True)
class Settings:
    """The keywords that every optimizer takes, and that hold for all of its groups."""

    clip: Clip | None = None
    schedule: Callable[[int], float] | None = None
    seed: int = 0
    backend: str = "auto"
    stats: bool = False
    spike_guard: SpikeGuard | None = None
    max_skips: int | None = 100
    ema: float | None = None
    norm_group: dist.ProcessGroup | None = None
    ema_warmup: float = 0
    ema_buffers: torch.nn.Module | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"seed": checks.integer("seed", self.seed), "stats": checks.flag("stats", self.stats)}
        if self.clip is not None and not isinstance(self.clip, Clip):
            checked["clip"] = clip.GlobalNorm(self.clip)
        if self.max_skips is not None:
            checked["max_skips"] = checks.integer("max_skips", self.max_skips, low=1)
        if self.ema is not None:
            checked["ema"] = checks.number("ema", self.ema, high=1, below=True)
        checked["ema_warmup"] = checks.number("ema_warmup", self.ema_warmup)
        if self.ema_buffers is not None and not isinstance(self.ema_buffers, torch.nn.Module):
            raise ValueError(f"invalid ema_buffers: {checks.shown(self.ema_buffers)} (it must be the model)")
        if self.ema is None and (checked["ema_warmup"] or self.ema_buffers is not None):
            raise ValueError("ema_warmup and ema_buffers need ema=, such as ema=0.999")
        checks.choice("backend", self.backend, choice.NAMES)
        if self.schedule is not None and (not callable(self.schedule) or isinstance(self.schedule, type)):
            raise ValueError(
                f"invalid schedule: {checks.shown(self.schedule)} (it must be a function from a step to a factor)"
            )
        if self.spike_guard is not None and not isinstance(self.spike_guard, SpikeGuard):
            raise ValueError(
                f"invalid spike_guard: {checks.shown(self.spike_guard)} (it must be a fusedstep.SpikeGuard)"
            )
        if self.norm_group is not None and not isinstance(self.norm_group, dist.ProcessGroup):
            raise ValueError(
                f"invalid norm_group: {checks.shown(self.norm_group)} (it must be a process group with this rank)"
            )
        vars(self).update(checked)

    @cached_property
    def clipping(self) -> Clip:
        return self.clip or NONE

    @property
    def needs_global_norm(self) -> bool:
        return self.clipping.uses_global_norm or self.spike_guard is not None

    def decay(self, step: int) -> float:
        """Of the moving average, at the update with this number."""
        return min(self.ema or 0.0, step / (step + self.ema_warmup))

    def factor(self, step: int) -> float:
        if self.schedule is None:
            return 1.0
        return checks.number(f"schedule factor at step {step}", self.schedule(step))


CAUTIONS = ("caution", "cautious_decay")
"""A group has these keys only where they are asked for, as a distributed checkpoint loads only if it has every key."""

SETTINGS = tuple(field.name for field in dataclasses.fields(Settings))


@dataclass(frozen=True)
class GroupOptions:
    """What one parameter group asks for, but for its rate."""

    rule: Rule
    maximize: bool = False
    master_weights: str = "exact"
    state_format: str = "fp32"
    is_embedding: bool = False
    offload: bool = False
    capturable: bool = False
    tensor_limit: float | None = None  # the group's own per-tensor clipping
    refusal: str | None = None  # why it must not be stepped now

    @cached_property
    def static(self) -> GroupOptions:
        """The part that decides which state is kept and which kernels run."""
        return dataclasses.replace(self, rule=static(self.rule), tensor_limit=None, refusal=None)

    def for_param(self, name: str, param: torch.Tensor) -> GroupOptions:
        try:
            rule = self.rule.for_shape(tuple(param.shape))
        except ValueError as error:
            raise ValueError(f"{name}, of shape {list(param.shape)}, does not suit its group: {error}") from None
        return self if rule is self.rule else dataclasses.replace(self, rule=rule)


class Group:
    """Reads a parameter group, and checks each value on the way. A group is read again whenever it has changed."""

    def __init__(self, values: dict[str, Any], settings: Settings) -> None:
        self.settings = settings
        self.is_volatile = False  # a value has been read that can change while it stays the same object
        self._values = values

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise ValueError(f"the parameter group has no {key!r}")
        return self.get(key)

    def get(self, key: str, default: object = None) -> Any:
        value = self._values.get(key, default)
        parts = value if type(value) in (tuple, list) else [value]
        is_volatile = not all(isinstance(part, float | int | str | None) for part in parts)
        self.is_volatile |= is_volatile
        return checks.as_tuple(value) if is_volatile else value

    def number(self, key: str, **bounds: Any) -> float:
        return checks.number(key, self[key], **bounds)

    def nonzero(self, key: str) -> float | None:
        """None for 0, which makes the option static, so that a rule can leave a term out."""
        return self.number(key) or None

    def flag(self, key: str) -> bool:
        """As in torch, None is False."""
        return self[key] is not None and checks.flag(key, checks.unboxed(self[key]))

    def decays(self, is_decoupled: bool) -> tuple[float | None, float]:
        """The weight decay that is added to the gradient, and the one that shrinks the weight."""
        return (None, self.number("weight_decay")) if is_decoupled else (self.nonzero("weight_decay"), 0.0)

    def cautions(self) -> tuple[bool, bool]:
        first, second = (checks.flag(key, self.get(key, False)) for key in CAUTIONS)
        return first, second

    def items(self, key: str, count: int) -> list[Any]:
        values = self[key]
        if not isinstance(values, tuple | list) or len(values) != count:
            expected = "a pair of" if count == 2 else count
            raise ValueError(f"invalid {key}: {checks.shown(values)} (it must be {expected} numbers)")
        return list(values)

    def fractions(self, key: str, count: int) -> list[float]:
        return [checks.number(f"{key}[{k}]", x, high=1, below=True) for k, x in enumerate(self.items(key, count))]

    def betas(self) -> tuple[float, float]:
        first, second = self.fractions("betas", 2)
        return first, second
