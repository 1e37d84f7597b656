"""A Stepper's loss scale, from one step to the next."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from fusedstep.compiler.formats import floats
from fusedstep.engine.result import Report
from fusedstep.loss_scale import LossScale, ScaleState
from fusedstep.util import checks, devices


class Scaler:
    def __init__(self, choice: object) -> None:
        self.choice = choice
        self.is_automatic = isinstance(choice, str) and bool(checks.choice("loss_scale", choice, ["auto"]))
        self._policy: LossScale | None = LossScale() if self.is_automatic else None
        self._fixed: float | None = None
        self.state: ScaleState | None = None  # None while the scale is not dynamic
        if isinstance(choice, LossScale):
            self._policy, self.state = choice, ScaleState(choice.init)
        elif choice is not None and not self.is_automatic:
            self._fixed = checks.number("loss_scale", choice, above=True)
        self._unseen: Sequence[Report] = ()  # a step whose verdict the host does not have yet
        self._on_device: torch.Tensor | None = None

    def notice(self, has_half: bool) -> None:
        """For an automatic scale, between windows. A model may be cast after the Stepper was made."""
        if not has_half:
            self.restore(None)
        elif self.state is None:
            self.state = ScaleState(LossScale.init)

    def restore(self, state: ScaleState | None) -> None:
        self._unseen, self._on_device = (), None
        if self.is_automatic or (self._policy is not None and state is not None):
            self.state = state

    def value(self) -> float | None:
        """Waits for the last step's verdict."""
        reports, self._unseen, self._on_device = self._unseen, (), None
        for report in reports:
            report.book()
        if self.state is None or self._policy is None:
            return self._fixed
        reasons = {report.reason for report in reports}
        if any(report.overflowed for report in reports):
            self.state = self.state.after_overflow(self._policy)
        elif None in reasons:
            self.state = self.state.after_update(self._policy)
        elif "spike" in reasons:
            self.state = self.state.after_spike()
        return self.state.scale

    def apply(self, loss: torch.Tensor) -> torch.Tensor:
        """Never waits: while a verdict is on its way, the device picks the scale that the host will arrive at."""
        scale = self.value() if self._on_device is None else devices.move(self._on_device.float(), loss.device)
        return loss if scale is None else loss.to(floats.arithmetic(loss.dtype)) * scale

    def follow(self, reports: Sequence[Report]) -> None:
        if self.state is None or self._policy is None:
            return
        self._unseen = reports
        if all(report.is_known for report in reports):
            return
        flags = [verdict.flags for report in reports for verdict in report.verdicts]
        device = next(flag.device for flag in flags if flag is not None)
        known = (
            devices.upload(np.array(v.head[:2]), device) for report in reports for v in report.verdicts if v.is_known
        )
        applied, overflowed = torch.stack([*(flag.to(device) for flag in flags if flag is not None), *known]).any(0)
        scale = torch.full((), self.state.scale, dtype=torch.float64, device=device)
        scale = scale.masked_fill(applied, self.state.after_update(self._policy).scale)
        self._on_device = scale.masked_fill(overflowed, self.state.after_overflow(self._policy).scale)
