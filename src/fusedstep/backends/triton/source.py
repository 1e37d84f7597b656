"""Prints single operations as Triton expressions."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from fusedstep.compiler.values import Value

THREADS = 128
TYPES = {"f64": "tl.float64", "f32": "tl.float32", "i64": "tl.int64", "i32": "tl.int32", "bool": "tl.int1"}

_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"rem": "%", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "=="}
FORMS = {
    "where": "tl.where({0}, {1}, {2})",
    "neg": "-{0}",
    "cast": "{0}.to({type})",
    "bitcast": "{0}.to({type}, bitcast=True)",
    "from_half": "{0}.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)",
    "to_half": "{0}.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)",
    "block_max": "tl.max({0}, axis=1, keep_dims=True)",
    **{op: f"tl.{op}({{0}})" for op in ("abs", "sqrt", "exp", "log", "cos", "floor")},
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _SIGNS.items()},
}
EXACT_F32 = {"sqrt": "tl.sqrt_rn({0})", "div": "tl.div_rn({0}, {1})"}  # the plain ones are approximate
# On ROCm, Triton 3.6's root of a subnormal is NaN, so small numbers are scaled first.
_SMALL = f"{{0}} < {2.0**-96}"
SCALED_ROOT = f"tl.sqrt_rn({{0}} * tl.where({_SMALL}, {2.0**64}, 1.0)) * tl.where({_SMALL}, {2.0**-32}, 1.0)"


def expression(node: Value, operands: Iterable[str], nvidia: bool = False) -> str:
    form = FORMS[node.op]
    if node.type == "f32":
        form = SCALED_ROOT if node.op == "sqrt" and not nvidia else EXACT_F32.get(node.op, form)
    return form.format(*operands, type=TYPES[node.type], detail=node.detail)


def constant(node: Value, shape: str) -> str:
    text = repr(node.detail) if math.isfinite(node.detail) else f"float('{node.detail}')"
    return f"tl.full({shape}, {text}, {TYPES[node.type]})"


def stored_type(dtype: torch.dtype) -> str:
    return {torch.float64: "tl.float64", torch.float32: "tl.float32"}.get(dtype, f"tl.int{8 * dtype.itemsize}")


def pointer(address: str, type: str = "tl.float64") -> str:
    return f"{address}.to(tl.pointer_type({type}))"


def indent(lines: list[str]) -> list[str]:
    return ["    " + line for line in lines]


def function(signature: Iterable[str], lines: list[str]) -> str:
    return "\n".join([f"def kernel({', '.join(signature)}):", *indent(lines), ""])
