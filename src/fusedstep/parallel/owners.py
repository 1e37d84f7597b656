"""Gives each matrix to one rank, which transforms it for all. Each function makes a fixed number of collectives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fusedstep.compat import internals
from fusedstep.parallel import ranks
from fusedstep.util import devices

Transform = Callable[[dict[int, torch.Tensor]], None]
"""Rewrites whole tensors, which it is given by their index."""


class Copies(NamedTuple):
    """Parameters, by `id`, of which every rank in `group` has the same values and gradients."""

    group: dist.ProcessGroup
    ids: frozenset[int]

    @classmethod
    def under_ddp(cls, model: torch.nn.Module) -> Copies | None:
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                named = module.module.named_parameters()
                ids = frozenset(
                    id(p) for name, p in named if p.requires_grad and name not in module.parameters_to_ignore
                )
                return cls(module.process_group, ids)
        return None


def deal(costs: Sequence[float], count: int) -> list[list[int]]:
    """The indices that each rank owns: the costliest first, each to the rank with the least so far."""
    hands: list[list[int]] = [[] for _ in range(count)]
    for k in sorted(range(len(costs)), key=lambda k: -costs[k]):
        min(hands, key=lambda hand: sum(costs[j] for j in hand)).append(k)
    return hands


def over_replicas(
    transform: Transform, tensors: Sequence[torch.Tensor], costs: Sequence[float], group: dist.ProcessGroup
) -> None:
    """Every rank has all of `tensors`, and ends with their owners' bits."""
    hands = deal(costs, group.size())
    own = {k: tensors[k] for k in hands[group.rank()]}
    transform(own)
    sent = tensors[0].new_zeros(max(sum(tensors[k].numel() for k in hand) for hand in hands))
    _pack(sent, list(own.values()))
    for hand, received in zip(hands, ranks.gather(sent, group), strict=True):
        _unpack(received, [tensors[k] for k in hand])


def over_shards(
    transform: Transform,
    shards: Sequence[torch.Tensor],
    sizes: Sequence[Sequence[int]],
    costs: Sequence[float],
    group: dist.ProcessGroup,
) -> None:
    """`sizes[k][rank]` is the number of elements that a rank has of tensor k."""
    hands, everyone = deal(costs, group.size()), range(group.size())
    in_order = [shards[k] for hand in hands for k in hand]
    wholes = {k: shards[k].new_empty(sum(sizes[k])) for k in hands[group.rank()]}
    pieces = [whole.split(list(sizes[k]))[rank] for rank in everyone for k, whole in wholes.items()]
    to_owners = [sum(shards[k].numel() for k in hand) for hand in hands]
    from_holders = [sum(sizes[k][rank] for k in wholes) for rank in everyone]
    _exchange(in_order, to_owners, pieces, from_holders, shards[0], group)
    transform(wholes)
    _exchange(pieces, from_holders, in_order, to_owners, shards[0], group)


def shard_sizes(shape: Sequence[int], count: int) -> list[int]:
    """Of a tensor that is cut along dimension 0, as `torch.chunk` cuts it."""
    rows = -(-shape[0] // count)
    return [min(max(shape[0] - rank * rows, 0), rows) * math.prod(shape[1:]) for rank in range(count)]


def _exchange(
    sources: Sequence[torch.Tensor],
    sent_sizes: list[int],
    targets: Sequence[torch.Tensor],
    received_sizes: list[int],
    like: torch.Tensor,
    group: dist.ProcessGroup,
) -> None:
    sent = like.new_empty(sum(sent_sizes))
    _pack(sent, sources)
    sent = devices.move(sent, ranks.device_for(group, sent.device))
    received = sent.new_empty(sum(received_sizes))
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=group)
    _unpack(devices.move(received, like.device), targets)


def _places(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    sizes = [tensor.numel() for tensor in tensors]
    return [part.view(tensor.shape) for part, tensor in zip(flat[: sum(sizes)].split(sizes), tensors, strict=True)]


def _pack(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    if tensors:
        internals.copy_all(_places(flat, tensors), tensors)


def _unpack(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    if tensors:
        internals.copy_all(tensors, _places(flat, tensors))
