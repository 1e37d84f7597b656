"""Host memory for offloaded state. It is pinned, so kernels reach it over the bus, at the same address.

torch's own pinned allocator rounds each size up to a power of two, so where it can, this pins plain pages instead.
"""

from __future__ import annotations

import mmap
import os
import platform
import sys
import weakref
from collections.abc import Callable

import numpy as np
import torch

from fusedstep.util import devices

_SHARE = 16  # an array of fewer pages than this shares a region, made for this many arrays of its size
_ALIGNMENT = 64
_PORTABLE_AND_MAPPED = 3

_addresses: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
_open: dict[torch.device, tuple[weakref.ref[np.ndarray], int]] = {}  # the shared region, and the bytes taken of it
_unreleased: list[tuple[torch.device, Callable[[], object]]] = []


def empty_like(outline: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor with a storage of its own, which the kernels of `device` can use. `outline` is dense."""
    if not outline.numel():
        return torch.empty_like(outline, device=devices.CPU)
    storage = torch.from_numpy(_bytes(outline.nbytes, device)).untyped_storage()
    _addresses[storage] = storage.data_ptr()
    return torch.empty(0, dtype=outline.dtype, device=devices.CPU).set_(storage, 0, outline.shape, outline.stride())


def holds(tensor: torch.Tensor) -> bool:
    """Whether it lies in such memory. It no longer does after `share_memory_`, for one."""
    storage = tensor.untyped_storage()
    return tensor.is_cpu and (not tensor.numel() or _addresses.get(storage) == storage.data_ptr())


def _bytes(size: int, device: torch.device) -> np.ndarray:
    if size >= _SHARE * mmap.PAGESIZE:
        return _region(size, device)[:size]
    reference, start = _open.get(device, (lambda: None, 0))
    if (region := reference()) is None or start + size > len(region):
        region, start = _region(size * _SHARE, device), 0
    _open[device] = weakref.ref(region), start + -(-size // _ALIGNMENT) * _ALIGNMENT
    return region[start : start + size]


def _region(size: int, device: torch.device) -> np.ndarray:
    """It is released when its last slice is gone."""
    size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    try:
        with torch.cuda.device(device):
            region, release = _registered(size) if keeps_addresses() else _from_torch(size)
    except (OSError, RuntimeError) as error:
        raise RuntimeError(f"offload=True could not pin another {size:,} bytes of host memory: {error}") from error
    weakref.finalize(region, _release, os.getpid(), device, release).atexit = False
    return region


def keeps_addresses() -> bool:
    """Whether a kernel sees registered pages at the host's address. Windows, WSL and ROCm do not promise it."""
    return sys.platform == "linux" and "microsoft" not in platform.release().lower() and torch.version.hip is None


def _registered(size: int) -> tuple[np.ndarray, Callable[[], object]]:
    pages, runtime = mmap.mmap(-1, size), torch.cuda.cudart()  # a shared mapping, which a forked worker does not copy
    region = np.frombuffer(pages, np.uint8)
    address = region.ctypes.data
    if int(status := runtime.cudaHostRegister(address, size, _PORTABLE_AND_MAPPED)):
        raise RuntimeError(runtime.cudaGetErrorString(status))
    return region, lambda: (runtime.cudaHostUnregister(address), pages)


def _from_torch(size: int) -> tuple[np.ndarray, Callable[[], object]]:
    block = torch.empty(size, dtype=torch.uint8, device=devices.CPU, pin_memory=True)
    return block.numpy(), lambda: block


def _release(owner: int, device: torch.device, release: Callable[[], object]) -> None:
    """`release` keeps the memory alive. A kernel may still be using it, and nothing may wait during a capture."""
    if os.getpid() == owner:
        _unreleased.append((device, release))
        while _unreleased and not devices.is_capturing():
            device, release = _unreleased.pop()
            torch.cuda.synchronize(device)
            release()
