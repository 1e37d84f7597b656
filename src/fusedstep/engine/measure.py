"""Stage 2, the first pass: read every gradient and take its norms."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import torch

from fusedstep import devices, programs
from fusedstep.devices import Numbers
from fusedstep.engine.gather import Work
from fusedstep.engine.plan import Batch
from fusedstep.tracing import prelude


def measure(work: Work) -> Numbers:
    """Four float64 rows with a column a parameter, over all of its shards.

    They are: 1 if it has a gradient, and that gradient's L2 norm, largest size and p-norm. A gradient with a
    non-finite element has a non-finite L2 norm, and no other has.
    """
    plan, p = work.plan, work.survey.engine.settings.p
    figures = np.zeros((4, len(plan.ceilings)))
    figures[0, : len(work.gradients.present)] = work.gradients.present
    table = plan.place.put(figures)
    for batch in work.batches:
        for row, norms in enumerate(_norms(work, batch, p), 1):
            table[row, batch.placed_index] = norms
    return plan.mesh.join(table, (math.inf, 2, math.inf, p))


def _norms(work: Work, batch: Batch, p: float) -> tuple[Numbers, ...]:
    what = programs.Measurement(batch.recipe.gradient, devices.sum_type(batch.device), absolute=p == 1)
    peak, *sums = _totals(work, batch, what, {})
    other_power = p not in (1, 2, math.inf)
    if other_power or _may_leave_range(what, peak):
        # The sums are taken again, of the gradient over its largest element.
        unit = peak.clip(1e-300, 1e300) if what.sums == "f64" else peak.clip(1e-30, 1e30)
        what = dataclasses.replace(what, power=other_power, rescaled=True)
        _, *sums = _totals(work, batch, what, {"rescale": 1 / unit, "p": p})
        l2, other = sums[0] ** 0.5 * unit, sums[-1] ** (1 / p) * unit
    else:
        l2, other = sums[0] ** 0.5, sums[-1]
    return l2, peak, l2 if p == 2 else peak if p == math.inf else other


def clamped_norms(work: Work, limit: Numbers) -> Numbers:
    """One more pass: each gradient's L2 norm with its elements held to ±`limit`."""
    table = work.plan.place.put(np.zeros((1, len(work.plan.ceilings))))
    for batch in work.batches:
        what = programs.Measurement(batch.recipe.gradient, devices.sum_type(batch.device), clamped=True)
        table[0, batch.placed_index] = _totals(work, batch, what, {"limit": limit})[1] ** 0.5
    return work.plan.mesh.join(table, (2,))[0]


def _may_leave_range(what: programs.Measurement, peak: Numbers) -> bool:
    """Whether squares may overflow or vanish. In float64, those of narrower types cannot."""
    if what.sums == "f32":
        return True
    if what.gradient is not torch.float64:
        return False
    return isinstance(peak, torch.Tensor) or bool(((peak > 1e140) | ((peak > 0) & (peak < 1e-140))).any())


def _totals(work: Work, batch: Batch, what: programs.Measurement, inputs: dict[str, prelude.Column]) -> Numbers:
    program, place = programs.measure(what), work.plan.place
    scalars, _ = prelude.evaluate(program, inputs, len(batch.members), place)
    totals = work.launch(batch, program)(batch.pick(work.gradients), scalars)
    return place.put(totals).T
