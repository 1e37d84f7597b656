"""Turns whatever a report holds into plain Python values. `extras` may hold anything."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fusedstep.parallel import shards
from fusedstep.report import StepReport

_MOST_ELEMENTS = 1000


def plain(value: object, within: tuple[int, ...] = ()) -> Any:
    """None, a bool, a number, a string, or lists and string-keyed dicts of those. `within` has the containers' ids."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if id(value) in within:
        return "..."
    within = (*within, id(value))
    if isinstance(value, torch.Tensor):
        tensor = shards.local(value).detach()  # the whole of a DTensor would take a collective
        if tensor.is_meta or tensor.numel() > _MOST_ELEMENTS:
            return f"<{tensor.dtype} tensor of shape {list(tensor.shape)}>"
        return plain(tensor.to_dense().item() if tensor.numel() == 1 else tensor.to_dense().tolist(), within)
    if isinstance(value, np.ndarray | np.bool_):
        if value.size > _MOST_ELEMENTS:
            return f"<{value.dtype} array of shape {list(value.shape)}>"
        return plain(value.item() if value.size == 1 else value.tolist(), within)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): plain(item, within) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [plain(item, within) for item in value]
    return str(value)


def steps_per_second(report: StepReport) -> float | None:
    return 1 / report.seconds if report.seconds else None
