"""Reads the state dicts of `torch.distributed.checkpoint`, which know a parameter by its name in the model.

Such a dict may cover more parameters than one optimizer has, in other groups and in another order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusedstep.state import progress
from fusedstep.state.names import unwrapped

_STATE, _GROUPS = "state", "param_groups"


def parameters(model: torch.nn.Module, groups: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
    """Those of the groups, under each name that the model has for them."""
    ours = {id(param) for group in groups for param in group["params"]}
    named = model.named_parameters(remove_duplicate=False)
    return {unwrapped(name): param for name, param in named if id(param) in ours}


def unflattened(saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """Undoes `flatten_optimizer_state_dict`. Each parameter gets a group of its own, marked as `flattened`."""
    if _STATE in saved or _GROUPS in saved:
        return saved
    groups: dict[str, dict[str, Any]] = {}
    for path, value in saved.items():
        if path.startswith(f"{_GROUPS}."):
            name, _, option = path.removeprefix(f"{_GROUPS}.").rpartition(".")
            groups.setdefault(name, {"params": [name]})[option] = value
    state: dict[str, Any] = {}
    for path, value in saved.items():
        if path.startswith(f"{_STATE}."):
            name, keys = path.removeprefix(f"{_STATE}."), list[str]()
            while name and name not in groups:
                name, _, key = name.rpartition(".")
                keys.insert(0, key)
            put(state, [name, *keys], value)
    return {_STATE: state, _GROUPS: list(groups.values()), "flattened": True}


def put(nest: dict[Any, Any], path: Sequence[Any], value: Any) -> None:
    for key in path[:-1]:
        nest = nest.setdefault(key, {})
    nest[path[-1]] = value


def is_named(saved: Mapping[str, Any]) -> bool:
    groups = saved.get(_GROUPS)
    if not isinstance(saved.get(_STATE), Mapping) or not isinstance(groups, list | tuple):
        return False
    lists = [group.get("params", ()) if isinstance(group, Mapping) else None for group in groups]
    return all(isinstance(names, list | tuple) and all(isinstance(name, str) for name in names) for names in lists)


def numbered(
    saved: Mapping[str, Any], model: torch.nn.Module, live: Sequence[Mapping[str, Any]], may_regroup: bool
) -> dict[str, Any]:
    """An ordinary state dict for the `live` groups. With `may_regroup`, it keeps the groups that were saved."""
    if not is_named(saved):
        return dict(saved)
    params = parameters(model, live)
    is_flat = bool(saved.get("flattened"))
    found: dict[int, _Member] = {}
    for group in saved[_GROUPS]:
        for place, name in enumerate(group.get("params", ())):
            if (param := params.get(unwrapped(name))) is not None:
                keys = _saved_keys(group, name, None if is_flat else place)
                found[id(param)] = _Member(group, keys, saved[_STATE].get(name))
    for name in saved[_STATE]:
        if (param := params.get(unwrapped(str(name)))) is not None and id(param) not in found:
            raise ValueError(
                f"the checkpoint has state for {name}, which none of its groups lists: "
                "if it is a folder that was saved with other groups, read it with optimizer.load_distributed"
            )
    labels: dict[int, Any] = {}
    for group in live:
        labels.update(zip(map(id, group["params"]), group.get("param_names") or (), strict=False))
    partition = [[id(param) for param in group["params"]] for group in live]
    everything = [key for keys in partition for key in keys]
    if may_regroup and found.keys() == labels.keys() == set(everything):
        kinds = {key: _options(member.group) if is_flat else id(member.group) for key, member in found.items()}
        if not is_flat or any(len({kinds[key] for key in keys}) > 1 for keys in partition):
            partition = [[key for key in found if kinds[key] == kind] for kind in dict.fromkeys(kinds.values())]

    empty = (group for group in saved[_GROUPS] if not group.get("params"))
    indices = {key: index for index, key in enumerate(everything)}
    groups = []
    for g, members in enumerate(partition):
        sources = [found[key].group for key in members if key in found]
        if members and not sources:
            name = next((name for name, param in params.items() if id(param) == members[0]), "its first parameter")
            raise ValueError(f"the checkpoint has no group for {name}, nor for the others in group {g}")
        group = dict(sources[-1] if sources else next(empty, live[g]))
        group["params"] = [indices[key] for key in members]
        group.pop("param_names", None)
        if members and all(key in labels for key in members):
            group["param_names"] = [labels[key] for key in members]
        if isinstance(record := group.get(progress.KEY), Mapping) and "rule" in record:
            group[progress.KEY] = {**record, "keys": [found[key].keys if key in found else "" for key in members]}
        groups.append(group)
    state = {indices[key]: member.entry for key, member in found.items() if member.entry is not None}
    return {_STATE: state, _GROUPS: groups}


@dataclass(frozen=True)
class _Member:
    """What a checkpoint has of one parameter."""

    group: Mapping[str, Any]
    keys: str | None  # those that fusedstep saved its state with; None if that is not known
    entry: Any


def _saved_keys(group: Mapping[str, Any], name: str, place: int | None) -> str | None:
    """A flattened dict has lost the parameter's place in its group, but the group's names may tell."""
    record, names = group.get(progress.KEY), group.get("param_names")
    keys = record.get("keys") if isinstance(record, Mapping) else None
    if place is None and isinstance(names, list | tuple):
        place = next((k for k, other in enumerate(names) if unwrapped(str(other)) == unwrapped(name)), None)
    return keys[place] if place is not None and isinstance(keys, list | tuple) and place < len(keys) else None


def _options(group: Mapping[str, Any]) -> str:
    return repr(sorted(item for item in group.items() if item[0] not in ("params", "param_names", progress.KEY)))
