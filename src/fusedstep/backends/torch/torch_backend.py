"""The back end itself. Its calls hold their tensors, so a plan binds them anew at each step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import torch

from fusedstep.backends.base import Binding, Fields, Operand
from fusedstep.backends.items import Item, TorchCall
from fusedstep.backends.torch import packs, vectors
from fusedstep.compiler.programs import Program, Round, ScalarProgram
from fusedstep.util import devices


class TorchBackend:
    name = "torch"
    by_address = False
    finds_rows = False

    def __init__(self, computes_on: torch.device | None = None) -> None:
        """By default it computes where the weights are."""
        self._device = computes_on

    def compile(self, program: Program | ScalarProgram, device: torch.device) -> None:
        """There is nothing to compile."""

    def bind(self, program: Program | ScalarProgram, fields: Fields, device: torch.device) -> Binding:
        if isinstance(program, Program):
            return _OperandList(partial(packs.run, program, fields=fields, device=self._device or device))
        return _OperandList(partial(vectors.run, program, fields=fields))


class _OperandList:
    def __init__(self, run: Callable[[Sequence[Operand]], None]) -> None:
        self._run = run
        self._operands: list[Operand] = []

    def add(self, operands: Sequence[Operand]) -> None:
        self._operands += operands

    def items(self, name: str) -> list[Item]:
        return [TorchCall(name, partial(self._run, tuple(self._operands)))]


def run_once(
    rounds: Sequence[Round], operand: Operand, inputs: Mapping[str, float] = {}, on: torch.device | None = None
) -> None:
    """Runs programs that take no gradient over one operand, outside any step. `inputs` are their fields.

    By default it computes on the CPU only if all the arrays are there.
    """
    given = {"go": 1, **inputs}
    fields = cache(lambda name: torch.tensor([given.get(name, 0)], dtype=torch.float64, device=devices.CPU))
    for each in rounds:
        assert each.program is not None
        if each.scalars:
            cells = operand._replace(arrays={name: operand.arrays[name].cpu() for name in each.scalars.cells})
            vectors.run(each.scalars, [cells], fields)
        if each.rows:
            vectors.run_rows(each.rows, each.program, operand, fields)
        used = [operand.arrays[name].device for name in each.program.arrays]
        device = on or next((device for device in used if device.type != "cpu"), devices.CPU)
        packs.run(each.program, [operand.fitted_to(each.program)], fields, device)
