"""The optimizers of a Stepper, as one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from operator import is_
from typing import Any, TypeAlias

import torch

from fusedstep import overlap
from fusedstep.interrupts import Uninterrupted
from fusedstep.optimizer import Optimizer, as_step, engine_of
from fusedstep.parallel import shards
from fusedstep.parallel.owners import Copies
from fusedstep.step import graphs, replay
from fusedstep.step.groups import Roster
from fusedstep.step.plan import Mode
from fusedstep.step.replay import Engine, Given, Replay, Scaling
from fusedstep.step.report import Report
from fusedstep.stepper import plain

Optimizers: TypeAlias = torch.optim.Optimizer | Iterable[torch.optim.Optimizer] | Mapping[str, torch.optim.Optimizer]


@dataclass(frozen=True)
class Member:
    optimizer: torch.optim.Optimizer
    engine: Engine
    is_fused: bool

    def roster(self) -> Roster:
        return self.engine.groups.read_roster(self.optimizer.param_groups)


class Members:
    def __init__(self, optimizers: Optimizers, by_tensor: bool, clips_jointly: bool) -> None:
        given: dict[Any, Any]
        if isinstance(optimizers, Mapping):
            given = dict(optimizers)
        else:
            given = dict(enumerate(optimizers if isinstance(optimizers, Iterable) else [optimizers]))
        if not given:
            raise ValueError("a Stepper needs at least one optimizer")
        self.by_key: dict[Hashable, Member] = {key: _member(optimizer) for key, optimizer in given.items()}
        self.all = list(self.by_key.values())
        self._fused = [member.optimizer for member in self.all if isinstance(member.optimizer, Optimizer)]
        self._plain = [member for member in self.all if not member.is_fused]
        self._engines = [member.engine for member in self.all]
        self._locks = [engine.lock for engine in sorted(self._engines, key=id)]  # in one order for all Steppers
        together = len(self.all) > 1 and not by_tensor
        self._modes = [Mode(together, clips_jointly, by_tensor, member.is_fused) for member in self.all]
        self._rosters: list[Roster] = []
        self._params: list[torch.Tensor] = []
        self._disjoint: list[int] = []  # the addresses that passed the last check

    def params(self) -> list[torch.Tensor]:
        """It stays one object until the parameters change."""
        rosters = list(map(Member.roster, self.all))
        if not (self._rosters and all(map(is_, rosters, self._rosters))):
            self._rosters, self._params = rosters, [param for roster in rosters for param in roster.params]
        return self._params

    def learn_from(self, model: torch.nn.Module | None) -> None:
        """The parameters' names, and which of them other ranks have too."""
        if model is not None:
            names = {id(param): name for name, param in model.named_parameters()}
            for member in self.all:
                member.engine.groups.use_names(names)
                member.engine.groups.replicas = Copies.under_ddp(model) or member.engine.groups.replicas

    def check_disjoint(self) -> None:
        """An optimizer checks only its own tensors, and only those that it steps together."""
        weights = shards.all_local(self.params())
        if (addresses := list(map(overlap.address, weights))) != self._disjoint:
            names = [f"{key}/{name}" for key, member in self.by_key.items() for name in member.roster().names]
            overlap.check_disjoint(
                named for named, at in zip(zip(names, weights, strict=True), addresses, strict=True) if at
            )
            self._disjoint = addresses

    def as_step(self, work: Callable[[], None]) -> None:
        """Does `work`, alone and uninterrupted, between the fused optimizers' hooks. A plain one fires its own."""

        def guarded() -> None:
            held = 0
            try:
                for lock in self._locks:
                    held += lock.acquire()
                graphs.refuse_stepper()
                self.announce(wait=True)
                with Uninterrupted():
                    work()
            finally:
                for lock in self._locks[:held]:
                    lock.release()

        as_step(self._fused, guarded)

    def begin(self, scaling: Scaling) -> list[Replay]:
        pairs = zip(self.all, self._modes, strict=True)
        return [Replay(member.engine, member.optimizer.param_groups, scaling, mode) for member, mode in pairs]

    def step(self, given: Given, scaling: Scaling) -> list[Report]:
        if len(self.all) > 1:
            self.check_disjoint()
        replays = self.begin(scaling)
        if given is None and self._plain:  # a plain optimizer's hook may set or clear `.grad`
            given = {id(param): param.grad for param in self.params() if param.grad is not None}

        def update_plain_ones() -> None:
            records = [engine.store.progress for engine in self._engines]
            for member, own in zip(self.all, replays, strict=True):
                if not member.is_fused and (factor := own.read_factor()) is not None:
                    plain.update(member.optimizer, member.roster().params, given or {}, factor)
            if not all(map(is_, records, (engine.store.progress for engine in self._engines))):
                raise RuntimeError("a plain optimizer's hook has loaded a checkpoint in the middle of the step")

        replay.run(replays, given, update_plain_ones if self._plain else None)
        return replay.finish(replays)

    def announce(self, wait: bool = False) -> None:
        replay.announce(self._engines, wait)


def _member(optimizer: object) -> Member:
    if isinstance(optimizer, Optimizer):
        return Member(optimizer, engine_of(optimizer), True)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"a Stepper takes torch.optim.Optimizer instances, not {type(optimizer).__name__}")
    return Member(optimizer, plain.engine(), False)
