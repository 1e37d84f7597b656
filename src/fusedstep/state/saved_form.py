"""The form in which one parameter's state is saved."""

from __future__ import annotations

import torch

from fusedstep.compat import surgery
from fusedstep.compiler.formats import weights
from fusedstep.compiler.passes import COUNT
from fusedstep.compiler.values import BLOCK
from fusedstep.parallel import shards
from fusedstep.state.convert import (
    CODES,
    SCALES,
    Entry,
    has_memory,
    is_at_hand,
    scales_follow_columns,
    scales_follow_rows,
)
from fusedstep.state.layout import block_rows
from fusedstep.util import devices

_SMALL = 16384  # elements: a saved array of up to this size is a copy


def exported(entry: Entry, param: torch.Tensor, averages: bool) -> Entry:
    """The saved form of an entry: one that torch's optimizers load, gloo gathers, and any number of ranks split."""
    entry = surgery.mended(entry, param, averages) if is_at_hand(param) else entry
    saved = dict(entry)
    for key, value in entry.items():
        if not isinstance(value, torch.Tensor) or not isinstance(key, str) or not has_memory(value):
            continue
        shard, codes = shards.local(value), entry.get(key.removesuffix(SCALES) + CODES)
        if key == COUNT:
            saved[key] = value.to(devices.CPU, torch.float64, copy=True)
        elif value.dtype is torch.int16 and key in weights.MASTER_ARRAYS:
            flat = shard.contiguous().as_strided((shard.numel(),), (1,))
            saved[key] = shards.wrap(flat.view(torch.uint8).view(*shard.shape, 2), param, (*value.shape, 2))
        elif key.endswith(SCALES) and codes is not None and value.dim() == 3 < codes.dim():
            # Channels-last order. A distributed checkpoint needs one shape for all layouts, so a spare bit tells.
            saved[key] = shards.wrap((shard[..., 0].view(torch.int32) | 1).view(torch.float32), param, value.shape[:2])
        elif key.endswith(SCALES) and codes is not None and scales_follow_columns(codes):
            rows, columns = block_rows(codes)
            saved[key] = shards.wrap(shard, param, (rows, -(-columns // BLOCK)))
        elif key.endswith(SCALES) and codes is not None and _needs_a_scale_each(value, codes):
            rows, columns = block_rows(shards.local(codes))
            repeated = shard.repeat_interleave(BLOCK, dim=1)[:rows, :columns]
            saved[key] = shards.wrap(repeated.reshape(shards.local(codes).shape).contiguous(), param)
        if type(saved[key]) is torch.Tensor and saved[key].numel() <= _SMALL:
            saved[key] = saved[key].detach().clone()
    return saved


def _needs_a_scale_each(scales: torch.Tensor, codes: torch.Tensor) -> bool:
    return not scales_follow_rows(codes) and scales.shape != codes.shape
