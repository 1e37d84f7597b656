"""FSDP2 through its public interface alone. Every backward reduces its gradients, as in torch's own loop."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from fusedstep.parallel import fsdp, shards
from fusedstep.parallel.replicas import Joined, Replicas
from fusedstep.util import autograd_graph


def find(model: nn.Module, params: Sequence[torch.Tensor]) -> Replicas | None:
    modules = fsdp.modules_of(model)
    meshes = [param.device_mesh for param in params if shards.is_distributed(param)]  # type: ignore[attr-defined]
    return _Reducing(model, modules, max(meshes, key=lambda mesh: mesh.size())) if modules and meshes else None


class _Reducing(Replicas):
    name = "FSDP2"
    computes_in_half = None

    def __init__(self, model: nn.Module, modules: list[Any], mesh: Any) -> None:
        self._modules = modules
        inner = {child for module in modules for child in module.modules() if child is not module}
        self._roots = [module for module in modules if module not in inner]
        # torch 2.11 has no public way back from a backward that raised.
        can_reset = hasattr(sys.modules["torch.distributed.fsdp"].FSDPModule, "reset_iter_state")
        self._in_private = None if can_reset else fsdp.find(model, holds_back=False)
        self.groups = [mesh.get_group(dim) for dim in range(mesh.ndim)]

    def look_at(self, loss: torch.Tensor) -> None:
        if self.computes_in_half is None and loss.requires_grad:
            self.computes_in_half = any(leaf.dtype is torch.float16 for leaf in autograd_graph.leaves(loss))

    def mute(self, params: Sequence[torch.Tensor], loss: torch.Tensor) -> list[RemovableHandle]:
        """The whole parameters, which autograd sees, can be found only in its graph."""
        ends = [n for n in autograd_graph.nodes(loss) if hasattr(n, "variable") or autograd_graph.hides_leaves(n)]
        return [node.register_prehook(_zeros) for node in ends]

    def sends_in_backward(self) -> bool:
        return False  # of a whole window

    def backward_and_send(self, loss: torch.Tensor, backward: Callable[[torch.Tensor], None], joined: Joined) -> Joined:
        for root in self._roots:
            root.set_requires_gradient_sync(True)
            root.set_is_last_backward(True)
            if hasattr(root, "set_manual_backward_finalization"):  # from torch 2.15 on
                root.set_manual_backward_finalization(False)
        backward(loss)
        return joined

    def recover(self) -> None:
        if self._in_private is not None:
            self._in_private.recover()
        for root in self._roots if self._in_private is None else ():
            root.reset_iter_state()
        for module in self._modules:  # the whole parameters may still have half a backward's gradients
            module.unshard()
            for param in module.parameters():
                param.grad = None
            module.reshard()

    def drop_copies(self) -> None:
        for module in self._modules:
            module.reshard()


def _zeros(gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
    return tuple(None if gradient is None else gradient.clone().zero_() for gradient in gradients)
