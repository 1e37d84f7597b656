"""Updates tensors as backward produces their gradients, a bucket at a time, and frees those gradients."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Sequence

import torch

from fusedstep.engine import step
from fusedstep.engine.guards.updated import Updated
from fusedstep.engine.step import OptimizerStep
from fusedstep.parallel import ranks, shards
from fusedstep.parallel.replicas import Replicas
from fusedstep.stepper.accumulator import is_trained
from fusedstep.stepper.optimizer_set import ManagedOptimizer
from fusedstep.util import autograd_graph

# A bucket is updated once it has this share of all gradients' bytes, or this many: few steps, and little memory held.
_BUCKETS, _MOST_BYTES = 24, 2**28


def check(
    optimizer_set: Sequence[ManagedOptimizer], accumulate: int, replicas: Replicas | None, has_model: bool, clips: bool
) -> None:
    """Refuses what cannot be right when a tensor is updated before the other gradients exist."""

    def refuse(what: str, why: str) -> None:
        raise ValueError(f"in_backward=True does not work with {what}: {why}")

    if accumulate != 1:
        refuse(f"accumulate={accumulate}", "accumulation keeps the gradients that this mode frees")
    if replicas is not None:
        refuse(replicas.name, "a tensor would be updated before its gradient is reduced across ranks")
    if not has_model and ranks.are_several():
        refuse("several ranks and no model=", "the model may be under DDP, which reduces gradients only later")
    for managed in optimizer_set:
        settings = managed.engine.settings
        if not managed.is_fused:
            refuse(f"torch's {type(managed.optimizer).__name__}", "it cannot update one tensor at a time")
        if clips or settings.clipping.needs_all_gradients:
            refuse("global clipping", "the norm is known only after backward; use fusedstep.clip.LaggedNorm")
        if settings.spike_guard is not None or settings.norm_group is not None:
            refuse("spike_guard or norm_group", "they need the global norm, which is known only after backward")
        if any(map(shards.is_distributed, managed.param_list().params)):
            refuse("DTensor parameters (FSDP2)", "each tensor would need a collective of its own")


def run(loss: torch.Tensor, optimizer_set: Sequence[ManagedOptimizer], steps: Sequence[OptimizerStep]) -> None:
    """If backward fails, the tensors whose gradients were complete are still updated."""
    trained = [
        (own, name, param)
        for managed, own in zip(optimizer_set, steps, strict=True)
        for name, param in managed.param_list().by_name.items()
        if is_trained(param)
    ]
    bucket = _GradientBucket(min(sum(param.nbytes for *_, param in trained) // _BUCKETS, _MOST_BYTES))
    hooked = trained
    if any("CheckpointFunction" in type(node).__name__ for node in autograd_graph.nodes(loss)):
        optimizer_set[0].engine.warn_once(
            "reentrant",
            "reentrant activation checkpointing hides which gradients are still to come, so in_backward=True updates "
            "after backward and saves no memory; checkpoint with use_reentrant=False",
        )
        hooked = []
    with contextlib.ExitStack() as stack:
        stack.callback(bucket.close)
        for own, name, param in hooked:
            stack.enter_context(param.register_post_accumulate_grad_hook(functools.partial(bucket.add, own, name)))
        loss.backward()
        for own, name, param in trained:
            if param.grad is not None:
                bucket.add(own, name, param)


class _GradientBucket:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()  # autograd has a thread for each GPU
        self._gradients: dict[OptimizerStep, dict[int, torch.Tensor]] = {}
        self._bytes = 0
        self._seen: set[int] = set()
        self._waiting: list[torch.Tensor] = []
        self._updated: list[torch.Tensor] = []

    def add(self, own: OptimizerStep, name: str, param: torch.Tensor) -> None:
        if id(param) in self._seen:
            raise RuntimeError(
                f"in_backward=True: {name} got a second gradient from a nested backward after it had been taken for "
                "its update; checkpoint with use_reentrant=False"
            )
        if param.grad is None:
            return
        with self._lock:
            self._seen.add(id(param))
            self._gradients.setdefault(own, {})[id(param)], param.grad = param.grad, None
            self._bytes += param.nbytes
            self._waiting.append(param)
            if self._bytes >= self._limit:
                self._update()
                while self._waiting:
                    if type(updated := self._waiting.pop()) is torch.nn.Parameter:
                        self._updated.append(updated)
                        updated.__class__ = Updated

    def close(self) -> None:
        for param in self._updated:
            param.__class__ = torch.nn.Parameter
        self._update()

    def _update(self) -> None:
        waiting, self._gradients, self._bytes = self._gradients, {}, 0
        for own, gradients in waiting.items():
            step.run([own], gradients)
