"""Joins figures across ranks.

Every exchange is an all-gather that each rank then reduces by itself. One collective thus serves sums and maxima
alike, and all ranks get the same bits, so they cannot reach different verdicts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fusedstep import devices
from fusedstep.devices import Numbers, Place
from fusedstep.engine import shards


def are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def norm(x: Numbers, p: float, place: Place) -> Numbers:
    """The p-norm of non-negative float64 numbers along dimension 0, with no overflow or underflow on the way."""
    largest = place.xp.amax(x, 0)
    if p == math.inf:
        return largest
    largest = largest.clip(1e-300, 1e300)
    return ((x / largest) ** p).sum(0) ** (1 / p) * largest


def device_for(group: dist.ProcessGroup, preferred: torch.device) -> torch.device:
    """A device whose tensors `group` can carry."""
    types = [device.type for device in group._device_types]
    if preferred.type in types or not types:
        return preferred
    return devices.CPU if "cpu" in types else torch.device(types[0], torch.accelerator.current_device_index())


def gather(numbers: Numbers, group: dist.ProcessGroup, place: Place) -> Numbers:
    """Every rank's `numbers`, along a new dimension 0."""
    sent = devices.move(devices.tensor(numbers).contiguous(), device_for(group, place.device))
    received = sent.new_empty(group.size(), *sent.shape)
    dist.all_gather(list(received.unbind()), sent, group=group)
    return place.put(received)


def join(gathered: Numbers, orders: Sequence[float], place: Place) -> Numbers:
    """Reduces gathered rows of norms, each row by its own order."""
    return place.xp.stack([norm(gathered[:, row], p, place) for row, p in enumerate(orders)])


class Mesh:
    """The mesh dimensions that some parameters lie on, and which parameters each of them splits."""

    def __init__(self, params: Sequence[Any], place: Place) -> None:
        self._place = place
        found: dict[tuple[int, ...], tuple[dist.ProcessGroup, np.ndarray]] = {}
        members: dict[tuple[object, int], tuple[int, ...]] = {}
        for i, param in enumerate(params):
            for dim, placement in enumerate(param.placements if shards.is_distributed(param) else ()):
                mesh = param.device_mesh
                if mesh.get_coordinate() is None or mesh.size(dim) == 1:
                    continue
                if (mesh, dim) not in members:
                    group = mesh.get_group(dim)
                    members[mesh, dim] = tuple(dist.get_process_group_ranks(group))
                    found.setdefault(members[mesh, dim], (group, np.zeros(len(params), bool)))
                found[members[mesh, dim]][1][i] = not placement.is_replicate()
        self._dimensions = [(group, place.put(split)) for group, split in found.values()]

    def join(self, figures: Numbers, orders: Sequence[float]) -> Numbers:
        """`figures` has a column of norms a parameter. Shards join; of replicas the largest, or a NaN, counts."""
        for group, split in self._dimensions:
            gathered, xp = gather(figures, group, self._place), self._place.xp
            figures = xp.where(split, join(gathered, orders, self._place), xp.amax(gathered, 0))
        return figures
