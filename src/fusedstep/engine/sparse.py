"""Turns a sparse gradient into rows and their indices, which is how a pass takes it.

The host would have to wait to learn how many of a GPU's indices are distinct. So there they are only sorted: the last
of equal indices gets the sum of their rows, and the others get zeros. Triton's kernels leave those others out.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch

from fusedstep.backends.items import HostCall, Item
from fusedstep.compat import internals
from fusedstep.compiler.formats import floats
from fusedstep.compiler.programs import RowProgram
from fusedstep.engine.buffers import Buffers
from fusedstep.util import devices


def rows_of(name: str, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows and their values, with duplicates summed in at least fp32."""
    gradient = gradient if gradient.is_sparse else gradient.to_sparse_coo()
    (indices, values), shape = internals.sparse_parts(gradient), gradient.shape
    values = values.to(floats.arithmetic(gradient.dtype)).resolve_conj()
    if not len(indices):
        return torch.arange(len(gradient), device=gradient.device), values.sum(0).contiguous()
    if not values.numel():
        return indices[0, :0].clone(), values.new_zeros(0, *shape[1:])
    if len(indices) == 1 and values.is_cuda:
        rows, order = indices[0].sort(stable=True)
        return rows, _sum_bags(values, order, torch.searchsorted(rows, rows))
    on_host = _checked(name, indices, shape)
    # Whether a tensor is coalesced is only a flag, and a row that came twice would be updated in a race.
    if len(indices) == 1:
        return _sum_duplicates(on_host[0], values)
    merged = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()
    rows, index = merged.indices()[0].unique_consecutive(return_inverse=True)
    return rows, values.new_zeros(len(rows), *shape[1:]).index_put_((index, *merged.indices()[1:]), merged.values())


def distinct(
    name: str, rows: torch.Tensor, values: torch.Tensor, shape: torch.Size
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of what `rows_of` gives on a GPU, for the torch back end. It waits for the device."""
    on_host = _checked(name, rows[None], shape)[0]
    last = devices.upload(np.flatnonzero(np.diff(on_host, append=-1)), rows.device)
    return rows[last], values[last]


def _checked(name: str, indices: torch.Tensor, shape: torch.Size) -> np.ndarray:
    on_host: np.ndarray = indices.cpu().numpy()
    if on_host.size and (on_host.min() < 0 or (on_host.max(1) >= shape[: len(on_host)]).any()):
        raise ValueError(f"the sparse gradient of {name} has an index outside its shape {list(shape)}")
    return on_host


def _sum_duplicates(rows: np.ndarray, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quicker than `coalesce` on a CPU."""
    count = len(rows)
    keys = np.sort(rows * count + np.arange(count))  # distinct, so any sort is a stable one
    in_order = keys // count
    starts = np.flatnonzero(np.concatenate([[True], in_order[1:] != in_order[:-1]]))
    if len(starts) == count:
        return devices.upload(rows.copy(), values.device), values.resolve_neg().contiguous()
    parts = in_order[starts], keys - in_order * count, starts
    kept, order, bags = (devices.upload(part, values.device) for part in parts)
    return kept, _sum_bags(values, order, bags)


def _sum_bags(values: torch.Tensor, order: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    """Sums the rows in `order` from each start to the next. It uses no atomics, so the sums are deterministic."""
    flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(len(values), -1)
    return torch.embedding_bag(flat, order, starts)[0].view(values.dtype).view(len(starts), *values.shape[1:])


class RowColumns:
    """Writes `fields.SPARSE_COLUMNS`, by which kernels that a plan keeps find the rows of this step."""

    def __init__(self, buffers: Buffers, rows: Callable[[], Mapping[int, torch.Tensor]]) -> None:
        self._columns = buffers.inputs.columns
        self._rows = rows
        self._results: dict[int, int] = {}  # of each tensor's row program, by the tensor's index
        self._name = ""
        self._scratch: list[torch.Tensor] = []

    def add(self, index: int, name: str, program: RowProgram | None) -> None:
        self._results[index] = len(program.results) if program else 0
        self._name = self._name or name

    def items(self) -> list[Item]:
        why = f"the gradient of {self._name} is sparse"
        return [HostCall("note the rows of sparse gradients", self._write, why)] if self._results else []

    def _write(self) -> None:
        columns, self._scratch = self._columns, []
        for index, rows in self._rows().items():
            self._scratch.append(rows.new_empty(len(rows) * self._results.get(index, 0)))
            columns["row_count"][index] = len(rows)
            columns["row_index"].view(np.int64)[index] = rows.data_ptr()
            columns["row_scratch"].view(np.int64)[index] = self._scratch[-1].data_ptr()
