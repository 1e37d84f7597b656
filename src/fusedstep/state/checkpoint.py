"""State dicts. docs/checkpoints.md describes the format."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fusedstep import devices
from fusedstep.compiler.formats.moments import Int8
from fusedstep.compiler.formats.weights import MASTER_ARRAYS
from fusedstep.compiler.passes import COUNT
from fusedstep.compiler.rule import Rule
from fusedstep.options import SETTINGS, GroupOptions
from fusedstep.state import convert, progress
from fusedstep.state.convert import Entry
from fusedstep.state.layout import Layout
from fusedstep.state.store import Store

_OURS_TO_KEEP = ("params", "param_names", "master_weights", "state_format")
_WRAPPERS = re.compile(r"(?<![^./])(module|_orig_mod|_checkpoint_wrapped_module|_forward_module)\.")


@dataclass(frozen=True)
class Owner:
    """The optimizer, as a checkpoint sees it."""

    defaults: dict[str, Any]
    param_groups: list[dict[str, Any]]
    store: Store
    names: Mapping[int, str]  # of the parameters, by `id`
    options: Callable[[dict[str, Any]], GroupOptions]  # checks a group
    migrate: Callable[[Entry, dict[str, Any], torch.Tensor], Entry]


def finish_saving(owner: Owner, saved: dict[str, Any]) -> None:
    """Turns what torch's `state_dict` has packed into our format, in place."""
    record = owner.store.follow(owner.param_groups)
    for group, packed in zip(owner.param_groups, saved["param_groups"], strict=True):
        for index, param in zip(packed["params"], group["params"], strict=True):
            if owner.store.state.get(param):
                saved["state"][index] = convert.export(owner.store.state[param], param)
        for key in packed.keys() & (set(SETTINGS) - owner.defaults.keys()):  # ZeroRedundancyOptimizer put them there
            del packed[key]
        packed.update({key: _plain(value) for key, value in packed.items()})
        packed[progress.KEY] = copy.deepcopy(record) | {
            "rule": _rule_name(owner.options(group).rule),
            "keys": [" ".join(_held(saved["state"].get(index, {}))) for index in packed["params"]],
        }


def _plain(value: Any) -> Any:
    """NumPy's scalars, which schedulers leave behind, do not load with `weights_only=True`."""
    if type(value) in (tuple, list):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value


def _rule_name(rule: Rule) -> str:
    return type(rule).__name__.removesuffix("Rule")


def _held(entry: Mapping[Any, Any]) -> list[str]:
    return sorted(key for key, value in entry.items() if str(key).isidentifier() and value is not None)


@dataclass(frozen=True)
class _Saved:
    """One parameter's part of a checkpoint."""

    entry: Any
    keys: list[str] | None  # those that it was saved with, if fusedstep saved it


def prepare_loading(owner: Owner, saved: Any) -> Callable[[], None]:
    """Checks and copies everything, and returns the function that installs it. That one cannot fail."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get("state"), Mapping):
        raise ValueError("not an optimizer's state dict: it needs a dict 'state' and a list 'param_groups'")
    groups = _match_groups(owner.param_groups, saved.get("param_groups"))
    records = [progress.read(group[progress.KEY]) for group in groups if progress.KEY in group]
    if records and (len(records) < len(groups) or any(record != records[0] for record in records)):
        raise ValueError(f"the checkpoint's groups do not all have the same {progress.KEY!r} entry")
    listed = {index for group in groups for index in group["params"]}
    if strays := [index for index in saved["state"] if index not in listed]:
        raise ValueError(f"the checkpoint has state for {strays[0]!r}, which none of its groups lists")

    merged = [_merge(owner, live, group) for live, group in zip(owner.param_groups, groups, strict=True)]
    state: dict[torch.Tensor, Entry] = {}
    with devices.outside_autograd():
        for live, group, values in zip(owner.param_groups, groups, merged, strict=True):
            options = owner.options(values)
            for param, part in zip(live["params"], _parts(live, group, saved["state"], options.rule), strict=True):
                if entry := _load_entry(owner, owner.names[id(param)], param, part, values, options):
                    state[param] = entry

    steps = max((int(entry.get(COUNT, 1)) for entry in state.values()), default=0)
    record = records[0] if records else progress.start(owner.store.progress["seed"])
    record["step"] = max(record["step"], steps)

    def install() -> None:
        for live, values in zip(owner.param_groups, merged, strict=True):
            live.clear()
            live.update(values | {progress.KEY: record})
        owner.store.state.clear()
        owner.store.state.update(state)
        owner.store.replace(record=record)

    return install


def _names(group: Mapping[str, Any]) -> list[str] | None:
    names = group.get("param_names")
    if names is None:
        return None
    if not isinstance(names, list | tuple) or len(names) != len(group["params"]):
        raise ValueError("a group's 'param_names' do not pair with its 'params'")
    return [unwrapped(str(name)) for name in names]


def unwrapped(name: str) -> str:
    """Without the prefixes that DDP, torch.compile and their kin add."""
    return _WRAPPERS.sub("", name)


def _by_name(live: Mapping[str, Any], saved: Mapping[str, Any]) -> bool:
    """Distributed checkpoints list names in place of numbers, and have put them in order already."""
    return "param_names" in live and "param_names" in saved and not any(isinstance(k, str) for k in saved["params"])


def _match_groups(live: list[dict[str, Any]], saved: Any) -> list[Mapping[str, Any]]:
    """The saved groups, in the order of the live ones."""
    if not isinstance(saved, list | tuple) or not all(isinstance(group, Mapping) for group in saved):
        raise ValueError("the checkpoint's 'param_groups' is not a list of dicts")
    if len(saved) != len(live):
        raise ValueError(f"the checkpoint has {len(saved)} parameter groups, but the optimizer has {len(live)}")
    for group in saved:
        indices = group.get("params")
        if not isinstance(indices, list | tuple) or not all(type(index) in (int, str) for index in indices):
            raise ValueError("a group of the checkpoint has no list of 'params'")
    matched, left = [], list(saved)
    for g, group in enumerate(live):
        found = left[0]
        if _by_name(group, found):
            wanted = sorted(_names(group) or ())
            found = next((other for other in left if sorted(_names(other) or ()) == wanted), None)
            if found is None:
                odd = sorted(set(wanted) ^ set(_names(left[0]) or ())) or wanted
                raise ValueError(f"group {g} has other parameters than in the checkpoint: {', '.join(odd[:10])}")
        if len(found["params"]) != len(group["params"]):
            raise ValueError(
                f"group {g} has {len(group['params'])} parameters, the checkpoint's {len(found['params'])}"
            )
        matched.append(found)
        del left[list(map(id, left)).index(id(found))]
    return matched


def _merge(owner: Owner, live: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options replace the live ones, as in torch, but for the formats."""
    if progress.KEY in saved and (missing := owner.defaults.keys() - saved.keys() - set(_OURS_TO_KEEP)):
        raise ValueError(f"a group of the checkpoint lacks {', '.join(sorted(missing))}: is it another optimizer's?")
    ignored = {*_OURS_TO_KEEP, progress.KEY, *(set(SETTINGS) - owner.defaults.keys())}
    return live | copy.deepcopy({key: value for key, value in saved.items() if key not in ignored})


def _parts(live: dict[str, Any], saved: Mapping[str, Any], state: Mapping[Any, Any], rule: Rule) -> list[_Saved]:
    """Each live parameter's part."""
    record, count = saved.get(progress.KEY, {}), len(saved["params"])
    keys: Sequence[Any] = [None] * count
    if "rule" in record or "keys" in record:  # ZeroRedundancyOptimizer saves the live record, which has neither
        if record.get("rule") != _rule_name(rule):
            raise ValueError(f"the checkpoint is of the rule {record.get('rule')!r}, not of {_rule_name(rule)!r}")
        keys = record.get("keys")
        if not isinstance(keys, list | tuple) or len(keys) != count or not all(isinstance(k, str) for k in keys):
            raise ValueError("the checkpoint's list of state keys is damaged")
    parts = [
        _Saved(state.get(index, {}), None if held is None else held.split())
        for index, held in zip(saved["params"], keys, strict=True)
    ]
    order: Sequence[int] = range(count)
    ours, theirs = _names(live) or [], _names(saved) or []
    if _by_name(live, saved) and ours != theirs:
        if len(set(ours)) < len(ours):
            raise ValueError("the checkpoint lists the parameters in another order, and their names are not unique")
        places = {name: k for k, name in enumerate(theirs)}
        order = [places[name] for name in ours]
    if len({saved["params"][k] for k in order}) != len(set(map(id, live["params"]))):
        raise ValueError("a group of the checkpoint repeats other parameters than the optimizer's does")
    return [parts[k] for k in order]


def _load_entry(
    owner: Owner, name: str, param: torch.Tensor, part: _Saved, group: dict[str, Any], options: GroupOptions
) -> Entry:
    if not isinstance(part.entry, Mapping):
        raise ValueError(f"the state of {name} is a {type(part.entry).__name__}, not a dict")
    source = owner.migrate(dict(part.entry), group, param)
    held = set(_held(source))
    if part.keys:
        # A full state dict is laid over a template, whose arrays stay behind if it has another format.
        formats = [{m.key, *Int8(m.key, m.kind).arrays()} for m in options.rule.moments()]
        for alternatives in (*formats, MASTER_ARRAYS.keys()):
            if not alternatives.isdisjoint(part.keys):
                source = {key: value for key, value in source.items() if key in part.keys or key not in alternatives}
        # A distributed checkpoint leaves out the state of a frozen parameter.
        missing = set(part.keys) - held if held or param.requires_grad else set()
    elif held:
        moments = options.rule.moments()
        missing = {m.key for m in moments if m.key not in held and not Int8(m.key, m.kind).arrays().keys() <= held}
        missing |= {COUNT} - held if options.rule.saves_count else set()
    else:
        missing = set()
    if missing:
        raise ValueError(f"the checkpoint's state of {name} lacks {', '.join(sorted(missing))}")
    layout = Layout.of(param, options, False, False, source)
    return convert.Adopter(name, param, source, copies=True).load(layout)
