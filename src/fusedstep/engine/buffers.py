"""The fields of a plan: one buffer that the host writes, one that it reads, and those that only programs see."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from fusedstep.util import devices


class Board:
    """It keeps nothing from one step to the next but inputs that have not changed."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.device = device
        self.is_host = devices.is_host(device)
        self._size = max(size, 1)
        self._fields: dict[str, torch.Tensor] = {}

    def field(self, name: str) -> torch.Tensor:
        if name not in self._fields:
            with devices.outside_autograd():
                self._fields[name] = torch.zeros(self._size, dtype=torch.float64, device=self.device)
        return self._fields[name]

    def buffer(self, singles: Sequence[str], columns: Sequence[str]) -> Buffer:
        """New fields that lie side by side, so that one copy moves them all."""
        sizes = dict.fromkeys(singles, 1) | dict.fromkeys(columns, self._size)
        tensor = torch.zeros(sum(sizes.values()), dtype=torch.float64, device=self.device)
        self._fields.update(zip(sizes, tensor.split(list(sizes.values())), strict=True))
        return Buffer(tensor, len(singles), columns, self.is_host)


class Buffer:
    """`columns` are the host's side. On the host itself they are the fields, and nothing is copied."""

    def __init__(self, tensor: torch.Tensor, singles: int, columns: Sequence[str], is_host: bool) -> None:
        self.tensor, self._is_host, self._count, self._names = tensor, is_host, singles, columns
        self._host = tensor.numpy() if is_host else np.zeros(len(tensor))
        self._bytes, self._singles = self._host.data, struct.Struct(f"{singles}d")
        self._stage: Callable[[torch.Tensor], torch.Tensor] = devices.pinned if tensor.is_cuda else torch.Tensor.detach
        self.columns = self.columns_in(self._host)

    def columns_in(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Views of a copy of the buffer."""
        return dict(zip(self._names, numbers[self._count :].reshape(len(self._names) or 1, -1), strict=False))

    def send(self, *singles: float) -> None:
        self._singles.pack_into(self._bytes, 0, *singles)
        if not self._is_host:
            self.tensor.copy_(self._stage(torch.from_numpy(self._host)), non_blocking=True)

    @contextlib.contextmanager
    def staged_in(self, block: torch.Tensor) -> Iterator[None]:
        """Has `send` go through this pinned block, which a graph will read again at each replay."""
        usual, self._stage = self._stage, block.copy_
        try:
            yield
        finally:
            self._stage = usual

    def fetch(self) -> bytes | devices.Readback:
        """A copy, which on a device is still on its way."""
        return self._bytes.tobytes() if self._is_host else devices.Readback(self.tensor)
