"""A window under DistributedDataParallel. All that fusedstep knows of DDP's private members is here."""

from __future__ import annotations

import dataclasses
import gc
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fusedstep import devices, graph, internals
from fusedstep.parallel import ranks
from fusedstep.parallel.replicas import Joined, Replicas, Tally, as_gradient_of

_holding: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()
"""The wrappers whose traffic is held back, each with a token of the Stepper that does so."""


def find(model: nn.Module, accumulate: int) -> Replicas | None:
    modules = list(model.modules())
    composable = sys.modules.get("torch.distributed._composable.replicate")
    if composable is not None and any(isinstance(module, composable.DDP) for module in modules):
        raise ValueError("the composable replicate() is not supported: use DistributedDataParallel")
    wrapped = [module for module in modules if isinstance(module, DistributedDataParallel)]
    if not wrapped and ranks.are_several():
        # This may be `ddp.module`, which has no way back to the wrapper that reduces its gradients.
        everywhere = (thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel))
        wrapped = [ddp for ddp in everywhere if hasattr(ddp, "reducer") and model in ddp.modules()]
    return _Ddp(wrapped, accumulate > 1) if wrapped else None


def _keep_local(ddp: Any, *_: object) -> None:
    """Before each forward, whatever the user has done to the flags: neither it nor its backward sends."""
    if ddp in _holding:
        ddp.require_backward_grad_sync = ddp.require_forward_param_sync = False


def _release(ddp: Any, token: object | None = None) -> None:
    if ddp in _holding and token in (None, _holding[ddp]):
        del _holding[ddp]
        ddp.require_backward_grad_sync = ddp.require_forward_param_sync = True


class _Ddp(Replicas):
    name = "DDP"

    def __init__(self, modules: list[Any], accumulates: bool) -> None:
        self._modules, self._accumulates = modules, accumulates
        self.groups = [modules[0].process_group]
        tables = [m for ddp in modules for m in ddp.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {id(table.weight) for table in tables if table.sparse}
        if accumulates and any(ddp.static_graph for ddp in modules):
            raise ValueError("DDP's static_graph=True does not work with accumulate > 1")
        for ddp in modules:
            _release(ddp)
            if accumulates:
                _holding[ddp] = token = object()
                weakref.finalize(self, _release, ddp, token)
                _keep_local(ddp)
                if _keep_local not in ddp._forward_pre_hooks.values():
                    ddp.register_forward_pre_hook(_keep_local)

    def can_send_in_backward(self) -> bool:
        return not self._accumulates and all(ddp.require_backward_grad_sync for ddp in self._modules)

    def join(self, tally: Tally, params: Sequence[torch.Tensor], present: Sequence[bool]) -> Joined:
        if any(ddp._join_config.enable for ddp in self._modules):
            raise RuntimeError(
                "DDP's join() is not supported: a rank that has joined would miss the Stepper's all-reduce"
            )
        return super().join(tally, params, present)

    def backward_and_send(self, loss: torch.Tensor, backward: Callable[[], None], joined: Joined) -> Joined:
        """If it raises on one rank, that one still sends what the others wait for, and all drop the micro-batch."""
        before = {param: _mark(param) for ddp in self._modules for param in _trained(ddp)}
        for ddp in self._modules:
            if ddp.find_unused_parameters and not ddp.static_graph:  # a later forward has named other parameters
                ddp.reducer.prepare_for_backward([loss])
        try:
            backward()
        except Exception:
            is_stuck = False in [self._finish(ddp, loss, before) for ddp in self._modules]
            if self._tell(joined, has_failed=True, is_stuck=is_stuck)[1] == self.groups[0].size():
                for ddp in self._modules:
                    ddp.reducer._reset_state()
            raise
        return self._confirmed(joined)

    def _finish(self, ddp: Any, loss: torch.Tensor, before: Mapping[torch.Tensor, object]) -> bool:
        """Shows the reducer the gradients that a failed backward missed. False if none is left to end its work with."""
        missing = [param for param in _trained(ddp) if _mark(param) == before[param]]
        if len(missing) == len(_trained(ddp)):
            self._send_as_they_are(ddp)
            return True
        if ddp.find_unused_parameters or ddp.static_graph:  # it has dealt with the unused ones
            used = {id(getattr(node, "variable", None)) for node in graph.nodes(loss)}
            missing = [param for param in missing if id(param) in used]
        if missing:
            self._nothing(missing).backward()
        return bool(missing)

    def _tell(self, joined: Joined, has_failed: bool = False, is_stuck: bool = False) -> torch.Tensor:
        message = joined.share.new_full((2,), has_failed)
        message[1] = is_stuck
        dist.all_reduce(message, group=self.groups[0])
        return message

    def _confirmed(self, joined: Joined) -> Joined:
        return dataclasses.replace(joined, share=joined.share * (self._tell(joined)[0] == 0))

    def _catch_up(self) -> None:
        for ddp in () if self._accumulates else self._modules:
            ddp.reducer._rebuild_buckets()
            if ddp.will_sync_module_buffers():
                ddp._sync_buffers()

    def _reduce(
        self, params: Sequence[torch.Tensor], gradients: Mapping[int, torch.Tensor | None], joined: Joined
    ) -> Joined:
        for param in params:
            if (gradient := gradients.get(id(param))) is not None:
                param.grad = as_gradient_of(param, gradient)
        for ddp in self._modules:
            self._send_as_they_are(ddp)
            ddp.require_forward_param_sync = True
            if self._accumulates:  # what the next forward would do, done now that all ranks are here
                ddp.reducer._rebuild_buckets()
                if ddp.will_sync_module_buffers():
                    ddp._sync_buffers()
                _keep_local(ddp)
        return joined if self._accumulates else self._confirmed(joined)

    def _send_as_they_are(self, ddp: Any) -> None:
        """A backward that adds nothing, but fires DDP's hooks, its compression among them."""
        nothing = self._nothing(_trained(ddp))
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([nothing] if ddp.find_unused_parameters and not ddp.static_graph else [])
        nothing.backward()
        if ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued:
            ddp._static_graph_delay_allreduce_enqueued = True
            ddp.reducer._delay_all_reduce()

    def _nothing(self, params: list[torch.Tensor]) -> torch.Tensor:
        for param in params:
            if param.grad is None:
                param.grad = as_gradient_of(param, self._zeros(param))
        with devices.outside_autograd(), torch.enable_grad():
            nothing: torch.Tensor = _Nothing.apply(*params)
        return nothing

    def _zeros(self, param: torch.Tensor) -> torch.Tensor:
        if id(param) not in self._sparse:
            return torch.zeros_like(param)
        no_rows = param.new_zeros(1, 0, dtype=torch.int64), param.new_zeros(0, *param.shape[1:])
        return torch.sparse_coo_tensor(*no_rows, param.shape, check_invariants=False)


def _trained(ddp: Any) -> list[torch.Tensor]:
    return [param for param in ddp._module_parameters if param.requires_grad]


def _mark(param: torch.Tensor) -> object:
    """It changes when backward reaches the parameter."""
    return None if param.grad is None else (id(param.grad), internals.version(param.grad))


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *params: torch.Tensor) -> torch.Tensor:
        ctx.count = len(params)
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, ...]:
        return (None,) * int(ctx.count)
