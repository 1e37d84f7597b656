"""The optimizers of a Stepper, as one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import is_
from typing import Any, TypeAlias

import torch

from fusedstep.compat import modes, splitters
from fusedstep.engine import cuda_graphs, step
from fusedstep.engine.engine import ALONE, Engine, announce, conclude
from fusedstep.engine.params import Groups, ParamList
from fusedstep.engine.record import Mode
from fusedstep.engine.result import Result
from fusedstep.engine.step import Given, KnownInputs, OptimizerStep
from fusedstep.optimizer import Optimizer, as_step, engine_of
from fusedstep.parallel import shards
from fusedstep.stepper import plain
from fusedstep.util import overlap
from fusedstep.util.signals import Uninterrupted

Optimizers: TypeAlias = torch.optim.Optimizer | Iterable[torch.optim.Optimizer] | Mapping[str, torch.optim.Optimizer]


@dataclass(frozen=True)
class ManagedOptimizer:
    optimizer: torch.optim.Optimizer
    engine: Engine
    is_fused: bool
    zero: torch.optim.Optimizer | None = None  # torch's ZeroRedundancyOptimizer, of which `optimizer` is a rank's part
    _all: Groups = field(default_factory=lambda: plain.engine().groups)

    @property
    def given(self) -> torch.optim.Optimizer:
        return self.zero or self.optimizer

    def param_list(self) -> ParamList:
        """With those that other ranks update, as this one still has their gradients."""
        if self.zero is not None:
            return self._all.read_params(self.zero.param_groups)
        return self.engine.groups.read_params(self.optimizer.param_groups)

    def inside_zero(self, work: Callable[[], None]) -> None:
        """ZeRO's own `step` copies the options in, fires its hooks, and sends the new weights."""
        assert self.zero is not None
        own = vars(self.optimizer)
        patched, own["step"] = own.get("step"), work  # a scheduler puts its own there
        try:
            self.zero.step()
        finally:
            del own["step"]
            own.update({"step": patched} if patched else {})


class OptimizerSet:
    def __init__(self, optimizers: Optimizers, by_tensor: bool, clips_jointly: bool) -> None:
        given: dict[Any, Any]
        if isinstance(optimizers, Mapping):
            given = dict(optimizers)
        else:
            given = dict(enumerate(optimizers if isinstance(optimizers, Iterable) else [optimizers]))
        if not given:
            raise ValueError("a Stepper needs at least one optimizer")
        self.by_key: dict[Hashable, ManagedOptimizer] = {key: _managed(optimizer) for key, optimizer in given.items()}
        self.all = list(self.by_key.values())
        self._fused = [managed.optimizer for managed in self.all if isinstance(managed.optimizer, Optimizer)]
        self._plain = [managed for managed in self.all if not managed.is_fused]
        self.zeros = [managed for managed in self.all if managed.zero is not None]
        self._engines = [managed.engine for managed in self.all]
        self._locks = [engine.lock for engine in sorted(self._engines, key=id)]  # in one order for all Steppers
        together = len(self.all) > 1 and not by_tensor
        self._modes = [Mode(together, clips_jointly, by_tensor, managed.is_fused) for managed in self.all]
        self._param_lists: list[ParamList] = []
        self._params: list[torch.Tensor] = []
        self._disjoint: list[int] = []  # the addresses that passed the last check

    def params(self) -> list[torch.Tensor]:
        """It stays one object until the parameters change."""
        param_lists = list(map(ManagedOptimizer.param_list, self.all))
        if not (self._param_lists and all(map(is_, param_lists, self._param_lists))):
            self._param_lists, self._params = (
                param_lists,
                [param for param_list in param_lists for param in param_list.params],
            )
        return self._params

    def attach(self, model: torch.nn.Module) -> None:
        for managed in self.all:
            managed.engine.attach(model, overrides_names=True)

    def check_disjoint(self) -> None:
        """An optimizer checks only its own tensors, and only those that it steps together."""
        weights = shards.all_local(self.params())
        if (addresses := list(map(overlap.address, weights))) != self._disjoint:
            names = [f"{key}/{name}" for key, managed in self.by_key.items() for name in managed.param_list().names]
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
                cuda_graphs.refuse_stepper()
                modes.refuse_fake("a Stepper")
                self.announce(wait=True)
                with Uninterrupted():
                    work()
            finally:
                for lock in self._locks[:held]:
                    lock.release()

        if not self.zeros:
            return as_step(self._fused, guarded)
        whole = partial(as_step, self._fused, guarded)
        for managed in self.zeros:
            whole = partial(managed.inside_zero, whole)
        whole()

    def begin(self, known: KnownInputs) -> list[OptimizerStep]:
        pairs = zip(self.all, self._modes, strict=True)
        return [OptimizerStep(managed.engine, managed.optimizer.param_groups, known, mode) for managed, mode in pairs]

    def step(self, given: Given, known: KnownInputs) -> list[Result]:
        if len(self.all) > 1:
            self.check_disjoint()
        engine, param_groups = self.all[0].engine, self.all[0].optimizer.param_groups
        is_plain = given is None and not known and self._modes == [ALONE]
        if is_plain and engine.replay is not None and engine.replay.run(param_groups, engine.conclude):
            assert engine.last is not None
            return [engine.last]
        steps = self.begin(known)
        if given is None and self._plain:  # a plain optimizer's hook may set or clear `.grad`
            given = {id(param): param.grad for param in self.params() if param.grad is not None}

        def update_plain_ones() -> None:
            records = [engine.store.progress for engine in self._engines]
            for managed, own in zip(self.all, steps, strict=True):
                if not managed.is_fused and (factor := own.read_factor()) is not None:
                    plain.update(managed.optimizer, managed.param_list().params, given or {}, factor)
            if not all(map(is_, records, (engine.store.progress for engine in self._engines))):
                raise RuntimeError("a plain optimizer's hook has loaded a checkpoint in the middle of the step")

        step.run(steps, given, update_plain_ones if self._plain else None)
        results = conclude(steps)
        if is_plain:
            engine.offer_replay(param_groups)
        return results

    def announce(self, wait: bool = False) -> None:
        announce(self._engines, wait)


def _managed(optimizer: object) -> ManagedOptimizer:
    if isinstance(optimizer, Optimizer):
        return ManagedOptimizer(optimizer, engine_of(optimizer), True)
    local = getattr(optimizer, "optim", None) if splitters.is_zero(optimizer) else None
    if isinstance(local, Optimizer) and isinstance(optimizer, torch.optim.Optimizer):
        return ManagedOptimizer(local, engine_of(local), True, optimizer)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"a Stepper takes torch.optim.Optimizer instances, not {type(optimizer).__name__}")
    return ManagedOptimizer(optimizer, plain.engine(), False)
