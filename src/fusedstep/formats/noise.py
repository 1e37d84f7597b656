"""Noise for stochastic rounding: a hash of seed, step, tensor and element, so it needs no generator and no state."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fusedstep.tracing.program import scalar
from fusedstep.tracing.value import Value, element_index, like

_STRIDE = 0x9E3779B1  # 2³² over the golden ratio: neighbouring elements land far apart


def keys(seed: int, step: int, tensors: np.ndarray, first_elements: np.ndarray) -> np.ndarray:
    """The scalar "noise" of each tensor. A shard gives its first element's index, and so hashes as the whole would."""
    x = np.full(len(tensors), seed % 2**64, np.uint64)
    for word in (np.uint64(step), tensors.astype(np.uint64)):
        x = _mix(_mix(x) + word)
    return (x + first_elements.astype(np.uint64) * np.uint64(_STRIDE)).astype(np.uint32).view(np.int32)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's step (Steele, Lea and Flood, 2014)."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: np.ndarray = x ^ (x >> np.uint64(31))
    return mixed


def streams() -> Iterator[Value]:
    """Integers uniform on 0 to 65,535, one stream for each number that an element stores.

    The costly mixing is in the key, which makes an element's noise independent from step to step. The kernel only
    has to set elements and streams apart, and two multiplications do that.
    """
    x = element_index() * _STRIDE + scalar("noise")
    x = x ^ ((x >> 16) & 0xFFFF)
    multiplier = 0x85EBCA6B
    while True:
        yield ((x * multiplier) >> 16) & 0xFFFF
        multiplier = multiplier * 0xC2B2AE35 % 2**32


def nearest() -> Value:
    """The noise that turns stochastic rounding into rounding to nearest."""
    return like(element_index(), 0x8000)
