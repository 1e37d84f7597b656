"""An optimizer's options, validated: those of the whole optimizer, and those of one group."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from fusedstep import backends, checks, clip
from fusedstep.rule import Rule
from fusedstep.spike_guard import SpikeGuard

_CLIPS = (clip.GlobalNorm, clip.PerTensorNorm, clip.LaggedNorm, clip.Value)


@dataclass(frozen=True)
class Settings:
    """The keywords that every optimizer takes, and that hold for all of its groups."""

    clip: clip.GlobalNorm | clip.PerTensorNorm | clip.LaggedNorm | clip.Value | None = None
    schedule: Callable[[int], float] | None = None
    seed: int = 0
    backend: str = "auto"
    stats: bool = False
    spike_guard: SpikeGuard | None = None
    max_skips: int | None = 100
    ema: float | None = None
    norm_group: dist.ProcessGroup | None = None

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"seed": checks.integer("seed", self.seed), "stats": checks.flag("stats", self.stats)}
        if self.clip is not None and not isinstance(self.clip, _CLIPS):
            checked["clip"] = clip.GlobalNorm(self.clip)
        if self.max_skips is not None:
            checked["max_skips"] = checks.integer("max_skips", self.max_skips, low=1)
        if self.ema is not None:
            checked["ema"] = checks.number("ema", self.ema, high=1, below=True)
        checks.choice("backend", self.backend, backends.NAMES)
        if self.schedule is not None and (not callable(self.schedule) or isinstance(self.schedule, type)):
            raise ValueError(f"invalid schedule: {self.schedule!r} (it must be a function from a step to a factor)")
        if self.spike_guard is not None and not isinstance(self.spike_guard, SpikeGuard):
            raise ValueError(f"invalid spike_guard: {self.spike_guard!r} (it must be a fusedstep.SpikeGuard)")
        if self.norm_group is not None and not isinstance(self.norm_group, dist.ProcessGroup):
            raise ValueError(f"invalid norm_group: {self.norm_group!r} (it must be a process group with this rank)")
        vars(self).update(checked)

    @property
    def p(self) -> float:
        """The order of the norm that is clipped and reported."""
        return self.clip.p if isinstance(self.clip, clip.GlobalNorm) else 2

    @property
    def needs_global_norm(self) -> bool:
        return isinstance(self.clip, clip.GlobalNorm | clip.LaggedNorm) or self.spike_guard is not None

    def factor(self, step: int) -> float:
        if self.schedule is None:
            return 1.0
        return checks.number(f"schedule factor at step {step}", self.schedule(step))


SETTINGS = tuple(field.name for field in dataclasses.fields(Settings))


@dataclass(frozen=True)
class GroupOptions:
    """What one parameter group asks for at this step."""

    rule: Rule
    lr: float
    maximize: bool
    master_weights: str
    state_format: str
    is_embedding: bool
    tensor_limit: float | None = None  # the group's own per-tensor clipping

    def static(self) -> tuple[object, ...]:
        """The part that decides which state is kept and which kernels run."""
        return self.rule.static(), self.maximize, self.master_weights, self.state_format, self.is_embedding


class Group:
    """Reads a parameter group, and checks each value on the way. Groups are read anew at every step."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __getitem__(self, key: str) -> Any:
        try:
            return self.values[key]
        except KeyError:
            raise ValueError(f"the parameter group has no {key!r}") from None

    def number(self, key: str, **bounds: Any) -> float:
        return checks.number(key, self[key], **bounds)

    def nonzero(self, key: str) -> float | None:
        """None for 0, which makes the option static, so that a rule can leave a term out."""
        return self.number(key) or None

    def flag(self, key: str) -> bool:
        return checks.flag(key, self[key])

    def betas(self) -> tuple[float, float]:
        betas = self["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise ValueError(f"invalid betas: {betas!r} (it must be a pair of numbers)")
        first, second = (checks.number(f"betas[{k}]", beta, high=1, below=True) for k, beta in enumerate(betas))
        return first, second
