"""Keeps fusedstep's own arrays in line when a user grows, prunes or reorders a weight's rows.

Such code, as in Gaussian splatting, rewrites torch's keys and knows nothing of the others. Or it treats all keys
alike, and pads them with zeros. An array that has been left behind starts afresh from the weight.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from fusedstep.compiler.formats.weights import MASTER_ARRAYS
from fusedstep.compiler.passes import AVERAGE, COUNT, ROW_COUNTS
from fusedstep.state import origins

_EXTRAS = (*MASTER_ARRAYS, ROW_COUNTS, AVERAGE)


def mended(entry: Mapping[Any, Any], param: torch.Tensor, averages: bool) -> dict[Any, Any]:
    """A copy of `entry` for the weight as it is now. Without `averages`, the average's key may be the user's own."""
    result = dict(entry)
    for key in _EXTRAS:
        value = entry.get(key)
        if not isinstance(value, torch.Tensor) or (key == AVERAGE and not (averages or origins.is_ours(value))):
            continue
        if not _has_shape_for(key, value, param):
            del result[key]
        elif (seen := origins.last_seen(value)) is not None and seen.still_has(key, value):
            if _was_left_behind(seen, entry, param):
                del result[key]
        elif (seen := origins.last_seen(entry.get(COUNT))) is not None and not seen.is_of(param):
            result[key] = _without_padding(key, value, param)
    return result


def _has_shape_for(key: str, value: torch.Tensor, param: torch.Tensor) -> bool:
    if key == ROW_COUNTS:
        return value.shape == param.shape[:1]
    return value.shape == ((*param.shape, 2) if value.dtype is torch.uint8 else param.shape)  # the first is as saved


def _was_left_behind(seen: origins.Seen, entry: Mapping[Any, Any], param: torch.Tensor) -> bool:
    """New memory for the weight alone is a move, and for the moments alone a reset. Both together are surgery."""
    if not seen.has_other_memory(param):
        return False
    if moments := seen.keys - {COUNT, *_EXTRAS}:
        return not all(seen.still_has(key, entry.get(key)) for key in moments)
    return not seen.is_of(param)


def _without_padding(key: str, value: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
    """Zeros are no average of a new row, and joining float zeros to integers makes floats of them all."""
    if key != AVERAGE:
        dtype = torch.int64 if key == ROW_COUNTS else MASTER_ARRAYS[key].dtype
        return value.to(dtype) if value.is_floating_point() else value
    weight = param.detach().to(value.device)
    is_padding = (value == 0) & (weight != 0)
    return torch.where(is_padding, weight, value) if is_padding.any() else value
