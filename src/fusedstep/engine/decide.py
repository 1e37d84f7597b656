"""Stage 3: from the norms to a verdict and a factor for each gradient. It runs where the norms are, and never waits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch

from fusedstep import clip, devices, spike_guard
from fusedstep.engine import ranks
from fusedstep.engine.gather import Work


@dataclass(frozen=True)
class Scaling:
    """How the gradients at hand differ from the true ones, and what is known of them already."""

    loss_scale: float | torch.Tensor | None = None
    divisor: float = 1.0  # the gradients are sums over this much weight
    overflowed: torch.Tensor | None = None
    has_weight: torch.Tensor | None = None  # false if no rank had anything in the window


@dataclass(frozen=True, eq=False)
class Verdict:
    """Tensors on the plan's device. The last three have an element for each parameter."""

    nonfinite: torch.Tensor
    spike: torch.Tensor
    present: torch.Tensor  # there is something to apply
    is_template: torch.Tensor
    grad_norm: torch.Tensor
    l2_norm: torch.Tensor
    clip_factor: torch.Tensor
    loss_scale: torch.Tensor
    norms: torch.Tensor  # L2, of the true gradient; negative where there is no gradient
    faults: torch.Tensor
    clip_factors: torch.Tensor
    unscale: torch.Tensor

    @property
    def applied(self) -> torch.Tensor:
        return self.present & ~(self.nonfinite | self.spike)


def decide(work: Work, figures: torch.Tensor, scaling: Scaling) -> Verdict:
    survey, device = work.survey, work.plan.device
    settings, kind = survey.engine.settings, survey.engine.settings.clip
    loss_scale = devices.constant(1.0 if scaling.loss_scale is None else scaling.loss_scale, device)
    unscale = (loss_scale * scaling.divisor).reciprocal()
    has_gradient, (norms, peaks, p_norms) = figures[0], figures[1:] * unscale

    factors = _own_factors(work, norms)
    clipped = peaks.clamp(max=kind.limit) if isinstance(kind, clip.Value) else peaks * factors
    risks = clipped / work.plan.ceilings  # above 1, the rule would overflow
    l2_norm = ranks.norm(norms, 2)
    totals = [
        has_gradient.amax(),
        risks.amax(),
        l2_norm,
        l2_norm if settings.p == 2 else ranks.norm(p_norms, settings.p),
    ]
    overflowed = None if scaling.overflowed is None else devices.constant(scaling.overflowed, device) != 0
    if overflowed is not None:
        totals[1] = totals[1].masked_fill(overflowed, math.inf)
    if settings.norm_group is not None:
        gathered = ranks.gather(torch.stack(totals), settings.norm_group)
        totals = list(ranks.join(gathered, (math.inf, math.inf, 2, settings.p)))
    any_gradient, risk, l2_norm, grad_norm = totals

    if isinstance(kind, clip.GlobalNorm) and kind.limit < math.inf:
        factor = _factor(kind.limit, grad_norm)
        factors, risks, risk = factors * factor, risks * factor, risk * factor
    nonfinite = ~((l2_norm < math.inf) & (risk <= 1))
    guard = settings.spike_guard
    threshold = math.inf if guard is None else spike_guard.threshold(guard, survey.progress["accepted"])

    # Distributed checkpoints make their template with a step at rate 0 on zero gradients. It must leave no trace
    # but the state.
    may_be_template = survey.is_empty and not any(group.lr for group in survey.options)
    present = any_gradient > 0
    is_template = present & (l2_norm == 0) if may_be_template else devices.constant(False, device)
    if may_be_template:
        present = present & ~is_template
    if scaling.has_weight is not None:
        present = present & devices.constant(scaling.has_weight, device)
    return Verdict(
        nonfinite=nonfinite,
        spike=grad_norm > threshold,
        present=present,
        is_template=is_template,
        grad_norm=grad_norm,
        l2_norm=l2_norm,
        clip_factor=factors.amin(),
        loss_scale=loss_scale,
        norms=norms + (has_gradient - 1),
        faults=~(norms < math.inf) | (risks > 1),
        clip_factors=factors,
        unscale=unscale,
    )


def unanimous(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """A skip in one optimizer is a skip in all."""
    if len(verdicts) == 1:
        return list(verdicts)

    def anywhere(name: str, device: torch.device) -> torch.Tensor:
        return reduce(torch.logical_or, [devices.move(getattr(verdict, name), device) for verdict in verdicts])

    return [
        dataclasses.replace(v, nonfinite=anywhere("nonfinite", v.norms.device), spike=anywhere("spike", v.norms.device))
        for v in verdicts
    ]


def _factor(limit: float, norm: torch.Tensor) -> torch.Tensor:
    # torch adds 1e-6 to the norm. That is kept for its results' sake, but never so as to distort a tiny limit.
    return (limit / (norm + min(1e-6, 1e-4 * limit))).clamp(max=1)


def _own_factors(work: Work, norms: torch.Tensor) -> torch.Tensor:
    """The clipping that needs no other tensor's gradient."""
    survey, kind = work.survey, work.survey.engine.settings.clip
    factors = torch.ones_like(norms)
    if isinstance(kind, clip.PerTensorNorm | clip.LaggedNorm) and kind.limit < math.inf:
        factors = _factor(kind.limit, norms)
        if isinstance(kind, clip.LaggedNorm):
            last = torch.tensor(survey.progress["last_norm"], dtype=torch.float64, device=devices.CPU)
            factors = factors.clamp(max=_factor(kind.limit, last).item())
    limits = [group.tensor_limit for group in survey.options]
    for limit in set(limits):
        if limit is not None and work.plan.roster.params:
            applies = np.array([own == limit for own in limits])[work.plan.roster.groups]
            factors = torch.where(devices.upload(applies, norms.device), _factor(limit, norms), factors)
    return factors
