"""How a moment is stored."""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from fusedstep.compiler.formats import floats
from fusedstep.compiler.formats.noise import top
from fusedstep.compiler.programs import Array, StoredMoment
from fusedstep.compiler.trace import Trace
from fusedstep.compiler.values import Value, block_max, cast, clamp, from_bits, maximum, minimum, to_bits, where

MODES = ("fp32", "bf16", "int8", "int4")

_TWO, _TWO_TINY, _INFINITY, _SIGN = 0x40000000, 0x01000000, 0x7F800000, 0x80000000  # as the bits of fp32


class Kind(enum.Enum):
    """What a moment holds, which tells a format how to store it."""

    SIGNED = enum.auto()  # on the gradient's scale
    MAGNITUDE = enum.auto()  # on the gradient's scale, never negative, and a divisor
    SQUARE = enum.auto()  # on the scale of the gradient's square, and a divisor


@dataclass(frozen=True)
class MomentFormat:
    key: str
    kind: Kind
    is_divided: bool = field(default=True, kw_only=True)  # the rule has a divisor among its elements' moments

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
        trace.mark_moment(self.key, StoredMoment(x, self.kind is Kind.SIGNED))
        tiny = torch.finfo(self.dtype).tiny
        x = where(abs(x) < tiny, 0, x) if self.kind is Kind.SIGNED else maximum(where(x > 0, 2 * tiny, 0), x)
        if self.dtype is torch.bfloat16:
            trace.store(self.key, Array(self.dtype), (to_bits(x) + top(noise, 16)) >> 16)
        else:
            floats.store(trace, self.key, self.dtype, x)


@dataclass(frozen=True)
class Coded(MomentFormat):
    """A code for each element, and one fp32 scale for each block."""

    per_block: bool = True  # a checkpoint may repeat each scale for every element

    def arrays(self) -> dict[str, Array]:
        scales = Array(torch.float32, "block" if self.per_block else "element")
        return {f"{self.key}_codes": Array(torch.int8), f"{self.key}_scales": scales}


@dataclass(frozen=True)
class Int8(Coded):
    """A small float that reaches down from the block's largest value, and is rounded stochastically.

    Its precision is the same at all sizes, so no divisor can wander far below its true value. A divisor that is too
    small for the code is raised to the lowest one. That lies 2¹⁶ below the largest, on the gradient's scale, where a
    signed moment's spacing is finer still, so such an element moves slowly and is never thrown.

    A code is a slice of an fp32 number's bits, and a block's grid seldom moves, so most stores lose nothing anew.
    Scales are stored with their sign bit set, which tells them from those of `SquaredInt8`.
    """

    bits: ClassVar[int] = 8
    mantissas: ClassVar[dict[Kind, int]] = {Kind.SIGNED: 3, Kind.MAGNITUDE: 4, Kind.SQUARE: 3}
    undivided_mantissa: ClassVar[int] = 4
    scale_mantissa: ClassVar[int] = 0

    @property
    def mantissa(self) -> int:
        """A moment that nothing divides needs less reach, as its small elements make small steps."""
        return self.mantissas[self.kind] if self.is_divided else self.undivided_mantissa

    @property
    def _shift(self) -> int:
        return 23 - self.mantissa

    def load(self, trace: Trace) -> Value:
        codes, scale = (trace.load(*item) for item in self.arrays().items())
        if self.kind is not Kind.SIGNED:  # the scale is the lowest value
            return from_bits(((codes & (2**self.bits - 1)) << self._shift) + to_bits(abs(scale)))
        # The magnitude is that of 2 + |x| / scale, so that zero is exact and the spacing near it is even.
        size = from_bits(((codes & (2 ** (self.bits - 1) - 1)) << self._shift) | _TWO) * abs(scale) - 2 * abs(scale)
        return from_bits(to_bits(size) | (codes & _SIGN))

    def store(self, trace: Trace, x: Value, noise: Value) -> None:
        shift, noise = self._shift, top(noise, self._shift)
        if self.kind is Kind.SIGNED:
            last = 2 ** (self.bits - 1) - 1
            reach = struct.unpack("f", struct.pack("i", (last << shift) + _TWO))[0] - 2
            # The floor keeps every decoded moment a normal number.
            least = maximum(block_max(abs(x)) * ((1 + 2.0**-20) / reach), 2.0**-120)
            scale = from_bits(_rounded_up(to_bits(least), 23 - self.scale_mantissa))
            size = (to_bits(abs(x) * (1 / scale) + 2) + noise) << (32 - self.bits - shift)
            code = (size | (to_bits(x) & _SIGN)) >> (32 - self.bits)
        else:
            largest = block_max(x)
            highest = minimum(_rounded_up(to_bits(largest), shift), _INFINITY - (1 << shift))
            lowest = where(largest > 0, maximum(highest - ((2**self.bits - 1) << shift), _TWO_TINY), 0)
            code = (clamp(to_bits(x), lowest, highest) - lowest + noise) >> shift
            scale = from_bits(lowest)
        codes, scales = self.arrays().items()
        trace.store(*codes, code)
        trace.store(*scales, -scale)


@dataclass(frozen=True)
class Int4(Int8):
    """The same with 4 bits. A divisor has no code for zero, and a short reach (after Li et al., arXiv 2309.01507)."""

    bits = 4
    mantissas: ClassVar[dict[Kind, int]] = {Kind.SIGNED: 2, Kind.MAGNITUDE: 3, Kind.SQUARE: 2}
    undivided_mantissa = 3  # even spacing
    scale_mantissa = 7

    def arrays(self) -> dict[str, Array]:
        _, scales = super().arrays().items()
        return dict([(f"{self.key}_nibbles", Array(torch.int8, "block", nibbles=True)), scales])


def _rounded_up(bits: Value, shift: int) -> Value:
    return (bits + ((1 << shift) - 1)) & -(1 << shift)


@dataclass(frozen=True)
class SquaredInt8(Coded):
    """The code of format version 1, which is only read. c stands for c² times the scale, or a square's root."""

    def load(self, trace: Trace) -> Value:
        codes, scale = (trace.load(*item) for item in self.arrays().items())
        if self.kind is Kind.SIGNED:
            code = cast(codes, "f32")
            return code * abs(code) * scale
        code = cast(codes + 128, "f32")
        x = code * code * scale
        return x * x if self.kind is Kind.SQUARE else x


def spellings(key: str) -> list[set[str]]:
    """Each set of keys under which some format keeps this moment."""
    return [{key}, *(set(format(key, Kind.SIGNED).arrays()) for format in (Int8, Int4))]
