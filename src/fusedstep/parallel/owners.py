"""Gives each matrix to one rank, which transforms it for all, and moves matrices to their owners and back.

Tensors of one shape travel as a stack, [tensors, *part], of which each owner has a range. Where a tensor is cut along
several dimensions of a mesh, it travels along one after the other, so no process group has to be made.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Generator, Sequence
from itertools import product
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fusedstep.compat import internals
from fusedstep.parallel import ranks
from fusedstep.parallel.placement import Coordinates, Placement
from fusedstep.util import devices

_Shape: TypeAlias = tuple[int, ...]


def deal(counts: Sequence[int], costs: Sequence[float], owners: int) -> list[list[int]]:
    """How many tensors of each stack each owner gets: the costliest first, each to the one with the least so far."""
    hands = [[0] * owners for _ in counts]
    loads = [(0.0, owner) for owner in range(owners)]
    for k in sorted(range(len(costs)), key=lambda k: -costs[k]):
        for _ in range(counts[k]):
            load, owner = loads[0]
            hands[k][owner] += 1
            heapq.heapreplace(loads, (load + costs[k], owner))
    return hands


class Trip(NamedTuple):
    """The way of one stack. All stacks that travel together are cut by the same ranks."""

    placement: Placement
    hands: Sequence[int]  # how many tensors each owner has, in the order of the owners' coordinates

    @property
    def own(self) -> slice:
        """This rank's tensors."""
        number = 0
        for cut in self.placement.cuts:
            number = number * cut.size + cut.own
        return slice(start := sum(self.hands[:number]), start + self.hands[number])

    def shares(self, stage: int) -> list[int]:
        """How many of the tensors that are here before a stage go to each rank along its cut."""
        sizes = [cut.size for cut in self.placement.cuts]
        here = np.reshape(self.hands, sizes)[self.placement.own[:stage]]
        shares: list[int] = here.reshape(sizes[stage], -1).sum(1).tolist()
        return shares


def gather(parts: Sequence[Tensor], trips: Sequence[Trip]) -> Generator[None, None, list[Tensor]]:
    """Returns this rank's tensors, whole. It yields while traffic is in flight, and needs `parts` no more by then."""
    cuts, own = trips[0].placement.cuts, trips[0].placement.own
    held = [[part] for part in parts]  # by stack, and by the rank that each part came from
    for stage, cut in enumerate(cuts):
        sources, shares = _ranks(trips, stage), [trip.shares(stage) for trip in trips]
        pieces = [part.split(counts) for own_parts, counts in zip(held, shares, strict=True) for part in own_parts]
        shapes = [
            [
                (counts[cut.own], *trip.placement.part_shape((*source, peer, *own[stage + 1 :])))
                for trip, counts in zip(trips, shares, strict=True)
                for source in sources
            ]
            for peer in range(cut.size)
        ]
        got = yield from _exchange(list(zip(*pieces, strict=True)), shapes, cut.group)
        places = [range(k * len(sources), (k + 1) * len(sources)) for k in range(len(trips))]
        held = [[of_peer[place] for place in own_places for of_peer in got] for own_places in places]
    wholes, targets, blocks = [], [], []
    for trip, own_parts in zip(trips, held, strict=True):
        wholes.append(own_parts[0].new_empty(len(own_parts[0]), *trip.placement.shape))
        for source, part in zip(_ranks(trips, len(cuts)), own_parts, strict=True):
            for box in trip.placement.boxes(source) if len(part) else ():
                targets.append(wholes[-1][box.in_whole])
                blocks.append(part[box.in_part])
    _copy(targets, blocks)
    return wholes


def scatter(wholes: Sequence[Tensor], trips: Sequence[Trip]) -> Generator[None, None, list[Tensor]]:
    """The way back. Returns this rank's part of all tensors."""
    cuts, own = trips[0].placement.cuts, trips[0].placement.own
    everyone = _ranks(trips, len(cuts))
    held = [
        part_of(whole, trip.placement, rank) for whole, trip in zip(wholes, trips, strict=True) for rank in everyone
    ]
    for stage, cut in reversed(list(enumerate(cuts))):
        targets, shares = _ranks(trips, stage), [trip.shares(stage) for trip in trips]
        shapes = [
            [
                (counts[peer], *trip.placement.part_shape((*target, *own[stage:])))
                for trip, counts in zip(trips, shares, strict=True)
                for target in targets
            ]
            for peer in range(cut.size)
        ]
        got = yield from _exchange([held[peer :: cut.size] for peer in range(cut.size)], shapes, cut.group)
        held = [_joined(pieces) for pieces in zip(*got, strict=True)]
    return held


def part_of(wholes: Tensor, placement: Placement, rank: Coordinates) -> Tensor:
    """Of a stack of whole tensors. It is a view if it can be."""
    if len(boxes := placement.boxes(rank)) == 1:
        return wholes[boxes[0].in_whole]
    part = wholes.new_empty(len(wholes), *placement.part_shape(rank))
    _copy([part[box.in_part] for box in boxes], [wholes[box.in_whole] for box in boxes])
    return part


def _ranks(trips: Sequence[Trip], stages: int) -> list[Coordinates]:
    return list(product(*(range(cut.size) for cut in trips[0].placement.cuts[:stages])))


def _joined(pieces: Sequence[Tensor]) -> Tensor:
    """Pieces that follow each other in memory, as those of a lone stack do, need no copy."""
    first, count = pieces[0], sum(map(len, pieces))
    size = math.prod(first.shape[1:])
    if pieces[-1].storage_offset() + pieces[-1].numel() - first.storage_offset() == count * size:
        return first.as_strided((count * size,), (1,)).view(count, *first.shape[1:])
    return torch.cat(list(pieces))


def _exchange(
    sent: Sequence[Sequence[Tensor]], shapes: Sequence[Sequence[_Shape]], group: dist.ProcessGroup
) -> Generator[None, None, list[list[Tensor]]]:
    """Sends each rank its tensors, and returns those of these shapes from each."""
    like = sent[0][0]
    sent_sizes = [sum(map(torch.numel, tensors)) for tensors in sent]
    sizes = [sum(map(math.prod, own)) for own in shapes]
    outgoing = _packed([tensor for tensors in sent for tensor in tensors], sum(sent_sizes))
    outgoing = devices.move(outgoing, ranks.device_for(group, like.device))
    incoming = outgoing.new_empty(sum(sizes))
    work = dist.all_to_all_single(incoming, outgoing, sizes, sent_sizes, group=group, async_op=True)
    yield
    work.wait()
    flats = devices.move(incoming, like.device).split(sizes)
    return [_unpacked(flat, own) for flat, own in zip(flats, shapes, strict=True)]


def share(own: Sequence[Tensor], hands: Sequence[Sequence[int]], group: dist.ProcessGroup) -> list[Tensor]:
    """Among ranks that all have the same tensors: from each rank's range of each stack, the whole stacks."""
    shapes = [
        [(counts[rank], *part.shape[1:]) for part, counts in zip(own, hands, strict=True)]
        for rank in range(group.size())
    ]
    gathered = ranks.gather(_packed(own, max(sum(map(math.prod, each)) for each in shapes)), group)
    got = [_unpacked(flat, each) for flat, each in zip(gathered, shapes, strict=True)]
    return [_joined(pieces) for pieces in zip(*got, strict=True)]


def _packed(tensors: Sequence[Tensor], size: int) -> Tensor:
    flat = tensors[0].new_empty(size)
    _copy(_unpacked(flat, [tuple(tensor.shape) for tensor in tensors]), tensors)
    return flat


def _unpacked(flat: Tensor, shapes: Sequence[_Shape]) -> list[Tensor]:
    sizes = list(map(math.prod, shapes))
    return [part.view(shape) for part, shape in zip(flat[: sum(sizes)].split(sizes), shapes, strict=True)]


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    pairs = [(target, source) for target, source in zip(targets, sources, strict=True) if target.numel()]
    if pairs:
        internals.copy_all(*map(list, zip(*pairs, strict=True)))
