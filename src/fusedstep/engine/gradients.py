"""Brings gradients of every kind into one form: local, real and strided, with row indices for the sparse ones."""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from fusedstep.engine import shards
from fusedstep.engine.fingerprint import Look, Shortcut
from fusedstep.engine.roster import Roster
from fusedstep.formats import floats

_kind = attrgetter("__class__", "layout", "dtype")
_ORDINARY = {(torch.Tensor, torch.strided, dtype) for dtype in floats.DTYPES}


@dataclass(frozen=True, eq=False)
class Familiar:
    """Recognises gradients like some that needed no conversion and have passed a plan's checks."""

    roster: Roster
    present: np.ndarray
    shortcut: Shortcut


class Gradients:
    """By place in the roster. Of a sparse gradient, `tensors` has the rows that are there and `rows` their indices."""

    def __init__(self, roster: Roster, given: list[Any], familiar: Familiar | None) -> None:
        self._roster = roster
        self.tensors: list[Any] = given
        self.rows: dict[int, torch.Tensor] = {}
        self.recognised_by: Familiar | None
        familiar = familiar if familiar is not None and familiar.roster is roster else None
        if familiar is not None and familiar.shortcut.recognises(given):  # then none is missing
            found, self.present, self.recognised_by = self.tensors, familiar.present, familiar
        else:
            found, self.present = self._found(), np.array([gradient is not None for gradient in given], bool)
            alike = familiar is not None and np.array_equal(familiar.present, self.present)
            self.recognised_by = familiar if familiar and alike and familiar.shortcut.recognises(found) else None
        self._as_given = self.recognised_by is not None or (roster.is_plain and set(map(_kind, found)) <= _ORDINARY)
        if not self._as_given:
            for i in np.flatnonzero(self.present).tolist():
                self._normalise(i, roster.names[i], roster.params[i])
            found = self._found()
        self.addresses = np.zeros(len(given), np.int64)
        self.addresses[self.present] = np.fromiter(map(torch.Tensor.data_ptr, found), np.int64, len(found))

    def _found(self) -> list[torch.Tensor]:
        return [gradient for gradient in self.tensors if gradient is not None]

    def remember(self) -> Familiar | None:
        return Familiar(self._roster, self.present, Shortcut(self._found())) if self._as_given else None

    def look(self, i: int) -> Look:
        return Look.of_rows(self.tensors[i]) if i in self.rows else Look.of(self.tensors[i])

    def copy(self, i: int) -> None:
        self.tensors[i], self.recognised_by = self.tensors[i].clone(), None
        self.addresses[i] = self.tensors[i].data_ptr()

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
