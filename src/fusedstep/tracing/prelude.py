"""Runs a program's scalar operations for many tensors at once, in float64.

What depends only on the host's numbers is done by NumPy. What depends on a device's is done there, without a wait.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from fusedstep import devices
from fusedstep.tracing.program import Program, Trace
from fusedstep.tracing.value import Value

Column: TypeAlias = "float | np.ndarray | torch.Tensor"

OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "lt": operator.lt,
    "eq": operator.eq,
}
"""Operations that Python spells with a sign. Each of the others is the NumPy or torch function of its name."""

# NumPy's `**` rounds single numbers and arrays differently, and a count may come as either.
_FUNCTIONS = OPERATORS | {"pow": lambda x, y: x**y if isinstance(x, torch.Tensor) else np.power(x, y)}


def evaluate(
    program: Program, inputs: Mapping[str, Column], rows: int, place: devices.Place
) -> tuple[torch.Tensor, dict[str, devices.Numbers]]:
    """The `rows` x `program.scalars` table that the kernel reads, and the new per-tensor state, both at `place`.

    The side of a `where` that is not taken may divide by zero, so call this with NumPy's warnings off.
    """
    if not program.prelude:
        return torch.empty(rows, 0, dtype=torch.float64, device=place.device), {}
    known: dict[Value, Any] = {}
    for node in program.prelude:
        if not node.args:
            x: Any = inputs[str(node.detail)] if node.op == "input" else node.detail
            known[node] = x if isinstance(x, torch.Tensor) and not place.is_host else _on_host(x)
            continue
        args = [known[arg] for arg in node.args]
        library: Any = np
        if not place.is_host and any(isinstance(x, torch.Tensor) for x in args):
            library, args = torch, list(map(place.put, args))
        known[node] = (_FUNCTIONS.get(node.op) or getattr(library, node.op))(*args)

    columns = [known[node] for node in program.scalars]
    table, late = np.empty((rows, len(columns))), {}
    table[:] = [0 if isinstance(column, torch.Tensor) or column.ndim else column for column in columns]
    for k, column in enumerate(columns):
        if isinstance(column, torch.Tensor):
            late[k] = column
        elif column.ndim:
            table[:, k] = column
    uploaded = devices.upload(table, place.device)
    for k, column in late.items():
        uploaded[:, k] = column
    return uploaded, {name: place.put(known[node]) for name, node in program.carried.items()}


def _on_host(x: Any) -> Any:
    return np.float64(x) if isinstance(x, float | int) else np.asarray(x, np.float64)


def number(value: Value) -> float:
    """A scalar expression of constants, worked out."""
    trace = Trace()
    trace.carry("result", value)
    with np.errstate(all="ignore"):
        return float(evaluate(trace.finish(), {}, 1, devices.HOST)[1]["result"])
