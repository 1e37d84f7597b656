"""A window under FSDP2, which has no public way to reach the gradients that it holds back.

All that fusedstep knows of its private members is here. What changed in torch 2.15 is in the two subclasses at the end.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fusedstep.compat import internals
from fusedstep.parallel import shards
from fusedstep.parallel.replicas import Contribution, Joined, Replicas, as_gradient_of

_PURPOSE = "fusedstep on FSDP2"

# Each FSDP2 module has a state. A state has units, which torch calls parameter groups, and a unit manages parameters.
TORCH_NAMES = ("distributed._composable_state._module_state_mapping",)
MODULE_NAMES = ("_get_fsdp_state",)
STATE_NAMES = ("_is_root", "_lazy_init", "_state_ctx.post_backward_final_callback_queued")
UNIT_NAMES = ("fsdp_params", "mesh_info.mesh", "reshard")
MANAGED_NAMES = ("device", "is_dtensor", "mp_policy", "sharded_param")
MANAGED_CLASS_NAMES = ("unsharded_param",)  # the property has no value until the module has run


def modules_of(model: nn.Module) -> list[Any]:
    """Those that `fully_shard` was called on."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return []
    if any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules()):
        raise ValueError("FSDP1 (FullyShardedDataParallel) is not supported: use fully_shard")
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


def find(model: nn.Module, holds_back: bool) -> Replicas | None:
    if not (sharded := modules_of(model)):
        return None
    internals.require(torch, TORCH_NAMES, _PURPOSE)
    internals.require_groups(_PURPOSE)
    managed = [each for module in sharded for unit in _checked_units(module) for each in unit.fsdp_params]
    keeps_gradients_apart = any("unsharded_accumulated_grad" in vars(each) for each in managed)
    return (_FsdpUpTo214 if keeps_gradients_apart else _FsdpFrom215)(sharded, holds_back)


def drop_gathered_copies(params: Sequence[torch.Tensor]) -> None:
    """After a forward with no backward, FSDP2 keeps whole copies of some parameters, and would go on using them."""
    fsdp, wanted = sys.modules.get("torch.distributed.fsdp"), {id(p) for p in params if shards.is_distributed(p)}
    if fsdp is None or not wanted:
        return
    internals.require(torch, TORCH_NAMES, _PURPOSE)
    modules = list(torch.distributed._composable_state._module_state_mapping)
    units = [unit for module in modules if isinstance(module, fsdp.FSDPModule) for unit in _checked_units(module)]
    for unit in units:
        if any(id(managed.sharded_param) in wanted for managed in unit.fsdp_params):
            unit.reshard()


def _units(module: Any) -> list[Any]:
    """The groups of parameters that one module gathers together."""
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    internals.require(state, ["_fsdp_param_group"], _PURPOSE)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def _checked_units(module: Any) -> list[Any]:
    """A module's units, once it is clear that torch has the names that all its known versions share."""
    internals.require(module, MODULE_NAMES, _PURPOSE)
    internals.require(module._get_fsdp_state(), STATE_NAMES, _PURPOSE)
    units = _units(module)
    for unit in units:
        internals.require(unit, UNIT_NAMES, _PURPOSE)
        for managed in unit.fsdp_params[:1]:
            internals.require(managed, MANAGED_NAMES, _PURPOSE)
            internals.require(type(managed), MANAGED_CLASS_NAMES, _PURPOSE)
    return units


def _unsharded(managed: Any) -> torch.Tensor | None:
    """The whole parameter, which autograd sees. It is None until its module has run."""
    return getattr(managed, "unsharded_param", None)


class _Fsdp(Replicas):
    """Between the Stepper's backwards FSDP2 sends as usual, as `zero_grad` reaches only what it has reduced."""

    name = "FSDP2"

    def __init__(self, modules: list[Any], holds_back: bool) -> None:
        self._modules = modules
        self._holds_back = holds_back
        self._states = [module._get_fsdp_state() for module in modules]
        self._units = [unit for module in modules for unit in _units(module)]
        self._managed: dict[int, Any] = {}
        self._look_up()
        self._require_names()
        self.computes_in_half = any(each.mp_policy.param_dtype is torch.float16 for each in self._managed.values())
        self.splits_local_gradients = any(each.is_dtensor for each in self._managed.values())
        mesh = max((unit.mesh_info.mesh for unit in self._units), key=lambda mesh: mesh.size())
        self.groups = [mesh.get_group(dim) for dim in range(mesh.ndim)]

    # What depends on the version of torch

    def _require_names(self) -> None:
        """Raises unless torch has the names that only this subclass uses."""
        raise NotImplementedError

    def _held(self, managed: Any) -> torch.Tensor | None:
        """The parameter's local gradient, which FSDP2 has not reduced."""
        whole = _unsharded(managed)
        return None if whole is None else whole.grad

    def _hold(self, managed: Any, gradient: torch.Tensor | None) -> None:
        """Makes `gradient` the parameter's local gradient."""
        if (whole := _unsharded(managed)) is not None:
            whole.grad = None if gradient is None else as_gradient_of(whole, gradient)

    def _reset(self, root: Any) -> None:
        """Makes FSDP2 forget a forward or backward that did not end. All gradients stay."""
        raise NotImplementedError

    def _send_held(self, root: Any) -> None:
        """Reduces the local gradients with no backward."""
        raise NotImplementedError

    # What all versions share

    def _roots(self) -> list[Any]:
        """FSDP2 knows them from the first forward on."""
        return [module for module, state in zip(self._modules, self._states, strict=True) if state._is_root]

    def _look_up(self) -> None:
        """Loading or moving the model replaces its sharded parameters."""
        self._managed = {id(managed.sharded_param): managed for unit in self._units for managed in unit.fsdp_params}

    def grad_target(self, param: torch.Tensor) -> torch.Tensor | None:
        managed = self._managed.get(id(param))
        return param if managed is None else _unsharded(managed)

    def sums_whole(self, param: torch.Tensor) -> bool:
        self._look_up()
        return id(param) in self._managed

    def _local(self, param: torch.Tensor) -> torch.Tensor | None:
        managed = self._managed.get(id(param))
        return param.grad if managed is None else self._held(managed)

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
                self._hold(managed, None)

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
        for root in self._roots():
            self._reset(root)
        self.drop_copies()
        self._set_sync(True)

    def hold_back(self, on: bool) -> None:
        self._set_sync(not on)

    def mend(self) -> bool:
        if not any(state._state_ctx.post_backward_final_callback_queued for state in self._states):
            return False
        self.recover()
        for managed in self._managed.values():
            self._hold(managed, None)
        return True

    def _set_sync(self, on: bool) -> None:
        for module in self._modules:
            # FSDP2 would look for the held gradient of a module that has never run, and raise.
            has_run = all(_unsharded(unit.fsdp_params[0]) is not None for unit in _units(module))
            module.set_requires_gradient_sync(on or not has_run, recurse=False)

    def drop_copies(self) -> None:
        for unit in self._units:
            unit.reshard()

    def sends_in_backward(self) -> bool:
        return not self._holds_back

    def backward_and_send(self, loss: torch.Tensor, backward: Callable[[torch.Tensor], None], joined: Joined) -> Joined:
        self.hold_back(False)
        backward(loss)
        return joined

    def _reduce(self, own: Contribution, wanted: Collection[int], joined: Joined) -> Joined:
        params = [param for param in own.params if id(param) in wanted]
        if any(self.grad_target(param) is None for param in params):
            self._make_grad_targets()
        for param in params:
            if (grad_target := self.grad_target(param)) is not None:
                gradient, managed = own.times(param, joined.share), self._managed.get(id(param))
                gradient = torch.zeros_like(grad_target) if gradient is None else gradient
                if managed is None:
                    param.grad = as_gradient_of(param, gradient)
                else:
                    self._hold(managed, gradient)
        self._set_sync(True)
        for root in self._roots():
            root.set_is_last_backward(True)
            self._send_held(root)
        return joined

    def _make_grad_targets(self) -> None:
        """For a window that was loaded: a module has its whole parameters only once it has run."""
        for state in self._states:
            state._lazy_init()
        for module in self._modules:
            module.unshard()
            module.reshard()


class _FsdpUpTo214(_Fsdp):
    """With a `reduce_dtype` a local gradient is kept apart from `.grad`. The callback that ends a backward sends."""

    STATE_NAMES = ("_root_post_backward_final_callback",)

    def _require_names(self) -> None:
        internals.require(self._states[0], self.STATE_NAMES, _PURPOSE)

    def _held(self, managed: Any) -> torch.Tensor | None:
        apart: torch.Tensor | None = managed.unsharded_accumulated_grad
        return super()._held(managed) if apart is None else apart

    def _hold(self, managed: Any, gradient: torch.Tensor | None) -> None:
        if gradient is None or managed.reduce_dtype is None:
            managed.unsharded_accumulated_grad = None
            super()._hold(managed, gradient)
        else:
            managed.unsharded_accumulated_grad = gradient.to(managed.unsharded_param.device, managed.reduce_dtype)

    def _reset(self, root: Any) -> None:
        if hasattr(root, "reset_iter_state"):
            root.reset_iter_state()
        else:  # torch 2.11
            self._set_sync(False)
            root._get_fsdp_state()._root_post_backward_final_callback()

    def _send_held(self, root: Any) -> None:
        root._get_fsdp_state()._root_post_backward_final_callback()


class _FsdpFrom215(_Fsdp):
    """A local gradient is always in `.grad`, whose dtype FSDP2 sets. The public `finalize_backward` sends."""

    MODULE_NAMES = ("finalize_backward", "reset_iter_state", "set_manual_backward_finalization")
    STATE_NAMES = ("_state_ctx.manual_backward_finalization",)
    UNIT_NAMES = ("_post_backward_pending",)

    def _require_names(self) -> None:
        internals.require(self._modules[0], self.MODULE_NAMES, _PURPOSE)
        internals.require(self._states[0], self.STATE_NAMES, _PURPOSE)
        for unit in self._units:
            internals.require(unit, self.UNIT_NAMES, _PURPOSE)

    def _reset(self, root: Any) -> None:
        with self._keeping_gradients():
            root.reset_iter_state()

    @contextlib.contextmanager
    def _keeping_gradients(self) -> Iterator[None]:
        """`reset_iter_state` drops every gradient of the model, though some may wait for another optimizer's step."""
        self._look_up()
        kept = [(managed, managed.sharded_param.grad, self._held(managed)) for managed in self._managed.values()]
        yield
        for managed, reduced, local in kept:
            managed.sharded_param.grad = reduced
            self._hold(managed, local)

    def _send_held(self, root: Any) -> None:
        # The mode cannot change within an iteration, which `set_is_last_backward(False)` or an error leaves open.
        self._reset(root)
        # Only the units that a backward has marked are sent. The reset took their marks, and a loaded window has none.
        for unit in self._units:
            unit._post_backward_pending = True
        was_manual = _is_manual(root)
        root.set_manual_backward_finalization(True)
        try:
            root.finalize_backward()
        finally:
            root.set_manual_backward_finalization(was_manual)

    def backward_and_send(self, loss: torch.Tensor, backward: Callable[[torch.Tensor], None], joined: Joined) -> Joined:
        joined = super().backward_and_send(loss, backward, joined)
        for root in filter(_is_manual, self._roots()):
            root.finalize_backward()  # or the units whose inputs need no gradient would keep theirs
        return joined


def _is_manual(root: Any) -> bool:
    """Whether the user has called `set_manual_backward_finalization(True)`. FSDP2 has no public way to ask."""
    return bool(root._get_fsdp_state()._state_ctx.manual_backward_finalization)
