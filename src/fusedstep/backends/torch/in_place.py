"""The cheap way to run a plain update: torch's `foreach` operations, on the tensors where they lie.

A program is plain if it is arithmetic on fp32 arrays alone. Its scalars must be Python's numbers, so on a GPU this
waits for the verdict. In return nothing is packed, a skip costs nothing, and products merge into sums.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from fusedstep.backends import base
from fusedstep.backends.base import Fields, Operand
from fusedstep.compat import internals
from fusedstep.compiler.formats import noise
from fusedstep.compiler.formats.moments import Float, Kind
from fusedstep.compiler.programs import GRADIENT, Array, Program
from fusedstep.compiler.trace import Trace
from fusedstep.compiler.values import Level, Value, ordered
from fusedstep.util import devices

Tensors: TypeAlias = list[torch.Tensor]
Scalars: TypeAlias = tuple[float, ...]
"""One tensor's, in the order of `Program.scalars`."""

_OPERATIONS = ("add", "sub", "mul", "div", "sqrt", "neg", "abs")
_TINY = torch.finfo(torch.float32).tiny
_FEW_KINDS, _ELEMENTS_A_KIND = 8, 2**18  # with more sets of scalars than this, packing takes fewer operations


class _Step(NamedTuple):
    """`result = op(*args)`. With a `scale`, `result = args[0] + sign * scale * op(*args[1:])`."""

    result: Value
    op: str
    args: tuple[Value, ...]
    scale: Value | None = None
    sign: int = 1


def sort(
    program: Program, operands: Sequence[Operand], fields: Fields, device: torch.device
) -> dict[Scalars, list[Operand]] | None:
    """The operands that are to be updated, by their scalars. None if this is no case for `run`."""
    if _steps(program, device.type == "cpu") is None or not all(_is_plain(program, o) for o in operands):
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


def _run(program: Program, scalars: Scalars, arrays: Mapping[str, Tensors], is_cpu: bool) -> None:
    steps, roots = _steps(program, is_cpu) or [], _roots(program)
    last_use = {arg: step for step in steps for arg in step.args}
    known: dict[Value, Any] = {node: arrays[name] for node, name in program.loads.items()}
    known |= {node: float(np.float32(node.detail)) for node in program.body if node.op == "constant"}
    known |= dict(zip(program.scalars, scalars, strict=True))
    kept = [arrays[name] for name in arrays if name not in roots]
    for step in steps:
        args = [known[arg] for arg in step.args]
        for arg in step.args:
            if last_use[arg] is step and arg.level is Level.ELEMENT and not any(arg is x for x, _ in roots.values()):
                known.pop(arg, None)
        is_spare = not any(args[0] is other for other in (*kept, *known.values()))
        scale = None if step.scale is None else step.sign * known[step.scale]
        known[step.result] = _compute(step.op, args, scale, is_spare, is_cpu)

    new = {name: known[x] for name, (x, _) in roots.items() if known[x] is not arrays[name]}
    for name, tensors in new.items():
        if any(tensors is arrays[other] for other in new):
            new[name] = [tensor.clone() for tensor in tensors]
    for name, tensors in new.items():
        internals.copy_all(arrays[name], tensors)
    for name, (_, kind) in roots.items():
        for moment in arrays[name] if is_cpu and kind is not None else ():  # no other device is slow on subnormals
            _leave_subnormals(moment, kind is Kind.SIGNED)


def _compute(op: str, args: list[Any], scale: float | None, in_place: bool, is_cpu: bool) -> Any:
    keywords = {} if scale is None else {"value": scale}
    if op == "mul" and args[1] == 1.0:
        return args[0]
    if op == "add" and scale is not None:
        if is_cpu:  # `add` would round its product and sum as one, and the other formats do not
            op, args = "addcdiv", [*args, [torch.ones((), dtype=torch.float32, device=devices.CPU)] * len(args[0])]
        else:
            keywords = {"alpha": scale}
    result = internals.for_each(op + "_" * in_place)(*args, **keywords)
    return args[0] if in_place else list(result)


def _leave_subnormals(moment: torch.Tensor, is_signed: bool) -> None:
    """What `Float.store` does, in fewer operations."""
    if is_signed:
        torch.hardshrink(moment, _TINY * (1 - 2.0**-23), out=moment)
    else:
        torch.where(moment > 0, moment.clamp(min=2 * _TINY), moment, out=moment)


@cache
def _roots(program: Program) -> dict[str, tuple[Value, Kind | None]]:
    """What is stored in each array. For a moment: before `Float.store` has treated it, and its kind."""
    roots: dict[str, tuple[Value, Kind | None]] = {}
    for name, value in program.stores.items():
        roots[name] = value, None
        for kind in (Kind.SIGNED, Kind.SQUARE) if value.op == "where" and value.type == "f32" else ():
            trace = Trace(program.gate)
            Float(name, kind, torch.float32).store(trace, value.args[2], noise.nearest())
            if (stored := trace.finish()[-1].program) is not None and stored.stores[name] is value:
                roots[name] = value.args[2], kind
    return roots


@cache
def _steps(program: Program, is_cpu: bool) -> list[_Step] | None:
    """None unless the program is plain. On a CPU they round exactly as the program's own operations do."""
    if program.totals or GRADIENT not in program.arrays or set(program.arrays.values()) != {Array(torch.float32)}:
        return None
    roots = [x for x, _ in _roots(program).values()]
    nodes = ordered(roots, lambda node: node in program.scalars or node in program.loads)
    work = [x for x in nodes if x not in program.scalars and x not in program.loads and x.op != "constant"]
    if any(x.type != "f32" for x in nodes) or any(x.level is not Level.ELEMENT for x in (*roots, *work)):
        return None
    uses = Counter([*roots, *(arg for node in work for arg in node.args)])
    steps: dict[Value, _Step] = {}
    for node in work:
        args = node.args[::-1] if node.op in ("add", "mul") and node.args[0].level is Level.UNIFORM else node.args
        if node.op not in _OPERATIONS or args[0].level is Level.UNIFORM:
            return None
        steps[node] = _Step(node, node.op, args)
        if node.op in ("add", "sub") and args[1].level is Level.ELEMENT:
            steps[node] = _merged(steps[node], steps, uses, is_cpu)
    return list(steps.values())


def _merged(total: _Step, steps: dict[Value, _Step], uses: Counter[Value], is_cpu: bool) -> _Step:
    """A sum that has taken over the steps of its second term, which then leave `steps`."""

    def own(node: Value, *ops: str) -> _Step | None:
        step = steps.get(node)
        return step if step and uses[node] == 1 and step.scale is None and step.op in ops else None

    def scaled(node: Value) -> _Step | None:
        return step if (step := own(node, "mul")) and step.args[1].level is Level.UNIFORM else None

    (first, term), sign = total.args, 1 if total.op == "add" else -1
    if product := scaled(term):
        del steps[term]
        return _Step(total.result, "add", (first, product.args[0]), product.args[1], sign)
    outer = own(term, "div", *["mul"] * (not is_cpu))
    if outer and outer.args[1].level is Level.ELEMENT and (product := scaled(outer.args[0])):
        del steps[term], steps[product.result]
        return _Step(total.result, f"addc{outer.op}", (first, product.args[0], outer.args[1]), product.args[1], sign)
    return total
