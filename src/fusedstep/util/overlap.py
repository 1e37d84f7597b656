"""Finds tensors that share memory. A kernel would update such memory twice, or in a race."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import torch


def extent(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _has_addresses(tensor: torch.Tensor) -> bool:
    """On MPS, `data_ptr` is a buffer's handle plus an offset, which means something only within one storage."""
    return tensor.is_cpu or tensor.is_cuda


def _space(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.get_device(), 0 if _has_addresses(tensor) else tensor.untyped_storage().data_ptr()


def check_storage(name: str, tensor: torch.Tensor) -> None:
    needed = tensor.storage_offset() * tensor.element_size() + extent(tensor)
    if tensor.numel() and (tensor.is_meta or tensor.untyped_storage().nbytes() < needed or not tensor.data_ptr()):
        raise ValueError(f"{name} has no memory behind it: it is on the meta device, or its storage was freed")


def check_elements(name: str, tensor: torch.Tensor) -> None:
    if tensor.numel() and overlaps_itself(tensor):
        raise ValueError(f"elements of {name} overlap in memory (is it an expanded tensor?)")


def check_disjoint(named: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Raises if two elements, of one tensor or of two, are one. Interleaved views of one buffer are fine."""
    spans = sorted(((_space(t), t.data_ptr(), name, t) for name, t in named if t.numel()), key=lambda s: s[:2])
    still_open: list[tuple[tuple[int, int], int, str, torch.Tensor]] = []
    for space, start, name, tensor in spans:
        check_elements(name, tensor)
        still_open = [span for span in still_open if span[0] == space and span[1] > start]
        for _, _, other_name, other in still_open:
            if np.shares_memory(_outline(tensor), _outline(other)):
                raise ValueError(f"{other_name} and {name} overlap in memory, so they cannot both be updated")
        still_open.append((space, start + extent(tensor), name, tensor))


def _outline(tensor: torch.Tensor) -> np.ndarray:
    """An array with the tensor's addresses, for NumPy's exact test. It is never read, so any device will do."""
    size = tensor.element_size()
    strides = tuple(stride * size for stride in tensor.stride())
    interface = {"data": (tensor.data_ptr(), True), "shape": tuple(tensor.shape), "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "typestr": f"|V{size}", "version": 3}))


def overlaps_itself(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    dimensions = sorted((stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
    reach = 0
    for stride, size in dimensions:
        if stride <= reach:  # the dimensions interleave, which only `as_strided` and its kin can do
            return stride == 0 or _has_repeats(dimensions)
        reach += (size - 1) * stride
    return False


def _has_repeats(dimensions: list[tuple[int, int]]) -> bool:
    offsets = np.zeros(1, np.int64)
    for stride, size in dimensions:
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return len(np.unique(offsets)) < len(offsets)


def address(tensor: torch.Tensor) -> int:
    """0 for a tensor with no memory of its own, such as a lazy module's."""
    return 0 if torch.nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided else tensor.data_ptr()


def span(tensor: torch.Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + extent(tensor)


class Ranges:
    """The memory that a step writes, and the null address. Its quick tests can raise a false alarm."""

    def __init__(self, spans: Sequence[tuple[int, int]] | Sequence[int]) -> None:
        """`spans` are starts and ends, in pairs or in turn."""
        table = np.concatenate([(-1, 1), np.array(spans, np.int64).ravel()]).reshape(-1, 2)
        self.starts, ends = table[table[:, 0].argsort(kind="stable")].T.copy()
        self.reach = np.maximum.accumulate(ends)

    def may_overlap_each_other(self) -> bool:
        return bool((self.reach[:-1] > self.starts[1:]).any())

    def may_overlap(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        found: np.ndarray = (self.reach[self.starts.searchsorted(ends) - 1] > starts) & (ends > starts)
        return found


def sharing(tensors: Mapping[int, torch.Tensor], others: Iterable[torch.Tensor]) -> list[int]:
    """The keys of those `tensors` that have an element in common with one of the `others`."""
    nearby = defaultdict(list)
    for other in others:
        if other.numel():
            nearby[_space(other)].append(_outline(other))
    outlines = {key: (_outline(t), nearby[_space(t)]) for key, t in tensors.items() if t.numel()}
    return [key for key, (own, found) in outlines.items() if any(np.shares_memory(own, other) for other in found)]
