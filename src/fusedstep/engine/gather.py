"""Stage 1: collect the tensors of a step, and make sure that kernels may touch them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

import numpy as np
import torch

from fusedstep.backends.base import Launch
from fusedstep.engine.core import Survey
from fusedstep.engine.gradients import Gradients
from fusedstep.engine.plan import Batch, Plan
from fusedstep.engine.roster import Roster
from fusedstep.tracing.program import Program

_grad = attrgetter("grad")


@dataclass(frozen=True, eq=False)
class Work:
    survey: Survey
    plan: Plan
    gradients: Gradients
    state_arrays: list[torch.Tensor]
    backends: set[str] = field(default_factory=set)  # those that have been given a launch

    @cached_property
    def batches(self) -> list[Batch]:
        """Those with a gradient."""
        present = self.gradients.present
        return [batch for batch in self.plan.batches if np.count_nonzero(present[batch.index])]

    def launch(self, batch: Batch, program: Program) -> Launch:
        backend, launch = self.plan.launch(self.survey, batch, program, self.gradients)
        self.backends.add(backend.name)
        return launch


def gather(survey: Survey, given: Mapping[int, torch.Tensor] | None = None, only: int | None = None) -> Work:
    """`given` has gradients by their parameter's `id`, in place of `.grad`. `only` picks one place in the roster."""
    if survey.engine.view is not None:
        raise RuntimeError(f"cannot step inside `with {survey.engine.view}():`, which restores the weights on leaving")
    roster = survey.roster if only is None else survey.roster.singles[only]
    found = list(map(_grad, roster.params)) if given is None else [given.get(id(p)) for p in roster.params]
    last = survey.engine.plans.get(only)
    gradients = Gradients(roster, found, last.familiar if last else None)
    plan, state_arrays = _plan(survey, roster, gradients, only)
    if plan.protect(survey, gradients):
        plan, state_arrays = _plan(survey, roster, gradients, only)
    return Work(survey, plan, gradients, state_arrays)


def _plan(survey: Survey, roster: Roster, gradients: Gradients, key: int | None) -> tuple[Plan, list[torch.Tensor]]:
    plans = survey.engine.plans
    plan = plans.get(key)
    if plan is None or (state_arrays := plan.still_holds(survey, roster, gradients)) is None:
        plan = plans[key] = Plan(survey, roster, gradients, plan)
        state_arrays = plan.still_holds(survey, roster, gradients)
        assert state_arrays is not None
    return plan, state_arrays
