"""Brings gradients of every kind into one form: local, real and strided, with row indices for the sparse ones."""

from __future__ import annotations

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from fusedstep.engine import shards
from fusedstep.engine.roster import Roster
from fusedstep.formats import floats

_layout, _dtype = attrgetter("layout"), attrgetter("dtype")


@dataclass(eq=False)
class Gradients:
    """By place in the roster. Of a sparse gradient, `tensors` has the rows that are present and `rows` their indices."""

    tensors: list[Any]
    present: np.ndarray
    rows: dict[int, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, roster: Roster, given: list[torch.Tensor | None]) -> Gradients:
        present = [gradient for gradient in given if gradient is not None]
        everywhere = len(present) == len(given)
        gradients = cls(given, np.ones(len(given), bool) if everywhere else np.array([g is not None for g in given]))
        ordinary = set(map(type, present)) <= {torch.Tensor} and set(map(_layout, present)) <= {torch.strided}
        if not (roster.is_plain and ordinary and set(map(_dtype, present)) <= set(floats.DTYPES)):
            for i in np.flatnonzero(gradients.present).tolist():
                gradients._normalise(i, roster.names[i], roster.params[i])
        return gradients

    def _normalise(self, i: int, name: str, param: torch.Tensor) -> None:
        gradient = self.tensors[i]
        if gradient.shape != param.shape:
            raise shape_error(name, gradient, param)
        if gradient.dtype.to_real() not in floats.DTYPES or gradient.is_complex() != param.is_complex():
            raise ValueError(f"the gradient of {name} has dtype {gradient.dtype}, and its parameter {param.dtype}")
        gradient = shards.local_gradient(name, param, gradient).detach()
        if gradient.layout is not torch.strided:
            if param.dim() == 0:
                gradient = gradient.to_dense()
            else:
                self.rows[i], gradient = _sparse_rows(name, gradient)
        self.tensors[i] = torch.view_as_real(gradient.resolve_conj()) if gradient.is_complex() else gradient


def shape_error(name: str, gradient: torch.Tensor, param: torch.Tensor) -> ValueError:
    return ValueError(f"{name} has shape {list(param.shape)}, but its gradient has {list(gradient.shape)}")


def _sparse_rows(name: str, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The distinct rows of a sparse gradient and their values, with duplicates summed in at least fp32."""
    gradient = gradient.to_sparse_coo()
    indices = gradient._indices()
    if gradient.sparse_dim() == 0:
        return torch.arange(len(gradient), device=gradient.device), gradient.to_dense()
    if indices.numel() and any(
        low < 0 or high >= size for low, high, size in zip(*indices.aminmax(dim=1), gradient.shape, strict=False)
    ):
        raise ValueError(f"the sparse gradient of {name} has an index outside its shape {list(gradient.shape)}")
    # Whether a tensor is coalesced is only a flag, and a row that came twice would be updated in a race.
    values = gradient._values().to(floats.arithmetic(gradient.dtype))
    rows, place = torch.unique(indices[0], return_inverse=True)
    summed = values.new_zeros(len(rows), *gradient.shape[1:])
    if gradient.is_cpu and gradient.sparse_dim() == 1:
        return rows, summed.index_add_(0, place, values)  # in order on a CPU; a GPU would use atomics
    places = torch.cat([place[None], indices[1:]])
    merged = torch.sparse_coo_tensor(places, values, summed.shape, check_invariants=False).coalesce()
    return rows, summed.index_put_(tuple(merged.indices()), merged.values())
