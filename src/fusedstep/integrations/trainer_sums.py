"""`sum_format` and `offload_sums` under a trainer, which calls backward and `optimizer.step()` itself."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from fusedstep import spec
from fusedstep.engine.gradients import Total
from fusedstep.optimizer import Optimizer, engine_of
from fusedstep.stepper.arrivals import Arrivals, is_trained
from fusedstep.stepper.sums import Sums


def asked_for(adapter: Any, optimizer: Optimizer | None, obstacles: dict[str, bool]) -> dict[str, Any]:
    """The two options, from the optimizer's spec or else the adapter's attributes. Empty if neither is in use."""
    asked = spec.take_sums({key: getattr(adapter, key) for key in spec.SUM_KEYS})
    if optimizer is not None:
        asked |= engine_of(optimizer).sums_asked_for
    obstacles = {"another library's optimizer, which cannot read the sums": optimizer is None} | obstacles
    for obstacle, is_present in obstacles.items():
        if asked and is_present:
            raise ValueError(f"{' and '.join(asked)} cannot be used under a trainer with {obstacle}")
    return asked


SEVERAL_RANKS = "several ranks, as the gradients would be freed before DDP or FSDP2 has sent them"
GRAD_SCALER = "a GradScaler, which looks for overflows in .grad: train in bf16"


class TrainerSums:
    """Folds gradients into sums as they arrive, and gives the sums to the optimizer's next step.

    The trainer has divided its losses already, so each micro-batch has a weight of 1 and the step divides by nothing.
    """

    def __init__(self, optimizer: Optimizer, sum_format: str | None = None, offload_sums: bool = False) -> None:
        self._optimizer = optimizer
        self._engine = engine_of(optimizer)
        self._sums = Sums(self._engine, sum_format, offload_sums)
        self._params: list[torch.Tensor] = []
        self._micro_batches = 0
        self._engine.read_gradients_from(self._take)

    @contextlib.contextmanager
    def folding(self) -> Iterator[None]:
        """Around one micro-batch's backward. It also folds whatever was in `.grad` before."""
        params = self._engine.groups.read_params(self._optimizer.param_groups).params
        if params is not self._params:
            self._params = params
            self._sums.follow(params)
        add = functools.partial(self._sums.add, weight=1.0, micro_batch=self._micro_batches)
        arrivals = Arrivals([*filter(is_trained, params)], add)
        self._micro_batches += 1
        with arrivals.hooked(arrivals.add):
            yield
        for param in params:
            arrivals.add(param)
        arrivals.flush()

    def clear(self) -> None:
        self._sums.restart()
        self._micro_batches = 0

    def release(self) -> None:
        self._engine.read_gradients_from(None)

    def _take(self) -> dict[int, Total]:
        if any(param.grad is not None for group in self._optimizer.param_groups for param in group["params"]):
            with self.folding():  # a backward has run where the adapter could not see it
                pass
        totals = self._sums.finished()
        self.clear()
        return totals
