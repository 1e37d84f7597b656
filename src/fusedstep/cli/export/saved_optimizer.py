"""What a checkpoint's optimizer holds of the weights: their masters, or their moving averages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fusedstep.cli.export import tensor_files
from fusedstep.compiler.formats import weights
from fusedstep.compiler.passes import AVERAGE
from fusedstep.integrations.link import NAMES_FILE
from fusedstep.state import buffer_averages, progress
from fusedstep.state.convert import Entry, StateBuilder
from fusedstep.state.names import unwrapped
from fusedstep.util import pretrained

Names = Sequence[Sequence[str | None]]

# The dtype of the weight that each array of a master belongs to.
_WEIGHT_DTYPES = {
    key: dtype
    for dtype in (torch.bfloat16, torch.float16)
    for mode in weights.MODES
    for key in weights.choose(dtype, mode).arrays()
}
_OUTSIDE_THE_MODEL = None  # in place of a name, for a parameter such as a loss's own


@dataclass(frozen=True)
class SavedOptimizer:
    entries: dict[int | str, Entry]  # only the arrays that are exported, by the parameter's number or name
    groups: list[list[int]]  # the numbers in each group; empty if the entries go by name
    names: Names | None  # of each group's parameters, if they were saved
    buffers: dict[str, torch.Tensor]  # their averages

    def by_name(self, trainers_groups: Callable[[], Names | None]) -> dict[str, Entry]:
        """`trainers_groups` rebuilds the names in Trainer's own two groups, for a checkpoint that has none."""
        if all(isinstance(key, str) for key in self.entries):
            return {unwrapped(str(name)): entry for name, entry in self.entries.items()}
        names: Names | None = self.names or trainers_groups()
        if names is None or list(map(len, names)) != list(map(len, self.groups)):
            raise ValueError(
                "the checkpoint does not name its parameters, and their order cannot be rebuilt from a config: "
                "resume it with FusedTrainer or under fusedstep run, and export the next checkpoint"
            )
        return {
            unwrapped(name): self.entries[number]
            for numbers, group in zip(self.groups, names, strict=True)
            for number, name in zip(numbers, group, strict=True)
            if number in self.entries and name is not _OUTSIDE_THE_MODEL
        }


def read(checkpoint: Path, averaged: bool) -> SavedOptimizer:
    if not checkpoint.is_dir():
        raise ValueError(f"{checkpoint} is not a folder")
    keys = {AVERAGE} if averaged else set(_WEIGHT_DTYPES)
    files = [path for name in ("optimizer.pt", "optimizer.bin") if (path := checkpoint / name).is_file()]
    if files:
        saved = _from_file(files[0], keys)
    elif (checkpoint / "optimizer_0").is_dir():
        saved = _from_shards(checkpoint / "optimizer_0", keys)
    else:
        inner = [path for path in checkpoint.glob("checkpoint-*") if path.name.rpartition("-")[2].isdecimal()]
        last = max(inner, key=lambda path: int(path.name.rpartition("-")[2]), default=None)
        hint = f"did you mean {last}?" if last else "it is no checkpoint of Trainer, or was saved with save_only_model"
        raise ValueError(f"{checkpoint} has no optimizer state: {hint}")
    if averaged and not saved.entries:
        raise ValueError(f"{checkpoint} has no moving average: the run needs ema in its spec, such as ema=0.999")
    return saved


def _from_file(path: Path, keys: set[str]) -> SavedOptimizer:
    saved = tensor_files.read_pickled(path)
    with tensor_files.reading(path):
        groups = saved["param_groups"]
        entries = {
            number: {key: entry[key] for key in keys & entry.keys()}
            for number, entry in saved["state"].items()
            if isinstance(entry, dict) and keys & entry.keys()
        }
        buffers = groups[0].get(progress.KEY, {}).get(buffer_averages.KEY, {}) if AVERAGE in keys else {}
        numbers = [list(group["params"]) for group in groups]
    return SavedOptimizer(entries, numbers, _names(path.with_name(NAMES_FILE), groups), buffers)


def _names(path: Path, groups: list[dict[str, Any]]) -> Names | None:
    if path.exists():
        names = pretrained.read_json(path).get("param_names")
    elif all("param_names" in group for group in groups if group["params"]):
        names = [group.get("param_names", []) for group in groups]
    else:
        return None
    is_listed = isinstance(names, list) and all(isinstance(group, list) for group in names)
    if not is_listed or not all(isinstance(name, str | None) for group in names or () for name in group):
        raise ValueError(f"the names of the parameters in {path.parent} are damaged")
    return names


def _from_shards(folder: Path, keys: set[str]) -> SavedOptimizer:
    def is_buffer(path: tuple[Any, ...]) -> bool:
        return AVERAGE in keys and path[-3:-1] == (progress.KEY, buffer_averages.KEY)

    tensors = tensor_files.read_distributed(folder, lambda path: path[-1] in keys or is_buffer(path))
    entries: dict[int | str, Entry] = {}
    for path, tensor in tensors.items():
        if path[1] == "state":
            entries.setdefault(path[2], {})[path[3]] = tensor
    return SavedOptimizer(entries, [], None, {path[-1]: tensor for path, tensor in tensors.items() if is_buffer(path)})


def value(name: str, weight: torch.Tensor, entry: Entry) -> torch.Tensor:
    """The average or the master that `entry` holds for a weight, which may have been widened to fp32 since."""
    if AVERAGE in entry:
        return StateBuilder(name, weight, entry).average()
    stored = weight.to(_WEIGHT_DTYPES[next(iter(entry))])
    if not torch.equal(stored.to(weight.dtype).nan_to_num(), weight.nan_to_num()):
        raise ValueError(f"{name} was trained in {stored.dtype}, but the saved weight is not: are they of one run?")
    return StateBuilder(name, stored, entry).master()
