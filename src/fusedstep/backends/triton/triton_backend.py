"""Compiles Triton kernels, and binds each to all of its operands."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fusedstep.backends.base import Binding, CellTable, Fields, Operand, SparsePass
from fusedstep.backends.items import Copy, Item, Kernel
from fusedstep.backends.triton import needs, pass_source, records
from fusedstep.backends.triton.driver import GpuLaunch, TritonLauncher
from fusedstep.compiler.programs import Program, ScalarProgram
from fusedstep.util import devices


class TritonBackend:
    """Making one raises ImportError where Triton is missing."""

    name = "triton"
    by_address = True
    finds_rows = True

    def __init__(self) -> None:
        from fusedstep.backends.triton import build

        self._build = build
        self.device_type = "cpu" if build.interpreting() else "cuda"
        self._is_nvidia = self.device_type == "cuda" and torch.version.hip is None
        self._loaded: dict[tuple[int, torch.device], Any] = {}  # by the kernel's `id`

    def compile(self, program: Program | ScalarProgram, device: torch.device) -> None:
        is_pass = isinstance(program, Program)
        dtypes = [torch.int32, torch.int64, torch.int64, torch.float64] if is_pass else [torch.int64]
        for kernel in self._kernels(program):
            self._load(kernel, dtypes, device)
        if isinstance(program, Program) and program.totals:
            self._load(self._build.fold(program), dtypes[1:], device)

    def _kernels(self, program: Program | ScalarProgram) -> list[Any]:
        rows = [self._build.rows(program)] if isinstance(program, SparsePass) and program.rows else []
        return [*rows, self._build.kernel(program, self._is_nvidia)]

    def _load(self, kernel: Any, dtypes: list[torch.dtype], device: torch.device) -> None:
        def built(options: dict[str, Any]) -> Any:
            try:
                compiled = kernel.warmup(*dtypes, grid=(1,), **options)
                compiled[1, 1, 1]  # builds the launcher and loads the kernel, which Triton leaves to the first launch
            except Exception as error:  # Triton's failures have no common class
                if advice := needs.advice():
                    raise RuntimeError(f"Triton cannot build a kernel ({error}). {advice.strip()}") from error
                raise
            return compiled

        if device.type == "cuda" and (id(kernel), device) not in self._loaded:
            with torch.cuda.device(device):
                options = self._build.fitted_options(self._is_nvidia, lambda each: int(built(each).n_spills))
                self._loaded[id(kernel), device] = built(options)

    def bind(self, program: Program | ScalarProgram, fields: Fields, device: torch.device) -> Binding:
        kernels = [self._ready(kernel, device) for kernel in self._kernels(program)]
        if isinstance(program, ScalarProgram):
            return _GpuScalars(program, fields, device, kernels[0])
        fold = self._ready(self._build.fold(program), device) if program.totals else None
        return _GpuPass(program, fields, device, kernels, fold)

    def _ready(self, kernel: Any, device: torch.device) -> Any:
        """The compiled kernel itself, which Triton would look up anew at each launch."""
        return self._loaded[id(kernel), device] if device.type == "cuda" else kernel


class _GpuScalars(CellTable):
    def __init__(self, program: ScalarProgram, fields: Fields, device: torch.device, kernel: Any) -> None:
        super().__init__(program, fields)
        self._device = device
        self._kernel = kernel

    def items(self, name: str) -> list[Item]:
        table = devices.upload(np.array(self.table(), np.int64), self._device)
        return [Kernel(name, TritonLauncher(self._device), (GpuLaunch(self._kernel, 1, (table,)),))]


class _GpuPass:
    """The tables that `records` describes."""

    def __init__(self, program: Program, fields: Fields, device: torch.device, kernels: list[Any], fold: Any) -> None:
        self._program = program
        self._held = records.held(program)
        self._device = device
        self._kernels = kernels
        self._fold = fold
        self._table = array("q")
        self._owners = array("i")  # the operand of each chunk
        self._count = 0
        self._fields = {name: fields(name) for name in records.columns(program)}
        # A kernel reaches the memory of its own device only, so fields that lie elsewhere are copied there and back.
        self._near = {
            name: torch.empty_like(field, device=device)
            for name, field in self._fields.items()
            if field.device != device
        }
        addresses = [field.data_ptr() for field in (self._fields | self._near).values()]
        self._addresses = devices.upload(np.array(addresses, np.int64), device)

    def add(self, operands: Sequence[Operand]) -> None:
        for operand in operands:
            first = len(self._owners)
            chunks = pass_source.chunks(self._program, operand.rows * operand.blocks_a_row)
            self._owners += array("i", [self._count]) * chunks
            self._table.extend((operand.param_index, first, first + chunks, operand.rows, operand.columns))
            self._table.extend(map(operand.addresses.__getitem__, self._held))
            self._count += 1

    def items(self, name: str) -> list[Item]:
        device, totals = self._device, self._program.totals
        owners = devices.upload(np.array(self._owners, np.int32), device)
        table = devices.upload(np.array(self._table, np.int64), device)
        partials = torch.empty(max(len(owners) * len(totals), 1), dtype=torch.float64, device=device)
        arguments = owners, table, self._addresses, partials
        launches = [GpuLaunch(kernel, len(owners), arguments) for kernel in self._kernels if len(owners)]
        if totals:
            launches.append(GpuLaunch(self._fold, self._count, (table, self._addresses, partials)))

        items: list[Item] = []
        for key, near in self._near.items():
            items.append(Copy(f"{key} to {device}", partial(_copy, self._fields[key], near)))
        items.append(Kernel(name, TritonLauncher(device), tuple(launches)))
        for key in self._near.keys() & totals.keys():
            items.append(Copy(f"{key} from {device}", partial(self._fields[key].copy_, self._near[key])))
        return items


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(devices.move(source, target.device))
