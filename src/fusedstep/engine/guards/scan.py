"""Reads many tensors' addresses, shapes and strides in one native loop.

From Python that takes a microsecond a tensor, which is most of a step on small tensors. The loop in scan.ll asks
torch's C interface the same questions. Where that is not found, and for tensor subclasses, Python asks them.
"""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Callable, Iterable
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

_OF_PYTHON = (
    "PyList_Size",
    "PyList_GetItem",
    "PyList_Append",
    "PyDict_Next",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
)
_NO_JOB = array("q", [0] * 5)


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


def fingerprint(tensors: list[torch.Tensor]) -> bytes:
    """Eight bytes for each tensor, which stay the same for as long as its look and its address do."""
    hashes = array("q", bytes(8 * len(tensors)))
    if not native().scan(tensors, hashes.buffer_info()[0], None):
        for k, tensor in enumerate(tensors):
            hashes[k] = hashes[k] or hash((tensor.data_ptr(), Look.of(tensor)))
    return hashes.tobytes()


def looks(tensors: list[torch.Tensor]) -> bytes | None:
    """Eight bytes for each tensor's look alone. None unless all are ordinary dense tensors that have their memory."""
    hashes = array("q", bytes(8 * len(tensors)))
    is_known = native().scan(tensors, hashes.buffer_info()[0], _NO_JOB.buffer_info()[0])
    return hashes.tobytes() if is_known else None


class Watch:
    """Compares tensors with a fingerprint."""

    def __init__(self, fingerprint: bytes) -> None:
        self._expected = array("q", fingerprint)
        self._found = array("q", fingerprint)
        self._address = self._found.buffer_info()[0]
        self._scan = native().scan

    def matches(self, tensors: list[torch.Tensor]) -> bool:
        if len(tensors) == len(self._found) and self._scan(tensors, self._address, None):
            return self._found == self._expected
        return fingerprint(tensors) == self._expected.tobytes()


class Locator:
    """Finds the addresses of tensors that have these `looks`, and writes them to `addresses[indices]`."""

    def __init__(self, looks: bytes, addresses: np.ndarray, indices: Iterable[int], avoid: Ranges) -> None:
        self._indices = array("q", indices)
        self._kept = addresses, avoid
        self._looks = array("q", looks)
        self._found = array("q", bytes(8 * len(self._indices)))
        pointers = addresses.ctypes.data, self._indices.buffer_info()[0], avoid.starts.ctypes.data
        self._job = array("q", [*pointers, avoid.reach.ctypes.data, len(avoid.starts)])
        self.job_address = self._job.buffer_info()[0]
        self._arguments = self._found.buffer_info()[0], self.job_address
        self._scan = native().scan

    def locate(self, tensors: list[torch.Tensor]) -> bool:
        """False if one looks different, lacks its memory or may reach into `avoid`, and whenever it cannot tell."""
        if len(tensors) != len(self._indices):
            return False
        return bool(self._scan(tensors, *self._arguments)) and self._found == self._looks


def mark_written(tensors: list[torch.Tensor]) -> None:
    """Tells autograd and autocast, which cannot see a kernel's writes."""
    if not native().bump(tensors):
        torch.autograd.graph.increment_version(tensors)
    torch.clear_autocast_cache()


class Native(NamedTuple):
    """The entries of scan.ll and replay.ll. Where torch's C interface is not found, each says that it cannot tell."""

    scan: Callable[..., int] = lambda *_: 0
    bump: Callable[..., int] = lambda *_: 0
    survey: Callable[..., int] = lambda *_: 0
    replay: Callable[..., object] = lambda *_: None


@cache
def native() -> Native:
    functions = internals.c_functions()
    if functions is None:
        return Native()
    for name in _OF_PYTHON:
        functions[name] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
    classes = {"Tensor": torch.Tensor, "Parameter": torch.nn.Parameter, "Updated": Updated, "List": list}
    for name, address in (functions | {name: id(cls) for name, cls in classes.items()}).items():
        llvm.add_symbol(f"fusedstep.{name}", address)
    files = (resources.files(__package__).joinpath(name) for name in ("scan.ll", "replay.ll"))
    module = jit.load("\n".join(file.read_text(encoding="utf-8") for file in files))
    word, address_type, item = ctypes.c_int64, ctypes.c_void_p, ctypes.py_object
    return Native(  # functions of this kind keep the GIL
        scan=ctypes.PYFUNCTYPE(word, item, address_type, address_type)(module.address("scan")),
        bump=ctypes.PYFUNCTYPE(word, item)(module.address("bump")),
        survey=ctypes.PYFUNCTYPE(word, address_type, item, item, item, item)(module.address("survey")),
        replay=ctypes.PYFUNCTYPE(None, address_type, item, item, item, item)(module.address("replay")),
    )
