"""Holds back the gradient traffic of DDP and FSDP2 until a window closes.

Both average over ranks whatever they find in `.grad`. So a rank puts there its window's sum divided by the mean
weight of a rank, and the average is the gradient of the joined batch. That happens just before the window's last
backward, which then overlaps the traffic as usual. A window that closes without a backward is sent by `send`.
"""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fusedstep import devices
from fusedstep.engine import ranks, shards
from fusedstep.stepper.window import Joined, Window


class Holders:
    """Where backward leaves each parameter's gradient. In one process, that is the parameter's own `.grad`."""

    def holder(self, param: torch.Tensor) -> torch.Tensor | None:
        return param

    def take(self, params: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        taken = {}
        for param in params:
            if (holder := self.holder(param)) is not None and holder.grad is not None:
                taken[id(param)], holder.grad = holder.grad.detach(), None
        return taken


class Replicas(Holders):
    name: str
    computes_in_half = False  # though the parameters that the optimizer sees may be fp32
    groups: list[dist.ProcessGroup]

    def set_sync(self, on: bool) -> None:
        raise NotImplementedError

    def will_sync(self) -> bool:
        """Whether the coming backward can carry the traffic."""
        return True

    def _catch_up(self) -> None:
        """Stands in for the forward that a rank with an empty window did not run."""

    def _make_holders(self, window: Window, params: Sequence[torch.Tensor]) -> None:
        """For a window that was loaded, if no forward has run since."""

    def _reduce(self) -> None:
        raise NotImplementedError

    def _join(self, window: Window, params: Sequence[torch.Tensor], closing: bool) -> Joined:
        """One small all-reduce a mesh dimension."""
        device = ranks.device_for(self.groups[0], devices.for_verdict(shards.local(p).device for p in params))
        present = [(closing and param.requires_grad) or id(param) in window.sums for param in params]
        numbers = np.array([0, window.loss_weight, window.weight, window.count, *present], np.float64)
        message = devices.upload(numbers, device)
        if window.loss_sum is not None:
            message[0] = devices.move(window.loss_sum, device)
        for group in self.groups:
            dist.all_reduce(message, group=group)
        weight, count = message[2:4]
        share = torch.where(weight > 0, math.prod(group.size() for group in self.groups) / weight, 0)
        return Joined(share, count, message[:2], message[4:])

    def _preload(self, window: Window, params: Sequence[torch.Tensor], joined: Joined) -> None:
        window.joined, summed = joined, set(window.sums)
        for param in params:
            if (total := window.sums.pop(id(param), None)) is not None:
                self._put(param, total * devices.move(joined.share, total.device), summed)

    def _put(self, param: torch.Tensor, gradient: torch.Tensor, summed: set[int]) -> None:
        if (holder := self.holder(param)) is not None:
            holder.grad = gradient.to(getattr(holder, "grad_dtype", None) or holder.dtype)

    def prepare_backward(self, window: Window, params: Sequence[torch.Tensor]) -> torch.Tensor:
        """Before the window's last backward, which `window` counts already. Returns the factor for a unit of weight."""
        joined = self._join(window, params, closing=True)
        self._preload(window, params, joined)
        return joined.share

    def send(self, window: Window, params: Sequence[torch.Tensor]) -> None:
        """Reduces the window without a backward, unless all ranks' are empty. Zeros stand for what a rank lacks."""
        if not window.count:
            self._catch_up()
        joined = self._join(window, params, closing=False)
        if joined.count == 0:
            return
        self._make_holders(window, params)
        present = joined.present.tolist()
        for param, anywhere in zip(params, present, strict=True):
            if anywhere and id(param) not in window.sums and (holder := self.holder(param)) is not None:
                window.sums[id(param)] = self._zeros(holder)
        self._preload(window, params, joined)
        self._reduce()
        for param, anywhere in zip(params, present, strict=True):
            if not anywhere:
                param.grad = None

    def _zeros(self, holder: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(holder)


class _Ddp(Replicas):
    name = "DDP"

    def __init__(self, modules: list[DistributedDataParallel], accumulate: int) -> None:
        if accumulate > 1 and any(ddp.static_graph for ddp in modules):
            raise ValueError("DDP with static_graph=True cannot hold back its traffic, so it needs accumulate=1")
        self._modules: list[Any] = list(modules)
        self.groups = [modules[0].process_group]
        tables = [m for ddp in modules for m in ddp.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {id(table.weight) for table in tables if table.sparse}

    def set_sync(self, on: bool) -> None:
        for ddp in self._modules:
            ddp.require_backward_grad_sync = on

    def will_sync(self) -> bool:
        return all(ddp.require_forward_param_sync for ddp in self._modules)  # DDP decided in the forward

    def _join(self, window: Window, params: Sequence[torch.Tensor], closing: bool) -> Joined:
        if any(ddp._join_config.enable for ddp in self._modules):
            raise RuntimeError(
                "DDP's join() is not supported: a rank that has joined would miss the Stepper's all-reduce"
            )
        return super()._join(window, params, closing)

    def _catch_up(self) -> None:
        for ddp in self._modules:
            ddp.reducer._rebuild_buckets()
            if ddp.will_sync_module_buffers():
                ddp._sync_buffers()

    def _zeros(self, holder: torch.Tensor) -> torch.Tensor:
        if id(holder) not in self._sparse:
            return torch.zeros_like(holder)
        no_rows = holder.new_zeros(1, 0, dtype=torch.int64), holder.new_zeros(0, *holder.shape[1:])
        return torch.sparse_coo_tensor(*no_rows, holder.shape, check_invariants=False)

    def _reduce(self) -> None:
        """A backward that adds nothing, but fires DDP's hooks, its compression among them."""
        for ddp in self._modules:
            params = [param for param in ddp.parameters() if param.requires_grad]
            for param in params:
                if param.grad is None:
                    param.grad = self._zeros(param)
            with torch.enable_grad():
                nothing = _Nothing.apply(*params)
            ddp.reducer.prepare_for_forward()
            ddp.reducer.prepare_for_backward([nothing] if ddp.find_unused_parameters and not ddp.static_graph else [])
            nothing.backward()
            ddp.require_forward_param_sync = True


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *params: torch.Tensor) -> torch.Tensor:
        ctx.count = len(params)
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, ...]:
        return (None,) * int(ctx.count)


class _Fsdp(Replicas):
    """FSDP2 has no public way to reach held-back gradients, or to send them without a backward."""

    name = "FSDP2"

    def __init__(self, modules: list[Any]) -> None:
        self._modules = modules
        self._states = [module._get_fsdp_state() for module in modules]
        units = self._units = [unit for module in modules for unit in shards.fsdp_units(module)]
        self._by_id: dict[int, Any] = {}
        self._trained: dict[int, set[int]] = {}  # for each managed parameter, those of its unit that get gradients
        self.computes_in_half = any(unit.mp_policy.param_dtype is torch.float16 for unit in units)
        mesh = max((unit.mesh_info.mesh for unit in units), key=lambda mesh: mesh.size())
        self.groups = [mesh.get_group(dim) for dim in range(mesh.ndim)]

    def set_sync(self, on: bool) -> None:
        self._by_id, self._trained = {}, {}
        for unit in self._units:
            self._by_id |= {id(managed.sharded_param): managed for managed in unit.fsdp_params}
            trained = {id(m.sharded_param) for m in unit.fsdp_params if m.sharded_param.requires_grad}
            self._trained |= dict.fromkeys(map(id, unit.fsdp_params), trained)
        for module in self._modules:
            module.set_requires_gradient_sync(on, recurse=False)

    def holder(self, param: torch.Tensor) -> torch.Tensor | None:
        managed = self._by_id.get(id(param))
        return param if managed is None else getattr(managed, "_unsharded_param", None)

    def take(self, params: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        taken = super().take(params)
        for param in params:
            managed = self._by_id.get(id(param))
            if managed is not None and managed.unsharded_accumulated_grad is not None:  # with a `reduce_dtype`
                taken[id(param)], managed.unsharded_accumulated_grad = managed.unsharded_accumulated_grad, None
        return taken

    def _put(self, param: torch.Tensor, gradient: torch.Tensor, summed: set[int]) -> None:
        """Keeps a wider `reduce_dtype` if all of a unit's parameters can, as FSDP2 reduces them in one dtype."""
        managed = self._by_id.get(id(param))
        if managed is not None and managed.reduce_dtype is not None and self._trained[id(managed)] <= summed:
            managed.unsharded_accumulated_grad = gradient.to(managed.reduce_dtype)
        else:
            super()._put(param, gradient, summed)

    def _make_holders(self, window: Window, params: Sequence[torch.Tensor]) -> None:
        if any(id(param) in window.sums and self.holder(param) is None for param in params):
            self._states[0]._lazy_init()
            for module in self._modules:
                module.unshard()
                module.reshard()

    def _reduce(self) -> None:
        self.set_sync(True)
        for state in self._states:
            if state._is_root:
                state._root_post_backward_final_callback()


def find(model: nn.Module | None, accumulate: int) -> Replicas | None:
    if model is None:
        return None
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    modules = list(model.modules())
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in modules):
        raise ValueError("FSDP1 (FullyShardedDataParallel) is not supported: use fully_shard")
    if fsdp is not None and (sharded := [module for module in modules if isinstance(module, fsdp.FSDPModule)]):
        return _Fsdp(sharded)
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if composable is not None and any(isinstance(module, composable.DDP) for module in modules):
        raise ValueError("the composable replicate() is not supported: use DistributedDataParallel")
    wrapped = [module for module in modules if isinstance(module, DistributedDataParallel)]
    if not wrapped and ranks.are_several():
        # This may be `ddp.module`, which has no way back to the wrapper that reduces its gradients.
        everywhere = (thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel))
        wrapped = [ddp for ddp in everywhere if hasattr(ddp, "reducer") and model in ddp.modules()]
    return _Ddp(wrapped, accumulate) if wrapped else None
