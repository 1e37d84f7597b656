"""Every program that the engine runs. This is where a rule meets the formats."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import torch

from fusedstep.formats import floats, noise
from fusedstep.formats.moments import MomentFormat
from fusedstep.formats.weights import WEIGHT, WeightFormat
from fusedstep.rule import Kind, Rule, State, Step
from fusedstep.tracing.program import GRADIENT, Program, Trace, scalar
from fusedstep.tracing.value import Type, Value, cast, clamp, exp, log, masked, where

AVERAGE = "ema"
RESULT = "result"


@dataclass(frozen=True)
class Measurement:
    """What pass 1 takes from a gradient: its largest size, its sum of squares, and perhaps a sum of other powers."""

    gradient: torch.dtype
    sums: Type
    absolute: bool = False  # also Σ|g|
    power: bool = False  # also Σ|g|ᵖ, for the scalar "p"
    clamped: bool = False  # the sums are of g held to the scalar "limit"
    rescaled: bool = False  # the sums are of g times the scalar "rescale"


@cache
def measure(what: Measurement) -> Program:
    trace = Trace()
    g = floats.load(trace, GRADIENT, what.gradient)
    trace.total("max", abs(g))
    g = cast(g, what.sums)
    if what.clamped:
        g = clamp(g, -scalar("limit"), scalar("limit"))
    if what.rescaled:
        g = g * scalar("rescale")
    trace.total("sum", g * g)
    if what.absolute:
        trace.total("sum", abs(g))
    if what.power:
        trace.total("sum", exp(log(abs(g)) * scalar("p")))
    return trace.finish()


@dataclass(frozen=True)
class Recipe:
    """All that is static about pass 2. Tensors with equal recipes share a launch."""

    rule: Rule
    weights: WeightFormat
    moments: tuple[MomentFormat, ...]
    gradient: torch.dtype
    maximize: bool = False
    clamps: bool = False  # clipping by value, to the scalar "limit"
    averages: bool = False  # an EMA, with the scalar "decay"
    stats: Type | None = None  # totals of the new weight's square and of the update's, in this type
    some_rows: bool = False  # only rows whose scalar "touched" is set move
    gated: bool = False  # the verdict is not known to the host: nothing changes unless the scalar "applied" is set


@cache
def update(recipe: Recipe) -> Program:
    trace = Trace(gate=scalar("applied") > 0 if recipe.gated else None)
    old = recipe.weights.load(trace)
    state = _load_state(trace, recipe.rule, recipe.moments, old.type)
    new = recipe.rule.symbolic().update(old, _true_gradient(trace, recipe, old.type), state, Step.symbolic())
    if recipe.some_rows:
        new = where(scalar("touched") > 0, new, old)

    streams = noise.streams()
    recipe.weights.store(trace, new, next(streams))
    for moment in recipe.moments:
        moment.store(trace, state[moment.key], next(streams))
    for key in per_tensor_keys(recipe.rule):
        trace.carry(key, state[key])
    if recipe.averages:
        dtype = floats.arithmetic(recipe.weights.dtype)
        average = floats.load(trace, AVERAGE, dtype)
        floats.store(trace, AVERAGE, dtype, average + (1 - scalar("decay")) * (new - average))
    if recipe.stats:
        new = trace.gated(new, old)
        for x in (new, new - old):
            x = cast(masked(x), recipe.stats)
            trace.total("sum", x * x)
    return trace.finish()


def per_tensor_keys(rule: Rule) -> list[str]:
    return [moment.key for moment in rule.moments() if moment.kind is Kind.PER_TENSOR]


def _load_state(trace: Trace, rule: Rule, moments: tuple[MomentFormat, ...], type: Type) -> State:
    state = {moment.key: cast(moment.load(trace), type) for moment in moments}
    return state | {key: scalar(key) for key in per_tensor_keys(rule)}


def _true_gradient(trace: Trace, recipe: Recipe, type: Type) -> Value:
    g = floats.load(trace, GRADIENT, recipe.gradient)
    g = cast(g, "f64" if "f64" in (g.type, type) else "f32")
    # Clipping a huge gradient takes a factor too small for fp32, so such a factor is applied in two parts.
    factor = scalar("factor")
    first = where(factor < 2.0**-100, 2.0**-64, 1)
    g = g * first * (factor / first)
    if recipe.clamps:
        g = clamp(g, -scalar("limit"), scalar("limit"))
    return cast(-g if recipe.maximize else g, type)


@cache
def read_master(weights: WeightFormat) -> Program:
    trace = Trace()
    floats.store(trace, RESULT, floats.arithmetic(weights.dtype), weights.load(trace))
    return trace.finish()


@cache
def predict(rule: Rule, weights: WeightFormat, moments: tuple[MomentFormat, ...]) -> Program:
    """Writes the visible weight as it is expected to be after "steps" updates."""
    trace = Trace()
    w = weights.load(trace)
    direction = rule.symbolic().direction(_load_state(trace, rule, moments, w.type), Step.symbolic())
    assert direction is not None
    floats.store(trace, WEIGHT, weights.dtype, w - scalar("steps") * direction)
    return trace.finish()


@cache
def convert_master(source: WeightFormat, target: WeightFormat) -> Program:
    trace = Trace()
    target.store_beside(trace, source.load(trace))
    return trace.finish()


@cache
def convert_moment(source: MomentFormat, target: MomentFormat) -> Program:
    """The two formats must have different keys."""
    trace = Trace()
    target.store(trace, cast(source.load(trace), "f32"), noise.nearest())
    return trace.finish()
