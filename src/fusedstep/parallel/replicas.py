"""How a Stepper's window gets from one rank to all, under DDP or FSDP2.

Both average over ranks whatever they find in `.grad`. So a rank puts there its window's sum divided by the mean weight
of a rank, and the average is the gradient of the joined batch.

With accumulation, the wrapper sends nothing. Each backward leaves a local gradient, which the Stepper takes into its
own sums, and `send` reduces copies of those when the window closes. The wrapper thus holds nothing between two
micro-batches, and nothing that happens there can matter. Without accumulation there are no sums, and the one backward
sends its gradients as it goes, as it does in torch's own loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle

from fusedstep.compiler.formats import floats
from fusedstep.parallel import ranks, shards
from fusedstep.util import devices


class Tally(NamedTuple):
    """What a window adds up to, but for its gradients."""

    loss_sum: float | torch.Tensor  # Σ weight x loss
    loss_weight: float  # of the micro-batches that came with a loss
    weight: float
    micro_batches: float
    is_lost: float


@dataclass(frozen=True, eq=False)
class Joined:
    """A window over all ranks. The tensors stay on the device."""

    share: torch.Tensor  # 1 over the mean weight of a rank; 0 if there is nothing to apply
    totals: torch.Tensor  # the sum of the ranks' tallies
    present: torch.Tensor  # for each parameter, the ranks that may have a gradient


class Contribution:
    """A rank's Σ weight x gradient of a window: its sums, and `weight` times what a backward has left in `.grad`.

    `read` gives a parameter's sum, and `prepare` brings the sums up to date.
    """

    def __init__(
        self,
        params: Sequence[torch.Tensor],
        summed: Callable[[], Collection[int]],
        read: Callable[[int], torch.Tensor],
        weight: float = 0,
        prepare: Callable[[], None] = lambda: None,
    ) -> None:
        self.params = params
        self.prepare = prepare
        self._ids = {*map(id, params)}
        self._summed = summed
        self._read = read
        self._weight = weight

    def covers(self, param: torch.Tensor) -> bool:
        return id(param) in self._ids

    def has(self, param: torch.Tensor) -> bool:
        return id(param) in self._summed() or bool(self._weight and param.grad is not None and self.covers(param))

    def times(self, param: torch.Tensor, share: torch.Tensor) -> torch.Tensor | None:
        if not self.has(param):
            return None
        total = self._total(param, None)
        return total * devices.move(share, total.device)

    def write(self, param: torch.Tensor, share: torch.Tensor, out: torch.Tensor) -> bool:
        """`times`, into `out`. False, with nothing written, if this rank has no gradient."""
        if has := self.has(param):
            torch.mul(self._total(param, out), share, out=out)
        return has

    def _total(self, param: torch.Tensor, room: torch.Tensor | None) -> torch.Tensor:
        total = self._read(id(param)) if id(param) in self._summed() else None
        if not self._weight or param.grad is None:
            assert total is not None
            return total
        gradient, wide = param.grad.detach(), floats.arithmetic(param.grad.dtype)
        if total is None:
            return gradient.to(wide) * self._weight
        if gradient.is_sparse or total.is_sparse:
            first, second = sorted([total.to(wide), gradient.to(wide) * self._weight], key=lambda x: x.is_sparse)
            return first + second
        has_room = room is not None and room.dtype is wide
        return torch.add(total.to(wide), gradient, alpha=self._weight, out=room if has_room else None)

    def keep_local(self, sent: Collection[int], share: torch.Tensor) -> None:
        """Gives their gradients to the parameters that the wrapper does not have."""
        for param in self.params:
            if id(param) not in sent:
                gradient = self.times(param, share)
                param.grad = None if gradient is None else as_gradient_of(param, gradient)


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

    def mute(self, params: Sequence[torch.Tensor], loss: torch.Tensor) -> list[RemovableHandle]:
        """Until the handles are removed, the backward from `loss` gives the parameters zeros."""
        targets = [target for target in map(self.grad_target, params) if target is not None and target.requires_grad]
        return [target.register_hook(lambda g: None if g is None else g.clone().zero_()) for target in targets]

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
    computes_in_half: bool | None = False  # though the optimizer's parameters may be fp32; None while it is unknown
    splits_local_gradients = False  # as tensor parallelism does
    fails_together = True  # a backward can raise only on all ranks, or on none
    groups: list[dist.ProcessGroup]

    @property
    def rank_and_size(self) -> list[int]:
        """This rank's number among those that share a window, and how many they are."""
        rank, size = 0, 1
        for group in self.groups:
            rank, size = rank * group.size() + group.rank(), size * group.size()
        return [rank, size]

    def look_at(self, loss: torch.Tensor) -> None:
        """Before a loss is scaled."""

    def sends_in_backward(self) -> bool:
        raise NotImplementedError

    def backward_and_send(self, loss: torch.Tensor, backward: Callable[[torch.Tensor], None], joined: Joined) -> Joined:
        raise NotImplementedError

    def _reduce(self, own: Contribution, wanted: Collection[int], joined: Joined) -> Joined:
        """Leaves the average in `.grad`, for the parameters with these `id`s. What a rank lacks counts as zeros."""
        raise NotImplementedError

    def join(self, tally: Tally, params: Sequence[torch.Tensor], present: Sequence[bool]) -> Joined:
        """One small all-reduce a mesh dimension."""
        device = ranks.device_for(self.groups[0], devices.for_verdict(shards.local(p).device for p in params))
        message = devices.upload(np.array([0, *tally[1:], *present], np.float64), device)
        loss_sum = tally.loss_sum
        message[0] = devices.move(loss_sum, device) if isinstance(loss_sum, torch.Tensor) else loss_sum
        for group in self.groups:
            dist.all_reduce(message, group=group)
        totals, anywhere = message.tensor_split([len(tally)])
        _, _, weight, _, is_lost = totals
        size = math.prod(group.size() for group in self.groups)
        return Joined(torch.where((weight > 0) & (is_lost == 0), size / weight, 0), totals, anywhere)

    def send(self, tally: Tally, own: Contribution) -> Joined | None:
        """Reduces a window. None if all ranks' are empty."""
        params = own.params
        present = [*map(own.has, params)]
        joined = self.join(tally, params, present)
        if are_all_empty(tally, joined):
            return None
        self.clear(params)
        expected = [param.requires_grad or here for param, here in zip(params, present, strict=True)]
        anywhere = present if present == expected else joined.present.tolist()  # only reading them waits for the device
        wanted = {id(param) for param, found in zip(params, anywhere, strict=True) if found}
        joined = self._reduce(own, wanted, joined)
        for param in params:
            if id(param) not in wanted:
                param.grad = None
        return joined

    def send_during(
        self, backward: Callable[[torch.Tensor], None], loss: torch.Tensor, tally: Tally, own: Contribution
    ) -> Joined | None:
        """Runs a window's closing backward, and sends the window meanwhile. None if it is still to be sent."""
        backward(loss)
        return None


def are_all_empty(own: Tally, joined: Joined) -> bool:
    return not own.micro_batches and not Tally(*joined.totals.tolist()).micro_batches


def as_gradient_of(grad_target: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    return gradient.to(grad_target.device, getattr(grad_target, "grad_dtype", None) or grad_target.dtype)
