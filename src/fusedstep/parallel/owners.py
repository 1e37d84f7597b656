"""Gives each matrix to one rank, which transforms it for all. The owners stay the same for as long as the plan."""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from fusedstep.compat import internals
from fusedstep.parallel import ranks
from fusedstep.util import devices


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
    loads = [(0.0, rank) for rank in range(count)]
    for k in sorted(range(len(costs)), key=lambda k: -costs[k]):
        load, rank = loads[0]
        hands[rank].append(k)
        heapq.heapreplace(loads, (load + costs[k], rank))
    return hands


class DealtReplicas:
    """Tensors of which every rank has a copy. After `share`, all have their owners' bits."""

    def __init__(self, tensors: Sequence[torch.Tensor], costs: Sequence[float], group: dist.ProcessGroup) -> None:
        hands = deal(costs, group.size())
        self.own = {k: tensors[k] for k in hands[group.rank()]}
        self._hands = [[tensors[k] for k in hand] for hand in hands]
        self._size = max(sum(tensor.numel() for tensor in hand) for hand in self._hands)
        self._like = tensors[0]
        self._group = group

    def share(self) -> None:
        sent = self._like.new_zeros(self._size)
        _pack(sent, list(self.own.values()))
        for hand, received in zip(self._hands, ranks.gather(sent, self._group), strict=True):
            _unpack(received, hand)


class DealtShards:
    """Tensors of which every rank has a shard. Between `gather` and `share`, each owner has its own ones whole."""

    def __init__(
        self,
        shards: Sequence[torch.Tensor],
        sizes: Sequence[list[int]],
        costs: Sequence[float],
        group: dist.ProcessGroup,
    ) -> None:
        """`sizes[k][rank]` is the number of elements that a rank has of tensor k."""
        hands = deal(costs, group.size())
        self.own: dict[int, torch.Tensor] = {}
        self._sizes = {k: sizes[k] for k in hands[group.rank()]}
        self._shards = [shards[k] for hand in hands for k in hand]
        self._to_owners = [sum(shards[k].numel() for k in hand) for hand in hands]
        self._from_others = [sum(each[rank] for each in self._sizes.values()) for rank in range(group.size())]
        self._group = group

    def gather(self) -> None:
        self.own = {k: self._shards[0].new_empty(sum(sizes)) for k, sizes in self._sizes.items()}
        _exchange(self._shards, self._to_owners, self._pieces(), self._from_others, self._shards[0], self._group)

    def share(self) -> None:
        _exchange(self._pieces(), self._from_others, self._shards, self._to_owners, self._shards[0], self._group)
        self.own = {}

    def _pieces(self) -> list[torch.Tensor]:
        """Of the whole tensors, rank by rank."""
        split = [whole.split(self._sizes[k]) for k, whole in self.own.items()]
        return [pieces[rank] for rank in range(self._group.size()) for pieces in split]


Dealt: TypeAlias = DealtReplicas | DealtShards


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


def _parts(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    sizes = [tensor.numel() for tensor in tensors]
    return [part.view(tensor.shape) for part, tensor in zip(flat[: sum(sizes)].split(sizes), tensors, strict=True)]


def _pack(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    if tensors:
        internals.copy_all(_parts(flat, tensors), tensors)


def _unpack(flat: torch.Tensor, tensors: Sequence[torch.Tensor]) -> None:
    if tensors:
        internals.copy_all(tensors, _parts(flat, tensors))
