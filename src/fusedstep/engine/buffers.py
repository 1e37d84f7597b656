"""The memory of a plan's fields: one buffer that the host writes, one that it reads, and those only programs see."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from fusedstep.backends.items import Copy, Item
from fusedstep.engine.staging import Download, StagingBlock, StagingPool
from fusedstep.util import devices


class FieldBuffer:
    """Fields that lie side by side, so that one copy moves them all.

    `columns` are the host's side. On the host itself they are the fields, and nothing needs copying.
    """

    def __init__(self, singles: Sequence[str], columns: Sequence[str], length: int, device: torch.device) -> None:
        sizes = dict.fromkeys(singles, 1) | dict.fromkeys(columns, length)
        with devices.outside_autograd():
            self.tensor = torch.zeros(sum(sizes.values()), dtype=torch.float64, device=device)
            parts: Sequence[torch.Tensor] = self.tensor.split(list(sizes.values())) if sizes else ()
        self.fields = dict(zip(sizes, parts, strict=True))
        self.host = self.tensor.numpy() if devices.is_host(device) else np.zeros(len(self.tensor))
        self.bytes = self.host.data
        self.singles = struct.Struct(f"{len(singles)}d")
        self._shape = len(columns), length
        self._names = columns
        self.columns = self.columns_in(self.host)

    def columns_in(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Views of a copy of the buffer."""
        return dict(zip(self._names, numbers[self.singles.size // 8 :].reshape(self._shape), strict=True))


class Buffers:
    """All fields of a plan, on the device where its step is decided."""

    def __init__(self, inputs: FieldBuffer, result: FieldBuffer, length: int) -> None:
        self.inputs = inputs
        self.result = result
        self.device = inputs.tensor.device
        self.is_host = devices.is_host(self.device)
        self._length = length
        self._fields = inputs.fields | result.fields
        self.pool = StagingPool(len(inputs.tensor), len(result.tensor), self.device)
        self.captured_block: StagingBlock | None = None  # while set, runs go through it, and record no event
        self._block: StagingBlock | None = None
        self._from_tensors: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()
        self._download: Download | None = None

    def field(self, name: str) -> torch.Tensor:
        if name not in self._fields:
            raise LookupError(
                f"a program reads the field {name!r}, which compiler/fields.py does not declare, "
                "and which no earlier program writes"
            )
        return self._fields[name]

    def declare(self, names: Iterable[str]) -> None:
        """Makes those of these fields that do not exist yet. They start as zeros."""
        if new := [name for name in dict.fromkeys(names) if name not in self._fields]:
            self.include(FieldBuffer((), new, self._length, self.device))

    def include(self, buffer: FieldBuffer) -> None:
        self._fields |= buffer.fields

    def copy_from(self, other: Buffers, names: Iterable[str]) -> None:
        for name in names:
            self.field(name).copy_(other.field(name))

    def written_by_programs(self) -> set[str]:
        return self._fields.keys() - self.inputs.fields.keys()

    def write(self, singles: Sequence[float], from_tensors: Sequence[tuple[torch.Tensor, torch.Tensor]] = ()) -> None:
        """Sets the inputs of the next run. `from_tensors` pairs a part of a field with a tensor that fills it."""
        self.inputs.singles.pack_into(self.inputs.bytes, 0, *singles)
        self._from_tensors = from_tensors
        if from_tensors and self.is_host:
            self._fill_from_tensors()

    def take_result(self) -> bytes | Download:
        """Of the last run."""
        if self.is_host:
            return self.result.bytes.tobytes()
        assert self._download is not None
        return self._download

    def upload(self) -> list[Item]:
        return [] if self.is_host else [Copy(f"the inputs to {self.device}", self._upload)]

    def download(self) -> list[Item]:
        return [] if self.is_host else [Copy("the result to the host", self._start_download)]

    def _upload(self) -> None:
        block = self._block = self.captured_block or self.pool.take()
        block.host_inputs[:] = self.inputs.host
        self.inputs.tensor.copy_(block.inputs, non_blocking=True)
        if self._from_tensors:
            self._fill_from_tensors()
        if not self.result.fields:
            self.pool.record_event(block)
            self.pool.in_flight.append(block)

    def _fill_from_tensors(self) -> None:
        pairs, self._from_tensors = self._from_tensors, ()
        for field, tensor in pairs:
            field.copy_(devices.move(tensor.detach().reshape(1), self.device))

    def _start_download(self) -> None:
        block = self._block
        assert block is not None
        block.result.copy_(self.result.tensor, non_blocking=True)
        if block is not self.captured_block:
            self.pool.record_event(block)
            self._download = Download(block, self.pool)
