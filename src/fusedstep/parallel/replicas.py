"""How a Stepper's window gets from one rank to all, under DDP or FSDP2.

Both average over ranks whatever they find in `.grad`. So a rank puts there its window's sum divided by the mean weight
of a rank, and the average is the gradient of the joined batch.

With accumulation, no backward sends anything. Each leaves a local gradient, which the Stepper takes into its own sums,
and `send` reduces copies of those when the window closes. The wrapper thus holds nothing between two micro-batches,
and nothing that happens there can matter. Without accumulation there are no sums, and the one backward sends its
gradients as it goes, as it does in torch's own loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from fusedstep.parallel import ranks, shards
from fusedstep.util import devices


@dataclass(frozen=True, eq=False)
class Joined:
    """A window over all ranks. The tensors stay on the device."""

    share: torch.Tensor  # 1 over the mean weight of a rank; 0 if there is nothing to apply
    count: torch.Tensor
    loss_totals: torch.Tensor  # Σ weight x loss, and Σ weight
    present: torch.Tensor  # for each parameter, the ranks that may have a gradient


Tally = tuple[float | torch.Tensor, float, float, int]
"""A rank's Σ weight x loss, the weight that came with a loss, all its weight, and its count of micro-batches."""


class LocalGradients:
    """Where backward leaves each parameter's gradient. In one process, that is the parameter's own `.grad`."""

    def grad_target(self, param: torch.Tensor) -> torch.Tensor | None:
        return param

    def sums_whole(self, param: torch.Tensor) -> bool:
        """Whether the parameter is a shard, and its local gradient is not."""
        return False

    def find(self, params: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """The gradients that are there, local or reduced, by their parameter's `id`."""
        return {id(param): gradient for param in params if (gradient := param.grad) is not None}

    def peek(self, params: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Only the local ones."""
        return self.find(params)

    def collect(self, params: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """All, as local ones: what FSDP2 has reduced is made whole again."""
        return self.find(params)

    def clear(self, params: Sequence[torch.Tensor]) -> None:
        for param in params:
            param.grad = None

    def watch(self, param: torch.Tensor, hook: Callable[[Any], None]) -> tuple[object, RemovableHandle] | None:
        """Has `hook` called before a backward adds to the gradient. Keep the result for as long as that is wanted."""
        node = torch.autograd.graph.get_gradient_edge(param).node
        return node, node.register_prehook(hook)

    def mute(self, param: torch.Tensor) -> RemovableHandle | None:
        """Until the handle is removed, backward gives the parameter zeros."""
        grad_target = self.grad_target(param)
        if grad_target is None or not grad_target.requires_grad:
            return None
        handle: RemovableHandle = grad_target.register_hook(lambda g: None if g is None else g.clone().zero_())
        return handle

    def mend(self) -> bool:
        """Recovers from a backward of the user's own that raised, if need be. Forwards since then are of no use."""
        return False

    def settle(self) -> None:
        """After another Stepper's backward: does now whatever would replace the gradients that it has left."""

    def recover(self) -> None:
        """After a backward that raised."""

    def hold_back(self, on: bool) -> None:
        """While it is on, a backward leaves its gradients local."""

    def drop_copies(self) -> None:
        """A forward with no backward leaves whole copies of sharded weights, which would not follow an update."""


class Replicas(LocalGradients):
    name: str
    computes_in_half = False  # though the parameters that the optimizer sees may be fp32
    groups: list[dist.ProcessGroup]

    @property
    def rank_and_size(self) -> list[int]:
        """This rank's number among those that share a window, and how many they are."""
        rank, size = 0, 1
        for group in self.groups:
            rank, size = rank * group.size() + group.rank(), size * group.size()
        return [rank, size]

    def sends_in_backward(self) -> bool:
        raise NotImplementedError

    def backward_and_send(self, loss: torch.Tensor, backward: Callable[[torch.Tensor], None], joined: Joined) -> Joined:
        raise NotImplementedError

    def _reduce(
        self, params: Sequence[torch.Tensor], gradients: Mapping[int, torch.Tensor | None], joined: Joined
    ) -> Joined:
        """Leaves the average of `gradients` in `.grad`. None stands for zeros."""
        raise NotImplementedError

    def join(self, tally: Tally, params: Sequence[torch.Tensor], present: Sequence[bool]) -> Joined:
        """One small all-reduce a mesh dimension."""
        device = ranks.device_for(self.groups[0], devices.for_verdict(shards.local(p).device for p in params))
        message = devices.upload(np.array([0, *tally[1:], *present], np.float64), device)
        message[0] = devices.move(tally[0], device) if isinstance(tally[0], torch.Tensor) else tally[0]
        for group in self.groups:
            dist.all_reduce(message, group=group)
        weight, count = message[2:4]
        share = torch.where(weight > 0, math.prod(group.size() for group in self.groups) / weight, 0)
        return Joined(share, count, message[:2], message[4:])

    def send(self, tally: Tally, params: Sequence[torch.Tensor], sums: Mapping[int, torch.Tensor]) -> Joined | None:
        """Reduces a window. None if all ranks' are empty."""
        present = [id(param) in sums for param in params]
        joined = self.join(tally, params, present)
        if not tally[-1] and joined.count == 0:
            return None
        self.clear(params)
        wanted = [param.requires_grad or here for param, here in zip(params, present, strict=True)]
        anywhere = present if present == wanted else joined.present.tolist()  # only reading them waits for the device
        gradients = {
            id(param): None
            if (total := sums.get(id(param))) is None
            else total * devices.move(joined.share, total.device)
            for param, found in zip(params, anywhere, strict=True)
            if found
        }
        joined = self._reduce(params, gradients, joined)
        for param in params:
            if id(param) not in gradients:
                param.grad = None
        return joined


def as_gradient_of(grad_target: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return gradient.to(grad_target.device, getattr(grad_target, "grad_dtype", None) or grad_target.dtype)
