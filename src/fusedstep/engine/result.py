"""Reads a step's verdict when it has reached the host: books the step, complains, and writes the public report."""

from __future__ import annotations

import math
import struct
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedstep import spike_guard
from fusedstep.diagnose import suspects
from fusedstep.engine.params import Groups
from fusedstep.options import Settings
from fusedstep.report import DivergedError, Reason, StepReport, TensorStats
from fusedstep.state import progress
from fusedstep.state.progress import Progress
from fusedstep.state.store import Store
from fusedstep.util import devices

COLUMNS = ("norm", "fault", "go")  # the norm is negative where there is no gradient
STATS = ("weight_squares", "unseen_squares", "change_squares")
NO_TROUBLE = suspects.Diagnosis()


class Head(NamedTuple):
    """The singles of a verdict. `COLUMNS` follow them."""

    applied: float
    nonfinite: float
    spike: float
    is_template: float
    grad_norm: float
    l2_norm: float
    applied_norm: float  # the L2 norm over the tensors that were updated
    clip_factor: float
    scale: float


_HEAD = struct.Struct(f"{len(Head._fields)}d")


class Verdict:
    """One result buffer, on the host or on its way there."""

    stats: bytes | devices.Readback | None = None
    flags: torch.Tensor | None = None  # "applied" and "nonfinite" on the device, for a loss scale

    def __init__(self, numbers: bytes | devices.Readback, backends: frozenset[str]) -> None:
        self._numbers, self.backends, self.is_known = numbers, backends, type(numbers) is bytes
        if type(numbers) is bytes:
            self.head = Head(*_HEAD.unpack_from(numbers))

    @cached_property
    def head(self) -> Head:
        return Head(*_array(self._numbers)[: len(Head._fields)].tolist())

    def column(self, name: str) -> np.ndarray:
        column: np.ndarray = _array(self._numbers)[len(Head._fields) :].reshape(len(COLUMNS), -1)[COLUMNS.index(name)]
        return column


def _array(numbers: bytes | devices.Readback) -> np.ndarray:
    return np.frombuffer(numbers) if isinstance(numbers, bytes) else numbers.result()


def first_reason(reasons: Collection[Reason | None]) -> Reason | None:
    """The reason for a step made of parts. It counts as applied if any part was."""
    order: list[Reason | None] = [None, "nonfinite", "spike"]
    return next((reason for reason in order if reason in reasons), "no gradients")


class Report:
    """One optimizer's step. Inside backward it has a verdict for each bucket, otherwise one.

    It holds no gradient and no state, so a deleted optimizer frees its state at once, even if its reports are kept.
    """

    # A Stepper sets these, so that a skip is explained from all that it knows.
    read_loss: Callable[[], float | None] | None = None
    peers: Mapping[Hashable, weakref.ref[Report]] = {}

    def __init__(
        self,
        store: Store,
        record: Progress,
        settings: Settings,
        groups: Groups,
        rates: list[float],
        threshold: float,
        scale: Any,
        is_scaled: bool,
    ) -> None:
        self._store, self._record, self._settings = weakref.ref(store), record, settings
        self._param_list, self._options, self._rates = groups.param_list, groups.options, rates
        self._model_order = groups.model.names if groups.model else {}
        self._count, self._threshold, self._scale = self._record["step"] + 1, threshold, scale
        self._created: list[tuple[Verdict, dict[int, torch.Tensor]]] = []
        self._is_booked = False
        self._bad_weights: list[int] | None = None
        self.is_scaled = is_scaled
        self.verdicts: list[Verdict] = []
        self.is_known = True  # reading it does not wait
        self.is_expected = False  # that it has nothing to do; it is not worth a warning then

    def add(self, verdict: Verdict, created: dict[int, torch.Tensor], had_gradients: bool) -> None:
        """`created` has the parameters, by place, whose state was made for this verdict."""
        self.verdicts.append(verdict)
        self.is_known &= verdict.is_known
        self.is_expected |= had_gradients
        if created:
            self._created.append((verdict, created))

    def book(self) -> bool:
        """Advances the optimizer's progress, once, and says whether all went well. It neither warns nor raises."""
        if not self._is_booked:
            self._book()
        return self.reason is None and not self.overflowed

    def _book(self) -> None:
        record, verdicts = self._record, self.verdicts
        head = self._head = (
            verdicts[0].head if len(verdicts) == 1 else _combined([v.head for v in verdicts], self._scale)
        )
        self._is_booked, self.overflowed, self.l2_norm = True, bool(head.nonfinite), head.l2_norm
        self.reason: Reason | None = None
        if head.applied:
            record["step"], record["last_norm"] = record["step"] + 1, head.applied_norm
        else:
            self.reason = "nonfinite" if head.nonfinite else "spike" if head.spike else "no gradients"
        if self.reason != "no gradients":  # inside backward, an applied step may still have skipped some tensors
            record["skips"] = record["skips"] + 1 if self.reason or self.overflowed else 0
        self.is_troubled = self.overflowed or self.reason == "spike"
        self._step, self._skips = record["step"], record["skips"]
        if self._settings.spike_guard is not None:
            self._tell_the_guard(self._settings.spike_guard)
        for verdict, created in self._created:
            if (store := self._store()) is not None and not verdict.head.is_template:
                store.retract(param for index, param in created.items() if not verdict.column("go")[index])
        self._created = []
        if self.overflowed and self.is_known:  # now, before the user mends or reloads the weights
            self._bad_weights = suspects.bad_weights(self._param_list)

    def _tell_the_guard(self, guard: spike_guard.SpikeGuard) -> None:
        record, norm = self._record, self._head.grad_norm
        is_spike = self.reason == "spike" and norm > self._threshold  # another optimizer's says nothing of this norm
        if is_spike or self.reason is None:
            accepted, rejected = progress.read_history(record["accepted"]), progress.read_history(record["rejected"])
            spike_guard.observe(guard, accepted, rejected, norm, is_spike)
            record["accepted"], record["rejected"] = map(progress.write_history, (accepted, rejected))

    @cached_property
    def _faults(self) -> list[int]:
        faults = (verdict.column("fault").nonzero()[0] for verdict in self.verdicts if verdict.head.nonfinite)
        return [index for indices in faults for index in indices.tolist()]

    def complain(self, warn: Callable[[str, str], None]) -> DivergedError | None:
        if self.book():
            return None
        if self._faults and not self.is_scaled:
            warn("nonfinite", f"fusedstep skipped an update: {self._diagnosis.explanation}. It will not say so again.")
        if self.reason == "no gradients":
            if not self.is_expected and not self._head.is_template:
                warn(
                    "orphans",
                    "the step found no gradients. If the model's parameters were replaced after the optimizer was made "
                    "(by load_state_dict(assign=True), say), the optimizer still holds the old ones.",
                )
        elif (limit := self._settings.max_skips) is not None and self._skips >= limit:
            suspects, _, explanation = self._diagnosis
            return DivergedError(f"{self._skips} steps in a row were skipped: {explanation}", suspects)
        return None

    @cached_property
    def _diagnosis(self) -> suspects.Diagnosis:
        parts = {key: part for key, peer in self.peers.items() if (part := peer()) is not None}
        return self._diagnose(parts or {0: self})

    def _diagnose(self, parts: Mapping[Hashable, Report]) -> suspects.Diagnosis:
        return diagnose(parts, None if self.read_loss is None else self.read_loss())

    def evidence(self) -> suspects.Evidence:
        self.book()
        if self._bad_weights is None:
            self._bad_weights = suspects.bad_weights(self._param_list) if self.overflowed else []
        norms = np.full(len(self._param_list.names), -1.0)
        for verdict in self.verdicts:
            norms = np.maximum(norms, verdict.column("norm")[: len(norms)])
        spike = self.l2_norm if self.reason == "spike" and self._head.grad_norm > self._threshold else None
        found = self._faults, self._bad_weights, self.overflowed, spike
        return suspects.Evidence(self._param_list, self._model_order, norms.tolist(), *found)

    def write(self) -> StepReport:
        self.book()
        diagnosis = self._diagnose({0: self}) if self.is_troubled else NO_TROUBLE
        head, rules = self._head, [options.rule for options in self._options]
        return StepReport(
            applied=self.reason is None,
            reason=self.reason,
            step=self._step,
            grad_norm=head.grad_norm,
            clip_factor=None if self._settings.clipping.clamps else head.clip_factor if head.applied else 1.0,
            lr=tuple(rate * rule.own_factor(self._count) for rate, rule in zip(self._rates, rules, strict=True)),
            loss_scale=head.scale,
            nonfinite=tuple(self._param_list.names[index] for index in self._faults),
            backends=tuple(sorted({name for verdict in self.verdicts for name in verdict.backends})),
            parameters=self._param_list.by_name,
            tensors={name: stats for verdict in self.verdicts for name, stats in self._stats(verdict).items()},
            optimizers={},
            loss=None,
            seconds=None,
            extras={},
            suspects=diagnosis.suspects,
            cause=diagnosis.cause,
        )

    def _stats(self, verdict: Verdict) -> dict[str, TensorStats]:
        if verdict.stats is None:
            return {}
        seen, unseen, change = _array(verdict.stats).reshape(len(STATS), -1)
        norms = verdict.column("norm"), np.sqrt(seen + unseen), np.sqrt(change)
        rows = zip(self._param_list.names, *(column.tolist() for column in norms), strict=False)
        return {name: TensorStats(*row) for name, *row in rows if not row[0] < 0}


def diagnose(parts: Mapping[Hashable, Report], loss: float | None) -> suspects.Diagnosis:
    """Of a step that was made of these parts."""
    return suspects.diagnose({key: part.evidence() for key, part in parts.items()}, loss)


def _combined(heads: list[Head], scale: Any) -> Head:
    flags = (any(head[k] for head in heads) for k in range(4))
    norms = (math.hypot(*(head[k] for head in heads)) for k in range(4, 7))
    return Head._make([*flags, *norms, min((head.clip_factor for head in heads), default=1.0), float(scale or 1)])
