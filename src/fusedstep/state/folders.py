"""Reads an optimizer's state from a folder of `torch.distributed.checkpoint`, by the folder's own list of contents.

`dcp.load` needs a template with the keys and shapes that were saved, which an optimizer can give only if its groups,
formats and placements are those of the saved run.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch

from fusedstep.parallel import shards
from fusedstep.state import by_name
from fusedstep.state.convert import SCALES
from fusedstep.state.names import unwrapped
from fusedstep.util import devices

Path = tuple[str | int, ...]


def read(folder: str | os.PathLike[str], key: str | None, params: Mapping[str, torch.Tensor]) -> Mapping[str, Any]:
    """`params` are the optimizer's, by name. Each rank reads its own shards of their large arrays."""
    # These are slow to import.
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata
    from torch.distributed.checkpoint.state_dict_loader import load

    reader = FileSystemReader(folder)
    try:
        metadata = reader.read_metadata()
    except OSError as error:
        raise ValueError(f"{folder} is no folder of torch.distributed.checkpoint: {error.strerror}") from None
    paths = _of_the_optimizer(metadata.planner_data or {}, key, folder)
    template: dict[str, Any] = {}
    for flat, path in paths.items():
        stored = metadata.state_dict_metadata[flat]
        name, _, array = ".".join(map(str, path)).removeprefix("state.").rpartition(".")
        if isinstance(stored, TensorStorageMetadata):
            template[flat] = _empty(stored.size, stored.properties.dtype, array, params.get(unwrapped(name)))
        else:
            template[flat] = None
    load(template, storage_reader=reader)

    nest: dict[Any, Any] = {}
    for flat, path in paths.items():
        by_name.put(nest, path, template[flat])
    saved = _with_lists(nest)
    if "param_groups" not in saved:
        return by_name.unflattened(saved)
    saved.setdefault("state", {})
    if not by_name.is_named(saved):  # it is the optimizer's own state dict, whose numbers have become text
        saved["state"] = {int(index) if index.isdigit() else index: entry for index, entry in saved["state"].items()}
    return dict(saved)


def _of_the_optimizer(paths: Mapping[str, Path], key: str | None, folder: object) -> dict[str, Path]:
    """Its entries, each with its path below the optimizer's state dict."""
    places = {}
    for path in paths.values():
        depth = next((k for k, part in enumerate(path) if str(part).partition(".")[0] == "param_groups"), None)
        if depth is not None:
            places[".".join(map(str, path[:depth]))] = path[:depth]
    if not places:
        raise ValueError(f"{folder} holds no optimizer's state dict")
    if key not in places and (key is not None or len(places) > 1):
        raise ValueError(f"pass one of {sorted(places)} as key=: those are the optimizers in {folder}")
    prefix = places[key] if key is not None else next(iter(places.values()))
    below = {flat: path[len(prefix) :] for flat, path in paths.items() if path[: len(prefix)] == prefix}
    return {flat: path for flat, path in below.items() if str(path[0]).partition(".")[0] in ("state", "param_groups")}


def _empty(shape: torch.Size, dtype: torch.dtype, array: str, param: torch.Tensor | None) -> torch.Tensor:
    """Sharded as the parameter is, if the array has the dimensions along which that is cut."""
    if param is not None and shards.is_distributed(param):
        is_by_row = shards.keeps_rows_whole(param) and array.endswith((SCALES, "_nibbles"))
        shared = 1 if is_by_row else param.dim()
        if shape[:shared] == param.shape[:shared]:
            local = (*shards.local(param).shape[:shared], *shape[shared:])
            return shards.wrap(torch.empty(local, dtype=dtype, device=devices.CPU), param, shape)
    return torch.empty(shape, dtype=dtype, device=devices.CPU)


def _with_lists(nest: Any) -> Any:
    """In a path, a number is a place in a list. The keys of dicts are text."""
    if not isinstance(nest, dict):
        return nest
    if nest and all(type(key) is int for key in nest):
        return [_with_lists(nest.get(place)) for place in range(max(nest) + 1)]
    return {key: _with_lists(value) for key, value in nest.items()}
