"""A Stepper's loss scale, from one step to the next."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusedstep.compiler.formats import floats
from fusedstep.engine.result import Result
from fusedstep.engine.step import KnownInputs
from fusedstep.loss_scale import LossScale, ScaleState
from fusedstep.parallel.replicas import Joined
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
        self._unseen: Sequence[Result] = ()  # a step whose verdict the host does not have yet
        self._on_device: torch.Tensor | None = None

    def notice(self, has_half: bool) -> None:
        """For an automatic scale, between windows. A model may be cast after the Stepper was made."""
        if not has_half and self.state is not None:
            self.restore(None)
        elif has_half and self.state is None:
            self.state = ScaleState(LossScale.init)

    def restore(self, state: ScaleState | None) -> None:
        self._unseen, self._on_device = (), None
        if self.is_automatic or (self._policy is not None and state is not None):
            self.state = state

    def value(self) -> float | None:
        """Waits for the last step's verdict."""
        if self.state is None:
            return self._fixed
        results, self._unseen, self._on_device = self._unseen, (), None
        for result in results:
            result.commit()
        assert self._policy is not None
        reasons = {result.reason for result in results}
        if any(result.overflowed for result in results):
            self.state = self.state.after_overflow(self._policy)
        elif None in reasons:
            self.state = self.state.after_update(self._policy)
        elif "spike" in reasons:
            self.state = self.state.after_spike()
        return self.state.scale

    def known_inputs(self, divisor: float, joined: Joined | None, joint_limit: float | None = None) -> KnownInputs:
        """What a step must know of gradients that carry this scale, and are sums over the weight `divisor`."""
        known: dict[str, float | torch.Tensor] = {} if divisor in (0, 1) else {"divisor": divisor}
        if joined or not divisor:
            known["has_weight"] = joined.share > 0 if joined else False
        if (scale := self.value()) is not None:
            known["loss_scale"] = scale
        if joint_limit is not None:
            known["joint_limit"] = joint_limit
        return known

    def apply(self, loss: torch.Tensor) -> torch.Tensor:
        """Never waits: while a verdict is on its way, the device picks the scale that the host will arrive at."""
        scale = self.value() if self._on_device is None else devices.move(self._on_device.float(), loss.device)
        return loss if scale is None else loss.to(floats.arithmetic(loss.dtype)) * scale

    def follow(self, results: Sequence[Result], has_dropped: bool = False) -> None:
        if self.state is None or self._policy is None:
            return
        if has_dropped:
            self.state = self.state.after_overflow(self._policy)
            return
        self._unseen = results
        if all(result.is_known for result in results):
            return
        flags = [flags for result in results for flags in result.flags]
        device = next((each.device for each in flags if not each.is_cpu), devices.CPU)
        applied, overflowed = torch.stack([devices.move(each, device) for each in flags]).any(0)
        scale = torch.full((), self.state.scale, dtype=torch.float64, device=device)
        scale = scale.masked_fill(applied, self.state.after_update(self._policy).scale)
        self._on_device = scale.masked_fill(overflowed, self.state.after_overflow(self._policy).scale)
