"""Lasting pinned memory, through which a plan's inputs go to a GPU and its result comes back."""

from __future__ import annotations

from collections import deque

import numpy as np
import torch

from fusedstep.compat import internals
from fusedstep.util import devices


class StagingBlock:
    """Room for one run of a plan. Its event is recorded after that run's last copy."""

    def __init__(self, memory: torch.Tensor, input_size: int, device: torch.device) -> None:
        self.inputs, self.result = memory.tensor_split([input_size])
        self.host_inputs: np.ndarray = self.inputs.numpy()
        self.host_result: np.ndarray = self.result.numpy()
        self.event = torch.cuda.Event() if device.type == "cuda" else None


class StagingPool:
    """A steady step uses one block again and again. Inside backward, each bucket in flight has its own."""

    def __init__(self, input_size: int, result_size: int, device: torch.device) -> None:
        self._input_size = input_size
        self._size = input_size + result_size
        self._device = device
        self._current_stream = internals.cuda_getters()[1]
        self._stream: torch.cuda.Stream | None = None  # the last one that was current, and its handle
        self._handle: int | None = None
        self.free: list[StagingBlock] = []
        self.in_flight: deque[StagingBlock] = deque()  # nobody will wait for these, as they bring back no result

    def take(self) -> StagingBlock:
        if self.free:
            return self.free.pop()
        if self.in_flight and ((event := self.in_flight[0].event) is None or event.query()):
            return self.in_flight.popleft()
        return self.allocate(1)[0]

    def record_event(self, block: StagingBlock) -> None:
        """On the current stream. torch would make a new object for that stream at each call."""
        if block.event is not None:
            handle = self._current_stream(self._device.index)
            if handle != self._handle:
                self._stream = torch.cuda.current_stream(self._device)
                self._handle = handle
            block.event.record(self._stream)

    def allocate(self, count: int) -> list[StagingBlock]:
        with devices.outside_autograd():
            is_pinned = self._device.type == "cuda"
            memory = torch.empty(count, self._size, dtype=torch.float64, device=devices.CPU, pin_memory=is_pinned)
            return [StagingBlock(row, self._input_size, self._device) for row in memory]


class Download:
    """A result on its way to the host. `read` waits for that copy alone, and not for the kernels queued after it."""

    def __init__(self, block: StagingBlock, pool: StagingPool) -> None:
        self._block: StagingBlock | None = block
        self._pool: StagingPool | None = pool
        self._numbers = b""

    def read(self) -> bytes:
        block, pool = self._block, self._pool
        if block is not None and pool is not None:
            if block.event is not None:
                block.event.synchronize()
            numbers = block.host_result.tobytes()
            if self._block is block:  # or another thread has read it meanwhile
                self._numbers = numbers
                self._block = self._pool = None
                pool.free.append(block)
        return self._numbers
