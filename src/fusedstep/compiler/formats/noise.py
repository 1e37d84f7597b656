"""Noise for stochastic rounding: a hash of seed, step, tensor and element, so it needs no generator and no state."""

from __future__ import annotations

from fusedstep.compiler.values import Value, cast, element_index, like, ramp

_STRIDE = 0x9E3779B1  # 2³² over the golden ratio: neighbouring elements land far apart


def halves(seed: int) -> tuple[int, int]:
    """A seed as two numbers that float64 holds exactly."""
    return divmod(seed % 2**64, 2**32)


def key(seed: tuple[Value, Value], step: Value, tensor: Value, first_element: Value | None = None) -> Value:
    """One tensor's key at one step. A shard gives its first element's index, and so hashes as the whole would."""
    x = (cast(seed[0], "i64") << 32) | cast(seed[1], "i64")
    for word in (step, tensor):
        x = _mix(_mix(x) + cast(word, "i64"))
    if first_element is not None:
        x = x + cast(first_element, "i64") * _STRIDE
    return cast((x << 32) >> 32, "f64")


def _mix(x: Value) -> Value:
    """SplitMix64's step (Steele, Lea and Flood, 2014)."""
    x = _fold(x + 0x9E3779B97F4A7C15, 30) * 0xBF58476D1CE4E5B9
    return _fold(_fold(x, 27) * 0x94D049BB133111EB, 31)


def _fold(x: Value, bits: int) -> Value:
    return x ^ ((x >> bits) & ((1 << 64 - bits) - 1))


def draw(key: Value) -> Value:
    """A word for each element, whose top bits are uniform. All that an element stores is rounded with it.

    The costly mixing is in the key, which makes an element's noise independent from step to step. The kernel only
    has to set elements apart, and one multiplication does that.
    """
    x = ramp(key, _STRIDE)
    return (x ^ top(x, 16)) * 0x85EBCA6B


def top(word: Value, bits: int) -> Value:
    """Uniform on 0 to 2**bits − 1."""
    return (word >> (32 - bits)) & ((1 << bits) - 1)


def nearest() -> Value:
    """The word that turns stochastic rounding into rounding to nearest."""
    return like(element_index(), 0x80000000)
