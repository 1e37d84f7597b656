"""What a device can do, and how numbers go to it and come back without a wait."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch

CPU = torch.device("cpu")


def is_host(device: torch.device) -> bool:
    """Whether a number on `device` can be read at once. If not, a step must go on without knowing its verdict."""
    return device.type == "cpu"


def sum_type(device: torch.device, dtype: torch.dtype = torch.float64) -> Literal["f64", "f32"]:
    """The type in which a few thousand numbers of `dtype` are summed, before such sums are combined in float64.

    Most GPUs are many times slower in float64, and other devices may lack it.
    """
    return "f64" if device.type == "cpu" or (device.type == "cuda" and dtype is torch.float64) else "f32"


def for_verdict(devices: Iterable[torch.device]) -> torch.device:
    """Where a step over tensors on `devices` is decided: on a GPU if all are GPUs, else on the CPU."""
    distinct = sorted(set(devices), key=str)
    return distinct[0] if distinct and all(device.type == "cuda" for device in distinct) else CPU


def memory(device: torch.device) -> float:
    """In bytes; infinite where it is not known."""
    if device.type == "cuda":
        return float(torch.cuda.get_device_properties(device).total_memory)
    is_known = device.type == "cpu" and hasattr(os, "sysconf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if is_known else math.inf


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Each upload has its own pinned block, which torch's allocator holds back until the copy is done."""
    if is_capturing():
        raise RuntimeError("this cannot be captured in a CUDA graph: it sends new numbers from the host at every call")
    return tensor.pin_memory()


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.is_cpu and device.type == "cuda":
        return pinned(tensor).to(device, non_blocking=True)
    return tensor if tensor.device == device else tensor.to(device)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return move(torch.from_numpy(array), device)


class Readback:
    """A copy to the host. `result` waits for that copy alone, not for the kernels queued after it."""

    def __init__(self, x: torch.Tensor) -> None:
        self._done = None
        self._host: np.ndarray
        if x.is_cuda:
            pinned = torch.empty(x.shape, dtype=x.dtype, device=CPU, pin_memory=True).copy_(x, non_blocking=True)
            self._host, self._done = pinned.numpy(), torch.cuda.current_stream(x.device).record_event()
        else:
            self._host = x.to(CPU, copy=True).numpy()

    def result(self) -> np.ndarray:
        if self._done is not None:
            self._done.synchronize()
            self._host, self._done = self._host.copy(), None  # reports may be kept, and pinned memory is scarce
        return self._host


def tensor(x: Any) -> torch.Tensor:
    """Of a tensor, or of NumPy's array or number."""
    return x if isinstance(x, torch.Tensor) else torch.from_numpy(np.asarray(x))


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    """`no_grad`. State that was made in the caller's inference mode could never be written outside it."""
    with (
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext(),
        torch.no_grad(),
    ):
        yield
