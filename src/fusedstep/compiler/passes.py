"""Every pass that a step makes over memory. This is where a rule meets the formats.

Passes read these columns, which engine/decide.py writes: "go" (the tensor is to be updated), "held" (it has a
gradient, but is not), "factor" (from the gradient at hand to the true, clipped one) and "clipped_norm".
"""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fusedstep.compiler.fields import REPORTED
from fusedstep.compiler.formats import floats, noise, sum_formats
from fusedstep.compiler.formats.moments import Float, MomentFormat
from fusedstep.compiler.formats.weights import WEIGHT, WeightFormat
from fusedstep.compiler.matrix_calls import Shaped
from fusedstep.compiler.programs import GRADIENT, Program, Round, ScalarProgram
from fusedstep.compiler.reductions import norm
from fusedstep.compiler.rule import LEVELS, Rule, State, Step, as_large_as, symbolic
from fusedstep.compiler.trace import CUTS, Trace
from fusedstep.compiler.values import (
    Level,
    Type,
    Value,
    across,
    cast,
    clamp,
    column,
    exp,
    lift,
    like,
    log,
    masked,
    maximum,
    node,
    ordered,
    single,
    where,
)

# Keys of a parameter's state.
COUNT, ROW_COUNTS, AVERAGE = "step", "row_step", "ema"
# Arrays outside it.
RESULT, SUM = "result", "sum"

SHIFTS = {"large_squares": 2.0**-80, "small_squares": 2.0**100}


@cache
def measure(gradient: torch.dtype, sums: Type, p: float, is_quick: bool = True) -> list[Round]:
    """Takes a gradient's largest size ("peak"), its sum of "squares", and perhaps a sum of other "powers".

    Squares of narrower types can neither overflow nor vanish in float64. In fp32 they can, so they are also summed at
    the two `SHIFTS`, and one of the three sums is sound (after Blue, 1978). For the other cases a second pass takes the
    sums again, of the gradient over a "unit" near its peak.
    """
    trace = Trace("present")
    size = abs(sum_formats.load(trace, GRADIENT, gradient))
    trace.write_total("peak", "max", size, plain_factor=1)
    size = cast(size, sums)
    trace.write_total("squares", "sum", size * size, plain_factor=1)
    if p == 1:
        trace.write_total("powers", "sum", size)
    if p not in ((2, math.inf) if sums == "f32" else (1, 2, math.inf)):
        return trace.finish() + _rescaled("present", gradient, sums, p)
    for name, shift in SHIFTS.items() if sums == "f32" else ():
        trace.write_total(name, "sum", (size * shift) * (size * shift), plain_factor=shift**2)
    if gradient is torch.float64:
        trace.write_total("extreme", "max", where((size > 1e140) | ((size > 0) & (size < 1e-140)), 1, 0))
        return trace.finish() + _rescaled("extreme", gradient, sums, p)
    [only] = trace.finish()
    assert only.program is not None
    if is_quick and sums == "f64" and p != 1 and gradient.is_floating_point:
        only = dataclasses.replace(only, program=dataclasses.replace(only.program, quick=_quick_measure(gradient)))
    return [only]


def _quick_measure(gradient: torch.dtype) -> Program | None:
    trace = Trace("present")
    x = floats.load(trace, GRADIENT, gradient)
    trace.write_total("peak", "max", abs(x))
    trace.write_total("squares", "sum", x * x)
    return trace.finish()[0].program


def measured(name: str, p: float) -> Value:
    """A gradient's p-norm, from the total `name` that `measure` took. Those that it did not take are 0."""
    total = column(name)
    if name == "squares":
        large, small = (column(name) / shift**2 for name, shift in SHIFTS.items())
        total = where((total == math.inf) & (large > 0), large, where((total < 2.0**-90) & (small > 0), small, total))
    is_rescaled = column("unit") > 0
    return where(is_rescaled, column(f"rescaled_{name}"), total) ** (1 / p) * where(is_rescaled, column("unit"), 1)


def _rescaled(gate: str, gradient: torch.dtype, sums: Type, p: float) -> list[Round]:
    trace = Trace(gate)
    size = cast(abs(sum_formats.load(trace, GRADIENT, gradient)), sums)
    bound = 1e300 if sums == "f64" else 1e30
    unit = clamp(like(size, column("peak")), 1 / bound, bound)
    size = size * (1 / unit)
    trace.write_total("unit", "max", masked(unit))
    trace.write_total("rescaled_squares", "sum", size * size)
    if p not in (2, math.inf):
        trace.write_total("rescaled_powers", "sum", size if p == 1 else exp(log(size) * p))
    return trace.finish()


@dataclass(frozen=True)
class Recipe:
    """All that is static about an update. Tensors with equal recipes share their launches."""

    rule: Rule
    weights: WeightFormat
    moments: tuple[MomentFormat, ...]
    gradient: torch.dtype
    count: torch.dtype = torch.int64
    sums: Type = "f64"
    maximize: bool = False
    clamps: bool = False  # clipping by value, to the single "clip_limit"
    averages: bool = False  # an EMA, with the single "ema_decay"
    stats: bool = False
    sparse: bool = False  # the gradient has some rows only
    counts_rows: bool = False
    moves_touched_rows: bool = False  # and no others


@cache
def update(recipe: Recipe) -> list[Round]:
    trace = Trace("go", recipe.sums)
    old = recipe.weights.load(trace)
    g = _true_gradient(trace, recipe, old.type)
    t = count = trace.load_cell(COUNT, recipe.count) + 1
    state = _load_state(trace, recipe.rule, recipe.moments, old, count)
    trace.store_cell(COUNT, count)
    touched = node("touched", (), old.type, Level.COUNTED_ROW) > 0  # the row has a gradient that is not all zeros
    if recipe.counts_rows:
        row_counts = trace.load_rows(ROW_COUNTS, old.type) + (touched if recipe.moves_touched_rows else 1)
        trace.store_rows(ROW_COUNTS, row_counts)
        t = maximum(row_counts, 1)

    # Clipping by norm only scales a norm. After clipping by value, a rule that reads the norm needs it measured.
    grad_norm = norm(g) if recipe.clamps else column("clipped_norm")
    step = Step(column("lr"), t, count, grad_norm, torch.finfo(floats.arithmetic(recipe.weights.dtype)).eps)
    new = _new_weight(recipe.rule, old, g, state, step)
    if recipe.moves_touched_rows:
        new = where(touched, new, old)

    seed = single("seed_high"), single("seed_low")
    word = noise.draw(noise.key(seed, single("step"), column("param_index"), column("first_element")))
    for moment in recipe.moments:
        moment.store(trace, getattr(state, moment.key), word)
    recipe.weights.store(trace, new, word)
    for each in recipe.rule.moments():
        if each.per == "tensor":
            trace.store_cell(each.key, getattr(state, each.key))
        elif each.per == "optimizer":
            trace.write_column(f"new.{each.key}", getattr(state, each.key))
        elif each.per == "matrix":
            trace.store_shaped(each.key, getattr(state, each.key).value)
        elif each.per != "element":
            trace.store_line(each.key, getattr(state, each.key))
    for name, value in step.reported.items():
        trace.write_column(f"{REPORTED}.{name}", value)
    if recipe.averages:
        dtype = floats.arithmetic(recipe.weights.dtype)
        average = floats.load(trace, AVERAGE, dtype)
        floats.store(trace, AVERAGE, dtype, average + (1 - single("ema_decay")) * (new - average))
    if recipe.stats:
        _sum_squares(trace, "change_squares", new - old, recipe.sums)
    if recipe.stats and not recipe.sparse:
        _sum_squares(trace, "weight_squares", new, recipe.sums)
    return trace.finish()


@cache
def outline(rule: Rule, clamps: bool, dtype: torch.dtype) -> list[Round]:
    """The update with all arrays in `dtype`, which is fp32 or float64.

    Formats do not change which round takes which total, nor the matrix programs. So ranks can lay out their
    collectives by the outline, before they know which tensors will have gradients.
    """
    moments = tuple(Float(moment.key, moment.kind, dtype) for moment in rule.moments() if moment.per == "element")
    return update(Recipe(rule, WeightFormat(dtype), moments, dtype, clamps=clamps))


@cache
def weigh(weights: WeightFormat, sums: Type, sparse: bool) -> list[Round]:
    """For statistics: the squares of weights that the update has not seen whole."""
    trace = Trace("present" if sparse else "held")
    _sum_squares(trace, "unseen_squares", weights.load(trace), sums)
    return trace.finish()


def _sum_squares(trace: Trace, name: str, x: Value, sums: Type) -> None:
    x = cast(masked(x), sums)
    trace.write_total(name, "sum", x * x)


def cell_keys(rule: Rule) -> list[str]:
    return [moment.key for moment in rule.moments() if moment.per == "tensor"]


def _load_state(trace: Trace, rule: Rule, formats: tuple[MomentFormat, ...], w: Value, count: Value) -> State:
    found: dict[str, Any] = {format.key: cast(format.load(trace), w.type) for format in formats}
    for moment in rule.moments():
        key = moment.key
        if moment.per == "tensor":
            found[key] = trace.load_cell(key, torch.float64)
        elif moment.per == "optimizer":
            found[key] = single(f"old.{key}")
        elif moment.shape is not None:
            found[key] = Shaped.moment(key, moment.shape, w.type)
        elif moment.per != "element":
            found[key] = trace.load_line(key, w.type, LEVELS[moment.per])
        if isinstance(moment.initial, str):
            found[key] = where(count == 1, w if moment.initial == "weight" else column("lr"), found[key])
    return State(found)


def _new_weight(rule: Rule, w: Value, g: Value, state: State, step: Step) -> Value:
    new = symbolic(rule).update(w, g, state, step)
    if not isinstance(new, Value | float | int):
        raise TypeError(f"{type(rule).__name__}.update must return the new weight, not {new!r:.80}")
    return as_large_as(w, new)


def _true_gradient(trace: Trace, recipe: Recipe, type: Type) -> Value:
    g = sum_formats.load(trace, GRADIENT, recipe.gradient)
    g = cast(g, "f64" if "f64" in (g.type, type) else "f32")
    # Clipping a huge gradient takes a factor too small for fp32, so such a factor is applied in two parts.
    factor = column("factor")
    first = where(factor < 2.0**-100, 2.0**-64, 1)
    g = g * first * (factor / first)
    if recipe.clamps:
        g = clamp(g, -single("clip_limit"), single("clip_limit"))
    return cast(-g if recipe.maximize else g, type)


@dataclass(frozen=True)
class Needs:
    """What a rule's own arithmetic asks of a step."""

    squares: bool  # so a gradient too large to square must be skipped
    counts_rows: bool
    predicts: bool
    whole_tensor: bool  # it has a cut, so it cannot take a gradient of some rows only
    all_tensors: bool  # so it cannot run before all gradients exist
    matrices: bool  # or lines
    lines: bool  # it has numbers by row or by column
    counts_elements: bool  # so they must be walked in the order of their indices
    reports: tuple[str, ...]  # the names of its numbers for the report
    results: tuple[Value, ...] = dataclasses.field(compare=False, repr=False)  # the new weight, moments and reports


def retrace(rule: Rule) -> None:
    """Forgets all traces if this static rule no longer computes what it did, as after a global of it has changed."""
    known, now = needs(rule), needs.__wrapped__(rule)
    if known != now or [*map(id, known.results)] != [*map(id, now.results)]:  # equal expressions are one object
        for traces in (needs, update, outline, predict):
            traces.cache_clear()


@cache
def needs(rule: Rule) -> Needs:
    """`rule` must be static."""
    trace, f32, moments = Trace(), torch.float32, rule.moments()
    w, g = floats.load(trace, WEIGHT, f32), floats.load(trace, GRADIENT, f32)
    formats = tuple(Float(moment.key, moment.kind, f32) for moment in moments if moment.per == "element")
    step = Step(column("lr"), column("t"), column("count"), column("clipped_norm"))
    state = _load_state(trace, rule, formats, w, step.count)
    predicts = symbolic(rule).direction(state, step) is not None
    new = _new_weight(rule, w, g, state, step)
    results = (new, *(x.value if isinstance(x, Shaped) else x for x in vars(state).values()))
    results += tuple(lift(value, "f64", Level.TENSOR) for value in step.reported.values())
    nodes = ordered(results)
    for moment in moments:
        if moment.per == "optimizer":
            _check_shared(rule, moment.key, getattr(state, moment.key), step)
    from_gradient, squares = {g, step.grad_norm}, False
    for value in nodes:
        found = [arg in from_gradient for arg in value.args]
        squares |= value.op == "mul" and all(found)
        squares |= value.op == "call" and any(found) and not value.detail.is_simple  # a factor would overflow for good
        from_gradient |= {value} if any(found) and value.op != "call" and value.type != "bool" else set()
    ops = {value.op for value in nodes}
    all_tensors = "over_tensors" in ops or any(moment.per == "optimizer" for moment in moments)
    lines = any(value.level.is_line for value in nodes)
    matrices = lines or not ops.isdisjoint(("call", "shaped"))
    if matrices and (all_tensors or rule.sparse):
        what = "a sum over all tensors" if all_tensors else "sparse = True"
        raise ValueError(f"{type(rule).__name__} cannot have both {what} and matrices, rows or columns")
    counts_rows = rule.sparse and any(value is step.t for value in nodes)
    predicts &= not (matrices or all_tensors)
    return Needs(
        squares=squares,
        counts_rows=counts_rows,
        predicts=predicts,
        whole_tensor=matrices or not ops.isdisjoint(CUTS),
        all_tensors=all_tensors,
        matrices=matrices,
        lines=lines,
        counts_elements="index" in ops,
        reports=tuple(step.reported),
        results=results,
    )


def _check_shared(rule: Rule, key: str, new: Value, step: Step) -> None:
    sources = ordered([new], lambda value: value.op == "over_tensors")
    if any(value.op in ("load", "cell") or value is step.grad_norm or value is step.size for value in sources):
        raise ValueError(
            f"{type(rule).__name__} gives {key!r}, which is one number for the optimizer, a number of each tensor's "
            "own: join those with sum_over_tensors"
        )


@cache
def sum_over_tensors(names: tuple[str, ...], is_gated: bool) -> ScalarProgram:
    """Without a gate, the columns must be 0 for the tensors that are not updated."""
    trace = Trace()
    for name in names:
        trace.write_single(
            f"sum.{name}", across("sum", where(column("go") > 0, column(name), 0) if is_gated else column(name))
        )
    [only] = trace.finish()
    assert only.scalars is not None
    return only.scalars


@cache
def accumulate(gradient: torch.dtype, total: torch.dtype) -> list[Round]:
    """Adds the gradient times its "weight" to a sum, or starts that sum afresh where "adds" is 0."""
    trace = Trace("present")
    old = sum_formats.load(trace, SUM, total)
    term = cast(floats.load(trace, GRADIENT, gradient), old.type) * column("weight")
    seed = single("seed_high"), single("seed_low")
    word = noise.draw(noise.key(seed, single("step"), column("stream")))
    sum_formats.store(trace, SUM, total, where(like(old, column("adds")) > 0, old + term, term), word)
    return trace.finish()


@cache
def read_sum(total: torch.dtype) -> list[Round]:
    trace = Trace("go")
    floats.store(trace, RESULT, torch.float32, sum_formats.load(trace, SUM, total))
    return trace.finish()


@cache
def read_master(weights: WeightFormat) -> list[Round]:
    trace = Trace("go")
    floats.store(trace, RESULT, floats.arithmetic(weights.dtype), weights.load(trace))
    return trace.finish()


@cache
def predict(rule: Rule, weights: WeightFormat, moments: tuple[MomentFormat, ...], counts_rows: bool) -> list[Round]:
    """Writes the visible weight as it is expected to be after "steps" updates."""
    trace = Trace("go")
    w, count = weights.load(trace), column("count")
    t = maximum(trace.load_rows(ROW_COUNTS, w.type), 1) if counts_rows else count
    step = Step(column("lr"), t, count + 1, column("clipped_norm"))
    direction = symbolic(rule).direction(_load_state(trace, rule, moments, w, count + 1), step)
    assert direction is not None
    floats.store(trace, WEIGHT, weights.dtype, w - column("steps") * direction)
    return trace.finish()


@cache
def convert_master(source: WeightFormat, target: WeightFormat) -> list[Round]:
    trace = Trace("go")
    target.store_beside(trace, source.load(trace))
    return trace.finish()


@cache
def convert_moment(source: MomentFormat, target: MomentFormat) -> list[Round]:
    """The two formats must have different keys."""
    trace = Trace("go")
    target.store(trace, cast(source.load(trace), "f32"), noise.nearest())
    return trace.finish()
