"""What a device can do, and how numbers go to it and come back without a wait."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

CPU = torch.device("cpu")

Numbers: TypeAlias = Any
"""A NumPy array or a tensor, as a `Place` has it."""


def is_host(device: torch.device) -> bool:
    """Whether a number on `device` can be read at once. If not, a step must go on without knowing its verdict."""
    return device.type == "cpu"


def sum_type(device: torch.device) -> Literal["f64", "f32"]:
    """The type of a block's sums. Other devices may lack float64; their blocks are combined on the CPU."""
    return "f64" if device.type in ("cpu", "cuda") else "f32"


def for_verdict(devices: Iterable[torch.device]) -> torch.device:
    """Where a step over tensors on `devices` is decided: on a GPU if all are GPUs, else on the CPU."""
    distinct = sorted(set(devices), key=str)
    return distinct[0] if distinct and all(device.type == "cuda" for device in distinct) else CPU


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.is_cpu and device.type == "cuda":
        # Each upload has its own pinned block, which torch's allocator holds back until the copy is done.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor if tensor.device == device else tensor.to(device)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return move(torch.from_numpy(array), device)


class Readback:
    """A copy to the host. `result` waits for that copy alone, not for the kernels queued after it."""

    def __init__(self, x: Numbers) -> None:
        self._done = None
        if isinstance(x, torch.Tensor) and x.is_cuda:
            pinned = torch.empty(x.shape, dtype=x.dtype, device=CPU, pin_memory=True).copy_(x, non_blocking=True)
            self._done = torch.cuda.current_stream(x.device).record_event()
            x = pinned
        self._host: np.ndarray = x.cpu().numpy() if isinstance(x, torch.Tensor) else x

    def result(self) -> np.ndarray:
        if self._done is not None:
            self._done.synchronize()
        return self._host


class Place:
    """Where the few numbers of a verdict live: NumPy arrays on the host, which are quicker, or tensors on a GPU.

    `xp` is the library in use. Code that uses only what the two have in common serves both.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.is_host = is_host(device)
        self.xp: Any = np if self.is_host else torch

    def put(self, x: Numbers | float) -> Numbers:
        """Single numbers become bool or float64. Only a move from a GPU to the host waits."""
        if self.is_host:
            return x.detach().cpu().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)
        if isinstance(x, torch.Tensor):
            return move(x.detach(), self.device)
        x = np.array(x)
        if x.ndim:
            return upload(x, self.device)
        return torch.full((), x.item(), dtype=torch.bool if x.dtype == bool else torch.float64, device=self.device)

    def number(self, x: torch.Tensor | float) -> Numbers:
        """One float64."""
        return self.put(move(x.reshape(()), self.device).double() if isinstance(x, torch.Tensor) else float(x))

    def vector(self, numbers: list[Numbers]) -> Numbers:
        return np.array(numbers, np.float64) if self.is_host else torch.stack(numbers)

    def any(self, flags: Iterable[Numbers]) -> Numbers:
        return functools.reduce(operator.or_, map(self.put, flags))


HOST = Place(CPU)


def tensor(x: Numbers) -> torch.Tensor:
    return x if isinstance(x, torch.Tensor) else torch.from_numpy(np.asarray(x))
