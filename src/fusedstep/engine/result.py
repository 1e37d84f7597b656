"""The result of a step: it hands the next progress to the store, complains of a skip, and writes the public report."""

from __future__ import annotations

import math
import struct
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from fusedstep import spike_guard
from fusedstep.compiler import fields
from fusedstep.compiler.fields import Inputs, Verdict
from fusedstep.diagnose import suspects
from fusedstep.engine.params import AttachedModel, Groups, ParamList
from fusedstep.engine.staging import Download
from fusedstep.options import GroupOptions, Settings
from fusedstep.report import DivergedError, Reason, StepReport, TensorStats
from fusedstep.state import progress
from fusedstep.state.progress import Progress
from fusedstep.state.store import Store

NO_TROUBLE = suspects.Diagnosis()
_SINGLES = struct.Struct(f"{len(Verdict._fields)}d")
_as_verdict = partial(tuple.__new__, Verdict)  # `Verdict._make`, without a Python call
_COLUMNS = (*fields.RESULT_COLUMNS, *fields.STATS_COLUMNS)


class StepContext(NamedTuple):
    """What a result needs to know of its optimizer. It holds no state, so reports that are kept keep no state alive."""

    store: weakref.ref[Store]
    settings: Settings
    param_list: ParamList
    options: list[GroupOptions]
    model: AttachedModel | None
    backends: frozenset[str]  # that ran
    reported: Mapping[str, Sequence[int]]  # the rules' own columns of the result, each with its parameters

    @classmethod
    def of(
        cls,
        store: Store,
        settings: Settings,
        groups: Groups,
        backends: frozenset[str],
        reported: Mapping[str, Sequence[int]] = {},
    ) -> StepContext:
        return cls(weakref.ref(store), settings, groups.param_list, groups.options, groups.model, backends, reported)


def first_reason(reasons: Collection[Reason | None]) -> Reason | None:
    """The reason for a step made of parts. It counts as applied if any part was."""
    order: list[Reason | None] = [None, "nonfinite", "spike"]
    return next((reason for reason in order if reason in reasons), "no gradients")


class Result:
    """A copy of the result buffer after one optimizer's step, on the host or on its way there."""

    is_scaled = False  # the gradients carry a loss scale, so an overflow is no surprise
    is_expected = True  # if it has nothing to do, that is not worth a warning
    is_announced = False  # it has given its warning or its error, or has none to give
    created: Mapping[int, torch.Tensor] = {}  # the parameters, by index, whose state was made for this step
    flags: Sequence[torch.Tensor] = ()  # for a loss scale: "applied" and "nonfinite" where the host has yet to see them
    reason: Reason | None = None  # once it is committed
    _is_committed = False
    _bad_weights: list[int] | None = None
    # A Stepper sets these, so that a skip is explained from all that it knows.
    read_loss: Callable[[], float | None] | None = None
    peers: Mapping[Hashable, weakref.ref[Result]] = {}

    def __init__(
        self, context: StepContext, record: Progress, inputs: Inputs, rates: list[float], numbers: bytes | Download
    ) -> None:
        self.context = context
        self._record = record
        self._inputs = inputs
        self._rates = rates
        self._numbers = numbers
        self.is_known = type(numbers) is bytes  # reading it does not wait
        if type(numbers) is bytes:
            self.verdict = _as_verdict(_SINGLES.unpack_from(numbers))

    @cached_property
    def verdict(self) -> Verdict:
        return _as_verdict(_SINGLES.unpack_from(self._read()))

    def column(self, name: str) -> np.ndarray:
        count = len(self.context.param_list.params)
        position = (*_COLUMNS, *(f"{fields.REPORTED}.{own}" for own in self.context.reported)).index(name)
        return np.frombuffer(self._read(), count=count, offset=_SINGLES.size + 8 * count * position)

    def _read(self) -> bytes:
        return self._numbers if isinstance(self._numbers, bytes) else self._numbers.read()

    @property
    def overflowed(self) -> bool:
        return bool(self.verdict.nonfinite)

    @property
    def is_troubled(self) -> bool:
        return self.overflowed or self.reason == "spike"

    def commit(self) -> None:
        """Waits for the verdict, and copies the next progress into the store, once. It neither warns nor raises."""
        if self._is_committed:
            return
        verdict, record = self.verdict, self._record
        self._is_committed = True
        record["step"] = int(verdict.next_step)
        record["skips"] = int(verdict.next_skips)
        record["last_norm"] = verdict.next_last_norm
        if not verdict.applied:
            self.reason = "nonfinite" if verdict.nonfinite else "spike" if verdict.spike else "no gradients"
        elif not verdict.nonfinite:  # inside backward, an applied step may still have skipped some tensors
            self.is_announced = True
        if self.context.settings.spike_guard is not None:
            self._tell_the_guard(self.context.settings.spike_guard)
        if self.created:
            self._retract_unused_state()
        if verdict.nonfinite and self.is_known:  # now, before the user mends or reloads the weights
            self._bad_weights = suspects.bad_weights(self.context.param_list)

    def _retract_unused_state(self) -> None:
        created, self.created = self.created, {}
        store = self.context.store()
        if store is not None and not self.verdict.is_template:
            goes = self.column("go")
            store.retract([param for index, param in created.items() if not goes[index]])

    def _tell_the_guard(self, guard: spike_guard.SpikeGuard) -> None:
        record = self._record
        if self._is_own_spike or self.reason is None:
            accepted, rejected = progress.read_history(record["accepted"]), progress.read_history(record["rejected"])
            spike_guard.observe(guard, accepted, rejected, self.verdict.grad_norm, self._is_own_spike)
            record["accepted"] = progress.write_history(accepted)
            record["rejected"] = progress.write_history(rejected)

    @property
    def _is_own_spike(self) -> bool:
        """Another optimizer's spike says nothing of this one's norm."""
        return self.reason == "spike" and self.verdict.grad_norm > self._inputs.spike_threshold

    # Explaining a skip

    @cached_property
    def _faults(self) -> list[int]:
        return self.column("fault").nonzero()[0].tolist() if self.overflowed else []

    def complain(self, warn: Callable[[str, str], None]) -> DivergedError | None:
        self.commit()
        if self.is_announced:
            return None
        self.is_announced = True
        if self.verdict.sums_overflowed or (self._faults and not self.is_scaled):
            warn("nonfinite", f"fusedstep skipped an update: {self._diagnosis.explanation}. It will not say so again.")
        skips, limit = int(self.verdict.next_skips), self.context.settings.max_skips
        if self.reason == "no gradients":
            if not self.is_expected and not self.verdict.is_template:
                warn(
                    "orphans",
                    "the step found no gradients. If the model's parameters were replaced after the optimizer was made "
                    "(by load_state_dict(assign=True), say), the optimizer still holds the old ones.",
                )
        elif limit is not None and skips >= limit:
            message = f"{skips} steps in a row were skipped: {self._diagnosis.explanation}"
            return DivergedError(message, self._diagnosis.suspects)
        return None

    @cached_property
    def _diagnosis(self) -> suspects.Diagnosis:
        results = {key: result for key, peer in self.peers.items() if (result := peer()) is not None}
        return self._diagnose(results or {0: self})

    def _diagnose(self, results: Mapping[Hashable, Result]) -> suspects.Diagnosis:
        return diagnose(results, None if self.read_loss is None else self.read_loss())

    def evidence(self) -> suspects.Evidence:
        self.commit()
        if self._bad_weights is None:
            self._bad_weights = suspects.bad_weights(self.context.param_list) if self.overflowed else []
        return suspects.Evidence(
            param_list=self.context.param_list,
            model_order=() if self.context.model is None else self.context.model.names,
            norms=self.column("norm").tolist(),
            faults=self._faults,
            bad_weights=self._bad_weights,
            overflowed=self.overflowed,
            sums_overflowed=bool(self.verdict.sums_overflowed),
            spike=self.verdict.l2_norm if self._is_own_spike else None,
        )

    # The report

    def report(self) -> StepReport:
        self.commit()
        verdict, count = self.verdict, int(self._inputs.step) + 1
        diagnosis = self._diagnose({0: self}) if self.is_troubled else NO_TROUBLE
        factors = [options.rule.own_factor(count) for options in self.context.options]
        clip_factor = verdict.clip_factor if verdict.applied else 1.0
        return StepReport(
            applied=self.reason is None,
            reason=self.reason,
            step=int(verdict.next_step),
            grad_norm=verdict.grad_norm,
            clip_factor=None if self.context.settings.clipping.clamps else clip_factor,
            lr=tuple(rate * factor for rate, factor in zip(self._rates, factors, strict=True)),
            loss_scale=float(verdict.scale),
            nonfinite=tuple(self.context.param_list.names[index] for index in self._faults),
            backends=tuple(sorted(self.context.backends)),
            parameters=self.context.param_list.by_name,
            tensors=self._stats(),
            optimizers={},
            loss=None,
            seconds=None,
            extras={},
            suspects=diagnosis.suspects,
            cause=diagnosis.cause,
        )

    def _stats(self) -> dict[str, TensorStats]:
        if not self.context.settings.stats:
            return {}
        seen, unseen, change = map(self.column, fields.STATS_COLUMNS)
        norms = self.column("norm"), np.sqrt(seen + unseen), np.sqrt(change)
        rows = zip(self.context.param_list.names, *(column.tolist() for column in norms), strict=True)
        stats = {name: TensorStats(*row) for name, *row in rows if not row[0] < 0}
        for own, indices in self.context.reported.items():
            goes, values = self.column("go"), self.column(f"{fields.REPORTED}.{own}").tolist()
            for index in filter(goes.__getitem__, indices):
                vars(stats[self.context.param_list.names[index]])[own] = values[index]
        return stats


class BucketedResult(Result):
    """Inside backward: the results of a step's buckets, which all began from the same progress, as one."""

    def __init__(
        self, context: StepContext, record: Progress, inputs: Inputs, rates: list[float], buckets: Sequence[Result]
    ) -> None:
        backends = frozenset[str]().union(*(bucket.context.backends for bucket in buckets))
        reported = buckets[0].context.reported if buckets else {}
        self.context = context._replace(backends=backends, reported=reported)
        self._record = record
        self._inputs = inputs
        self._rates = rates
        self._buckets = buckets
        self.is_known = all(bucket.is_known for bucket in buckets)
        self.created = {index: param for bucket in buckets for index, param in bucket.created.items()}
        self.flags = [flags for bucket in buckets for flags in bucket.flags]

    @cached_property
    def verdict(self) -> Verdict:
        verdicts, inputs = [bucket.verdict for bucket in self._buckets], self._inputs
        applied = [verdict for verdict in verdicts if verdict.applied]
        nonfinite = [verdict for verdict in verdicts if verdict.nonfinite]
        return Verdict(
            applied=bool(applied),
            nonfinite=bool(nonfinite),
            spike=False,  # the spike guard and sums over all tensors are refused inside backward
            sums_overflowed=False,
            is_template=any(verdict.is_template for verdict in verdicts),
            grad_norm=math.hypot(*(verdict.grad_norm for verdict in verdicts)),
            l2_norm=math.hypot(*(verdict.l2_norm for verdict in verdicts)),
            clip_factor=min((verdict.clip_factor for verdict in verdicts), default=1.0),
            scale=inputs.loss_scale,
            next_step=applied[0].next_step if applied else inputs.step,
            next_skips=(nonfinite or applied)[0].next_skips if nonfinite or applied else inputs.skips,
            next_last_norm=math.hypot(*(each.next_last_norm for each in applied)) if applied else inputs.last_norm,
        )

    def column(self, name: str) -> np.ndarray:
        """Each tensor's number is that of the bucket which had its gradient."""
        joined = np.full(len(self.context.param_list.params), -1.0 if name == "norm" else 0.0)
        for bucket in self._buckets:
            joined = np.where(bucket.column("norm") < 0, joined, bucket.column(name))
        return joined


def diagnose(results: Mapping[Hashable, Result], loss: float | None) -> suspects.Diagnosis:
    """Of a step that these optimizers took together."""
    return suspects.diagnose({key: result.evidence() for key, result in results.items()}, loss)
