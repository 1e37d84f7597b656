"""Lets a plain torch optimizer share a Stepper's verdict. An engine measures its gradients; the update is its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from fusedstep.compiler.formats import floats
from fusedstep.compiler.rule import Rule
from fusedstep.engine.engine import Engine
from fusedstep.engine.gradients import Total, as_floats
from fusedstep.engine.params import Groups
from fusedstep.options import GroupOptions, Settings


def engine() -> Engine:
    return Engine(Settings(), Groups(lambda group: GroupOptions(Rule()), lambda group: float(group.get("lr") or 0)))


def update(
    optimizer: torch.optim.Optimizer, params: Sequence[torch.Tensor], given: Mapping[int, Total], factor: float
) -> None:
    """Steps on the gradients times `factor`, and leaves `.grad` as it was."""
    originals = [param.grad for param in params]
    try:
        for param, original in zip(params, originals, strict=True):
            gradient = as_floats(given[id(param)]) if id(param) in given else None
            # Into a new tensor: two gradients may share a buffer, and the optimizer may keep what it is given.
            if gradient is not None and (factor != 1 or gradient is not original):
                gradient = gradient.to(floats.arithmetic(gradient.dtype)) * factor
            param.grad = None if gradient is None else gradient.to(getattr(param, "grad_dtype", None) or param.dtype)
        optimizer.step()
    finally:
        for param, original in zip(params, originals, strict=True):
            param.grad = original
