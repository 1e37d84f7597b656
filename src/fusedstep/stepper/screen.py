"""Finds the micro-batches that `drop_nonfinite=True` leaves out."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from fusedstep.engine import step
from fusedstep.engine.record import Mode
from fusedstep.parallel import ranks, shards
from fusedstep.stepper import plain
from fusedstep.util import devices


def agree(
    dropped: tuple[int, ...], has_weight: bool, groups: Sequence[dist.ProcessGroup]
) -> tuple[tuple[int, ...], bool]:
    """The micro-batches that any rank has dropped, and whether any rank has another."""
    last, anywhere = _most([max(dropped, default=-1), has_weight], groups)
    flags = _most([index in dropped for index in range(last + 1)], groups) if last >= 0 else []
    return tuple(index for index, flag in enumerate(flags) if flag), bool(anywhere)


def _most(numbers: list[int], groups: Sequence[dist.ProcessGroup]) -> list[int]:
    found = torch.tensor(numbers, dtype=torch.int64, device=devices.CPU)
    for group in groups:
        found = ranks.gather(found, group).amax(0)
    return found.tolist()


class Screen:
    """It measures the gradients as a step does, with an engine of its own that updates nothing."""

    def __init__(self) -> None:
        self._engine = plain.engine()

    def passes(self, params: Sequence[torch.Tensor], gradients: Mapping[int, torch.Tensor]) -> bool:
        """Whether all are finite. It waits for the device."""
        if any(shards.placing(gradients.get(id(p), p)) != shards.placing(p) for p in params):  # FSDP2's whole ones
            return bool(torch.nn.utils.get_total_norm(gradients.values(), math.inf).isfinite())
        own = step.OptimizerStep(self._engine, [{"params": params}], {}, Mode(updates=False))
        step.run([own], gradients)
        return not own.result().overflowed
