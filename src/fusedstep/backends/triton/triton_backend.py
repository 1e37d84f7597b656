"""Launches one Triton kernel over all operands."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from fusedstep.backends import base
from fusedstep.backends.base import Fields, Launch, Operand
from fusedstep.backends.triton import needs, pass_source
from fusedstep.compiler.programs import Program, ScalarProgram
from fusedstep.util import devices


class TritonBackend:
    """Making one raises ImportError where Triton is missing."""

    name = "triton"
    by_address = True

    def __init__(self) -> None:
        from fusedstep.backends.triton import build

        self._build = build
        self.device_type = "cpu" if build.interpreting() else "cuda"
        self._is_nvidia = self.device_type == "cuda" and torch.version.hip is None
        self._loaded: dict[tuple[int, torch.device], Any] = {}  # by the kernel's `id`

    def compile(self, program: Program | ScalarProgram, device: torch.device) -> None:
        is_pass = isinstance(program, Program)
        dtypes = [torch.int32, torch.int64, torch.int64, torch.float64] if is_pass else [torch.int64]
        self._load(self._build.kernel(program), dtypes, device)
        if isinstance(program, Program) and program.totals:
            self._load(self._build.fold(program), dtypes[1:], device)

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

    def bind(self, program: Program, operands: Sequence[Operand], fields: Fields, device: torch.device) -> list[Launch]:
        chunks = [-(-o.rows * o.blocks_a_row // pass_source.CHUNK_BLOCKS) for o in operands]
        bounds = np.cumsum([0, *chunks]).tolist()
        records = [
            [o.param_index, first, end, o.rows, o.columns, *(o.addresses[name] for name in program.held_arrays)]
            for o, first, end in zip(operands, bounds, bounds[1:], strict=False)
        ]
        own = {name: fields(name) for name in program.fields}
        # A kernel reaches the memory of its own device only, so fields that lie elsewhere are copied there and back.
        near = {name: torch.empty_like(f, device=device) for name, f in own.items() if f.device != device}
        owners = devices.upload(np.repeat(np.arange(len(operands), dtype=np.int32), chunks), device)
        table = devices.upload(np.array(records, np.int64), device)
        addresses = devices.upload(np.array([field.data_ptr() for field in (own | near).values()], np.int64), device)
        partials = torch.empty(max(len(owners) * len(program.totals), 1), dtype=torch.float64, device=device)

        launches: list[Launch] = [partial(_copy, own[name], field) for name, field in near.items()]
        if len(owners):
            launches += [self._launch(self._build.kernel(program), len(owners), owners, table, addresses, partials)]
        if program.totals:
            launches += [self._launch(self._build.fold(program), len(table), table, addresses, partials)]
        return launches + [partial(own[name].copy_, near[name]) for name in near.keys() & program.totals.keys()]

    def bind_scalars(
        self, program: ScalarProgram, indices: np.ndarray, operands: Sequence[Operand], fields: Fields
    ) -> Launch:
        table = devices.upload(base.cell_table(program, indices, operands, fields), fields(program.fields[0]).device)
        return self._launch(self._build.kernel(program), 1, table)

    def _launch(self, kernel: Any, instances: int, *arguments: torch.Tensor) -> Launch:
        """Of the compiled kernel itself. Triton would look it up anew each time, which takes longer than the launch."""
        device = arguments[0].device
        if device.type != "cuda":
            return partial(_interpret, partial(kernel[(instances,)], *arguments, **self._build.options(False)))
        run, index = self._loaded[id(kernel), device][instances, 1, 1], device.index

        def launch() -> None:
            if torch.cuda.current_device() == index:
                run(*arguments)
            else:
                with torch.cuda.device(index):
                    run(*arguments)

        return launch


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    target.copy_(devices.move(source, target.device))


def _interpret(launch: Launch) -> None:
    with np.errstate(all="ignore"):  # Triton's interpreter computes with NumPy
        launch()
