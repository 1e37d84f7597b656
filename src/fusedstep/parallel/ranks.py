"""Joins fields across ranks.

Every exchange is an all-gather that each rank then reduces by itself. One collective thus serves sums and maxima
alike, and all ranks get the same bits, so they cannot reach different verdicts.
"""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from fusedstep.compat import internals
from fusedstep.parallel import shards
from fusedstep.util import devices

ANY = -math.inf
"""In the place of an order: the shards of a tensor all have the same number, if they have one."""

_ABSENT = -sys.float_info.max


def are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def device_for(group: dist.ProcessGroup, preferred: torch.device) -> torch.device:
    """A device whose tensors `group` can carry. All its ranks must ask together."""
    types = internals.device_types(group)
    if "cpu" in types and len({pair.partition(":")[2] for pair in dist.get_backend_config(group).split(",")}) > 1:
        return _agreed_device(group, preferred if preferred.type in types else devices.CPU)
    if preferred.type in types or not types:
        return preferred
    return devices.CPU if "cpu" in types else torch.device(types[0], torch.accelerator.current_device_index())


_agreed: weakref.WeakKeyDictionary[dist.ProcessGroup, torch.device] = weakref.WeakKeyDictionary()


def _agreed_device(group: dist.ProcessGroup, preferred: torch.device) -> torch.device:
    """Where each kind of device has its own library, as in "cpu:gloo,cuda:nccl", ranks that chose unlike would hang.

    So they settle it once: the CPU, if any of them prefers it.
    """
    if group not in _agreed:
        on_cpu = torch.tensor(int(preferred.type == "cpu"), device=devices.CPU)
        dist.all_reduce(on_cpu, group=group)
        _agreed[group] = devices.CPU if on_cpu else preferred
    return _agreed[group]


def gather(numbers: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Every rank's `numbers`, along a new dimension 0."""
    sent = devices.move(numbers.contiguous(), device_for(group, numbers.device))
    received = sent.new_empty(group.size(), *sent.shape)
    dist.all_gather(list(received.unbind()), sent, group=group)
    return devices.move(received, numbers.device)


def join(gathered: torch.Tensor, orders: Sequence[float]) -> torch.Tensor:
    """Reduces dimension 0. Each place along dimension 1 has norms of its own order; order 1 also takes any sum."""
    return torch.stack([_norm(gathered[:, k], p) for k, p in enumerate(orders)])


def _norm(x: torch.Tensor, p: float) -> torch.Tensor:
    if p in (1, math.inf, ANY):
        return x.sum(0) if p == 1 else x.amax(0)
    unit = x.amax(0).clamp(1e-300, 1e300)  # so that nothing overflows or vanishes on the way
    norm: torch.Tensor = ((x / unit) ** p).sum(0) ** (1 / p) * unit
    return norm


def join_singles(singles: Sequence[torch.Tensor], orders: Sequence[float], group: dist.ProcessGroup) -> None:
    internals.copy_all(singles, join(gather(torch.stack(list(singles)), group), orders).unbind())


class Mesh:
    """The mesh dimensions that some parameters lie on, and which parameters each of them splits."""

    def __init__(self, params: Sequence[Any], device: torch.device) -> None:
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
        self._dimensions = [(group, devices.upload(split, device)) for group, split in found.values()]

    def __bool__(self) -> bool:
        return bool(self._dimensions)

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        return [group for group, _ in self._dimensions]

    def join_columns(
        self, columns: Sequence[torch.Tensor], orders: Sequence[float], present: torch.Tensor, mask: torch.Tensor | None
    ) -> None:
        """Shards join; of replicas the largest, or a NaN, counts. A rank adds nothing where it has no gradient.

        Where `mask`, of [columns, tensors], is false, a number stays as it is.
        """
        before = torch.stack(list(columns))
        figures = before.where(present != 0, _ABSENT)
        for group, split in self._dimensions:
            gathered = gather(figures, group)
            largest = gathered.amax(0)
            joined = join(gathered.where(gathered != _ABSENT, 0), orders)
            if ANY in orders:
                joined = torch.stack([(largest if p == ANY else joined)[k] for k, p in enumerate(orders)])
            figures = joined.where(split & (largest != _ABSENT), largest)
        figures = figures.where(figures != _ABSENT, 0)
        internals.copy_all(columns, (figures if mask is None else figures.where(mask, before)).unbind())
