"""SOAP's formulas at their defaults, a tensor at a time, for vectors and matrices."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

PERIOD = 10
_LR, _BETA, _EPS, _DECAY = 3e-3, 0.95, 1e-8, 0.01


class PlainSOAP:
    def __init__(self, params: Sequence[Tensor]) -> None:
        self._tensors = [_Tensor(param) for param in params]
        self._count = -1

    @torch.no_grad()
    def step(self) -> None:
        self._count += 1
        for each in self._tensors:
            each.step(self._count)


class _Tensor:
    def __init__(self, w: Tensor) -> None:
        self._w, self._m, self._v = w, torch.zeros_like(w), torch.zeros_like(w)
        self._factors = [w.new_zeros(side, side) for side in w.shape if w.dim() == 2]
        self._bases: list[Tensor] = []

    def step(self, t: int) -> None:
        g = self._w.grad
        assert g is not None
        for factor, side in zip(self._factors, (g, g.t()), strict=False):
            factor.addmm_(side, side.T, beta=_BETA, alpha=1 - _BETA)
        if not t:
            self._bases = [torch.linalg.eigh(factor).eigenvectors.flip(1) for factor in self._factors]
            return
        r = self._in(g)
        self._m.lerp_(r, 1 - _BETA)
        self._v.mul_(_BETA).addcmul_(r, r, value=1 - _BETA)
        u = self._out(self._m / self._v.sqrt().add_(_EPS))
        self._w.add_(u, alpha=-_LR * (1 - _BETA**t) ** -0.5).mul_(1 - _LR * _DECAY)
        if self._bases and t % PERIOD == 0:
            m = self._out(self._m)
            for k, (factor, basis) in enumerate(zip(self._factors, self._bases, strict=True)):
                product = factor @ basis
                order = (basis * product).sum(0).argsort(descending=True)
                self._v, self._bases[k] = self._v.index_select(k, order), torch.linalg.qr(product[:, order]).Q
            self._m = self._in(m)

    def _in(self, x: Tensor) -> Tensor:
        return self._bases[0].T @ x @ self._bases[1] if self._bases else x

    def _out(self, x: Tensor) -> Tensor:
        return self._bases[0] @ x @ self._bases[1].T if self._bases else x
