"""Newton-Schulz iterations, which bring a matrix's singular values near 1 with matrix products alone.

The coefficients of Polar Express are from Amsel et al., arXiv 2505.16932. The iteration on the Gram matrix, with its
restarts, is from Zhang, Amsel, Chen and Dao, 2026.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

Coefficients = tuple[float, float, float]

_CUSHION, _SAFETY = 0.02, 1.02  # without a safety factor, a singular value of 1.00001 would grow without bound
_SYMMETRIC_FROM = 256  # rows: below this, a CPU gains nothing by leaving out half of a product


@dataclass(frozen=True)
class NewtonSchulz:
    """Each pass sends a singular value σ to aσ + bσ³ + cσ⁵. The defaults are Muon's five passes.

    Call it on a tensor [matrices, rows, columns], or in a rule as `matrix(NewtonSchulz(), x)`.
    """

    table: tuple[Coefficients, ...] = ((3.4445, -4.775, 2.0315),) * 5
    eps: float = 1e-7  # the floor of the norm by which a matrix is divided first
    dtype: torch.dtype | None = None  # None: fp16 on a GPU, and elsewhere that of the input

    never_raises: ClassVar[bool] = True  # so buckets can take turns with their scratch memory

    def __call__(self, x: Tensor) -> Tensor:
        """Of a batch of matrices."""
        dtype = self.dtype or (torch.float16 if x.is_cuda and x.dtype is torch.float32 else x.dtype)
        x = _normalised(x, self.eps, dtype)
        if is_tall := x.shape[1] > x.shape[2]:
            x = x.mT
        # In bf16 the Gram matrix's rounding is too coarse, even with restarts.
        if x.shape[2] > 1.5 * x.shape[1] and dtype is not torch.bfloat16:
            # Rounding gives it negative eigenvalues, which grow with each pass until a restart clears them.
            for start, end in pairwise([0, *range(2, len(self.table), 3), len(self.table)]):
                x = _through_gram(x, self.table[start:end])
        else:
            for a, b, c in self.table:
                gram = _symmetric(x, x.mT)
                x = _times(_symmetric(gram, gram, gram, b, c), x, a)
        return x.mT if is_tall else x


def _normalised(x: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """x / max(‖x‖, eps), by way of the largest element, so that no square overflows or vanishes.

    Over max(largest element, eps), the norm of x is below 1 only if its own was below eps.
    """
    least = max(eps, torch.finfo(x.dtype).tiny)
    if x.is_cpu:  # where these are many times quicker than the norm of order ∞, and a long sum loses digits
        x = x / torch.maximum(x.amax((1, 2), keepdim=True), -x.amin((1, 2), keepdim=True)).clamp_(min=least)
        norm = vector_norm(vector_norm(x, dim=2, keepdim=True), dim=1, keepdim=True)
    else:
        x = x / vector_norm(x, math.inf, (1, 2), keepdim=True).clamp_(min=least)
        norm = vector_norm(x, 2, (1, 2), keepdim=True)
    return torch.div(x, norm.clamp_(min=1), out=x if dtype is x.dtype else torch.empty_like(x, dtype=dtype))


def _times(left: Tensor, x: Tensor, beta: float = 0) -> Tensor:
    """beta·x + left·x, in the memory order of x, so that a tall matrix is never transposed by a copy."""
    if x.stride(1) < x.stride(2):
        return (torch.baddbmm(x.mT, x.mT, left.mT, beta=beta) if beta else x.mT @ left.mT).mT
    return torch.baddbmm(x, left, x, beta=beta) if beta else left @ x


def _through_gram(x: Tensor, table: Sequence[Coefficients]) -> Tensor:
    """The same passes, with two products of the long side in all. In 16 bits, `a` must stay outside the products."""
    gram, q = _symmetric(x, x.mT), None
    for k, (a, b, c) in enumerate(table, 1):
        z = _symmetric(gram, gram, gram, b, c)
        if k < len(table):
            half = _symmetric(gram, z, gram, a)
            gram = _symmetric(z, half, half, a)
        if q is None:
            q = z
            q.diagonal(dim1=1, dim2=2).add_(a)
        else:
            q = _symmetric(q, z, q, a)
    return x if q is None else _times(q, x)


def _symmetric(left: Tensor, right: Tensor, add: Tensor | None = None, beta: float = 0, alpha: float = 1) -> Tensor:
    """beta·add + alpha·left·right, which must be symmetric. A CPU computes the upper bands, and mirrors them."""
    size = left.shape[1]
    if not left.is_cpu or size < _SYMMETRIC_FROM:
        return left @ right if add is None else torch.baddbmm(add, left, right, beta=beta, alpha=alpha)
    result = left.new_empty(len(left), size, size)
    bands = min(size // (_SYMMETRIC_FROM // 2), 4)
    for start, end in pairwise([*(k * size // bands // 16 * 16 for k in range(bands)), size]):
        rows, columns = left[:, start:end], right[:, :, start:]
        band = (
            rows @ columns if add is None else add[:, start:end, start:].baddbmm(rows, columns, beta=beta, alpha=alpha)
        )
        result[:, start:end, start:] = band
        result[:, end:, start:end] = band[:, :, end - start :].mT
    return result


@cache
def polar_express(passes: int) -> tuple[Coefficients, ...]:
    """For each pass in turn, the polynomial that is nearest to 1 on what the earlier ones made of [0.001, 1]."""
    table, low, high = [], 1e-3, 1.0
    for k in range(passes):
        p = _nearest_to_one(max(low, _CUSHION * high), high)
        p *= 2 / (p @ _odd_powers(low) + p @ _odd_powers(high))
        if k < passes - 1:
            p /= _odd_powers(_SAFETY)
        low = float(p @ _odd_powers(low))
        high = 2 - low
        table.append(p)
    return tuple(tuple((p / _odd_powers(_SAFETY) if k == 0 else p).tolist()) for k, p in enumerate(table))


def _odd_powers(x: float) -> np.ndarray:
    return np.array([x, x**3, x**5])


def _nearest_to_one(low: float, high: float) -> np.ndarray:
    """Remez's exchange: the error alternates at both ends and at the two turning points."""
    p: np.ndarray = np.array([15, -10, 3]) / 8 / _odd_powers(high)  # the limit, as the interval closes
    if low > 0.999 * high:
        return p
    turns = np.array([3 * low + high, low + 3 * high]) / 4
    for _ in range(30):
        equations = [[*_odd_powers(x), (-1) ** k] for k, x in enumerate([low, *turns, high])]
        p = np.linalg.solve(equations, np.ones(4))[:3]
        turns = np.sqrt(np.sort(np.roots([5 * p[2], 3 * p[1], p[0]]).real))
    return p
