"""Checks a kernel against the torch back end, on made-up tensors, before it is trusted with real ones."""

from __future__ import annotations

import torch

from fusedstep import devices
from fusedstep.backends.base import Backend, Gradients, Operand
from fusedstep.backends.portable import TorchBackend
from fusedstep.tracing.program import GRADIENT, Array, Program
from fusedstep.tracing.value import BLOCK

# Rows, columns and offset: aligned and of two chunks, ragged, and unaligned.
_CASES = ((3, 6144, 0), (2, 75, 0), (2, 128, 1))


def check(backend: Backend, program: Program, device: torch.device) -> None:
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


def _run(backend: Backend, program: Program, device: torch.device) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    operands, gradients = [], []
    for rows, columns, offset in _CASES:
        if not program.has_blocks:
            rows, columns = 1, rows * columns
        arrays = {}
        for name, array in program.arrays.items():
            width = -(-columns // BLOCK) if array.per_block else columns
            arrays[name] = _random(array, offset + rows * width, generator, device)[offset:].view(rows, width)
        gradients.append(arrays.pop(GRADIENT))
        operands.append(Operand(arrays, rows, columns))
    scalars = 0.25 + 0.5 * _uniform(len(operands) * len(program.scalars), generator).double()
    scalars = devices.move(scalars.view(len(operands), len(program.scalars)), device)
    results = [backend.prepare(program, operands, device)(Gradients.of(gradients), scalars)]
    results += [array for operand in operands for array in operand.arrays.values()]
    return [_on_host(result) for result in results if result.numel()]


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(devices.Readback(tensor.reshape(-1).view(torch.uint8)).result()).view(tensor.dtype)


def _uniform(count: int, generator: torch.Generator) -> torch.Tensor:
    return torch.rand(count, generator=generator, dtype=torch.float32, device=devices.CPU)


def _random(array: Array, count: int, generator: torch.Generator, device: torch.device) -> torch.Tensor:
    x = _uniform(count, generator)
    x = (x + 1) / 2**14 if array.per_block else x + 1 if array.dtype.is_floating_point else x * 127
    return devices.move(x.to(array.dtype), device)
