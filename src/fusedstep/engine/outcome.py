"""Stage 5: the verdict reaches the host, which books the step and writes the report."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusedstep import clip, devices, spike_guard
from fusedstep.engine import progress
from fusedstep.engine.core import Engine, Survey
from fusedstep.engine.decide import Scaling, Verdict
from fusedstep.engine.gather import Work
from fusedstep.engine.plan import Plan
from fusedstep.report import DivergedError, Reason, StepReport, TensorStats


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
    """One verdict on its way to the host. It holds no gradient, and once it is booked no state.

    Make it before the update is launched: the host can then learn the verdict while the update still runs.
    """

    def __init__(self, work: Work, verdict: Verdict) -> None:
        self._plan: Plan | None = work.plan
        self._names = work.plan.roster.names
        self.present = work.gradients.present
        self.backends = work.backends
        self.place, self.applied, self.nonfinite = verdict.place, verdict.applied, verdict.nonfinite
        head = verdict.place.vector([getattr(verdict, name) for name in _Head._fields])
        self._verdict = devices.Readback(verdict.place.xp.concatenate([head, verdict.norms, verdict.faults]))
        self._stats: devices.Readback | None = None

    def add_stats(self, norms: devices.Numbers | None) -> None:
        if norms is not None and self._plan is not None:
            self._stats = devices.Readback(self._plan.mesh.join(norms, (2, 2)))

    @property
    def head(self) -> _Head:
        return _Head(*self._verdict.result()[: len(_Head._fields)].tolist())

    def book(self, engine: Engine | None) -> _Head:
        head, plan, self._plan = self.head, self._plan, None
        if plan is not None and engine is not None:
            if head.reason is None:
                plan.counts += self.present
            elif not head.is_template:
                plan.retract(engine)
            plan.created = []
        return head

    def _per_tensor(self) -> np.ndarray:
        return self._verdict.result()[len(_Head._fields) :].reshape(2, -1)

    def faulty(self) -> list[str]:
        return [self._names[i] for i in self._per_tensor()[1].nonzero()[0]]

    def stats(self) -> dict[str, TensorStats]:
        if self._stats is None:
            return {}
        rows = zip(self._names, self._per_tensor()[0].tolist(), *self._stats.result().tolist(), strict=False)
        return {name: TensorStats(*norms) for name, *norms in rows if not norms[0] < 0}


class Conclusion:
    """The end of one optimizer's step. Inside backward there is an outcome for each tensor, otherwise one in all.

    It is part of no reference cycle, so a deleted optimizer frees its state at once, even if its reports are kept.
    """

    def __init__(self, survey: Survey, outcomes: Sequence[Outcome], scaling: Scaling, is_idle: bool) -> None:
        """`is_idle`: no optimizer of this step found a gradient, though one was expected."""
        self._engine = weakref.ref(survey.engine)
        self._settings, self._record = survey.engine.settings, survey.progress
        self._roster, self._threshold = survey.roster, survey.spike_threshold
        self._rates = tuple(survey.shown_rates())
        self._scaling = scaling
        self._is_idle = is_idle
        self._heads: list[_Head] | None = None
        self.outcomes = outcomes
        self.is_known = all(outcome.place.is_host for outcome in outcomes)

    def book(self) -> list[_Head]:
        """Advances the counts, once. Warnings and errors are left with the engine, so none can cut this short."""
        if self._heads is not None:
            return self._heads
        engine = self._engine()
        heads = self._heads = [outcome.book(engine) for outcome in self.outcomes]
        reasons = {head.reason for head in heads}
        self.reason, self.overflowed = first_reason(reasons), "nonfinite" in reasons
        self.faulty = [name for outcome in self.outcomes for name in outcome.faulty()] if self.overflowed else []
        self.grad_norm = math.hypot(*[head.grad_norm for head in heads])
        self.l2_norm = math.hypot(*[head.l2_norm for head in heads])
        self._advance(heads)
        if engine is not None and (self.reason or self.faulty):
            self._complain(engine, heads)
        return heads

    def _advance(self, heads: list[_Head]) -> None:
        record = self._record
        if self.reason is None:
            record["step"] += 1
            record["last_norm"] = math.hypot(*[head.l2_norm for head in heads if head.reason is None])
        if self.reason != "no gradients":  # inside backward, an applied step may still have skipped some tensors
            record["skips"] = record["skips"] + 1 if self.reason or self.overflowed else 0
        self._step = record["step"]
        # Another optimizer's spike says nothing about this one's norm.
        is_spike = self.reason == "spike" and self.grad_norm > self._threshold
        if (guard := self._settings.spike_guard) is not None and (is_spike or self.reason is None):
            accepted, rejected = progress.read_history(record["accepted"]), progress.read_history(record["rejected"])
            spike_guard.observe(guard, accepted, rejected, self.grad_norm, is_spike)
            record["accepted"], record["rejected"] = map(progress.write_history, (accepted, rejected))

    def _complain(self, engine: Engine, heads: list[_Head]) -> None:
        skips, limit = self._record["skips"], self._settings.max_skips
        if self.reason != "no gradients" and limit is not None and skips >= limit:
            engine.failure = DivergedError(f"{skips} steps in a row were skipped: {self._cause()}", tuple(self.faulty))
        if self.faulty and self._scaling.loss_scale is None and self._scaling.overflowed is None:
            engine.warn_once("nonfinite", f"fusedstep skipped an update: {self._cause()}. It will not say so again.")
        if self.reason == "no gradients" and self._is_idle and not any(head.is_template for head in heads):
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

    def write(self) -> StepReport:
        heads = self.book()
        factors = [head.clip_factor for head in heads if head.reason is None]
        return StepReport(
            applied=self.reason is None,
            reason=self.reason,
            step=self._step,
            grad_norm=self.grad_norm,
            clip_factor=None if isinstance(self._settings.clip, clip.Value) else min(factors, default=1.0),
            lr=self._rates,
            loss_scale=heads[0].loss_scale if heads else float(self._scaling.loss_scale or 1),
            nonfinite=tuple(self.faulty),
            backends=tuple(sorted({name for outcome in self.outcomes for name in outcome.backends})),
            parameters=self._roster.by_name,
            tensors={name: stats for outcome in self.outcomes for name, stats in outcome.stats().items()},
            optimizers={},
            loss=None,
            seconds=None,
            extras={},
        )
