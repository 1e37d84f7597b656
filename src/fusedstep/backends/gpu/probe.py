"""Checks a kernel against the torch back end, on made-up tensors, before it is trusted with real ones."""

from __future__ import annotations

import math

import numpy as np
import torch

from fusedstep import devices
from fusedstep.backends.base import Backend, Operand
from fusedstep.backends.eager.backend import TorchBackend
from fusedstep.compiler.programs import GRADIENT, Array, Program, ScalarProgram
from fusedstep.compiler.values import BLOCK

# Rows, columns and offset: aligned and of two chunks, ragged, and unaligned.
_CASES = ((3, 6144, 0), (2, 75, 0), (2, 128, 1))


def check(backend: Backend, program: Program | ScalarProgram, device: torch.device) -> None:
    """Raises if `backend` cannot run `program`, or gets another result."""
    for found, expected in zip(_run(backend, program, device), _run(TorchBackend(), program, device), strict=True):
        if found.is_floating_point():
            rounding = max(torch.finfo(found.dtype).eps, 1e-4)
            wrong = ~torch.isclose(found.double(), expected.double(), rounding, 1e-6, equal_nan=True)
        else:  # a code or a remainder: a last-bit difference may move it a little, or wrap it round
            wrong = (found - expected).int().abs() > 8
        # Such a difference is magnified where a rule subtracts near-equal numbers, so a stray element may be off.
        if wrong.sum() > found.numel() // 1000:
            raise ArithmeticError(f"the kernel disagrees with the torch back end in {int(wrong.sum())} elements")


def _run(backend: Backend, program: Program | ScalarProgram, device: torch.device) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    numbers = {name: 0.25 + 0.5 * _uniform(len(_CASES), generator).double() for name in program.fields}
    fields = {name: devices.move(x, device) for name, x in numbers.items()}
    if isinstance(program, ScalarProgram):
        counts = [
            {name: torch.full((), k + 1, dtype=t, device=device) for name, t in program.cells.items()}
            for k in range(len(_CASES))
        ]
        operands = [Operand.of(k, 0, 0, cells) for k, cells in enumerate(counts)]
        backend.bind_scalars(program, np.arange(len(operands)), operands, fields.__getitem__)()
        results = [fields[name] for name in (*program.singles, *program.columns)]
    else:
        operands = [_operand(program, k, generator, device) for k in range(len(_CASES))]
        addresses = np.array([operand.addresses.get(GRADIENT, 0) for operand in operands], np.int64)
        fields[GRADIENT] = devices.upload(addresses, device).view(torch.float64)
        for launch in backend.bind(program, operands, fields.__getitem__, device):
            launch()
        results = [fields[name] for name in program.totals]
    results += [array for operand in operands for array in operand.arrays.values()]
    return [_on_host(result) for result in results]


def _operand(program: Program, case: int, generator: torch.Generator, device: torch.device) -> Operand:
    rows, columns, offset = _CASES[case]
    if not program.has_rows:
        rows, columns = 1, rows * columns
    arrays = {}
    for name, array in program.arrays.items():
        shape = {"element": (rows, columns), "block": (rows, -(-columns // BLOCK)), "row": (rows,)}[array.per]
        arrays[name] = _random(array, offset + math.prod(shape), generator, device)[offset:].view(shape)
    return Operand.of(case, rows, columns, arrays)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(devices.Readback(tensor.reshape(-1).view(torch.uint8)).result()).view(tensor.dtype)


def _uniform(count: int, generator: torch.Generator) -> torch.Tensor:
    return torch.rand(count, generator=generator, dtype=torch.float32, device=devices.CPU)


def _random(array: Array, count: int, generator: torch.Generator, device: torch.device) -> torch.Tensor:
    x = _uniform(count, generator)
    x = (x + 1) / 2**14 if array.per == "block" else x + 1 if array.dtype.is_floating_point else x * 127
    return devices.move(x.to(array.dtype), device)
