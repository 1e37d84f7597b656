"""Stage 4, the second pass: load, apply the rule, store."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch

from fusedstep import clip, devices, programs
from fusedstep.backends.base import Launch
from fusedstep.engine import ranks, shards
from fusedstep.engine.decide import Verdict
from fusedstep.engine.gather import Work
from fusedstep.engine.layout import ROW_COUNTS
from fusedstep.engine.plan import Batch
from fusedstep.formats import floats, noise
from fusedstep.tracing import prelude

_NORM_PART = 2**20  # elements widened at a time


@dataclass(frozen=True, eq=False)
class _Ready:
    batch: Batch
    launch: Launch
    scalars: torch.Tensor
    carried: dict[str, devices.Numbers]
    row_counts: torch.Tensor | None  # of the rows in the gradient, after this step


class Update:
    """Making one does all that can fail: compiling, and working out the scalars. `run` then only writes."""

    def __init__(self, work: Work, verdict: Verdict) -> None:
        self._work = work
        self._verdict = verdict
        self._stats = work.survey.engine.settings.stats
        self._skipped = work.plan.place.is_host and not verdict.applied
        # A skipped step still has statistics to take.
        self._ready = [self._prepare(batch) for batch in work.batches if self._stats or not self._skipped]

    def _prepare(self, batch: Batch) -> _Ready:
        work = self._work
        program = programs.update(dataclasses.replace(batch.recipe, gated=True) if self._skipped else batch.recipe)
        inputs, rows, row_counts = self._inputs(batch, program.inputs), len(batch.members), None
        if batch.by_row:
            rows = len(work.gradients.tensors[batch.members[0]])
            row_counts = self._row_inputs(batch, inputs)
        scalars, carried = prelude.evaluate(program, inputs, rows, work.plan.place)
        return _Ready(batch, work.launch(batch, program), scalars, carried, row_counts)

    def _inputs(self, batch: Batch, wanted: list[str]) -> dict[str, prelude.Column]:
        survey, plan, verdict = self._work.survey, self._work.plan, self._verdict
        settings = survey.engine.settings
        groups = [survey.options[g].rule.inputs() | {"lr": survey.rates[g]} for g in batch.groups]
        inputs: dict[str, prelude.Column] = dict(groups[0])
        if len(groups) > 1:
            inputs = {name: np.array([group[name] for group in groups])[batch.group_of] for name in inputs}
        counts = plan.counts[batch.index]
        inputs["t"] = inputs["count"] = int(counts[0]) + 1 if (counts == counts[0]).all() else counts + 1
        clip_factors = verdict.clip_factors[batch.placed_index]
        inputs["factor"] = clip_factors * verdict.unscale
        inputs["applied"] = verdict.applied
        inputs["decay"] = settings.ema or 0.0
        if isinstance(settings.clip, clip.Value):
            inputs["limit"] = settings.clip.limit
        if "grad_norm" in wanted:
            inputs["grad_norm"] = verdict.clipped_norms[batch.placed_index]
        if "noise" in wanted:
            seed, step = survey.progress["seed"], survey.progress["step"]
            inputs["noise"] = noise.keys(seed, step, batch.places, batch.first_elements)
        return inputs | {key: vector[batch.placed_index] for key, vector in plan.carried.items()}

    def _row_inputs(self, batch: Batch, inputs: dict[str, prelude.Column]) -> torch.Tensor | None:
        work, [i] = self._work, batch.members
        gradient, rows = work.gradients.tensors[i], work.gradients.rows.get(i)
        place = work.plan.place
        touched = place.put(True)
        if batch.recipe.some_rows and gradient.numel():
            within = tuple(range(1, gradient.dim()))
            touched = place.put(
                (gradient.amax(within) != 0) | (gradient.amin(within) != 0) if within else gradient != 0
            )
        inputs["touched"] = touched
        if not batch.recipe.rule.counts_rows:
            return None
        counts = place.put(self._row_counts(i) if rows is None else self._row_counts(i).index_select(0, rows))
        inputs["t"] = devices.tensor((counts + touched).clip(min=1)).double()
        return devices.move(devices.tensor(counts + (touched & self._verdict.applied)), batch.device)

    def _row_counts(self, i: int) -> torch.Tensor:
        return shards.local(self._work.survey.state[self._work.plan.roster.params[i]][ROW_COUNTS])

    def _whole_table_norm(self, i: int) -> devices.Numbers:
        weight, plan = shards.real(self._work.plan.roster.params[i]), self._work.plan
        parts = weight.reshape(len(weight), -1).split(max(_NORM_PART // max(weight[0].numel(), 1), 1))
        rows = torch.cat([torch.linalg.vector_norm(part, dim=1, dtype=floats.arithmetic(part.dtype)) for part in parts])
        return ranks.norm(plan.place.put(devices.move(rows, plan.place.device).double()), 2, plan.place)

    def run(self) -> devices.Numbers | None:
        """With statistics, returns this rank's norms of the weights and of their changes, a column a parameter."""
        work, plan = self._work, self._work.plan
        squares = plan.place.put(np.zeros((2, len(plan.ceilings)))) if self._stats else None
        for ready in self._ready:
            batch = ready.batch
            totals = ready.launch(batch.pick(work.gradients), ready.scalars)
            if squares is not None:
                squares[:, batch.placed_index] = plan.place.put(totals).T
                if (i := batch.members[0]) in work.gradients.rows:  # the launch saw some rows only
                    squares[0, i] = self._whole_table_norm(i) ** 2
            for key, new in ready.carried.items():
                present, vector = plan.place.put(work.gradients.present[batch.index]), plan.carried[key]
                vector[batch.placed_index] = plan.place.xp.where(present, new, vector[batch.placed_index])
            if ready.row_counts is not None:
                counts, rows = self._row_counts(batch.members[0]), work.gradients.rows.get(batch.members[0])
                counts.copy_(ready.row_counts) if rows is None else counts.index_copy_(0, rows, ready.row_counts)
        if not self._skipped:
            params, present = plan.roster.params, work.gradients.present
            mark_written(params if present.all() else list(compress(params, present)), plan.roster.is_plain)
            torch.autograd.graph.increment_version(work.state_arrays)
        return None if squares is None else squares**0.5


def mark_written(params: list[torch.Tensor], is_plain: bool = False) -> None:
    """Tells autograd and autocast, which cannot see a kernel's writes."""
    torch.autograd.graph.increment_version(params)
    if not is_plain:  # a DTensor and its shard have a counter each
        torch.autograd.graph.increment_version(shards.all_local(params))
    torch.clear_autocast_cache()
