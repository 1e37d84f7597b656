"""How a sum of gradients is stored. A step reads it as it reads a gradient, and tells the 8-bit code by its dtype."""

from __future__ import annotations

import math

import torch

from fusedstep.compiler.formats import floats
from fusedstep.compiler.formats.moments import Int8, Kind
from fusedstep.compiler.formats.noise import top
from fusedstep.compiler.programs import Array
from fusedstep.compiler.trace import Trace
from fusedstep.compiler.values import Value, where

MODES = ("fp32", "bf16", "int8")
NARROW = (torch.bfloat16, torch.int8)  # the dtypes of the sums that are rounded stochastically


def scales_of(name: str) -> str:
    """The name of the array that has the scales of these codes."""
    return f"{name}_scales"


class _Code(Int8):
    """That of a signed moment."""

    def arrays(self) -> dict[str, Array]:
        return {self.key: Array(torch.int8), scales_of(self.key): Array(torch.float32, "block")}


def load(trace: Trace, name: str, dtype: torch.dtype) -> Value:
    return _Code(name, Kind.SIGNED).load(trace) if dtype is torch.int8 else floats.load(trace, name, dtype)


def store(trace: Trace, name: str, dtype: torch.dtype, x: Value, noise: Value) -> None:
    """What is not finite stays so: it gives its block of codes an infinite scale, and all of them then load as NaN."""
    if dtype is torch.int8:
        x = where(x == 0, 0, x)  # a row of an embedding counts as touched if it has any code but 0
        _Code(name, Kind.SIGNED).store(trace, where(x == x, x, math.inf), noise)
    elif dtype is torch.bfloat16:
        trace.store(name, Array(dtype), (floats.safe_bits(x) + top(noise, 16)) >> 16)
    else:
        floats.store(trace, name, dtype, x)
