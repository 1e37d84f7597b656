"""The micro-batches of one update, but for their gradients, which `Sums` has."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch

from fusedstep.engine.result import Result
from fusedstep.parallel import shards
from fusedstep.parallel.replicas import Joined, Tally
from fusedstep.util import devices

Phase: TypeAlias = Literal["filling", "held", "sent", "applied", "lost"]
"""Where a window's gradients are.

filling: in the sums.
held: those of its last micro-batch are still in `.grad`. If `joined` is set, they are the average over all ranks.
sent: `.grad` has the gradient of the whole window, over all ranks.
applied: the backward has made the updates itself.
lost: a backward raised after some of its gradients may have joined the sums, so the step will be skipped.
"""


@dataclass(eq=False)
class Window:
    count: int = 0
    weight: float = 0.0
    loss_sum: float | torch.Tensor = 0.0  # Σ weight x loss; a tensor where reading a loss would wait
    loss_weight: float = 0.0  # of the micro-batches that came with a loss
    phase: Phase = "filling"
    held_weight: float = 0.0  # held: that of the last micro-batch
    joined: Joined | None = None  # the tally of all ranks, once the gradients were sent
    kept: dict[int, torch.Tensor] | None = None  # sent: the gradient, taken out of `.grad` after a step that raised
    results: list[Result] | None = None  # applied: those of the updates
    has_pairs: bool = False  # some micro-batch came from `apply_gradients`
    dropped: tuple[int, ...] = ()  # the micro-batches that were left out, as their gradients were not finite
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def has_only_pairs(self) -> bool:
        return not self.loss_weight and (self.has_pairs or self.weight > 0)

    def copy(self) -> Window:
        """`dataclasses.replace`, in a fraction of its time."""
        twin = object.__new__(Window)
        twin.__dict__ = self.__dict__.copy()
        return twin

    def add(self, loss: torch.Tensor | None, weight: float) -> None:
        if loss is not None and weight:
            if type(loss) is not torch.Tensor:
                loss = shards.whole(loss)
            if devices.is_host(loss.device) and isinstance(self.loss_sum, float):
                self.loss_sum += loss.item() * weight
            else:
                dtype = torch.float64 if devices.sum_type(loss.device) == "f64" else torch.float32
                before = self.loss_sum
                before = (
                    before.to(loss.device)
                    if isinstance(before, torch.Tensor)
                    else loss.new_full((), before, dtype=dtype)
                )
                self.loss_sum = before.add(loss.detach().reshape(()), alpha=weight)
            self.loss_weight += weight
        self.count += 1
        self.weight += weight

    def tally(self) -> Tally:
        return Tally(self.loss_sum, self.loss_weight, self.weight, self.count, self.phase == "lost")
