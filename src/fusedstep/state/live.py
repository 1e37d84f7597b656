"""Readies a parameter's live state for a step, whatever the user has done to it since the last."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from fusedstep.compat import surgery
from fusedstep.compiler.formats import floats
from fusedstep.compiler.formats.moments import Float, Int8, MomentFormat
from fusedstep.compiler.passes import AVERAGE
from fusedstep.options import GroupOptions
from fusedstep.state import origins
from fusedstep.state.convert import SCALES, Entry, StateBuilder
from fusedstep.state.layout import Layout
from fusedstep.util import devices


def prepare(
    name: str,
    param: torch.Tensor,
    live: Any,
    options: GroupOptions,
    averages: bool,
    is_sparse: bool = False,
    home: torch.device = devices.CPU,
    gradient: torch.Tensor | None = None,
) -> tuple[Layout, Entry]:
    """A parameter's live state as a step needs it, in a new dict. What the user has put there stays if it can."""
    if not isinstance(live, Mapping):
        raise ValueError(f"the state of {name} is a {type(live).__name__}, not a dict")
    source, options = surgery.mended(live, param, averages), options.for_param(name, param)
    if not averages and origins.is_ours(source.get(AVERAGE)):
        del source[AVERAGE]
        _warn("the state has a moving average, which is dropped: without ema= it would fall behind the weights")
    layout = Layout.of(param, options, averages, is_sparse, source)
    if source:
        formats = tuple(_format_for(source.get(m.key), m, param, options.state_format) for m in layout.moments)
        layout = dataclasses.replace(layout, moments=formats)
    if layout.channels_last and not _keeps_channels_last(layout, source, gradient):
        layout = dataclasses.replace(layout, channels_last=False)
    entry = StateBuilder(name, param, source, home, offloads=options.offload).bind(options.rule, layout)
    origins.remember(param, {key: entry[key] for key in layout.keys}, live.values())
    for key in filter(live.__contains__, layout.keys):
        if origins.is_shared(live[key]) and origins.memory(entry[key]) is not origins.memory(live[key]):
            _warn(
                f"the state {key!r} is in shared memory, but a step cannot use it as it is ({live[key].dtype} on "
                f"{live[key].device}), so other processes will not see it change: this one goes on with a copy"
            )
    return layout, entry


def _keeps_channels_last(layout: Layout, source: Entry, gradient: torch.Tensor | None) -> bool:
    """Changing the blocks rounds the moments again, which pays only if a kernel can then take the gradient."""
    orders = {getattr(source[key], "ndim", 0) == 3 for key in layout.keys if key.endswith(SCALES) and key in source}
    if not any(isinstance(moment, Int8) for moment in layout.moments):
        return False
    return True in orders or (not orders if gradient is None else gradient.movedim(1, -1).is_contiguous())


def _format_for(value: Any, asked: MomentFormat, param: torch.Tensor, mode: str) -> MomentFormat:
    """The user's own tensor keeps a dtype that torch would use, but for fp16, in which a square underflows."""
    if not (origins.is_shared(value) or (mode == "fp32" and origins.is_the_users(value))):
        return asked
    usable = floats.arithmetic(param.dtype), torch.bfloat16 if param.dtype is torch.bfloat16 else None
    return Float(asked.key, asked.kind, value.dtype.to_real()) if value.dtype in usable else asked


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
