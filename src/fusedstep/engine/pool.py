"""Keeps the state of small tensors side by side.

With thousands of small tensors a step is bound by cache and TLB misses, in Python as much as in the kernel. Views of
one buffer have neighbouring memory, one storage to look up and one version counter to bump.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

_SMALL = 16384  # elements
_ALIGNMENT = 64  # elements


def is_small(value: object) -> bool:
    return type(value) is torch.Tensor and value.numel() <= _SMALL


def pack(places: Iterable[tuple[dict[str, Any], str]]) -> None:
    """Moves the small arrays at these `(entry, key)` places into shared buffers. Nobody else may hold them."""
    kinds = defaultdict(list)
    for entry, key in places:
        if is_small(value := entry[key]) and value.dim() and value.numel() and value.is_contiguous():
            kinds[value.dtype, value.device].append((entry, key))
    for (dtype, device), found in kinds.items():
        arrays = [entry[key] for entry, key in found]
        sizes = [-(-array.numel() // _ALIGNMENT) * _ALIGNMENT for array in arrays]
        buffer, start = torch.empty(sum(sizes), dtype=dtype, device=device), 0
        for (entry, key), array, size in zip(found, arrays, sizes, strict=True):
            entry[key] = buffer.as_strided(array.shape, array.stride(), start)
            start += size
        torch._foreach_copy_([entry[key] for entry, key in found], arrays)


def detached(value: Any) -> Any:
    """A copy if it is small, for saving: of a view, `torch.save` and pickle would write the whole buffer."""
    return value.clone() if is_small(value) else value
