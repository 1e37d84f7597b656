"""The strongest peer for Muon that plain torch gives: all matrices of one shape go through each operation together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch


class BatchedMuon:
    """It has the defaults of `torch.optim.Muon`. Like that, it multiplies in bf16 on a GPU; on a CPU it keeps fp32."""

    def __init__(self, params: Sequence[torch.Tensor], lr: float = 1e-3) -> None:
        self._lr = lr
        self._by_shape: defaultdict[torch.Size, list[Any]] = defaultdict(list)
        for param in params:
            self._by_shape[param.shape].append(param)
        self._momenta = [alike[0].new_zeros(len(alike), *shape) for shape, alike in self._by_shape.items()]

    @torch.no_grad()
    def step(self) -> None:
        for ((rows, columns), weights), momentum in zip(self._by_shape.items(), self._momenta, strict=True):
            x = torch.stack([weight.grad for weight in weights])
            x.lerp_(momentum.lerp_(x, 0.05), 0.95)
            x = x.bfloat16() if x.is_cuda else x
            x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=1e-7))
            for _ in range(5):
                gram = x.mT @ x if rows > columns else x @ x.mT
                factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
                x = torch.baddbmm(x, *((x, factor) if rows > columns else (factor, x)), beta=3.4445)
            rate = self._lr * max(1, rows / columns) ** 0.5
            torch._foreach_mul_(weights, 1 - self._lr * 0.1)
            torch._foreach_add_(weights, x.to(momentum.dtype).unbind(), alpha=-rate)
