"""Launches one Triton kernel over all operands."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fusedstep import devices
from fusedstep.backends import base
from fusedstep.backends.base import Fields, Launch, Operand
from fusedstep.backends.gpu import needs, passes
from fusedstep.compiler.programs import Program, ScalarProgram


class TritonBackend:
    """Making one raises ImportError where Triton is missing."""

    name = "triton"
    by_address = True

    def __init__(self) -> None:
        from fusedstep.backends.gpu import compiler

        self._compiler = compiler
        self.device_type = "cpu" if compiler.interpreting() else "cuda"
        self._is_nvidia = self.device_type == "cuda" and torch.version.hip is None
        self._options: dict[tuple[int, torch.device], dict[str, Any]] = {}  # by the `id` of each loaded kernel

    def compile(self, program: Program | ScalarProgram, device: torch.device) -> None:
        is_pass = isinstance(program, Program)
        dtypes = [torch.int32, torch.int64, torch.int64, torch.float64] if is_pass else [torch.int64]
        self._load(self._compiler.kernel(program), dtypes, device)
        if isinstance(program, Program) and program.totals:
            self._load(self._compiler.fold(program), dtypes[1:], device)

    def _load(self, kernel: Any, dtypes: list[torch.dtype], device: torch.device) -> None:
        def spills(options: dict[str, Any]) -> int:
            if device.type != "cuda":
                return 0
            try:
                compiled = kernel.warmup(*dtypes, grid=(1,), **options)
                compiled[1, 1, 1]  # builds the launcher and loads the kernel, which Triton leaves to the first launch
            except Exception as error:  # Triton's failures have no common class
                if advice := needs.advice():
                    raise RuntimeError(f"Triton cannot build a kernel ({error}). {advice.strip()}") from error
                raise
            return int(compiled.n_spills)

        if (id(kernel), device) not in self._options:
            with _on(device):
                self._options[id(kernel), device] = self._compiler.fitted_options(self._is_nvidia, spills)

    def bind(self, program: Program, operands: Sequence[Operand], fields: Fields, device: torch.device) -> list[Launch]:
        chunks = [-(-o.rows * o.blocks_a_row // passes.CHUNK_BLOCKS) for o in operands]
        bounds = np.cumsum([0, *chunks]).tolist()
        records = [
            [o.place, first, end, o.rows, o.columns, *(o.addresses[name] for name in program.held_arrays)]
            for o, first, end in zip(operands, bounds, bounds[1:], strict=False)
        ]
        own = {name: fields(name) for name in program.fields}
        # A kernel reaches the memory of its own device only, so fields that lie elsewhere are copied there and back.
        near = {name: torch.empty_like(f, device=device) for name, f in own.items() if f.device != device}
        owners = devices.upload(np.repeat(np.arange(len(operands), dtype=np.int32), chunks), device)
        table = devices.upload(np.array(records, np.int64), device)
        addresses = devices.upload(np.array([field.data_ptr() for field in (own | near).values()], np.int64), device)
        partials = torch.empty(max(len(owners) * len(program.totals), 1), dtype=torch.float64, device=device)

        def launch() -> None:
            for name, field in near.items():
                field.copy_(devices.move(own[name], device))
            if len(owners):
                self._launch(self._compiler.kernel(program), len(owners), owners, table, addresses, partials)
            if program.totals:
                self._launch(self._compiler.fold(program), len(table), table, addresses, partials)
            for name in near.keys() & program.totals.keys():
                own[name].copy_(near[name])

        return [launch]

    def bind_scalars(
        self, program: ScalarProgram, places: np.ndarray, operands: Sequence[Operand], fields: Fields
    ) -> Launch:
        table = devices.upload(base.cell_table(program, places, operands, fields), fields(program.fields[0]).device)
        return partial(self._launch, self._compiler.kernel(program), 1, table)

    def _launch(self, kernel: Any, instances: int, *arguments: torch.Tensor) -> None:
        device = arguments[0].device
        with _on(device):
            kernel[(instances,)](*arguments, **self._options[id(kernel), device])


def _on(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device's current stream. Its interpreter computes with NumPy."""
    return torch.cuda.device(device) if device.type == "cuda" else np.errstate(all="ignore")
