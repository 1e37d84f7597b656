"""Reads many tensors' addresses, shapes and strides in one native loop.

From Python that takes a microsecond a tensor, which is most of a step on small tensors. The loop in scan.ll asks
torch's C interface the same questions. Where that is not found, and for tensor subclasses, Python asks them.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
import torch

from fusedstep.backends.numba import jit
from fusedstep.compat import internals
from fusedstep.engine.guards.updated import Updated
from fusedstep.util.overlap import Ranges


class Look(NamedTuple):
    """All that a launch assumes of a tensor, but for its address."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None
    negated: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Look:
        return cls(tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_neg() or tensor.is_conj())


def fingerprint(tensors: list[torch.Tensor]) -> object:
    """Equal for two lists if their tensors have the same looks and addresses. It keeps none of them alive."""
    return _native().scan(tensors, None) or [(tensor.data_ptr(), Look.of(tensor)) for tensor in tensors]


class Locator:
    """Finds the addresses of tensors that look as these do, and writes them to `addresses[places]`."""

    def __init__(self, tensors: list[torch.Tensor], addresses: np.ndarray, indices: np.ndarray, avoid: Ranges) -> None:
        self._arrays = [np.ascontiguousarray(x, np.int64) for x in (addresses, indices, avoid.starts, avoid.reach)]
        self._job = (ctypes.c_int64 * 5)(*(array.ctypes.data for array in self._arrays), len(avoid.starts))
        self._count, self._scan = len(tensors), _native().scan
        self._looks = self._scan(tensors, self._job)

    def locate(self, tensors: list[torch.Tensor]) -> bool:
        """False if one looks different, lacks its memory or may reach into `avoid`, and whenever it cannot tell."""
        return len(tensors) == self._count and 0 != self._scan(tensors, self._job) == self._looks


def mark_written(tensors: list[torch.Tensor]) -> None:
    """Tells autograd and autocast, which cannot see a kernel's writes."""
    if not _native().bump(tensors, None):
        torch.autograd.graph.increment_version(tensors)
    torch.clear_autocast_cache()


class _Native(NamedTuple):
    scan: Callable[[list[torch.Tensor], object], int]
    bump: Callable[[list[torch.Tensor], object], int]


@cache
def _native() -> _Native:
    functions = internals.c_functions()
    if functions is None:
        return _Native(lambda *_: 0, lambda *_: 0)
    for name in ("PyList_Size", "PyList_GetItem"):
        functions[name] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    functions |= {"Tensor": id(torch.Tensor), "Parameter": id(torch.nn.Parameter), "Updated": id(Updated)}
    for name, address in functions.items():
        llvm.add_symbol(f"fusedstep.{name}", address)
    kernel = jit.load(resources.files(__package__).joinpath("scan.ll").read_text(encoding="utf-8"))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_void_p)  # it keeps the GIL
    return _Native(prototype(kernel.address("scan")), prototype(kernel.address("bump")))
