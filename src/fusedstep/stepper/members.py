"""The optimizers of a Stepper, as one."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeAlias

import torch

from fusedstep.engine import interrupts, overlap, shards, step
from fusedstep.engine.decide import Scaling
from fusedstep.engine.outcome import Conclusion
from fusedstep.engine.roster import Roster
from fusedstep.optimizers.base import Optimizer, as_step
from fusedstep.stepper.plain import Plain

Optimizers: TypeAlias = torch.optim.Optimizer | Iterable[torch.optim.Optimizer] | Mapping[str, torch.optim.Optimizer]


class Members:
    def __init__(self, optimizers: Optimizers) -> None:
        given: dict[Any, Any]
        if isinstance(optimizers, Mapping):
            given = dict(optimizers)
        else:
            given = dict(enumerate(optimizers if isinstance(optimizers, Iterable) else [optimizers]))
        if not given:
            raise ValueError("a Stepper needs at least one optimizer")
        for optimizer in given.values():
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise TypeError(f"a Stepper takes torch.optim.Optimizer instances, not {type(optimizer).__name__}")
        self.by_key: dict[Hashable, Optimizer | Plain] = {
            key: optimizer if isinstance(optimizer, Optimizer) else Plain(optimizer) for key, optimizer in given.items()
        }
        self.owners = list(self.by_key.values())
        self._disjoint: list[int] = []  # the addresses that passed the last check

    def _rosters(self) -> list[Roster]:
        return [owner._engine.roster(owner.param_groups) for owner in self.owners]

    def params(self) -> list[torch.Tensor]:
        return [param for roster in self._rosters() for param in roster.params]

    def name_after(self, model: torch.nn.Module | None) -> None:
        if model is not None:
            names = {id(param): name for name, param in model.named_parameters()}
            for owner in self.owners:
                owner._engine.use_names(names)

    def check_disjoint(self) -> None:
        """An optimizer checks only its own tensors, and only those that it steps together."""
        weights = shards.all_local(self.params())
        if (addresses := [weight.data_ptr() for weight in weights]) != self._disjoint:
            rosters = zip(self.by_key, self._rosters(), strict=True)
            names = [f"{key}/{name}" for key, roster in rosters for name in roster.names]
            overlap.check_disjoint(named for named in zip(names, weights, strict=True) if named[1].data_ptr())
            self._disjoint = addresses

    def as_step(self, work: Callable[[], None]) -> None:
        """Does `work`, uninterrupted, between the step hooks of all fused optimizers. A plain one fires its own."""
        wrapped: Callable[[], None] = interrupts.uninterrupted()(work)
        for owner in reversed(self.owners):
            if isinstance(owner, Optimizer):
                wrapped = functools.partial(as_step, owner, wrapped)
        wrapped()

    def step(self, given: Mapping[int, torch.Tensor] | None, scaling: Scaling) -> list[Conclusion]:
        if len(self.owners) > 1:
            self.check_disjoint()
        with contextlib.ExitStack() as delegates:
            for owner in self.owners:
                if isinstance(owner, Plain):
                    delegates.enter_context(owner.expecting(given, scaling))
            return step.step(self.owners, given, scaling)
