"""The micro-batches of one update.

Weights enter here, in fp32, and not through the loss, where a count of tokens times the loss scale would overflow
fp16. Gradients are taken away from autograd after each backward, as it would sum them in their own 16 bits.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fusedstep import devices
from fusedstep.engine import shards
from fusedstep.formats import floats


@dataclass(frozen=True, eq=False)
class Joined:
    """A window over all ranks. The tensors stay on the device."""

    share: torch.Tensor  # 1 over the mean weight of a rank; 0 if there is no weight at all
    count: torch.Tensor
    loss_totals: torch.Tensor
    present: torch.Tensor  # for each parameter, the ranks that may have a gradient


@dataclass(eq=False)
class Window:
    count: int = 0
    weight: float = 0.0
    sums: dict[int, torch.Tensor] = field(default_factory=dict)  # Σ weight x gradient, by the parameter's id
    loss_sum: torch.Tensor | None = None  # Σ weight x loss
    loss_weight: float = 0.0  # of the micro-batches that came with a loss
    held: float | None = None  # the weight of the one micro-batch whose gradients are still in `.grad`
    joined: Joined | None = None  # set once `.grad` has the gradient of all ranks
    extras: dict[str, Any] = field(default_factory=dict)

    def add(self, loss: torch.Tensor | None, weight: float) -> None:
        self.count += 1
        self.weight += weight
        if loss is not None and weight:
            term = shards.whole(loss.detach()).reshape(())
            term = (term.double() if devices.sum_type(term.device) == "f64" else term.float()) * weight
            self.loss_sum = term if self.loss_sum is None else self.loss_sum.to(term) + term
            self.loss_weight += weight

    def fold(self, gradients: Mapping[int, torch.Tensor], weight: float) -> None:
        if not weight:
            return
        dense_sums, dense_gradients = [], []
        with torch.no_grad():
            for key, gradient in gradients.items():
                total = self.sums.get(key)
                wide = floats.arithmetic(gradient.dtype)
                if total is None:
                    self.sums[key] = gradient.to(wide, copy=True).mul_(weight)
                elif total.device != gradient.device or total.is_sparse or gradient.layout is not torch.strided:
                    terms = total.to(gradient.device), gradient.to(wide) * weight
                    first, second = sorted(terms, key=lambda term: term.layout is not torch.strided)
                    self.sums[key] = first + second  # torch adds sparse to dense, not dense to sparse
                elif shards.is_distributed(total):  # one batched operation takes neither several meshes nor a mix
                    total.add_(gradient, alpha=weight)
                else:
                    dense_sums.append(total)
                    dense_gradients.append(gradient)
            if dense_sums:
                torch._foreach_add_(dense_sums, dense_gradients, alpha=weight)

    def loss_totals(self) -> torch.Tensor | None:
        """Σ weight x loss and Σ weight, over all ranks once they are joined."""
        if self.joined is not None:
            return self.joined.loss_totals
        if self.loss_sum is None:
            return None
        return torch.stack([self.loss_sum, torch.full_like(self.loss_sum, self.loss_weight)])
