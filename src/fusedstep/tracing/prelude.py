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


def evaluate(
    program: Program, inputs: Mapping[str, Column], rows: int, device: torch.device
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The `rows` x `program.scalars` table that the kernel reads, and the new per-tensor state, both on `device`."""
    on_host = devices.is_host(device)
    known: dict[Value, Any] = {}

    def there(x: Any) -> torch.Tensor:
        return x if isinstance(x, torch.Tensor) else devices.upload(np.array(x), device)

    with np.errstate(all="ignore"):  # the side of a `where` that is not taken may divide by zero
        for node in program.prelude:
            if node.op in ("input", "constant"):
                x = inputs[str(node.detail)] if node.op == "input" else node.detail
                known[node] = x if isinstance(x, torch.Tensor) and not on_host else np.asarray(x, np.float64)
                continue
            args = [known[arg] for arg in node.args]
            library: Any = torch if any(isinstance(x, torch.Tensor) for x in args) else np
            if library is torch:
                args = [_operand(x, device) for x in args]
            known[node] = (OPERATORS.get(node.op) or getattr(library, node.op))(*args)

    columns = [known[node] for node in program.scalars]
    host = np.zeros((rows, len(columns)))
    for k, column in enumerate(columns):
        if not isinstance(column, torch.Tensor):
            host[:, k] = column
    table = devices.upload(host, device)
    for k, column in enumerate(columns):
        if isinstance(column, torch.Tensor):
            table[:, k] = column
    return table, {name: there(known[node]) for name, node in program.carried.items()}


def number(value: Value) -> float:
    """A scalar expression of constants, worked out."""
    trace = Trace()
    trace.carry("result", value)
    return evaluate(trace.finish(), {}, 1, devices.CPU)[1]["result"].item()


def _operand(x: Any, device: torch.device) -> torch.Tensor:
    if isinstance(x, torch.Tensor):
        return x
    x = np.array(x)
    return devices.upload(x, device) if x.ndim else devices.constant(x.item(), device)
