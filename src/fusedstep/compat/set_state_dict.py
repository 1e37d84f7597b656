"""Gets the checkpoint that the user gave to torch's `set_state_dict`, which is not what that hands to an optimizer.

torch first sorts the checkpoint into the optimizer's groups. It lays a full one over the optimizer's own state dict, so
fresh zeros stand beside saved moments, and with `broadcast_from_rank0` it sends only the keys that this template has.
None of that can be undone afterwards, and there is no hook before it. So the arguments are read from torch's frame.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fusedstep.parallel import shards
from fusedstep.state import by_name
from fusedstep.state.convert import SCALES
from fusedstep.state.names import unwrapped
from fusedstep.util import devices

_CALLER = ("torch.distributed.checkpoint.state_dict", "_load_optim_state_dict")


class _Unsent(NamedTuple):
    """An array that is only on rank 0."""

    shape: torch.Size
    dtype: torch.dtype


def original(given: Any, live: Sequence[Mapping[str, Any]], may_regroup: bool) -> Any:
    """An ordinary state dict for the `live` groups if `given` comes from `set_state_dict`, and otherwise `given`."""
    if (scope := _callers_scope(given)) is None:
        return given
    model, options = scope["model"], scope["info"]
    saved = by_name.unflattened(scope["state_dict"] or {})
    if options.full_state_dict:
        params = by_name.parameters(model, live)
        is_broadcast = options.broadcast_from_rank0
        outline = [_outline(saved, given["state"], params, is_broadcast)]
        if is_broadcast:
            dist.broadcast_object_list(outline, src=0)
        saved = _filled(outline[0], saved, given["state"], params)
    return by_name.numbered(saved, model, live, may_regroup)


def trim_template(saved: dict[str, Any], live: Sequence[Mapping[str, Any]]) -> None:
    """If this state dict is the template of a broadcast, it loses its scales, whose shape depends on the placement.

    torch would fail to copy saved ones of another shape into them, and not on every rank. `original` sends them.
    """
    scope = _loaders_scope()
    if scope is None or not scope["info"].broadcast_from_rank0 or scope["optim"].param_groups is not live:
        return
    for group, packed in zip(live, saved["param_groups"], strict=True):
        for param, index in zip(group["params"], packed["params"], strict=True):
            if (entry := saved["state"].get(index)) and shards.is_distributed(param):
                saved["state"][index] = {key: x for key, x in entry.items() if not str(key).endswith(SCALES)}


def _loaders_scope() -> Mapping[str, Any] | None:
    frame = inspect.currentframe()
    while frame is not None and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _CALLER:
        frame = frame.f_back
    names = {"model", "optim", "info", "state_dict", "optim_state_dict"}
    return frame.f_locals if frame is not None and names <= frame.f_locals.keys() else None


def _callers_scope(given: Any) -> Mapping[str, Any] | None:
    if not isinstance(given, Mapping) or not by_name.is_named(given) or (scope := _loaders_scope()) is None:
        return None
    # A wrapper in between may have made a state dict of its own.
    return scope if scope["optim_state_dict"].get("state") is given["state"] else None


def _outline(
    saved: Mapping[str, Any], laid: Mapping[str, Any], params: Mapping[str, torch.Tensor], is_broadcast: bool
) -> Mapping[str, Any]:
    """The checkpoint, with an Ellipsis for each array that torch has put into `laid`, as this rank's part."""
    if not by_name.is_named(saved):
        return saved
    state = {}
    for name, entry in saved["state"].items():
        if (param := params.get(unwrapped(str(name)))) is None or not isinstance(entry, Mapping):
            continue
        state[name] = dict(entry)
        for key, value in entry.items():
            if type(value) is not torch.Tensor or not value.dim():
                continue
            part = laid.get(name, {}).get(key, value)
            is_intact = isinstance(part, torch.Tensor) and (part.shape, part.dtype) == (value.shape, value.dtype)
            if part is not value and is_intact and (value.shape == param.shape or shards.keeps_rows_whole(param)):
                state[name][key] = ...
            elif is_broadcast:
                state[name][key] = _Unsent(value.shape, value.dtype)
    return {**saved, "state": state}


def _filled(
    outline: Mapping[str, Any], saved: Mapping[str, Any], laid: Mapping[str, Any], params: Mapping[str, torch.Tensor]
) -> Mapping[str, Any]:
    if not by_name.is_named(outline):
        return outline
    for name, entry in outline["state"].items():
        for key, value in entry.items():
            if value is ...:
                entry[key] = laid[name][key]
            elif isinstance(value, _Unsent):
                whole = saved["state"][name][key] if dist.get_rank() == 0 else None
                entry[key] = _broadcast(whole, value, params.get(unwrapped(name)))
    return outline


def _broadcast(whole: torch.Tensor | None, array: _Unsent, param: torch.Tensor | None) -> torch.Tensor:
    """One array at a time, of which a rank keeps only its shard if it has the parameter's shape."""
    device = devices.CPU if "gloo" in dist.get_backend() else torch.accelerator.current_accelerator()
    buffer = torch.empty(array.shape, dtype=array.dtype, device=device)
    if whole is not None:
        buffer.copy_(whole)
    dist.broadcast(buffer.view(-1).view(torch.uint8), src=0)  # as bytes, since gloo lacks some dtypes
    # Other libraries' unsigned codes have blocks that run through the whole tensor.
    if param is not None and array.shape == param.shape and array.dtype is not torch.uint8:
        return shards.wrap(shards.unwrap(buffer, param).to(devices.CPU, copy=True), param)
    return buffer.cpu()
