"""Checks a program on a device against torch's operations on the CPU, before it is trusted with real tensors."""

from __future__ import annotations

import math

import numpy as np
import torch

from fusedstep.backends.base import Backend, Operand, SparsePass, run_now
from fusedstep.backends.torch import vectors
from fusedstep.backends.torch.torch_backend import TorchBackend, run_once
from fusedstep.backends.triton import records
from fusedstep.compiler import passes
from fusedstep.compiler.formats import weights
from fusedstep.compiler.programs import GRADIENT, Array, Program, ScalarProgram
from fusedstep.util import devices

# Rows, columns and offset: aligned and of two chunks, ragged, and unaligned.
_CASES = ((3, 6144, 0), (2, 75, 0), (2, 128, 1))


def check(backend: Backend, program: Program | ScalarProgram, device: torch.device) -> None:
    """Raises if `backend` cannot run `program`, or gets another result."""
    backend.compile(program, device)
    results = _run(backend, program, device), _run(TorchBackend(), program, devices.CPU)
    for found, expected in zip(*results, strict=True):
        if found.is_floating_point():
            rounding = max(torch.finfo(found.dtype).eps, 1e-4)
            wrong = ~torch.isclose(found.double(), expected.double(), rounding, 1e-5, equal_nan=True)
        else:  # a count or a moment's code, which a last-bit difference may round the other way
            wrong = (found.long() - expected.long()).abs() > 1
        # A rule may jump, as Lion's sign does, so one element in a thousand may be far off.
        if wrong.sum() > found.numel() // 1000:
            raise ArithmeticError(f"the result differs from the CPU's in {int(wrong.sum())} elements")


def _run(backend: Backend, program: Program | ScalarProgram, device: torch.device) -> list[torch.Tensor]:
    generator, home = torch.Generator().manual_seed(0), devices.for_verdict([device])
    names = program.fields if isinstance(program, ScalarProgram) else records.columns(program)
    numbers = {name: 0.25 + 0.5 * _uniform(len(_CASES), generator).double() for name in names}
    fields = {name: devices.move(x, home) for name, x in numbers.items()}
    if isinstance(program, ScalarProgram):
        counts = [
            {name: torch.full((), k + 1, dtype=t, device=home) for name, t in program.cells.items()}
            for k in range(len(_CASES))
        ]
        operands = [Operand.of(k, 0, 0, cells) for k, cells in enumerate(counts)]
        run_now(backend, program, operands, fields.__getitem__, home)
        results = [fields[name] for name in (*program.singles, *program.columns)]
    else:
        operands = [_operand(program, k, generator, device) for k in range(len(_CASES))]
        fields[GRADIENT] = _addresses([operand.addresses.get(GRADIENT, 0) for operand in operands], home)
        if isinstance(program, SparsePass):
            _run_sparse(backend, program, operands, fields, device)
        else:
            run_now(backend, program, operands, fields.__getitem__, device)
        results = [fields[name] for name in program.totals]
    return [*map(_on_host, results), *(array for operand in operands for array in _decoded(operand.arrays))]


def _addresses(numbers: list[int], home: torch.device) -> torch.Tensor:
    return devices.upload(np.array(numbers, np.int64), home).view(torch.float64)


def _run_sparse(
    backend: Backend, program: SparsePass, tables: list[Operand], fields: dict[str, torch.Tensor], device: torch.device
) -> None:
    """Each table's gradient has all rows but the first."""
    home, rows = fields[GRADIENT].device, program.rows
    indices = [torch.arange(1, table.rows, device=device) for table in tables]
    for table in tables:
        for name in rows.results if rows else ():
            del table.arrays[name]
        for name in rows.loads.values() if rows else ():
            table.arrays[name] = torch.arange(table.rows, device=device)
            table.addresses[name] = table.arrays[name].data_ptr()
    if backend.finds_rows:
        scratch = [index.new_empty(len(index) * len(rows.results if rows else ())) for index in indices]
        fields["row_count"] = devices.upload(np.array([*map(len, indices)], np.float64), home)
        fields["row_index"] = _addresses([index.data_ptr() for index in indices], home)
        fields["row_scratch"] = _addresses([each.data_ptr() for each in scratch], home)
        return run_now(backend, program, tables, fields.__getitem__, device)
    for table, index in zip(tables, indices, strict=True):
        arrays = table.arrays | {GRADIENT: table.arrays[GRADIENT][:-1]}
        operand = table._replace(rows=len(index), arrays=arrays, row_index=index)
        if rows:
            vectors.run_rows(rows, program, operand, fields.__getitem__)
        run_now(backend, program, [operand.fitted_to(program)], fields.__getitem__, device)


def _decoded(stored: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """With the master in place of a 16-bit weight and its remainder, whose bits say little about their difference."""
    arrays = {name: _on_host(array) for name, array in stored.items()}
    for mode in weights.MODES if weights.WEIGHT in arrays else ():
        format = weights.choose(arrays[weights.WEIGHT].dtype, mode)
        if format.arrays() and format.arrays().keys() <= arrays.keys():
            parts = {name: arrays.pop(name) for name in (weights.WEIGHT, *format.arrays())}
            master = torch.empty_like(parts[weights.WEIGHT], dtype=torch.float32)
            run_once(passes.read_master(format), Operand.of(0, 1, master.numel(), parts | {passes.RESULT: master}))
            return [master, *arrays.values()]
    return list(arrays.values())


def _operand(program: Program, case: int, generator: torch.Generator, device: torch.device) -> Operand:
    rows, columns, offset = _CASES[case]
    if not (program.has_rows or isinstance(program, SparsePass)):
        rows, columns = 1, rows * columns
    arrays = {}
    for name, array in program.arrays.items():
        shape = array.shape(rows, columns)
        arrays[name] = _random(array, offset + math.prod(shape), generator, device)[offset:].view(shape)
    return Operand.of(case, rows, columns, arrays)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(devices.Readback(tensor.reshape(-1).view(torch.uint8)).result()).view(tensor.dtype)


def _uniform(count: int, generator: torch.Generator) -> torch.Tensor:
    return torch.rand(count, generator=generator, dtype=torch.float32, device=devices.CPU)


def _random(array: Array, count: int, generator: torch.Generator, device: torch.device) -> torch.Tensor:
    x = _uniform(count, generator)
    x = x * 127 if not array.dtype.is_floating_point else (x + 1) / 2**14 if array.per == "block" else x + 1
    return devices.move(x.to(array.dtype), device)
