"""Updates tensors as backward produces their gradients, a bucket at a time, and frees those gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from fusedstep.engine import step
from fusedstep.engine.guards.updated import Updated
from fusedstep.engine.step import OptimizerStep
from fusedstep.stepper.arrivals import Arrivals, is_trained
from fusedstep.stepper.optimizer_set import ManagedOptimizer
from fusedstep.util import autograd_graph


@contextlib.contextmanager
def updating(
    loss: torch.Tensor, optimizer_set: Sequence[ManagedOptimizer], steps: Sequence[OptimizerStep]
) -> Iterator[None]:
    """Around the backward from `loss`. If that fails, the tensors whose gradients were complete are still updated."""
    updates = _Updates(optimizer_set, steps)
    is_reentrant = any(map(autograd_graph.hides_leaves, autograd_graph.nodes(loss)))
    if is_reentrant:
        optimizer_set[0].engine.warn_once(
            "reentrant",
            "reentrant activation checkpointing hides which gradients are still to come, so in_backward=True updates "
            "after backward and saves no memory; checkpoint with use_reentrant=False",
        )
    with contextlib.closing(updates):
        with contextlib.nullcontext() if is_reentrant else updates.arrivals.hooked(updates.add):
            yield
        for param in updates.params:
            if param.grad is not None:
                updates.add(param)


class _Updates:
    """Those of one backward. Until it is closed, an updated weight refuses to be used."""

    def __init__(self, optimizer_set: Sequence[ManagedOptimizer], steps: Sequence[OptimizerStep]) -> None:
        self._trained = {
            id(param): (own, name, param)
            for managed, own in zip(optimizer_set, steps, strict=True)
            for name, param in managed.param_list().by_name.items()
            if is_trained(param)
        }
        self.params = [param for *_, param in self._trained.values()]
        self.arrivals = Arrivals(self.params, self._update)
        self._seen: set[int] = set()
        self._guarded: list[torch.Tensor] = []

    def add(self, param: torch.Tensor) -> None:
        if id(param) in self._seen:
            raise RuntimeError(
                f"in_backward=True: {self._trained[id(param)][1]} got a second gradient from a nested backward after "
                "it had been taken for its update; checkpoint with use_reentrant=False"
            )
        if param.grad is not None:
            self._seen.add(id(param))
            self.arrivals.add(param)

    def close(self) -> None:
        try:
            self.arrivals.flush()
        finally:
            for param in self._guarded:
                param.__class__ = torch.nn.Parameter
            del self.arrivals  # it refers back to this object

    def _update(self, gradients: dict[int, torch.Tensor]) -> None:
        by_step: dict[OptimizerStep, dict[int, torch.Tensor]] = {}
        for key, gradient in gradients.items():
            by_step.setdefault(self._trained[key][0], {})[key] = gradient
        for own, given in by_step.items():
            step.run([own], given)
        for key in gradients:
            if type(param := self._trained[key][2]) is torch.nn.Parameter:
                self._guarded.append(param)
                param.__class__ = Updated
