"""Launches one Triton kernel over all operands."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from fusedstep import devices
from fusedstep.backends import base
from fusedstep.backends.base import Gradients, Operand
from fusedstep.backends.gpu import source
from fusedstep.tracing.program import Program


class TritonBackend:
    """Making one raises ImportError where Triton is missing."""

    name = "triton"
    by_address = True

    def __init__(self) -> None:
        from fusedstep.backends.gpu import compiler

        self.device_type = "cpu" if compiler.interpreting() else "cuda"

    def takes(self, program: Program, operand: Operand, gradient: torch.Tensor) -> bool:
        if gradient.device.type != self.device_type or operand.by_row:
            return False
        return base.is_addressable(program, operand, gradient)

    def prepare(self, program: Program, operands: Sequence[Operand], device: torch.device) -> _Launch:
        return _Launch(program, operands, device)


class _Launch:
    def __init__(self, program: Program, operands: Sequence[Operand], device: torch.device) -> None:
        from fusedstep.backends.gpu import compiler

        self._device = device
        self._options = compiler.options(nvidia=device.type == "cuda" and torch.version.hip is None)
        self._kinds = tuple(total.kind for total in program.totals)
        self._kernel = compiler.kernel(program)
        self._fold = compiler.fold(self._kinds) if self._kinds else None

        chunks = [-(-o.rows * o.blocks_a_row // source.CHUNK_BLOCKS) for o in operands]
        bounds = np.cumsum([0, *chunks], dtype=np.int64)
        names = base.array_order(program)[1:]
        table = [
            [first, o.rows, o.columns, *(o.arrays[name].data_ptr() for name in names)]
            for first, o in zip(bounds, operands, strict=False)
        ]
        self._table = devices.upload(np.array(table, np.int64), device)
        self._bounds = devices.upload(bounds, device)
        self._owners = devices.upload(np.repeat(np.arange(len(operands), dtype=np.int32), chunks), device)
        if device.type == "cuda":  # compile now: a failure must come before any launch of the step has written
            with self._launching():
                dtypes = (torch.int32, torch.int64, torch.int64, torch.float64, torch.float64)
                self._kernel.warmup(*dtypes, grid=(1,), **self._options)
                if self._fold:
                    self._fold.warmup(*dtypes[2:], grid=(1,), **self._options)

    @contextlib.contextmanager
    def _launching(self) -> Iterator[None]:
        """Triton launches on the current device's current stream. Its interpreter computes with NumPy."""
        with torch.cuda.device(self._device) if self._device.type == "cuda" else np.errstate(all="ignore"):
            yield

    def __call__(self, gradients: Gradients, scalars: torch.Tensor) -> torch.Tensor:
        device, operands, chunks = self._device, len(self._table), len(self._owners)
        if not chunks:
            return torch.zeros(operands, len(self._kinds), dtype=torch.float64, device=device)
        addresses = devices.upload(gradients.addresses, device)
        partials = torch.empty(chunks, len(self._kinds), dtype=torch.float64, device=device)
        totals = torch.empty(operands, len(self._kinds), dtype=torch.float64, device=device)
        with self._launching():
            arguments = (self._owners, self._table, addresses, devices.move(scalars, device), partials)
            self._kernel[(chunks,)](*arguments, **self._options)
            if self._fold:
                self._fold[(operands,)](self._bounds, partials, totals, **self._options)
        return totals
