"""Random numbers for rules. Like the noise of rounding, they are a hash of the seed, step, tensor and element."""

from __future__ import annotations

import math

from fusedstep.compiler.formats import noise
from fusedstep.compiler.values import Level, Value, cast, column, cos, log, operation, single, sqrt
from fusedstep.util import checks

STREAMS = 2**16


def _uniform(model: Value, stream: int, part: int) -> Value:
    """Each of a stream's three parts has numbers of its own. Those of rounding have the tensor's index alone."""
    if not isinstance(model, Value) or model.level is not Level.ELEMENT or model.type not in ("f32", "f64"):
        raise TypeError("random numbers are drawn for each element, so pass the weight or the gradient as their model")
    if checks.integer("stream", stream) >= STREAMS:
        raise ValueError(f"invalid stream: {checks.shown(stream)} (it must be below {STREAMS:,})")
    tensor = column("param_index") + 2.0**32 * (3 * stream + part + 1)
    seed = single("seed_high"), single("seed_low")
    word = noise.draw(noise.key(seed, single("step"), tensor, column("first_element")))
    word = (word ^ noise.top(word, 19)) * 0xC2B2AE35  # the rest of MurmurHash3's finaliser, which `draw` begins
    return (cast(noise.top(word, 23), model.type) + 0.5) * 2.0**-23


@operation
def rand_like(model: Value, stream: int = 0) -> Value:
    """For each element, a number that is uniform between 0 and 1, and is neither.

    It is new at each applied step, and follows the optimizer's `seed`. Calls with the same `stream` give the same.
    """
    return _uniform(model, stream, 0)


@operation
def randn_like(model: Value, stream: int = 0) -> Value:
    """As `rand_like`, but from the standard normal distribution (Box and Muller, 1958), and independent of it."""
    return sqrt(-2 * log(_uniform(model, stream, 1))) * cos(2 * math.pi * _uniform(model, stream, 2))
