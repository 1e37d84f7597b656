"""The one interpreter of traced values: it walks them in order, and does each operation with torch or NumPy.

Passes, their plain form, scalar programs, row programs and the lines of matrices differ only in where their inputs
come from and in what kind of array they compute with.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from fusedstep.compiler.values import Value, ordered

DTYPES = {"f64": torch.float64, "f32": torch.float32, "i64": torch.int64, "i32": torch.int32, "bool": torch.bool}
NUMPY_TYPES = {"f64": np.float64, "i64": np.int64, "bool": np.bool_}

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rem": operator.mod,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
}
"""Operations that Python spells with a sign. Each of the others is the torch or NumPy function of its name."""


class Tape:
    """The steps that compute `roots`. Nodes for which `is_input` holds are read, as are those without arguments."""

    def __init__(self, roots: Iterable[Value], is_input: Callable[[Value], bool]) -> None:
        kept = dict.fromkeys(roots)
        self.nodes = ordered(kept, is_input)
        arguments = {node: () if is_input(node) else node.args for node in self.nodes}
        last_use = {arg: node for node, args in arguments.items() for arg in args if arg not in kept}
        self._steps = [
            (node, args, {arg for arg in args if last_use.get(arg) is node}) for node, args in arguments.items()
        ]

    def run(
        self, read: Callable[[Value], Any], operate: Callable[..., Any], known: dict[Value, Any] | None = None
    ) -> dict[Value, Any]:
        """Returns `known`, with the roots in it. Any other value leaves it just before its last use."""
        known = {} if known is None else known
        for node, args, last_used in self._steps:
            operands = [*map(known.__getitem__, args)]
            for arg in last_used:
                del known[arg]
            known[node] = operate(node, *operands) if args else read(node)
        return known


def compute(node: Value, x: torch.Tensor, *rest: torch.Tensor) -> torch.Tensor:
    match node.op:
        case "cast":
            return x.to(DTYPES[node.type])
        case "bitcast":
            return x.view(DTYPES[node.type])
        case "from_half":
            return x.to(torch.int16).view(torch.float16).float()
        case "to_half":
            return x.half().view(torch.int16).int()
        case "block_max":
            return x.amax(1, keepdim=True)
        case "across":
            return x.sum() if node.detail == "sum" else x.max()
    result: torch.Tensor = (_OPERATORS.get(node.op) or getattr(torch, node.op))(x, *rest)
    return result


def compute_on_host(node: Value, x: Any, *rest: Any) -> Any:
    if node.op == "cast":
        return np.asarray(x).astype(NUMPY_TYPES[node.type])
    if node.op == "across":
        return getattr(x, node.detail)()
    if node.op == "where" and not x.ndim:
        return rest[0 if x else 1]
    return (_OPERATORS.get(node.op) or getattr(np, node.op))(x, *rest)
