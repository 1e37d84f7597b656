"""Finds the micro-batches that `drop_nonfinite=True` leaves out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from fusedstep.engine import step
from fusedstep.engine.record import Mode
from fusedstep.parallel import ranks
from fusedstep.parallel.replicas import Replicas
from fusedstep.stepper import plain


def check(frees_gradients: bool, replicas: Replicas | None) -> None:
    def refuse(what: str, why: str) -> None:
        raise ValueError(f"drop_nonfinite=True does not work with {what}: {why}")

    if frees_gradients:
        refuse("in_backward, sum_format or offload_sums", "a part of a bad micro-batch would be in use already")
    if replicas is not None or ranks.are_several():
        refuse(replicas.name if replicas else "several ranks", "the ranks would not agree on what was dropped")


class Screen:
    """It measures the gradients as a step does, with an engine of its own that updates nothing."""

    def __init__(self) -> None:
        self._engine = plain.engine()

    def passes(self, params: Sequence[torch.Tensor], gradients: Mapping[int, torch.Tensor]) -> bool:
        """Whether all are finite. It waits for the device."""
        own = step.OptimizerStep(self._engine, [{"params": params}], {}, Mode(updates=False))
        step.run([own], gradients)
        return not own.result().overflowed
