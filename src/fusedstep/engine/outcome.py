"""Stage 5: the verdict reaches the host, which books the step and writes the report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusedstep import clip, devices, spike_guard
from fusedstep.engine import progress
from fusedstep.engine.core import Survey
from fusedstep.engine.decide import Scaling, Verdict
from fusedstep.engine.gather import Work
from fusedstep.report import DivergedError, LazyReport, Reason, StepReport, TensorStats


class _Head(NamedTuple):
    """The single numbers of a `Verdict`."""

    nonfinite: float
    spike: float
    present: float
    is_template: float
    grad_norm: float
    l2_norm: float
    clip_factor: float
    loss_scale: float

    @property
    def reason(self) -> Reason | None:
        return "nonfinite" if self.nonfinite else "spike" if self.spike else None if self.present else "no gradients"


def first_reason(reasons: set[Reason | None]) -> Reason | None:
    """The reason for a step made of parts. It counts as applied if any part was."""
    order: list[Reason | None] = [None, "nonfinite", "spike"]
    return next((reason for reason in order if reason in reasons), "no gradients")


class Outcome:
    """One verdict on its way to the host. It holds no gradient.

    Make it before the update is launched: the host can then learn the verdict while the update still runs.
    """

    def __init__(self, work: Work, verdict: Verdict) -> None:
        self.plan = work.plan
        self.present = work.gradients.present
        self.backends = work.backends
        self.applied, self.nonfinite = verdict.applied, verdict.nonfinite  # on the device
        xp = verdict.place.xp
        head = verdict.place.vector([getattr(verdict, name) for name in _Head._fields])
        self._verdict = devices.Readback(xp.concatenate([head, verdict.norms, verdict.faults]))
        self._stats: devices.Readback | None = None

    def add_stats(self, norms: devices.Numbers | None) -> None:
        if norms is not None:
            self._stats = devices.Readback(self.plan.mesh.join(norms, (2, 2)))

    @property
    def head(self) -> _Head:
        return _Head(*self._verdict.result()[: len(_Head._fields)].tolist())

    def _per_tensor(self) -> np.ndarray:
        return self._verdict.result()[len(_Head._fields) :].reshape(2, -1)

    def faulty(self) -> list[str]:
        return [self.plan.roster.names[i] for i in np.flatnonzero(self._per_tensor()[1])]

    def stats(self) -> dict[str, TensorStats]:
        if self._stats is None:
            return {}
        rows = zip(self.plan.roster.names, self._per_tensor()[0].tolist(), *self._stats.result().tolist(), strict=False)
        return {name: TensorStats(*norms) for name, *norms in rows if not norms[0] < 0}


class Conclusion:
    """The end of one optimizer's step. Inside backward there is an outcome for each tensor, otherwise one in all."""

    def __init__(self, survey: Survey, outcomes: Sequence[Outcome], scaling: Scaling) -> None:
        self._survey = survey
        self._loss_scale = scaling.loss_scale
        self._rates = tuple(survey.shown_rates())
        self._expects_overflow = scaling.loss_scale is not None or scaling.overflowed is not None
        self.outcomes = outcomes
        self.is_known = all(outcome.plan.place.is_host for outcome in outcomes)
        self.had_gradients = any(outcome.present.any() for outcome in outcomes)
        self.has_company = False  # some optimizer of this step had gradients, or was not meant to
        self._booked = False
        self.report: StepReport = LazyReport(self._write)
        survey.engine.pending, survey.engine.report = self.book, self.report

    def book(self) -> None:
        """Advances the counts. Warnings and errors are left with the engine, so that none can cut this short."""
        if self._booked:
            return
        self._booked = True
        survey, record, settings = self._survey, self._survey.progress, self._survey.engine.settings
        heads = self._heads = [outcome.head for outcome in self.outcomes]
        for outcome, head in zip(self.outcomes, heads, strict=True):
            if head.reason is None:
                outcome.plan.counts += outcome.present
            elif not head.is_template:
                outcome.plan.retract(survey)
            outcome.plan.created = []
        self.faulty = [name for outcome in self.outcomes for name in outcome.faulty()]
        reasons = {head.reason for head in heads}
        self.overflowed = "nonfinite" in reasons
        self.reason = first_reason(reasons)
        self.grad_norm = math.hypot(*(head.grad_norm for head in heads))
        self.l2_norm = math.hypot(*(head.l2_norm for head in heads))

        if self.reason is None:
            record["step"] += 1
            record["skips"] = 0
            record["last_norm"] = math.hypot(*(head.l2_norm for head in heads if head.reason is None))
        elif self.reason != "no gradients":
            record["skips"] += 1
            if settings.max_skips is not None and record["skips"] >= settings.max_skips:
                message = f"{record['skips']} steps in a row were skipped: {self._cause()}"
                survey.engine.failure = DivergedError(message, tuple(self.faulty))
        self._step = record["step"]
        if (guard := settings.spike_guard) is not None and self.reason in (None, "spike"):
            # Another optimizer's spike says nothing about this one's norm.
            is_spike = self.grad_norm > survey.spike_threshold
            if is_spike or self.reason is None:
                histories = [progress.read_history(record["accepted"]), progress.read_history(record["rejected"])]
                spike_guard.observe(guard, histories[0], histories[1], self.grad_norm, is_spike)
                record["accepted"], record["rejected"] = map(progress.write_history, histories)
        self._warn()

    def _warn(self) -> None:
        engine = self._survey.engine
        if self.faulty and not self._expects_overflow:
            engine.warn_once(
                "nonfinite", f"fusedstep skipped an update: {self._cause()}. Later skips are not announced."
            )
        if self.reason == "no gradients" and not self.has_company and not any(h.is_template for h in self._heads):
            engine.warn_once(
                "orphans",
                "the step found no gradients. If the model's parameters were replaced after the optimizer was made "
                "(by load_state_dict(assign=True), say), the optimizer still holds the old ones.",
            )

    def _cause(self) -> str:
        if self.reason == "spike":
            return f"the gradient norm ({self.grad_norm:.3g} here) is a spike"
        if not self.faulty:
            return "a gradient of another optimizer or rank is non-finite"
        more = f" and {len(self.faulty) - 10} more" if len(self.faulty) > 10 else ""
        return f"the gradient is non-finite, or too large to square, in {', '.join(self.faulty[:10])}{more}"

    def _write(self) -> StepReport:
        self.book()
        by_value = isinstance(self._survey.engine.settings.clip, clip.Value)
        factors = [head.clip_factor for head in self._heads if head.reason is None]
        return StepReport(
            applied=self.reason is None,
            reason=self.reason,
            step=self._step,
            grad_norm=self.grad_norm,
            clip_factor=None if by_value else min(factors, default=1.0),
            lr=self._rates,
            loss_scale=self._heads[0].loss_scale if self._heads else float(self._loss_scale or 1),
            nonfinite=tuple(self.faulty),
            backends=tuple(sorted({name for outcome in self.outcomes for name in outcome.backends})),
            parameters=self._survey.roster.by_name,
            tensors={name: stats for outcome in self.outcomes for name, stats in outcome.stats().items()},
            optimizers={},
            loss=None,
            seconds=None,
            extras={},
        )
