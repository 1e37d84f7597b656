"""A step, in its five stages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from fusedstep.engine import entries
from fusedstep.engine.core import Owner, Survey
from fusedstep.engine.decide import Scaling, decide, unanimous
from fusedstep.engine.gather import Work, gather
from fusedstep.engine.measure import measure
from fusedstep.engine.outcome import Conclusion, Outcome
from fusedstep.engine.update import Update
from fusedstep.report import LazyReport


def attempt(
    surveys: Sequence[Survey], given: Mapping[int, torch.Tensor] | None, scaling: Scaling, only: int | None = None
) -> list[Outcome]:
    """Updates all of these optimizers, or none. Nothing is written before everything that can fail has passed."""
    works: list[Work] = []
    with entries.outside_autograd(), np.errstate(all="ignore"):  # infinities and NaNs are what a verdict is about
        try:
            works.extend(gather(survey, given, only) for survey in surveys)
            figures = [measure(work) for work in works]
            verdicts = unanimous([decide(work, found, scaling) for work, found in zip(works, figures, strict=True)])
            outcomes = [Outcome(work, verdict) for work, verdict in zip(works, verdicts, strict=True)]
            updates = {
                outcome: Update(work, verdict)
                for work, verdict, outcome in zip(works, verdicts, outcomes, strict=True)
                if work.survey.engine.delegate is None
            }
            for survey, outcome in zip(surveys, outcomes, strict=True):
                if survey.engine.delegate is not None:
                    survey.engine.delegate(outcome.head.reason is None)
        except BaseException:
            for work in works:
                work.plan.retract(work.survey.engine)
            raise
        stats = {outcome: update.run() for outcome, update in updates.items()}
        for outcome, norms in stats.items():
            outcome.add_stats(norms)
    return outcomes


def step(owners: Sequence[Owner], given: Mapping[int, torch.Tensor] | None, scaling: Scaling) -> list[Conclusion]:
    """Call this with signals held back, and `announce` after it."""
    surveys = begin(owners)
    outcomes = attempt(surveys, given, scaling)
    return conclude(surveys, [[outcome] for outcome in outcomes], scaling)


def begin(owners: Sequence[Owner]) -> list[Survey]:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a fusedstep step cannot be captured in a CUDA graph: its counts and rates are the host's")
    announce(owners, wait=True)
    return [Survey.of(owner) for owner in owners]


def conclude(surveys: Sequence[Survey], outcomes: Sequence[Sequence[Outcome]], scaling: Scaling) -> list[Conclusion]:
    is_idle = scaling.has_weight is None and not any(np.count_nonzero(o.present) for own in outcomes for o in own)
    conclusions = [Conclusion(survey, own, scaling, is_idle) for survey, own in zip(surveys, outcomes, strict=True)]
    for survey, conclusion in zip(surveys, conclusions, strict=True):
        survey.engine.pending, survey.engine.report = conclusion.book, LazyReport(conclusion.write)
        if conclusion.is_known:
            survey.engine.settle()
    return conclusions


def announce(owners: Sequence[Owner], wait: bool = False) -> None:
    """Gives the warnings and the error that booked steps have left. With `wait`, the last step is booked first."""
    engines = [owner._engine for owner in owners]
    if wait:
        for engine in engines:
            engine.settle()
    failures = [engine.failure for engine in engines if engine.failure is not None]
    for engine in engines:
        engine.failure = None
        engine.give_warnings()
    if failures:
        raise max(failures, key=lambda failure: len(failure.tensors))
