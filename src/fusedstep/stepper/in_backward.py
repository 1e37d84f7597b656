"""Updates each tensor as backward produces its gradient, and frees that gradient."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import torch

from fusedstep import clip
from fusedstep.engine import ranks, shards, step
from fusedstep.engine.core import Owner, Survey
from fusedstep.engine.decide import Scaling
from fusedstep.engine.outcome import Outcome
from fusedstep.stepper.plain import Plain
from fusedstep.stepper.replicas import Replicas


def check(owners: Sequence[Owner], accumulate: int, replicas: Replicas | None, has_model: bool) -> None:
    """Refuses what cannot be right when a tensor is updated before the other gradients exist."""

    def refuse(what: str, why: str) -> None:
        raise ValueError(f"in_backward=True does not work with {what}: {why}")

    if accumulate != 1:
        refuse(f"accumulate={accumulate}", "accumulation keeps the gradients that this mode frees")
    if replicas is not None:
        refuse(replicas.name, "a tensor would be updated before its gradient is reduced across ranks")
    if not has_model and ranks.are_several():
        refuse("several ranks and no model=", "the model may be under DDP, which reduces gradients only later")
    for owner in owners:
        settings = owner._engine.settings
        if isinstance(owner, Plain):
            refuse(f"torch's {type(owner.optimizer).__name__}", "it cannot update one tensor at a time")
        if isinstance(settings.clip, clip.GlobalNorm):
            refuse("global clipping", "the norm is known only after backward; use fusedstep.clip.LaggedNorm")
        if settings.spike_guard is not None or settings.norm_group is not None:
            refuse("spike_guard or norm_group", "they need the global norm, which is known only after backward")
        if any(shards.is_distributed(param) for group in owner.param_groups for param in group["params"]):
            refuse("DTensor parameters (FSDP2)", "each tensor would need a collective of its own")


def run(loss: torch.Tensor, surveys: Sequence[Survey], scaling: Scaling, outcomes: Sequence[list[Outcome]]) -> None:
    """Adds to `outcomes`, one list for each survey, as it goes: if backward fails, the updates so far still count."""
    done: set[int] = set()

    def update(survey: Survey, own: list[Outcome], i: int, param: torch.Tensor) -> None:
        if id(param) in done:
            raise RuntimeError(
                f"in_backward=True: {survey.roster.names[i]} got a second gradient from a nested backward after it "
                "had been updated; checkpoint with use_reentrant=False"
            )
        if param.grad is not None:
            done.add(id(param))
            own += step.attempt([survey], None, scaling, only=i)
            param.grad = None

    updates = [
        (param, functools.partial(update, survey, own, i))
        for survey, own in zip(surveys, outcomes, strict=True)
        for i, param in enumerate(survey.roster.params)
        if param.requires_grad
    ]
    if _is_reentrant(loss):
        surveys[0].engine.warn_once(
            "reentrant",
            "reentrant activation checkpointing hides which gradients are still to come, so in_backward=True updates "
            "after backward and saves no memory; checkpoint with use_reentrant=False",
        )
        loss.backward()
        for param, apply in updates:
            apply(param)
        return
    with contextlib.ExitStack() as hooks:
        for param, apply in updates:
            hooks.enter_context(param.register_post_accumulate_grad_hook(apply))
        loss.backward()


def _is_reentrant(loss: torch.Tensor) -> bool:
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if "CheckpointFunction" in type(node).__name__:
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False
