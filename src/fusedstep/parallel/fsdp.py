"""A window under FSDP2. It has no public way to reach held-back gradients, or to send them without a backward.

All that fusedstep knows of its private members is here.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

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


def _set_sync(modules: Sequence[Any], on: bool) -> None:
    for module in modules:
        module.set_requires_gradient_sync(on, recurse=False)


class _Fsdp(Replicas):
    name = "FSDP2"

    def __init__(self, modules: list[Any], accumulates: bool) -> None:
        self._modules, self._accumulates = modules, accumulates
        self._states = [module._get_fsdp_state() for module in modules]
        units = self._units = [unit for module in modules for unit in _units(module)]
        self._managed: dict[int, Any] = {}
        self.computes_in_half = any(unit.mp_policy.param_dtype is torch.float16 for unit in units)
        mesh = max((unit.mesh_info.mesh for unit in units), key=lambda mesh: mesh.size())
        self.groups = [mesh.get_group(dim) for dim in range(mesh.ndim)]
        _set_sync(modules, not accumulates)
        weakref.finalize(self, _set_sync, modules, True)

    def _look_up(self) -> None:
        """Loading or moving the model replaces its sharded parameters."""
        self._managed = {id(managed.sharded_param): managed for unit in self._units for managed in unit.fsdp_params}

    def holder(self, param: torch.Tensor) -> torch.Tensor | None:
        managed = self._managed.get(id(param))
        return param if managed is None else getattr(managed, "_unsharded_param", None)

    def peek(self, params: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        self._look_up()
        found = {}
        for param in params:
            # With a `reduce_dtype`, FSDP2 keeps the gradient apart.
            apart = getattr(self._managed.get(id(param)), "unsharded_accumulated_grad", None)
            if (gradient := getattr(self.holder(param), "grad", None) if apart is None else apart) is not None:
                found[id(param)] = gradient
        return found

    def clear(self, params: Sequence[torch.Tensor]) -> None:
        for param in params:
            param.grad = None
            if (managed := self._managed.get(id(param))) is not None:
                managed.unsharded_accumulated_grad = None
            if (holder := self.holder(param)) is not None:
                holder.grad = None

    def recover(self) -> None:
        for module, state in zip(self._modules, self._states, strict=True):
            if state._is_root and hasattr(module, "reset_iter_state"):  # torch 2.11 has none
                module.reset_iter_state()

    def hold_back(self) -> None:
        _set_sync(self._modules, False)

    def can_send_in_backward(self) -> bool:
        return not self._accumulates

    def backward_and_send(self, loss: torch.Tensor, backward: Callable[[], None], joined: Joined) -> Joined:
        _set_sync(self._modules, True)
        backward()
        return joined

    def _reduce(
        self, params: Sequence[torch.Tensor], gradients: Mapping[int, torch.Tensor | None], joined: Joined
    ) -> Joined:
        self._look_up()
        if any(id(param) in gradients and self.holder(param) is None for param in params):
            self._make_holders()
        for param in params:
            if id(param) in gradients and (holder := self.holder(param)) is not None:
                gradient, managed = gradients[id(param)], self._managed.get(id(param))
                gradient = torch.zeros_like(holder) if gradient is None else gradient
                if managed is not None and managed.reduce_dtype is not None:
                    managed.unsharded_accumulated_grad = gradient.to(holder.device, managed.reduce_dtype)
                else:
                    holder.grad = as_gradient_of(holder, gradient)
        _set_sync(self._modules, True)
        for state in self._states:
            if state._is_root:
                state._root_post_backward_final_callback()
        _set_sync(self._modules, not self._accumulates)
        return joined

    def _make_holders(self) -> None:
        """For a window that was loaded: a module has its whole parameters only once it has run."""
        self._states[0]._lazy_init()
        for module in self._modules:
            module.unshard()
            module.reshard()
