"""Runs scalar programs and row programs as operations on vectors, in float64.

On the host these are NumPy's, which are quicker to call than torch's and round alike for any number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fusedstep.backends.base import Fields, Operand
from fusedstep.backends.torch import interpreter
from fusedstep.backends.torch.interpreter import Tape
from fusedstep.compat import internals
from fusedstep.compiler.formats.weights import WEIGHT
from fusedstep.compiler.programs import GRADIENT, Program, RowProgram, ScalarProgram
from fusedstep.compiler.values import Level, Value
from fusedstep.util import devices


def run(program: ScalarProgram, operands: Sequence[Operand], fields: Fields) -> None:
    device = fields(program.fields[0]).device
    near = _near(device)
    indices = devices.upload(np.array([operand.param_index for operand in operands], np.int64), device)
    cells = {name: [operand.arrays[name].view(()) for operand in operands] for name in program.cells}
    old = {name: torch.stack(tensors).double() for name, tensors in cells.items()}

    def read(node: Value) -> Any:
        if node in program.reads:
            return near(fields(program.reads[node]))[0 if node.level is Level.STEP else near(indices)]
        return near(old[node.detail])

    known = _evaluate(_scalar_tape(program), read, device)
    for name, value in program.singles.items():
        fields(name)[0].copy_(known[value])
    for name, value in program.columns.items():
        fields(name).index_copy_(0, indices, known[value].expand(len(indices)))
    for name, value in program.new_cells.items():
        new = known[value].expand(len(indices))
        if program.gate is not None:
            new = new.where(fields(program.gate).index_select(0, indices) != 0, old[name])
        internals.copy_all(cells[name], new.to(program.cells[name]).unbind())


def run_rows(program: RowProgram, then: Program, operand: Operand, fields: Fields) -> None:
    """Rewrites the operand's own rows, and gives it the arrays that the pass `then` loads."""
    home, index = fields(then.gate).device, operand.row_index
    near = _near(home)
    gate = near(fields(then.gate))[operand.param_index]
    device = operand.arrays[WEIGHT].device
    state = {name: operand.arrays[name] for name in program.loads.values()}
    old = state if index is None else {name: array.index_select(0, index) for name, array in state.items()}

    def read(node: Value) -> Any:
        if node in program.scalars:
            scalar = near(fields(program.scalars[node]))[operand.param_index]
            return scalar != 0 if node.type == "bool" else scalar
        rows = old[node.detail] if node.op == "load" else _touched(operand.arrays[GRADIENT])
        return near(devices.move(rows, home).double())

    known = _evaluate(_row_tape(program), read, home)
    for name, value in program.results.items():
        rows = devices.move(known[value].to(then.arrays[name].dtype), device).expand(operand.rows).contiguous()
        operand.arrays[name] = rows
        operand.addresses[name] = rows.data_ptr()
    for name, value in program.stores.items():
        new = devices.move(known[value].to(old[name].dtype), device)
        if not (devices.is_host(home) and gate):
            new = new.where(devices.move(devices.tensor(gate != 0), device), old[name])
        if index is None:
            state[name].copy_(new)
        else:
            state[name].index_copy_(0, index, new)


def number(value: Value) -> float:
    """An expression of constants, worked out."""
    return float(_evaluate(Tape([value], lambda node: False), lambda node: None, devices.CPU)[value])


@functools.cache
def _scalar_tape(program: ScalarProgram) -> Tape:
    written = [*program.singles.values(), *program.columns.values(), *program.new_cells.values()]
    return Tape(written, program.reads.__contains__)


@functools.cache
def _row_tape(program: RowProgram) -> Tape:
    return Tape([*program.results.values(), *program.stores.values()], program.scalars.__contains__)


def _evaluate(tape: Tape, read: Callable[[Value], Any], device: torch.device) -> dict[Value, torch.Tensor]:
    """`read` gives the inputs that are no constants."""
    is_host = devices.is_host(device)

    def read_any(node: Value) -> Any:
        return _constant(node, None if is_host else device) if node.op == "constant" else read(node)

    with np.errstate(all="ignore"):  # the side of a `where` that is not taken may divide by zero
        known = tape.run(read_any, interpreter.compute_on_host if is_host else interpreter.compute)
    return {node: devices.tensor(x) for node, x in known.items()}


def _near(device: torch.device) -> Callable[[torch.Tensor], Any]:
    """What turns a tensor on `device` into the kind of vector that is computed with there."""
    return torch.Tensor.numpy if devices.is_host(device) else torch.Tensor.detach


def _touched(gradient: torch.Tensor) -> torch.Tensor:
    """Whether each row has an element that is not zero. This makes no temporary of the gradient's size."""
    within = tuple(range(1, gradient.dim()))
    if not gradient.numel():
        return gradient.new_ones(len(gradient))
    return (gradient.amax(within) != 0) | (gradient.amin(within) != 0) if within else gradient != 0


@functools.cache
def _constant(node: Value, device: torch.device | None) -> Any:
    type = "f64" if node.type == "f32" else node.type  # a row's number has the type that a pass will see it in
    if device is None:
        return interpreter.NUMPY_TYPES[type](node.detail)
    with torch.inference_mode(False):
        return torch.full((), node.detail, dtype=interpreter.DTYPES[type], device=device)
