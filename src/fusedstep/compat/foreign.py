"""Reads what bitsandbytes, torchao, apex and timm save in their own ways. None of them is imported."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch

from fusedstep.compiler.passes import COUNT
from fusedstep.parallel import shards
from fusedstep.state import progress
from fusedstep.util import checks

_BNB_NEST = "__bnb_optimizer_quant_state__"  # its later releases keep their arrays under this key
_BNB_PLAIN = {"state1", "state2"}
_BNB_BLOCKS = {"state1", "state2", "qmap1", "qmap2", "absmax1", "absmax2"}
_BNB_KEYS = {*_BNB_BLOCKS, "max1", "max2", "new_max1", "new_max2", "unorm_vec", "gnorm_vec"}
_BNB_BLOCK_SIZES = (256, 2048)  # its releases have used both


def with_torchs_groups(saved: Mapping[str, Any], options: Collection[str]) -> Mapping[str, Any]:
    """Moves a count from its group to each parameter, and spells out what a library implies. `saved` is not changed."""
    if not isinstance(saved.get("param_groups"), list | tuple):
        return saved
    state, groups = dict(saved["state"]), list(saved["param_groups"])
    for g, group in enumerate(groups):
        if not isinstance(group, Mapping) or progress.KEY in group or not isinstance(group.get("params"), list | tuple):
            continue
        indices = [k for k in group["params"] if type(k) in (int, str) and isinstance(state.get(k), Mapping)]
        if "decoupled_weight_decay" in options and any(_is_bitsandbytes(state[k]) for k in indices):
            groups[g] = {**group, "decoupled_weight_decay": True}  # in bitsandbytes' Adam too
        if "max_lr_snapshot" in group:
            groups[g] = _from_timm(groups[g], options)
        if COUNT in group and (uncounted := [k for k in indices if "exp_avg" in state[k] and COUNT not in state[k]]):
            _check_apex(group, options)
            state |= {k: {COUNT: group[COUNT], **state[k]} for k in uncounted}
            groups[g] = {key: value for key, value in groups[g].items() if key != COUNT}
    return {**saved, "state": state, "param_groups": groups}


def _from_timm(group: Mapping[str, Any], options: Collection[str]) -> Mapping[str, Any]:
    """timm's corrected weight decay is relative to the constructor's rate, which the group remembers."""
    for key in ("corrected_weight_decay", "clipping_threshold"):
        if key not in options and group.get(key) is not None and group[key] is not False:
            value = checks.shown(group[key])
            raise ValueError(f"the checkpoint was trained with {key}={value}, which this optimizer cannot go on with")
    return {**group, "full_lr": group["max_lr_snapshot"]} if "full_lr" in options else group


def _check_apex(group: Mapping[str, Any], options: Collection[str]) -> None:
    if "grad_averaging" in group and "grad_averaging" not in options:
        raise ValueError("the checkpoint has the option grad_averaging, as LAMB's has: is it another optimizer's?")
    if "bias_correction" not in options and not checks.flag("bias_correction", group.get("bias_correction", True)):
        raise ValueError(
            "the checkpoint was trained with bias_correction=False, which this optimizer cannot go on with"
        )


def decoded(name: str, entry: Mapping[Any, Any]) -> dict[Any, Any]:
    """One parameter's state, with its moments as plain numbers under torch's keys."""
    result = dict(entry)
    try:
        if _is_bitsandbytes(result):
            return _from_bitsandbytes(result)
        for key, value in entry.items():
            if isinstance(value, torch.Tensor) and type(shard := shards.local(value)).__name__.startswith("OptimState"):
                result[key] = shards.wrap(_from_torchao(shard), value)
    except ValueError as error:
        raise ValueError(f"the state of {name} is in a format that fusedstep does not know: {error}") from None
    return result


def _is_bitsandbytes(entry: Mapping[Any, Any]) -> bool:
    return (_BNB_NEST in entry or "state1" in entry) and "exp_avg" not in entry


def _from_bitsandbytes(entry: dict[Any, Any]) -> dict[Any, Any]:
    nested = entry.pop(_BNB_NEST, {})
    arrays = {key: entry.pop(key) for key in _BNB_KEYS & entry.keys()} | dict(
        nested if isinstance(nested, Mapping) else {}
    )
    if arrays.keys() not in (_BNB_PLAIN, _BNB_BLOCKS):
        keys = checks.shown(sorted(map(str, arrays)))
        raise ValueError(f"it has {keys}, and of bitsandbytes only the 32-bit and block-wise 8-bit Adam are read")
    for key, k in (("exp_avg", 1), ("exp_avg_sq", 2)):
        entry[key] = codes = arrays[f"state{k}"]
        if f"qmap{k}" in arrays:
            entry[key] = _scaled(_looked_up(codes, arrays[f"qmap{k}"], 256), arrays[f"absmax{k}"], _BNB_BLOCK_SIZES)
    return entry


def _from_torchao(packed: Any) -> torch.Tensor:
    kind, codes, scales = type(packed).__name__, getattr(packed, "codes", None), getattr(packed, "scale", None)
    if kind == "OptimState8bit":
        values = _looked_up(codes, getattr(packed, "qmap", None), 256)
    elif kind == "OptimState4bit":  # two codes a byte, the high half first
        pairs = _array("codes", codes, torch.uint8)
        values = _looked_up(torch.stack([pairs // 16, pairs % 16], dim=-1), getattr(packed, "qmap", None), 16)
    else:
        raise ValueError(f"it is a {kind}, and of torchao only the 8-bit and 4-bit states are read")
    if values.numel() != packed.numel():
        raise ValueError(f"it has {values.numel()} codes for {packed.numel()} elements")
    size = values.numel() // max(_array("scales", scales, torch.float32).numel(), 1)
    return _scaled(values, scales, [size or 1]).view(packed.shape)


def _array(what: str, value: object, dtype: torch.dtype) -> torch.Tensor:
    if (
        type(value) is not torch.Tensor
        or value.dtype is not dtype
        or value.is_meta
        or value.layout is not torch.strided
    ):
        raise ValueError(f"its {what} are not a plain {dtype} tensor")
    if not value.is_contiguous():
        raise ValueError(f"its {what} are not contiguous, so the order of their blocks is not known")
    return value


def _looked_up(codes: object, table: object, size: int) -> torch.Tensor:
    codes, table = _array("codes", codes, torch.uint8), _array("levels", table, torch.float32)
    if table.shape != (size,):
        raise ValueError(f"it has {table.numel()} levels, not {size}")
    return table.to(codes.device)[codes.int()]


def _scaled(values: torch.Tensor, scales: object, block_sizes: Collection[int]) -> torch.Tensor:
    """In place. Blocks run through the flattened tensor, and the last may be short."""
    scales, count = _array("scales", scales, torch.float32).to(values.device).view(-1), values.numel()
    size = next((size for size in block_sizes if math.ceil(count / size) == len(scales)), None)
    if size is None:
        raise ValueError(f"it has {len(scales)} scales for {count} elements")
    whole, flat = count // size, values.view(-1)
    flat[: whole * size].view(whole, size).mul_(scales[:whole, None])
    flat[whole * size :].mul_(scales[-1:])
    return values
