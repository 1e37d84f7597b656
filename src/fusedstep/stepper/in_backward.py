"""Updates tensors as backward produces their gradients, a bucket at a time, and frees those gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch

from fusedstep.engine import step
from fusedstep.engine.guards.updated import Updated
from fusedstep.engine.step import OptimizerStep
from fusedstep.stepper.arrivals import Arrivals, is_trained
from fusedstep.stepper.optimizer_set import ManagedOptimizer
from fusedstep.util import autograd_graph


def check(optimizer_set: Sequence[ManagedOptimizer], accumulate: int, clips: bool) -> None:
    """Refuses what cannot be right when a tensor is updated before the other gradients exist."""

    def refuse(what: str, why: str) -> None:
        raise ValueError(f"in_backward=True does not work with {what}: {why}")

    if accumulate > 1:
        refuse(f"accumulate={accumulate}", "accumulation keeps the gradients that this mode frees; use sum_format")
    for managed in optimizer_set:
        settings = managed.engine.settings
        if not managed.is_fused:
            refuse(f"torch's {type(managed.optimizer).__name__}", "it cannot update one tensor at a time")
        if clips or settings.clipping.needs_all_gradients:
            refuse("global clipping", "the norm is known only after backward; use fusedstep.clip.LaggedNorm")
        if settings.spike_guard is not None or settings.norm_group is not None:
            refuse("spike_guard or norm_group", "they need the global norm, which is known only after backward")


def run(loss: torch.Tensor, optimizer_set: Sequence[ManagedOptimizer], steps: Sequence[OptimizerStep]) -> None:
    """If backward fails, the tensors whose gradients were complete are still updated."""
    updates = _Updates(optimizer_set, steps)
    is_reentrant = any("CheckpointFunction" in type(node).__name__ for node in autograd_graph.nodes(loss))
    if is_reentrant:
        optimizer_set[0].engine.warn_once(
            "reentrant",
            "reentrant activation checkpointing hides which gradients are still to come, so in_backward=True updates "
            "after backward and saves no memory; checkpoint with use_reentrant=False",
        )
    with contextlib.closing(updates):
        with contextlib.nullcontext() if is_reentrant else updates.arrivals.hooked(updates.add):
            loss.backward()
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
