"""Lets a plain torch optimizer share a Stepper's verdict."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fusedstep.engine.core import Engine
from fusedstep.engine.decide import Scaling
from fusedstep.engine.options import GroupOptions, Settings
from fusedstep.formats import floats
from fusedstep.rule import Moment, Rule, State, Step
from fusedstep.tracing.value import Value


@dataclass(frozen=True)
class _NoRule(Rule):
    sparse = True
    squares = False

    def moments(self) -> tuple[Moment, ...]:
        return ()

    def update(self, w: Value, g: Value, state: State, step: Step) -> Value:
        return w - g  # never launched


class Plain:
    """To the engine this is an optimizer, whose gradients it measures. The update is the torch optimizer's own."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer
        self._engine = Engine(Settings())

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        keys = ("params", "param_names", "lr")
        return [{key: group[key] for key in keys if key in group} for group in self.optimizer.param_groups]

    def _options(self, group: dict[str, Any]) -> GroupOptions:
        return GroupOptions(_NoRule(), float(group.get("lr") or 0), False, "stochastic", "fp32", False)

    @contextlib.contextmanager
    def expecting(self, given: Mapping[int, torch.Tensor] | None, scaling: Scaling) -> Iterator[None]:
        """Around a step with these gradients."""

        def update(applied: bool) -> None:
            if applied:
                self._update(given, float(scaling.loss_scale or 1) * scaling.divisor)

        self._engine.delegate = update
        try:
            yield
        finally:
            self._engine.delegate = None

    def _update(self, given: Mapping[int, torch.Tensor] | None, divisor: float) -> None:
        params = self._engine.roster(self.param_groups).params
        originals = [param.grad for param in params]
        try:
            for param, original in zip(params, originals, strict=True):
                gradient = original if given is None else given.get(id(param))
                if gradient is not None and divisor != 1:  # into a new tensor: two gradients may share a buffer
                    gradient = gradient.to(floats.arithmetic(gradient.dtype)) / divisor
                param.grad = (
                    None if gradient is None else gradient.to(getattr(param, "grad_dtype", None) or param.dtype)
                )
            self.optimizer.step()
        finally:
            for param, original in zip(params, originals, strict=True):
                param.grad = original
