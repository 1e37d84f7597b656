"""A window under FSDP2. It has no public way to reach held-back gradients, or to send them without a backward.

All that fusedstep knows of its private members is here.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fusedstep.parallel import shards
from fusedstep.parallel.replicas import Joined, Replicas, as_gradient_of


def find(model: nn.Module, accumulate: int) -> Replicas | None:
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return None
    if any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules()):
        raise ValueError("FSDP1 (FullyShardedDataParallel) is not supported: use fully_shard")
    sharded = [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]
    return _Fsdp(sharded, accumulate > 1) if sharded else None


def drop_gathered_copies(params: Sequence[torch.Tensor]) -> None:
    """After a forward with no backward, FSDP2 keeps whole copies of some parameters, and would go on using them."""
    fsdp, wanted = sys.modules.get("torch.distributed.fsdp"), {id(p) for p in params if shards.is_distributed(p)}
    if fsdp is None or not wanted:
        return
    from torch.distributed._composable_state import _module_state_mapping

    for module in list(_module_state_mapping):
        for unit in _units(module) if isinstance(module, fsdp.FSDPModule) else ():
            if any(id(managed.sharded_param) in wanted for managed in unit.fsdp_params):
                unit.reshard()


def _units(module: Any) -> list[Any]:
    """The groups of parameters that one module gathers together."""
    state = module._get_fsdp_state()
    units = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [unit for unit in units if unit is not None]


class _Fsdp(Replicas):
    """Between the Stepper's backwards FSDP2 sends as usual, as `zero_grad` reaches only what it has reduced."""

    name = "FSDP2"

    def __init__(self, modules: list[Any], accumulates: bool) -> None:
        self._modules, self._accumulates = modules, accumulates
        self._states = [module._get_fsdp_state() for module in modules]
        units = self._units = [unit for module in modules for unit in _units(module)]
        self._managed: dict[int, Any] = {}
        self.computes_in_half = any(unit.mp_policy.param_dtype is torch.float16 for unit in units)
        mesh = max((unit.mesh_info.mesh for unit in units), key=lambda mesh: mesh.size())
        self.groups = [mesh.get_group(dim) for dim in range(mesh.ndim)]
        self._look_up()

    def _look_up(self) -> None:
        """Loading or moving the model replaces its sharded parameters."""
        self._managed = {id(managed.sharded_param): managed for unit in self._units for managed in unit.fsdp_params}

    def grad_target(self, param: torch.Tensor) -> torch.Tensor | None:
        managed = self._managed.get(id(param))
        return param if managed is None else getattr(managed, "_unsharded_param", None)

    def sums_whole(self, param: torch.Tensor) -> bool:
        self._look_up()
        return id(param) in self._managed

    def _local(self, param: torch.Tensor) -> torch.Tensor | None:
        # With a `reduce_dtype`, FSDP2 keeps the gradient apart.
        apart = getattr(self._managed.get(id(param)), "unsharded_accumulated_grad", None)
        return getattr(self.grad_target(param), "grad", None) if apart is None else apart

    def find(self, params: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        return super().find(params) | self.peek(params)

    def peek(self, params: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        self._look_up()
        return {id(param): gradient for param in params if (gradient := self._local(param)) is not None}

    def collect(self, params: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        found = self.peek(params)
        for param in params:
            if param.grad is not None and (managed := self._managed.get(id(param))) is not None:
                if managed.is_dtensor:
                    raise RuntimeError(
                        "a gradient that FSDP2 has reduced cannot join a window under tensor parallelism: "
                        "make it with the Stepper's backward(), or drop it with zero_grad()"
                    )
                found[id(param)] = shards.whole(param.grad.to(managed.device)) + found.get(id(param), 0)
        return found

    def clear(self, params: Sequence[torch.Tensor]) -> None:
        self._look_up()
        for param in params:
            param.grad = None
            if (managed := self._managed.get(id(param))) is not None:
                managed.unsharded_accumulated_grad = None
            if (grad_target := self.grad_target(param)) is not None:
                grad_target.grad = None

    def watch(self, param: torch.Tensor, hook: Callable[[Any], None]) -> tuple[object, RemovableHandle] | None:
        if (grad_target := self.grad_target(param)) is param:
            return super().watch(param, hook)
        # It has no memory between backwards, so autograd would refuse to find its node.
        return (
            (grad_target, grad_target.register_hook(hook))
            if grad_target is not None and grad_target.requires_grad
            else None
        )

    def recover(self) -> None:
        for module, state in zip(self._modules, self._states, strict=True):
            if state._is_root and hasattr(module, "reset_iter_state"):
                module.reset_iter_state()
            elif state._is_root:  # torch 2.11
                self._set_sync(False)
                state._root_post_backward_final_callback()
        self.drop_copies()
        self._set_sync(True)

    def hold_back(self, on: bool) -> None:
        self._set_sync(not on)

    def mend(self) -> bool:
        if not any(state._state_ctx.post_backward_final_callback_queued for state in self._states):
            return False
        self.recover()
        for managed in (managed for unit in self._units for managed in unit.fsdp_params):
            managed.unsharded_accumulated_grad = None
            if hasattr(managed, "_unsharded_param"):
                managed._unsharded_param.grad = None
        return True

    def _set_sync(self, on: bool) -> None:
        for module in self._modules:
            # FSDP2 would look for the held gradient of a module that has never run, and raise.
            has_run = all(hasattr(unit.fsdp_params[0], "_unsharded_param") for unit in _units(module))
            module.set_requires_gradient_sync(on or not has_run, recurse=False)

    def drop_copies(self) -> None:
        for unit in self._units:
            unit.reshard()

    def sends_in_backward(self) -> bool:
        return not self._accumulates

    def backward_and_send(self, loss: torch.Tensor, backward: Callable[[torch.Tensor], None], joined: Joined) -> Joined:
        self.hold_back(False)
        backward(loss)
        return joined

    def _reduce(
        self, params: Sequence[torch.Tensor], gradients: Mapping[int, torch.Tensor | None], joined: Joined
    ) -> Joined:
        if any(id(param) in gradients and self.grad_target(param) is None for param in params):
            self._make_grad_targets()
        for param in params:
            if id(param) in gradients and (grad_target := self.grad_target(param)) is not None:
                gradient, managed = gradients[id(param)], self._managed.get(id(param))
                gradient = torch.zeros_like(grad_target) if gradient is None else gradient
                if managed is not None and managed.reduce_dtype is not None:
                    managed.unsharded_accumulated_grad = gradient.to(grad_target.device, managed.reduce_dtype)
                else:
                    grad_target.grad = as_gradient_of(grad_target, gradient)
        self._set_sync(True)
        for module, state in zip(self._modules, self._states, strict=True):
            if state._is_root:
                module.set_is_last_backward(True)
                state._root_post_backward_final_callback()
        return joined

    def _make_grad_targets(self) -> None:
        """For a window that was loaded: a module has its whole parameters only once it has run."""
        for state in self._states:
            state._lazy_init()
        for module in self._modules:
            module.unshard()
            module.reshard()
