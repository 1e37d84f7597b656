"""The cheap way to run a plain update: torch's `foreach` operations, on the tensors where they lie.

compiler/plain_form.py says which passes are plain. Their scalars must be Python's numbers here, so on a GPU this waits
for the verdict. In return nothing is packed, a skip costs nothing, and products merge into sums.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import torch

from fusedstep.backends import base
from fusedstep.backends.base import Fields, Operand
from fusedstep.backends.torch.interpreter import Tape
from fusedstep.compat import internals
from fusedstep.compiler import plain_form
from fusedstep.compiler.programs import GRADIENT, Program
from fusedstep.compiler.values import Value
from fusedstep.util import devices

Tensors: TypeAlias = list[torch.Tensor]
Scalars: TypeAlias = tuple[float, ...]
"""One tensor's, in the order of `Program.scalars`."""

_TINY = torch.finfo(torch.float32).tiny
_FEW_KINDS, _ELEMENTS_A_KIND = 8, 2**18  # with more sets of scalars than this, packing takes fewer operations


def sort(
    program: Program, operands: Sequence[Operand], fields: Fields, device: torch.device
) -> dict[Scalars, list[Operand]] | None:
    """The operands that are to be updated, by their scalars. None if this is no case for `run`."""
    if plain_form.stores(program, device.type == "cpu") is None or not all(_is_plain(program, o) for o in operands):
        return None
    columns = devices.Readback(torch.stack(list(map(fields, [program.gate, *program.scalars.values()])))).result()
    with np.errstate(over="ignore"):
        scalars = columns[1:].astype(np.float32).T
    kinds = defaultdict(list)
    for operand in operands:
        if columns[0, operand.param_index]:
            kinds[tuple(scalars[operand.param_index].tolist())].append(operand)
    elements = sum(operand.rows * operand.columns for operand in operands)
    return kinds if len(kinds) <= max(_FEW_KINDS, elements // _ELEMENTS_A_KIND) else None


def _is_plain(program: Program, operand: Operand) -> bool:
    return operand.row_index is None and base.is_addressable(program, operand, operand.arrays[GRADIENT], False)


def run(program: Program, scalars: Scalars, arrays: Mapping[str, Tensors], device: torch.device) -> None:
    """Arrays that lie elsewhere, as offloaded ones do, are brought to `device` and back."""
    far = [name for name, tensors in arrays.items() if any(tensor.device != device for tensor in tensors)]
    near = {**arrays, **{name: [tensor.to(device, copy=True) for tensor in arrays[name]] for name in far}}
    _run(program, scalars, near, device.type == "cpu")
    for name in program.stores.keys() & far:
        internals.copy_all(arrays[name], near[name])


@cache
def _tape(program: Program, is_cpu: bool) -> Tape:
    stores = plain_form.stores(program, is_cpu) or {}
    return Tape(stores.values(), lambda node: node in program.loads or node in program.scalars)


def _run(program: Program, scalars: Scalars, arrays: Mapping[str, Tensors], is_cpu: bool) -> None:
    stores = plain_form.stores(program, is_cpu) or {}
    read_only = [arrays[name] for name in arrays if name not in stores]
    numbers = dict(zip(program.scalars, scalars, strict=True))
    loads = {node: arrays[name] for node, name in program.loads.items()}
    # An array that the tape has yet to load must not be overwritten either, so all are known from the start.
    known: dict[Value, Any] = {node: loads[node] for node in _tape(program, is_cpu).nodes if node in loads}

    def read(node: Value) -> Any:
        if node in loads:
            return loads[node]
        return numbers[node] if node in numbers else float(np.float32(node.detail))

    def operate(node: Value, *args: Any) -> Any:
        is_spare = not any(args[0] is other for other in (*read_only, *known.values()))
        return _compute(node, list(args), is_spare, is_cpu)

    _tape(program, is_cpu).run(read, operate, known)
    new = {name: known[x] for name, x in stores.items() if known[x] is not arrays[name]}
    for name, tensors in new.items():
        if any(tensors is arrays[other] for other in new):
            new[name] = [tensor.clone() for tensor in tensors]
    for name, tensors in new.items():
        internals.copy_all(arrays[name], tensors)
    if is_cpu:  # no other device is slow on subnormals
        for name, moment in program.moments.items():
            for tensor in arrays[name]:
                _leave_subnormals(tensor, moment.is_signed)


def _compute(node: Value, args: list[Any], in_place: bool, is_cpu: bool) -> Any:
    op, keywords = node.op, {}
    if op == "mul" and args[1] == 1.0:
        return args[0]
    if op in ("addcmul", "addcdiv"):
        keywords = {"value": node.detail * args.pop()}
    elif op == "add_scaled" and is_cpu:  # `add` would round its product and sum as one, and the other formats do not
        op, keywords = "addcdiv", {"value": node.detail * args.pop()}
        args.append([torch.ones((), dtype=torch.float32, device=devices.CPU)] * len(args[0]))
    elif op == "add_scaled":
        op, keywords = "add", {"alpha": node.detail * args.pop()}
    result = internals.for_each(op + "_" * in_place)(*args, **keywords)
    return args[0] if in_place else list(result)


def _leave_subnormals(moment: torch.Tensor, is_signed: bool) -> None:
    """What `Float.store` does, in fewer operations."""
    if is_signed:
        torch.hardshrink(moment, _TINY * (1 - 2.0**-23), out=moment)
    else:
        torch.where(moment > 0, moment.clamp(min=2 * _TINY), moment, out=moment)
