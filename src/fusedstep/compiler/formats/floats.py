"""Loads and stores of torch's four floating-point types."""

from __future__ import annotations

import torch

from fusedstep.compiler.programs import Array
from fusedstep.compiler.trace import Trace
from fusedstep.compiler.values import Value, cast, from_bits, from_half, to_bits, to_half, where

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def arithmetic(dtype: torch.dtype) -> torch.dtype:
    """The type in which a number stored as `dtype` is worked on."""
    return torch.promote_types(dtype, torch.float32)


def load(trace: Trace, name: str, dtype: torch.dtype) -> Value:
    raw = trace.load(name, Array(dtype))
    return from_bits(raw << 16) if dtype is torch.bfloat16 else from_half(raw) if dtype is torch.float16 else raw


def store(trace: Trace, name: str, dtype: torch.dtype, x: Value) -> None:
    """Rounds to nearest, ties to even."""
    if dtype is torch.bfloat16:
        bits = safe_bits(x)
        raw = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    else:
        raw = to_half(x) if dtype is torch.float16 else cast(x, Array(dtype).type)
    trace.store(name, Array(dtype), raw)


def safe_bits(x: Value) -> Value:
    """The bits of `x`. A GPU's NaN is all ones, and adding to that would carry into the sign and leave a zero."""
    return where(x == x, to_bits(x), 0x7FC00000)
