"""From the gradients' totals to the verdict, and a factor for each gradient.

This is traced like a rule, so it runs where the totals are, on any back end, and the host never waits for it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, reduce
from operator import and_
from typing import Literal, TypeAlias

from fusedstep import clip
from fusedstep.compiler.fields import Verdict
from fusedstep.compiler.passes import measured
from fusedstep.compiler.programs import ScalarProgram
from fusedstep.compiler.trace import Trace
from fusedstep.compiler.values import Number, Value, across, clamp, column, maximum, minimum, single, where


@dataclass(frozen=True)
class Policy:
    """All that is static about a verdict."""

    clipping: type[clip.Clip]
    p: float
    over_mesh: bool  # tensors are spread over ranks
    over_ranks: bool  # other ranks have other tensors
    over_optimizers: bool  # a skip in another optimizer is a skip in this one
    clips_jointly: bool  # one L2 norm over all those optimizers is held to the input "joint_limit"
    by_tensor: bool  # a bad gradient skips its own tensor only
    sums: tuple[str, ...] = ()  # the singles that take the rules' sums over all tensors, which must be finite too


@dataclass(frozen=True)
class Exchange:
    """Joins some fields in place with those of others, each as a norm of the given order."""

    among: Literal["mesh", "ranks", "optimizers"]
    orders: dict[str, float]


Stages: TypeAlias = list[ScalarProgram | Exchange]


class _StageWriter:
    """Collects scalar programs, with exchanges between them."""

    def __init__(self) -> None:
        self._trace = Trace()
        self._done: Stages = []

    def write(self, singles: Mapping[str, Number], columns: Mapping[str, Number]) -> None:
        for name, value in singles.items():
            self._trace.write_single(name, value)
        for name, value in columns.items():
            self._trace.write_column(name, value)

    def exchange(self, among: Literal["mesh", "ranks", "optimizers"], **figures: tuple[Value, float]) -> list[Value]:
        """Each figure comes with the order of the norm that joins it."""
        values = {f"{among}.{name}": value for name, (value, _) in figures.items()}
        orders = {f"{among}.{name}": order for name, (_, order) in figures.items()}
        if among == "mesh":
            self.write({}, values)
        else:
            self.write(values, {})
        self._done = [*self.finish(), Exchange(among, orders)]
        return list(map(column if among == "mesh" else single, values))

    def finish(self) -> Stages:
        """Returns the stages so far, and begins anew."""
        [only] = self._trace.finish()
        assert only.scalars is not None
        done = [*self._done, only.scalars]
        self._trace = Trace()
        self._done = []
        return done


@cache
def decide(policy: Policy) -> tuple[Stages, Stages]:
    """The stages before the rules' early rounds, and those after them. The latter exist only for `policy.sums`."""
    stages = _StageWriter()
    p, clipping, limit, inf = policy.p, policy.clipping, single("clip_limit"), math.inf
    present = has_gradient = column("present") > 0
    # A tensor without a gradient may have the totals of an earlier step.
    norm, peak, p_norm = (where(present, x, 0) for x in (measured("squares", 2), column("peak"), _p_norm(p)))
    if policy.over_mesh:
        anywhere, norm, peak, p_norm = stages.exchange(
            "mesh", has_gradient=(column("present"), inf), norm=(norm, 2), peak=(peak, inf), p_norm=(p_norm, p)
        )
        has_gradient = anywhere > 0
    unscale = 1 / (single("loss_scale") * single("divisor"))
    norm, peak, p_norm = norm * unscale, peak * unscale, p_norm * unscale

    own = minimum(clipping.own_factor(limit, norm, single("last_norm")), clip.factor(column("tensor_limit"), norm))
    # Above 1, the rule would overflow.
    risk = maximum((minimum(peak, limit) if clipping.clamps else peak * own) / column("ceiling"), 0)
    any_gradient = across("max", has_gradient)
    l2_norm = _norm_across(norm, 2)
    grad_norm = _norm_across(p_norm, p)
    worst = where(single("overflowed") != 0, inf, across("max", risk))
    if policy.over_ranks:
        any_gradient, worst, l2_norm, grad_norm = stages.exchange(
            "ranks",
            any_gradient=(any_gradient, inf),
            worst=(worst, inf),
            l2_norm=(l2_norm, 2),
            grad_norm=(grad_norm, p),
        )

    shared: Number = clipping.shared_factor(limit, grad_norm)
    joint: Number = 1
    if policy.clips_jointly:
        [joint_norm] = stages.exchange("optimizers", norm=(l2_norm, 2)) if policy.over_optimizers else [l2_norm]
        joint = clip.factor(single("joint_limit"), joint_norm)
    factor = minimum(own * shared, joint)
    relief = minimum(shared, joint)
    fault = ~(norm < inf) | (risk * relief > 1)
    nonfinite = ~((l2_norm < inf) & (worst * relief <= 1))
    spike = grad_norm > single("spike_threshold")

    # Distributed checkpoints make their template with a step at rate 0 on zero gradients. It must leave the state that
    # it made, and no other trace.
    is_template = (any_gradient > 0) & (single("may_be_template") > 0) & (l2_norm == 0)
    wanted = (any_gradient > 0) & (single("has_weight") > 0) & ~is_template
    factors = {"factor": factor * unscale, "clipped_norm": norm * factor}

    before_rounds: Stages = []
    sums_overflowed: Value | bool = False
    if policy.sums:  # the early rounds store nothing, so they can run on a verdict that their sums may yet overturn
        stages.write({}, factors | {"go": present & wanted & ~(nonfinite | spike)})
        before_rounds = stages.finish()
        sums_overflowed = ~reduce(and_, (abs(single(name)) < inf for name in policy.sums))
        nonfinite = nonfinite | sums_overflowed
    if policy.over_optimizers:
        flags = stages.exchange("optimizers", nonfinite=(nonfinite, inf), spike=(spike, inf))
        nonfinite, spike = (flag > 0 for flag in flags)
    # A window without weight may be one that another rank has dropped, and that rank's loss scale stays as it is.
    nonfinite, spike = (flag & (single("has_weight") > 0) for flag in (nonfinite, spike))

    if policy.by_tensor:
        go = present & wanted & ~fault
        applied = across("max", go) > 0
        applied_norm = _norm_across(where(go, norm, 0), 2)
        applied_factor = where(go, factor, 1)
    else:
        applied = wanted & ~(nonfinite | spike)
        go = present & applied
        applied_norm = l2_norm
        applied_factor = factor

    verdict: dict[str, Number] = {
        "applied": applied,
        "nonfinite": nonfinite,
        "spike": spike,
        "sums_overflowed": sums_overflowed,
        "is_template": is_template,
        "grad_norm": grad_norm,
        "l2_norm": l2_norm,
        "clip_factor": 1 / across("max", 1 / applied_factor),
        "scale": single("loss_scale"),
        "next_step": single("step") + applied,
        "next_skips": where(nonfinite | spike, single("skips") + 1, where(applied, 0, single("skips"))),
        "next_last_norm": where(applied, applied_norm, single("last_norm")),
    }
    assert tuple(verdict) == Verdict._fields
    columns = {"go": go, "held": present & ~go, "fault": fault, "norm": where(has_gradient, norm, -1)}
    stages.write(verdict, columns | factors)
    return (before_rounds, stages.finish()) if policy.sums else (stages.finish(), [])


def _p_norm(p: float) -> Value:
    return column("peak") if p == math.inf else measured("squares" if p == 2 else "powers", p)


def _norm_across(x: Value, p: float) -> Value:
    """The p-norm over all tensors, with no overflow or underflow on the way."""
    if p == math.inf:
        return across("max", maximum(x, 0))
    unit = clamp(across("max", maximum(x, 0)), 1e-300, 1e300)
    return across("sum", (x / unit) ** p) ** (1 / p) * unit
