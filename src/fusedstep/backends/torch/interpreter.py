"""Single operations, on tensors or on NumPy's arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fusedstep.compiler.values import Value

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
    result: torch.Tensor = (_OPERATORS.get(node.op) or getattr(torch, node.op))(x, *rest)
    return result


def compute_on_host(node: Value, x: Any, *rest: Any) -> Any:
    if node.op == "cast":
        return np.asarray(x).astype(NUMPY_TYPES[node.type])
    return (_OPERATORS.get(node.op) or getattr(np, node.op))(x, *rest)
