"""Notices the wrappers that split an optimizer's parameters, as none of them says so.

torch's ZeRO gives each rank whole tensors, which `norm_group` makes right. DeepSpeed's puts a flat shard in the place
of each group's tensors, and steps one group at a time. Little can be right then, so most of it is refused.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any

import torch

_DEPTH = 12  # frames between ZeRO's constructor and ours, for subclasses and factories
_ADVICE = "Use FSDP2 or torch's ZeroRedundancyOptimizer, or one of torch's optimizers under that wrapper"


def is_zero(optimizer: object) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))


def group_of_calling_zero() -> Any:
    """The process group of the ZeroRedundancyOptimizer that is making its local optimizer, if one is."""
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if (frame := frame and frame.f_back) is None:
            break
        if frame.f_code.co_name == "_init_local_optimizer" and is_zero(zero := frame.f_locals.get("self")):
            return zero.process_group if zero.world_size > 1 else None  # type: ignore[union-attr]
    return None


class GroupHistory:
    """What an optimizer's parameter groups were when they were added, and which of them it left out last.

    All by `id`.
    """

    def __init__(self) -> None:
        self._tensors: dict[int, set[int]] = {}  # of the groups that did not begin as one vector
        self._added: set[int] = set()
        self._left_out: set[int] = set()  # of the last step, though they had been added

    def add(self, group: dict[str, Any]) -> None:
        self._added.add(id(group))
        self._left_out.discard(id(group))
        self._tensors.pop(id(group), None)
        if group["params"] and not _is_one_vector(group["params"]):
            self._tensors[id(group)] = {*map(id, group["params"])}

    def check(self, groups: Sequence[dict[str, Any]], spans_tensors: str | None, spans_groups: str | None) -> None:
        """When the parameters have changed. The last two name what needs whole tensors, and all groups, if anything."""
        stepped = {id(group) for group in groups if group["params"]} & self._added
        is_flat = any(
            id(group) in self._tensors
            and _is_one_vector(group["params"])
            and id(group["params"][0]) not in self._tensors[id(group)]
            for group in groups
        )
        takes_turns = bool(stepped) and stepped <= self._left_out
        if is_flat and (spans_tensors or takes_turns or stepped < self._tensors.keys()):
            raise ValueError(
                "a wrapper such as DeepSpeed's ZeRO has put a flat shard in the place of a group's parameters, so "
                f"{spans_tensors or 'the count of steps and the check for overflow'} would be wrong. {_ADVICE}"
            )
        if takes_turns and spans_groups:
            raise ValueError(
                "a wrapper such as DeepSpeed's ZeRO steps one parameter group at a time, so "
                f"{spans_groups} would be wrong. {_ADVICE}"
            )
        self._left_out = self._added - stepped if stepped else set()


def _is_one_vector(params: Sequence[torch.Tensor]) -> bool:
    return len(params) == 1 and not torch.nn.parameter.is_lazy(params[0]) and params[0].dim() == 1
