"""SOAP's matrix functions. Each takes batches: x has the elements, and each factor or basis is of one dimension."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Axes(NamedTuple):
    """How a tensor is taken apart into dimensions."""

    shape: tuple[int, ...]
    moves_channels: bool  # from the last dimension to the second, before any are merged
    sizes: tuple[int, ...]
    factored: tuple[int, ...]  # the dimensions that have a factor

    def split(self, x: Tensor) -> Tensor:
        return x.reshape(-1, *self.shape).movedim(4, 2) if self.moves_channels else x

    def join(self, x: Tensor, like: Tensor) -> Tensor:
        if self.moves_channels:
            x = x.reshape(self.split(like).shape).movedim(2, 4)
        return x.reshape(like.shape)

    def around(self, x: Tensor, k: int) -> Tensor:
        """As [batch, all before dimension k, that one, all after it]."""
        return x.reshape(len(x), math.prod(self.sizes[:k]), self.sizes[k], -1)


def rotate(x: Tensor, axes: Axes, is_back: bool, *bases: Tensor) -> Tensor:
    y = axes.split(x)
    for k, basis in zip(axes.factored, bases, strict=True):
        y, basis = axes.around(y, k), basis.mT if is_back else basis
        y = y[..., 0] @ basis if y.shape[3] == 1 else basis.mT @ y[:, 0] if y.shape[1] == 1 else basis.mT[:, None] @ y
    return axes.join(y, x)


def observe(g: Tensor, axes: Axes, beta: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
    """From the factors and then the bases: the gradient in those bases, and the new factors."""
    factors, bases = state[: len(axes.factored)], state[len(axes.factored) :]
    # TF32 would spoil a factor for good after a spike in the gradient.
    precision = (torch.backends.cuda if g.is_cuda else torch.backends.mkldnn).matmul.fp32_precision
    exact = axes.split(g if precision in ("ieee", "none") or g.is_mps else g.double())
    sides = [axes.around(exact, k).movedim(2, 1).flatten(2) for k in axes.factored]
    news = [(side @ side.mT).to(g.dtype).lerp_(old, beta) for side, old in zip(sides, factors, strict=True)]
    return rotate(g, axes, False, *bases), *news


def eigenvectors(*factors: Tensor) -> tuple[Tensor, ...]:
    """The largest eigenvalue's come first. Where fp32 does not converge, float64 is tried."""
    found = []
    for factor in factors:
        try:
            vectors = torch.linalg.eigh(factor).eigenvectors
        except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
            vectors = torch.full_like(factor, math.nan)
        if not vectors.isfinite().all():
            vectors = torch.linalg.eigh(factor.cpu().double()).eigenvectors.to(factor.dtype).to(factor.device)
        found.append(vectors.flip(2))
    return tuple(found)


def refresh(m: Tensor, v: Tensor, axes: Axes, *state: Tensor) -> tuple[Tensor, ...]:
    """One round of orthogonal iteration. From the factors and then the bases: both moments, and the new bases."""
    factors, bases = state[: len(axes.factored)], state[len(axes.factored) :]
    sorted_v, news = axes.split(v), []
    for k, factor, basis in zip(axes.factored, factors, bases, strict=True):
        product = factor @ basis
        order = (basis * product).sum(1).argsort(dim=1, descending=True, stable=True)
        sorted_v = axes.around(sorted_v, k)
        sorted_v = sorted_v.gather(2, order[:, None, :, None].expand_as(sorted_v))
        news.append(torch.linalg.qr(product.gather(2, order[:, None].expand_as(product))).Q)
    return rotate(rotate(m, axes, True, *bases), axes, False, *news), axes.join(sorted_v, v), *news
