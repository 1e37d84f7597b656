"""New state for a parameter that looks like an earlier one, made without working out its layout again."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fusedstep.compiler.formats.moments import Float
from fusedstep.compiler.passes import COUNT, ROW_COUNTS
from fusedstep.options import GroupOptions
from fusedstep.state import origins, pages
from fusedstep.state.convert import Entry
from fusedstep.state.layout import Layout
from fusedstep.util import wrappers


class _Filled(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    value: float


class BlankState:
    """The description of an entry in which every array holds one number throughout."""

    def __init__(self, arrays: dict[str, _Filled]) -> None:
        self._arrays = arrays

    @classmethod
    def like(cls, entry: Entry, param: torch.Tensor, layout: Layout, options: GroupOptions) -> BlankState | None:
        """`entry` is new state for `param`. None if any of it comes from the weight, is coded or is offloaded."""
        if options.offload or param.is_complex() or wrappers.is_opaque(param):
            return None
        if not all(isinstance(moment, Float) for moment in layout.moments):
            return None
        values: dict[str, float] = {COUNT: 0, ROW_COUNTS: 0}
        values |= {moment.key: moment.fill for moment in options.rule.moments() if moment.initial != "weight"}
        # A weight is its own master at first, so its remainder is 0.
        values |= {key: 0 for key, array in layout.weights.arrays().items() if not array.dtype.is_floating_point}
        if not entry.keys() <= values.keys():
            return None
        return cls({key: _Filled(x.shape, x.stride(), x.dtype, x.device, values[key]) for key, x in entry.items()})

    def make(self, param: torch.Tensor) -> Entry:
        entry = {}
        for key, (shape, strides, dtype, device, value) in self._arrays.items():
            entry[key] = pages.prefer_huge(torch.empty_strided(shape, strides, dtype=dtype, device=device)).fill_(value)
        origins.remember(param, entry)
        return entry
