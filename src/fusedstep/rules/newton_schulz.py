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
    in_place: bool = False  # the input is overwritten, and is itself the result unless `dtype` differs from its own

    never_raises: ClassVar[bool] = True  # so buckets can take turns with their scratch memory

    def __call__(self, x: Tensor) -> Tensor:
        """Of a batch of matrices."""
        dtype = self.dtype or (torch.float16 if x.is_cuda and x.dtype is torch.float32 else x.dtype)
        # In bf16 the Gram matrix's rounding is too coarse, even with restarts.
        through_gram = max(x.shape[1:]) > 1.5 * min(x.shape[1:]) and dtype is not torch.bfloat16
        # Rounding gives that matrix negative eigenvalues, which grow with each pass until a restart clears them.
        starts = [0, *range(2, len(self.table), 3)] if through_gram and self.table else range(len(self.table))
        stages = [self.table[start:end] for start, end in pairwise([*starts, len(self.table)])]

        # Each stage writes from one array into the other, and the last one into the result.
        result = x if self.in_place and dtype is x.dtype else torch.empty_like(x, dtype=dtype)
        spare = torch.empty_like(result)
        source, target = (spare, result) if len(stages) % 2 else (result, spare)
        _normalise(x, self.eps, self.in_place, source)
        if x.shape[1] > x.shape[2]:
            source, target = source.mT, target.mT
        for stage in stages:
            gram = _symmetric(source, source.mT)
            if through_gram:
                _multiply(_factor(gram, stage), source, 0, target)
            else:
                [(a, b, c)] = stage
                _multiply(_symmetric(gram, gram, gram, b, c), source, a, target)
            source, target = target, source
        return result


def _normalise(x: Tensor, eps: float, in_place: bool, out: Tensor) -> None:
    """x / max(‖x‖, eps). Squares of fp16 are safe in fp32, but those of other types could overflow or vanish.

    So those are first divided by max(largest element, eps). Their norm is then below 1 only if their own was below eps.
    """
    sums = torch.promote_types(x.dtype, torch.float32)
    least = max(eps, torch.finfo(sums).tiny)
    if x.dtype is not torch.float16:
        if x.is_cpu:  # where these are many times quicker than the norm of order ∞
            largest = torch.maximum(x.amax((1, 2), keepdim=True), -x.amin((1, 2), keepdim=True))
        else:
            largest = vector_norm(x, math.inf, (1, 2), keepdim=True)
        x = torch.div(x, largest.clamp_(min=least), out=out if out.dtype is x.dtype else x if in_place else None)
        least = 1
    rows = vector_norm(x, dim=2, keepdim=True, dtype=sums) if x.is_cpu else x  # a CPU's long sum loses digits
    torch.div(x, vector_norm(rows, dim=(1, 2), keepdim=True, dtype=sums).clamp_(min=least), out=out)


def _multiply(left: Tensor, x: Tensor, beta: float, out: Tensor) -> None:
    """beta·x + left·x, in the memory order of `out`, so that a tall matrix is never transposed by a copy."""
    if out.stride(1) < out.stride(2):
        _product(x.mT, left.mT, x.mT if beta else None, beta, 1, out.mT)
    else:
        _product(left, x, x if beta else None, beta, 1, out)


def _factor(gram: Tensor, table: Sequence[Coefficients]) -> Tensor:
    """What these passes multiply a matrix by, from its Gram matrix. In 16 bits, `a` must stay outside the products."""
    q = None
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
    assert q is not None
    return q


def _product(left: Tensor, right: Tensor, add: Tensor | None, beta: float, alpha: float, out: Tensor) -> None:
    if add is None:
        torch.bmm(left, right, out=out)
    else:
        torch.baddbmm(add, left, right, beta=beta, alpha=alpha, out=out)


def _symmetric(left: Tensor, right: Tensor, add: Tensor | None = None, beta: float = 0, alpha: float = 1) -> Tensor:
    """beta·add + alpha·left·right, which must be symmetric. A CPU computes the upper bands, and mirrors them."""
    size = left.shape[1]
    result = left.new_empty(len(left), size, size)
    if not left.is_cpu or size < _SYMMETRIC_FROM:
        _product(left, right, add, beta, alpha, result)
        return result
    bands = min(size // (_SYMMETRIC_FROM // 2), 4)
    for start, end in pairwise([*(k * size // bands // 16 * 16 for k in range(bands)), size]):
        band, added = result[:, start:end, start:], None if add is None else add[:, start:end, start:]
        _product(left[:, start:end], right[:, :, start:], added, beta, alpha, band)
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
