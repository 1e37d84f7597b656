"""Brings gradients of every kind into one form: local, real and strided, with row indices for the sparse ones."""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from fusedstep import devices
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
        if not roster.is_plain:
            named = zip(roster.names, roster.params, given, strict=True)
            given = [None if g is None else shards.local_gradient(name, param, g) for name, param, g in named]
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
        self._as_given = self.recognised_by is not None or set(map(_kind, found)) <= _ORDINARY
        if not self._as_given:
            for i in np.flatnonzero(self.present).tolist():
                self._normalise(i, roster.names[i], shards.local(roster.params[i]))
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
        gradient = shards.local_gradient(name, param, self.tensors[i]).detach()
        if gradient.shape != param.shape:
            raise shape_error(name, gradient, param)
        if gradient.dtype.to_real() not in floats.DTYPES or gradient.is_complex() != param.is_complex():
            raise ValueError(f"the gradient of {name} has dtype {gradient.dtype}, and its parameter {param.dtype}")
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
    indices, shape = gradient._indices(), gradient.shape
    values = gradient._values().to(floats.arithmetic(gradient.dtype)).resolve_conj()
    if not len(indices):
        return torch.arange(len(gradient), device=gradient.device), values.sum(0)
    if not values.numel():
        return indices[0, :0].clone(), values.new_zeros(0, *shape[1:])
    for index, size in zip(indices, shape, strict=False):
        if (bounds := index.aminmax()).min.item() < 0 or bounds.max.item() >= size:
            raise ValueError(f"the sparse gradient of {name} has an index outside its shape {list(shape)}")
    # Whether a tensor is coalesced is only a flag, and a row that came twice would be updated in a race.
    if len(indices) == 1:
        return _sum_duplicates(indices[0], values)
    merged = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()
    rows, place = merged.indices()[0].unique_consecutive(return_inverse=True)
    return rows, values.new_zeros(len(rows), *shape[1:]).index_put_((place, *merged.indices()[1:]), merged.values())


def _sum_duplicates(rows: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quicker than `coalesce` on a CPU, and like it free of atomics on a GPU."""
    count, place = len(rows), devices.Place(devices.for_verdict([rows.device]))
    keys = place.put(rows) * count + place.put(np.arange(count))  # distinct, so any sort is a stable one
    keys = np.sort(keys) if place.is_host else keys.sort().values
    in_order = keys // count
    is_first = place.xp.concatenate([place.put(np.ones(1, bool)), in_order[1:] != in_order[:-1]])
    starts = place.xp.where(is_first)[0]
    distinct, order, starts = (
        devices.move(devices.tensor(x), rows.device) for x in (in_order[starts], keys % count, starts)
    )
    flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(count, -1)
    sums = torch.nn.functional.embedding_bag(order, flat, starts, mode="sum")
    return distinct, sums.view(values.dtype).view(len(distinct), *values.shape[1:])
