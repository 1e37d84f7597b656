"""What a device can do, and how numbers go to it and come back without a wait."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch

CPU = torch.device("cpu")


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
    return tensor.to(device)


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    return move(torch.from_numpy(array), device)


def constant(value: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """One number on `device`: a bool, or else a float64."""
    if isinstance(value, torch.Tensor):
        value = move(value.detach().reshape(()), device)
        return value if value.dtype is torch.bool else value.double()
    return torch.full((), value, dtype=torch.bool if isinstance(value, bool) else torch.float64, device=device)


class Readback:
    """A copy to the host. `result` waits for that copy alone, not for the kernels queued after it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._done = None
        if tensor.is_cuda:
            self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU, pin_memory=True)
            self._host.copy_(tensor, non_blocking=True)
            self._done = torch.cuda.current_stream(tensor.device).record_event()
        else:
            self._host = tensor.cpu()

    def result(self) -> np.ndarray:
        if self._done is not None:
            self._done.synchronize()
        return self._host.numpy()
