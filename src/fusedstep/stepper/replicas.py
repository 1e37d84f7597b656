"""Holds back the gradient traffic of DDP and FSDP2 until a window closes.

Both average over ranks whatever they find in `.grad`. So a rank puts there its window's sum divided by the mean
weight of a rank, and the average is the gradient of the joined batch. That happens just before the window's last
backward, which then overlaps the traffic as usual. A window that closes without a backward is sent by `send`.
"""

from __future__ import annotations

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
        present = [closing or id(param) in window.sums for param in params]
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
        window.joined = joined
        for param in params:
            if (total := window.sums.pop(id(param), None)) is not None and (holder := self.holder(param)) is not None:
                share = devices.move(joined.share, total.device)
                holder.grad = (total * share).to(getattr(holder, "grad_dtype", None) or holder.dtype)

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
        self._preload(window, params, joined)
        present = joined.present.tolist()
        for param, anywhere in zip(params, present, strict=True):
            if anywhere and param.requires_grad and (holder := self.holder(param)) is not None and holder.grad is None:
                holder.grad = self._zeros(holder)
        self._reduce()
        for param, anywhere in zip(params, present, strict=True):
            if not anywhere:
                param.grad = None

    def _zeros(self, holder: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(holder)


class _Ddp(Replicas):
    name = "DDP"

    def __init__(self, modules: list[DistributedDataParallel]) -> None:
        self._modules: list[Any] = list(modules)
        self.groups = [modules[0].process_group]
        tables = [m for ddp in modules for m in ddp.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {id(table.weight) for table in tables if table.sparse}

    def set_sync(self, on: bool) -> None:
        for ddp in self._modules:
            ddp.require_backward_grad_sync = on

    def will_sync(self) -> bool:
        return all(ddp.require_forward_param_sync for ddp in self._modules)  # DDP decided in the forward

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
        units = [
            unit
            for state in self._states
            for unit in getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
            if unit is not None
        ]
        self._managed = [param for unit in units for param in unit.fsdp_params]
        self._by_id: dict[int, Any] = {}
        mesh = max((unit.mesh_info.mesh for unit in units), key=lambda mesh: mesh.size())
        self.groups = [mesh.get_group(dim) for dim in range(mesh.ndim)]

    def set_sync(self, on: bool) -> None:
        self._by_id = {id(managed.sharded_param): managed for managed in self._managed}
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


def find(model: nn.Module | None) -> Replicas | None:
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
    wrapped = [module for module in modules if isinstance(module, DistributedDataParallel)]
    return _Ddp(wrapped) if wrapped else None
