"""How a weight and its master are stored.

No format trusts what it keeps beside a 16-bit weight. Whatever the user has written to the weight since, the master
that a load gives rounds to it.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fusedstep.compiler.formats import floats
from fusedstep.compiler.formats.noise import top
from fusedstep.compiler.programs import Array
from fusedstep.compiler.trace import Trace
from fusedstep.compiler.values import (
    Value,
    clamp,
    from_bits,
    from_half,
    maximum,
    minimum,
    to_bits,
    to_half,
    where,
)

WEIGHT = "weight"
MODES = ("exact", "compact", "stochastic")

_SIGN, _MAGNITUDE = 0x80000000, 0x7FFFFFFF
_HALF_TINY = 2.0**-14  # fp16's smallest normal number
_HALF_BIAS = 112 << 23  # fp32's exponent bias less fp16's


@dataclass(frozen=True)
class WeightFormat:
    """An fp32 or fp64 weight, which is its own master."""

    dtype: torch.dtype

    def arrays(self) -> dict[str, Array]:
        """What is kept in the optimizer's state, by key."""
        return {}

    def load(self, trace: Trace) -> Value:
        return floats.load(trace, WEIGHT, self.dtype)

    def store(self, trace: Trace, x: Value, noise: Value) -> None:
        floats.store(trace, WEIGHT, self.dtype, x)

    def store_beside(self, trace: Trace, x: Value) -> None:
        """Writes `arrays` only, for a master `x` that rounds to the weight already there."""


@dataclass(frozen=True)
class HalfCopy(WeightFormat):
    """An fp16 weight with an fp32 copy."""

    def arrays(self) -> dict[str, Array]:
        return {"fp16_master": Array(torch.float32)}

    def load(self, trace: Trace) -> Value:
        [(key, array)] = self.arrays().items()
        master, visible = trace.load(key, array), trace.load(WEIGHT, Array(self.dtype))
        return where(to_half(master) == visible, master, from_half(visible))

    def store(self, trace: Trace, x: Value, noise: Value) -> None:
        super().store(trace, x, noise)
        self.store_beside(trace, x)

    def store_beside(self, trace: Trace, x: Value) -> None:
        [(key, array)] = self.arrays().items()
        trace.store(key, array, x)


@dataclass(frozen=True)
class Stochastic(WeightFormat):
    """A 16-bit weight with nothing beside it, rounded up or down in proportion.

    This format and those below work on a *code*: the 16-bit number's bits, followed by 16 more bits of mantissa.
    Between two neighbouring weights the code is linear in the value. For bf16 it is simply the fp32 number.
    """

    def store(self, trace: Trace, x: Value, noise: Value) -> None:
        self._store_visible(trace, self._encode(x) + top(noise, 16))

    def _visible(self, trace: Trace) -> Value:
        return trace.load(WEIGHT, Array(self.dtype)) << 16

    def _store_visible(self, trace: Trace, code: Value) -> None:
        trace.store(WEIGHT, Array(self.dtype), code >> 16)

    def _encode(self, x: Value) -> Value:
        if self.dtype is torch.bfloat16:
            return floats.safe_bits(x)
        size = minimum(abs(x), 65536.0)  # the code of 65536 is infinity's
        # fp16's subnormals are spaced as its lowest normal numbers are, so they are shifted onto those.
        subnormal = to_bits(size + _HALF_TINY) - (_HALF_BIAS + (1 << 23))
        code = where(size < _HALF_TINY, subnormal, to_bits(size) - _HALF_BIAS) << 3
        return where(x == x, code | (to_bits(x) & _SIGN), 0x7E000000)

    def _extend(self, trace: Trace, remainder: Value) -> Value:
        """The weight's value with `remainder` added to its code. Below zero or around infinity there is no number."""
        visible = self._visible(trace)
        if self.dtype is torch.bfloat16:  # zero and infinity are their own doubles, and a NaN stays one anyway
            return from_bits(visible + where(to_bits(from_bits(visible) * 2) == visible, 0, remainder))
        size = visible & _MAGNITUDE
        bits = (size + remainder) >> 3
        subnormal = from_bits(bits + (_HALF_BIAS + (1 << 23))) - _HALF_TINY
        value = to_bits(where(bits < (1 << 23), subnormal, from_bits(bits + _HALF_BIAS))) | (visible & _SIGN)
        return where((bits > 0) & (size < 0x7C000000), from_bits(value), floats.load(trace, WEIGHT, self.dtype))


@dataclass(frozen=True)
class Bf16Split(Stochastic):
    """A bf16 weight with the other 16 bits of its fp32 master. The remainder is signed, so ties round away from 0."""

    def arrays(self) -> dict[str, Array]:
        return {"bf16_remainder": Array(torch.int16)}

    def load(self, trace: Trace) -> Value:
        [(key, array)] = self.arrays().items()
        return self._extend(trace, trace.load(key, array))

    def store(self, trace: Trace, x: Value, noise: Value) -> None:
        self._store_visible(trace, self._encode(x) + 0x8000)
        self.store_beside(trace, x)

    def store_beside(self, trace: Trace, x: Value) -> None:
        [(key, array)] = self.arrays().items()
        trace.store(key, array, self._encode(x))


@dataclass(frozen=True)
class Compact(Stochastic):
    """A 16-bit weight with an 8-bit remainder, which is rounded stochastically.

    The remainder counts steps of 256 codes. Its lowest value would lie halfway between two weights, so that one is
    read as the next fp32 number toward its own weight.
    """

    def arrays(self) -> dict[str, Array]:
        return {"bf16_remainder8" if self.dtype is torch.bfloat16 else "fp16_remainder8": Array(torch.int8)}

    def load(self, trace: Trace) -> Value:
        [(key, array)] = self.arrays().items()
        return self._extend(trace, maximum(trace.load(key, array) << 8, self._lowest))

    def store(self, trace: Trace, x: Value, noise: Value) -> None:
        code = self._encode(x)
        code = where((code & 0xFFFF) == (self._lowest & 0xFFFF), code, code + top(noise, 8))
        self._store_visible(trace, code + 0x8000)
        [(key, array)] = self.arrays().items()
        trace.store(key, array, code >> 8)

    def store_beside(self, trace: Trace, x: Value) -> None:
        [(key, array)] = self.arrays().items()
        trace.store(key, array, clamp((self._encode(x) - self._visible(trace) + 128) >> 8, -128, 127))

    @property
    def _lowest(self) -> int:
        return -0x8000 + (1 if self.dtype is torch.bfloat16 else 8)  # an fp32 number is 8 fp16 codes wide


def choose(dtype: torch.dtype, mode: str) -> WeightFormat:
    if dtype.itemsize > 2:
        return WeightFormat(dtype)
    exact = Bf16Split if dtype is torch.bfloat16 else HalfCopy
    return {"exact": exact, "compact": Compact, "stochastic": Stochastic}[mode](dtype)


MASTER_ARRAYS = {
    key: array
    for dtype in (torch.bfloat16, torch.float16)
    for mode in MODES
    for key, array in choose(dtype, mode).arrays().items()
}
