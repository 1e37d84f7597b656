"""How a moment is stored."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import torch

from fusedstep.compiler.formats import floats
from fusedstep.compiler.programs import Array
from fusedstep.compiler.trace import Trace
from fusedstep.compiler.values import Value, block_max, cast, like, maximum, minimum, sqrt, to_bits, where

MODES = ("fp32", "bf16", "int8")


class Kind(enum.Enum):
    """What a moment holds, which tells a format how to store it."""

    SIGNED = enum.auto()  # on the gradient's scale
    MAGNITUDE = enum.auto()  # on the gradient's scale, never negative, and a divisor
    SQUARE = enum.auto()  # on the scale of the gradient's square, and a divisor


@dataclass(frozen=True)
class MomentFormat:
    key: str
    kind: Kind

    def arrays(self) -> dict[str, Array]:
        """What is kept in the optimizer's state, by key."""
        raise NotImplementedError

    def load(self, trace: Trace) -> Value:
        raise NotImplementedError

    def store(self, trace: Trace, x: Value, noise: Value) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Float(MomentFormat):
    """A floating-point number. bf16 is rounded stochastically, or a slow decay would never show."""

    dtype: torch.dtype

    def arrays(self) -> dict[str, Array]:
        return {self.key: Array(self.dtype)}

    def load(self, trace: Trace) -> Value:
        return floats.load(trace, self.key, self.dtype)

    def store(self, trace: Trace, x: Value, noise: Value) -> None:
        # A decaying moment would end on a subnormal number for good, and those are slow on many CPUs. A signed
        # moment drops to zero instead. A divisor must not, so it stays just above them.
        tiny = torch.finfo(self.dtype).tiny
        x = where(abs(x) < tiny, 0, x) if self.kind is Kind.SIGNED else where(x > 0, maximum(x, 2 * tiny), x)
        if self.dtype is torch.bfloat16:
            trace.store(self.key, Array(self.dtype), (to_bits(x) + noise) >> 16)
        else:
            floats.store(trace, self.key, self.dtype, x)


@dataclass(frozen=True)
class Int8(MomentFormat):
    """8-bit codes with one fp32 scale a block (after arXiv 2110.02861 and 2602.23349).

    A code c stands for c² times the scale, which spends most codes on the small values that most of a block has.
    A second moment is stored as its root. The choice between two codes is unbiased in the moment itself.

    A divisor's lowest code is 2 of 255, the same share of the block's largest value as a signed moment's 1 of 127.
    So beside an outlier, where both are too small to show, their ratio stays near that of the outlier's own.
    """

    per_block: bool = True  # a checkpoint may repeat each scale for every element

    def arrays(self) -> dict[str, Array]:
        scales = Array(torch.float32, "block" if self.per_block else "element")
        return {f"{self.key}_codes": Array(torch.int8), f"{self.key}_scales": scales}

    def load(self, trace: Trace) -> Value:
        codes, scale = (trace.load(*item) for item in self.arrays().items())
        if self.kind is Kind.SIGNED:
            code = cast(codes, "f32")
            return code * abs(code) * scale
        code = cast(codes + 128, "f32")
        x = code * code * scale
        return x * x if self.kind is Kind.SQUARE else x

    def store(self, trace: Trace, x: Value, noise: Value) -> None:
        top = 127 if self.kind is Kind.SIGNED else 255
        size = sqrt(x) if self.kind is Kind.SQUARE else abs(x)
        largest = block_max(size)
        # The floor keeps every decoded moment a normal number.
        scale = maximum(largest / top**2, 2.0**-64 if self.kind is Kind.SQUARE else 2.0**-125)
        target = size * (1 / scale)
        code = minimum(cast(sqrt(target), "i32"), top - 1)
        low = cast(code, "f32")
        below, above = low * low, (low + 1) * (low + 1)
        if self.kind is Kind.SQUARE:
            target, below, above = target * target, below * below, above * above
        chance = (cast(noise, "f32") + 0.5) / 65536
        code = where(target - below > chance * (above - below), code + 1, code)
        code = where(x < 0, 0 - code, code) if self.kind is Kind.SIGNED else maximum(code, 2) - 128
        codes, scales = self.arrays().items()
        trace.store(*codes, code)
        trace.store(*scales, where(largest > 0, scale, like(scale, 0)))
