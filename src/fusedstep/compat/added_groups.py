"""Keeps the learning rates together of the groups that routing makes of one added group.

Whoever adds a group takes it to be the last one, and may go on setting only that one's rate, as Lightning's
BackboneFinetuning does.
"""

from __future__ import annotations

from typing import Any

import torch

from fusedstep.compat import internals

RATIO = "lr_ratio"  # a group with this key has that multiple of the rate of the next group without it


def link_rates(optimizer: torch.optim.Optimizer) -> None:
    """A hook makes each step a little slower, so there is none until a group needs it."""
    is_needed = any(group.get(RATIO) is not None for group in optimizer.param_groups)
    if is_needed and _follow not in internals.step_hooks(optimizer)[0]:
        optimizer.register_step_pre_hook(_follow)


def _follow(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    rate = None
    for group in reversed(optimizer.param_groups):
        if group.get(RATIO) is None:
            rate = group["lr"]
        elif rate is not None:
            group["lr"] = rate * group[RATIO]
