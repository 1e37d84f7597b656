"""From the gradients' totals to the verdict, and a factor for each gradient.

This is traced like a rule, so it runs where the totals are, on any back end, and the host never waits for it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Literal

from fusedstep import clip
from fusedstep.compiler.passes import measured
from fusedstep.compiler.programs import ScalarProgram
from fusedstep.compiler.trace import Trace
from fusedstep.compiler.values import Number, Value, across, clamp, column, maximum, minimum, single, where

FOR_THE_UPDATE = ("go", "held", "factor", "clipped_norm")
"""The columns of a verdict that the update reads."""
CARRIED = ("step", "skips", "last_norm")
"""The singles that one step hands to the next. A verdict has each as "next.<name>", for where the host cannot do it."""


@dataclass(frozen=True)
class Policy:
    """All that is static about a verdict."""

    clipping: type[clip.Clip]
    p: float
    over_mesh: bool  # tensors are spread over ranks
    over_ranks: bool  # other ranks have other tensors
    over_optimizers: bool  # a skip in another optimizer is a skip in this one
    clips_jointly: bool  # one L2 norm over all those optimizers is held to the single "joint_limit"
    by_tensor: bool  # a bad gradient skips its own tensor only


@dataclass(frozen=True)
class Exchange:
    """Joins some fields in place with those of others, each as a norm of the given order."""

    among: Literal["mesh", "ranks", "optimizers"]
    orders: dict[str, float]


class _Stages:
    """Scalar programs, with exchanges between them."""

    def __init__(self) -> None:
        self.trace = Trace()
        self._done: list[ScalarProgram | Exchange] = []

    def exchange(self, among: Literal["mesh", "ranks", "optimizers"], **figures: tuple[Value, float]) -> list[Value]:
        write, read = (self.trace.write_column, column) if among == "mesh" else (self.trace.write_single, single)
        orders = {f"{among}.{name}": order for name, (_, order) in figures.items()}
        for name, (value, _) in zip(orders, figures.values(), strict=True):
            write(name, value)
        self._done, self.trace = [*self.finish(), Exchange(among, orders)], Trace()
        return list(map(read, orders))

    def finish(self) -> list[ScalarProgram | Exchange]:
        [only] = self.trace.finish()
        assert only.scalars is not None
        return [*self._done, only.scalars]


@cache
def decide(policy: Policy) -> list[ScalarProgram | Exchange]:
    stages, p, kind, limit, inf = _Stages(), policy.p, policy.clipping, single("limit"), math.inf
    has_gradient, norm, peak, p_norm = column("present"), measured("squares", 2), column("peak"), _p_norm(p)
    if policy.over_mesh:
        has_gradient, norm, peak, p_norm = stages.exchange(
            "mesh", has_gradient=(has_gradient, inf), norm=(norm, 2), peak=(peak, inf), p_norm=(p_norm, p)
        )
    unscale = 1 / (single("loss_scale") * single("divisor"))
    norm, peak, p_norm = norm * unscale, peak * unscale, p_norm * unscale

    own = minimum(kind.own_factor(limit, norm, single("last_norm")), clip.factor(column("tensor_limit"), norm))
    # Above 1, the rule would overflow.
    risk = maximum((minimum(peak, limit) if kind.clamps else peak * own) / column("ceiling"), 0)
    any_gradient, l2_norm, grad_norm = across("max", has_gradient), _norm_across(norm, 2), _norm_across(p_norm, p)
    worst = where(single("overflowed") != 0, inf, across("max", risk))
    if policy.over_ranks:
        any_gradient, worst, l2_norm, grad_norm = stages.exchange(
            "ranks",
            any_gradient=(any_gradient, inf),
            worst=(worst, inf),
            l2_norm=(l2_norm, 2),
            grad_norm=(grad_norm, p),
        )

    shared: Number = kind.shared_factor(limit, grad_norm)
    joint: Number = 1
    if policy.clips_jointly:
        [joint_norm] = stages.exchange("optimizers", norm=(l2_norm, 2)) if policy.over_optimizers else [l2_norm]
        joint = clip.factor(single("joint_limit"), joint_norm)
    factor, relief = minimum(own * shared, joint), minimum(shared, joint)
    fault = ~(norm < inf) | (risk * relief > 1)
    nonfinite, spike = ~((l2_norm < inf) & (worst * relief <= 1)), grad_norm > single("spike_threshold")
    if policy.over_optimizers:
        flags = stages.exchange("optimizers", nonfinite=(nonfinite, inf), spike=(spike, inf))
        nonfinite, spike = (flag > 0 for flag in flags)

    # A window without weight may be one that another rank has dropped, and that rank's loss scale stays as it is.
    nonfinite, spike = (flag & (single("has_weight") > 0) for flag in (nonfinite, spike))

    # Distributed checkpoints make their template with a step at rate 0 on zero gradients. It must leave the state that
    # it made, and no other trace.
    is_template = (any_gradient > 0) & (single("may_be_template") > 0) & (l2_norm == 0)
    wanted = (any_gradient > 0) & (single("has_weight") > 0) & ~is_template
    applied, present = wanted & ~(nonfinite | spike), column("present") > 0
    go, applied_norm, counted = present & applied, l2_norm, factor
    if policy.by_tensor:
        go = present & wanted & ~fault
        applied, applied_norm, counted = (
            across("max", go) > 0,
            _norm_across(where(go, norm, 0), 2),
            where(go, factor, 1),
        )

    singles = {"applied": applied, "nonfinite": nonfinite, "spike": spike, "is_template": is_template}
    singles |= {"grad_norm": grad_norm, "l2_norm": l2_norm, "applied_norm": applied_norm}
    singles |= {"clip_factor": 1 / across("max", 1 / counted), "scale": single("loss_scale")}
    singles |= {
        "next.step": single("step") + applied,
        "next.last_norm": where(applied, applied_norm, single("last_norm")),
    }
    singles |= {"next.skips": where(nonfinite | spike, single("skips") + 1, where(applied, 0, single("skips")))}
    columns = {"go": go, "fault": fault, "norm": where(has_gradient > 0, norm, -1), "held": present & ~go}
    columns |= {"factor": factor * unscale, "clipped_norm": norm * factor}
    for name, value in singles.items():
        stages.trace.write_single(name, value)
    for name, value in columns.items():
        stages.trace.write_column(name, value)
    return stages.finish()


def _p_norm(p: float) -> Value:
    return column("peak") if p == math.inf else measured("squares" if p == 2 else "powers", p)


def _norm_across(x: Value, p: float) -> Value:
    """The p-norm over all tensors, with no overflow or underflow on the way."""
    if p == math.inf:
        return across("max", maximum(x, 0))
    unit = clamp(across("max", maximum(x, 0)), 1e-300, 1e300)
    return across("sum", (x / unit) ** p) ** (1 / p) * unit
