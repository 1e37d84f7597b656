"""Turns a sparse gradient into its distinct rows, which is how a pass takes it."""

from __future__ import annotations

import numpy as np
import torch

from fusedstep.compat import internals
from fusedstep.compiler.formats import floats
from fusedstep.util import devices


def rows_of(name: str, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The distinct rows and their values, with duplicates summed in at least fp32."""
    gradient = gradient if gradient.is_sparse else gradient.to_sparse_coo()
    (indices, values), shape = internals.sparse_parts(gradient), gradient.shape
    values = values.to(floats.arithmetic(gradient.dtype)).resolve_conj()
    if not len(indices):
        return torch.arange(len(gradient), device=gradient.device), values.sum(0).contiguous()
    if not values.numel():
        return indices[0, :0].clone(), values.new_zeros(0, *shape[1:])
    on_host = indices.cpu().numpy()
    if on_host.min() < 0 or (on_host.max(1) >= shape[: len(on_host)]).any():
        raise ValueError(f"the sparse gradient of {name} has an index outside its shape {list(shape)}")
    # Whether a tensor is coalesced is only a flag, and a row that came twice would be updated in a race.
    if len(indices) == 1:
        return _sum_duplicates(on_host[0], values)
    merged = torch.sparse_coo_tensor(indices, values, shape, check_invariants=False).coalesce()
    rows, index = merged.indices()[0].unique_consecutive(return_inverse=True)
    return rows, values.new_zeros(len(rows), *shape[1:]).index_put_((index, *merged.indices()[1:]), merged.values())


def _sum_duplicates(rows: np.ndarray, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quicker than `coalesce` on a CPU, and like it free of atomics on a GPU."""
    count = len(rows)
    keys = np.sort(rows * count + np.arange(count))  # distinct, so any sort is a stable one
    in_order = keys // count
    starts = np.flatnonzero(np.concatenate([[True], in_order[1:] != in_order[:-1]]))
    if len(starts) == count:
        return devices.upload(rows.copy(), values.device), values.resolve_neg().contiguous()
    parts = in_order[starts], keys - in_order * count, starts
    distinct, order, bags = (devices.upload(part, values.device) for part in parts)
    flat = (torch.view_as_real(values) if values.is_complex() else values).reshape(count, -1)
    sums = torch.embedding_bag(flat, order, bags)[0]
    return distinct, sums.view(values.dtype).view(len(distinct), *values.shape[1:])
