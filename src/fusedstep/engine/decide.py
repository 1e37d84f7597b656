"""Stage 3: from the norms to a verdict and a factor for each gradient. It runs where the norms are, and never waits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from fusedstep import clip
from fusedstep.devices import Numbers, Place
from fusedstep.engine import measure, ranks
from fusedstep.engine.gather import Work


@dataclass(frozen=True)
class Scaling:
    """How the gradients at hand differ from the true ones, and what is known of them already."""

    loss_scale: float | torch.Tensor | None = None
    divisor: float = 1.0  # the gradients are sums over this much weight
    overflowed: torch.Tensor | None = None
    has_weight: torch.Tensor | bool | None = None  # false if no rank had anything in the window


@dataclass(frozen=True, eq=False)
class Verdict:
    """Numbers at the plan's place. The last four have an element for each parameter."""

    place: Place
    nonfinite: Numbers
    spike: Numbers
    present: Numbers  # there is something to apply
    is_template: Numbers
    grad_norm: Numbers
    l2_norm: Numbers
    clip_factor: Numbers
    loss_scale: Numbers
    unscale: Numbers
    norms: Numbers  # L2, of the true gradient; negative where there is no gradient
    faults: Numbers
    clip_factors: Numbers
    clipped_norms: Numbers

    @cached_property
    def applied(self) -> Numbers:
        return self.present & ~(self.nonfinite | self.spike)


def decide(work: Work, figures: Numbers, scaling: Scaling) -> Verdict:
    survey, place, xp = work.survey, work.plan.place, work.plan.place.xp
    settings, kind = survey.engine.settings, survey.engine.settings.clip
    loss_scale = place.number(1.0 if scaling.loss_scale is None else scaling.loss_scale)
    unscale = 1 / (loss_scale * scaling.divisor)
    has_gradient, (norms, peaks, p_norms) = figures[0], figures[1:] * unscale

    factors = _own_factors(work, norms)
    clipped = peaks.clip(max=kind.limit) if isinstance(kind, clip.Value) else peaks * factors
    risks = clipped / work.plan.ceilings  # above 1, the rule would overflow
    any_gradient, risk, l2_norm = has_gradient.max(), risks.max(), ranks.norm(norms, 2, place)
    grad_norm = l2_norm if settings.p == 2 else ranks.norm(p_norms, settings.p, place)
    if scaling.overflowed is not None:
        risk = xp.where(place.number(scaling.overflowed) != 0, math.inf, risk)
    if settings.norm_group is not None:
        gathered = ranks.gather(place.vector([any_gradient, risk, l2_norm, grad_norm]), settings.norm_group, place)
        any_gradient, risk, l2_norm, grad_norm = ranks.join(gathered, (math.inf, math.inf, 2, settings.p), place)

    if isinstance(kind, clip.GlobalNorm) and kind.limit < math.inf:
        factor = _factor(kind.limit, grad_norm)
        factors, risks, risk = factors * factor, risks * factor, risk * factor

    present, is_template = any_gradient > 0, place.put(False)
    if survey.is_empty and not any(group.lr for group in survey.options):
        # Distributed checkpoints make their template with a step at rate 0 on zero gradients. It must leave the
        # state that it made, and no other trace.
        present, is_template = present & (l2_norm != 0), present & (l2_norm == 0)
    if scaling.has_weight is not None:
        present = present & place.put(scaling.has_weight)
    return Verdict(
        place=place,
        nonfinite=~((l2_norm < math.inf) & (risk <= 1)),
        spike=grad_norm > survey.spike_threshold,
        present=present,
        is_template=is_template,
        grad_norm=grad_norm,
        l2_norm=l2_norm,
        clip_factor=factors.min(),
        loss_scale=loss_scale,
        unscale=unscale,
        norms=norms + (has_gradient - 1),
        faults=~(norms < math.inf) | (risks > 1),
        clip_factors=factors,
        clipped_norms=_clipped_norms(work, norms * factors, unscale),
    )


def unanimous(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """A skip in one optimizer is a skip in all."""
    if len(verdicts) == 1:
        return list(verdicts)
    return [
        dataclasses.replace(
            own,
            nonfinite=own.place.any(verdict.nonfinite for verdict in verdicts),
            spike=own.place.any(verdict.spike for verdict in verdicts),
        )
        for own in verdicts
    ]


def _clipped_norms(work: Work, scaled: Numbers, unscale: Numbers) -> Numbers:
    """Clipping by norm only scales a norm. After clipping by value, a rule that uses the norm needs it measured."""
    kind = work.survey.engine.settings.clip
    if isinstance(kind, clip.Value) and any(group.rule.uses_norm for group in work.survey.options):
        return measure.clamped_norms(work, kind.limit / unscale) * unscale
    return scaled


def _factor(limit: float, norm: Numbers) -> Numbers:
    # torch adds 1e-6 to the norm. That is kept for its results' sake, but never so as to distort a tiny limit.
    return (limit / (norm + min(1e-6, 1e-4 * limit))).clip(max=1)


def _own_factors(work: Work, norms: Numbers) -> Numbers:
    """The clipping that needs no other tensor's gradient."""
    survey, kind, place = work.survey, work.survey.engine.settings.clip, work.plan.place
    factors = place.xp.ones_like(norms)
    if isinstance(kind, clip.PerTensorNorm | clip.LaggedNorm) and kind.limit < math.inf:
        factors = _factor(kind.limit, norms)
        if isinstance(kind, clip.LaggedNorm):
            factors = factors.clip(max=float(_factor(kind.limit, np.float64(survey.progress["last_norm"]))))
    limits = [group.tensor_limit for group in survey.options]
    for limit in set(limits):
        if limit is not None and work.plan.roster.params:
            applies = np.array([own == limit for own in limits])[work.plan.roster.groups]
            factors = place.xp.where(place.put(applies), _factor(limit, norms), factors)
    return factors
