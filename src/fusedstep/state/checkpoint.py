"""State dicts. docs/checkpoint-format.md describes the format."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import torch

from fusedstep.compat import foreign, recognise, regroup
from fusedstep.compiler.formats.moments import spellings
from fusedstep.compiler.formats.weights import MASTER_ARRAYS
from fusedstep.compiler.passes import AVERAGE, COUNT
from fusedstep.compiler.rule import Rule
from fusedstep.options import CAUTIONS, SETTINGS, GroupOptions, Settings
from fusedstep.state import buffer_averages, convert, origins, progress
from fusedstep.state.convert import Entry
from fusedstep.state.layout import Layout
from fusedstep.state.names import unwrapped as unwrapped
from fusedstep.state.saved_form import exported
from fusedstep.state.store import Store
from fusedstep.util import checks, devices


@dataclass(frozen=True)
class Owner:
    """The optimizer, as a checkpoint sees it."""

    lineage: list[str]  # the names of its class and of that one's bases
    defaults: dict[str, Any]
    fixed: Mapping[str, Any]  # options that its class sets, whatever a checkpoint says
    kept: Collection[str]  # options of a group that stay as the user has set them, such as the formats
    implied: Mapping[str, Any]  # options that a checkpoint of ours leaves out at these values
    may_regroup: bool  # a checkpoint's groups replace its own, if they have the same parameters
    settings: Settings
    param_groups: list[dict[str, Any]]
    store: Store
    names: Mapping[int, str]  # of the parameters, by `id`
    options: Callable[[dict[str, Any]], GroupOptions]  # checks a group
    migrate: Callable[[Entry, dict[str, Any], torch.Tensor], Entry]


def save(owner: Owner) -> dict[str, Any]:
    """It changes nothing. A tensor that has left the groups has no index, so its state is left out."""
    record = progress.read(owner.store.follow(owner.param_groups))
    live, averages = owner.store.state, owner.settings.ema is not None
    ignored = {"params", *(set(SETTINGS) - owner.defaults.keys())}  # ZeroRedundancyOptimizer puts keywords there
    state: dict[Any, Any] = {}
    groups: list[dict[str, Any]] = []
    indices: dict[int, int] = {}
    start = 0
    for group in owner.param_groups:
        indices |= {id(param): k for k, param in enumerate(group["params"], start) if id(param) not in indices}
        start += len(group["params"])
        keys = []
        for param in group["params"]:
            entry = live.get(param, {})
            if not isinstance(entry, Mapping):
                raise ValueError(f"the state of {owner.names[id(param)]} is a {type(entry).__name__}, not a dict")
            is_users_average = not averages and not origins.is_ours(entry.get(AVERAGE))
            if entry:
                entry = state[indices[id(param)]] = exported(dict(entry), param, averages)
            keys.append(" ".join(key for key in _held(entry) if not (key == AVERAGE and is_users_average)))
        left_out = ignored | _functions(owner, group)
        packed = {key: _plain(value) for key, value in group.items() if key not in left_out}
        packed[progress.KEY] = record | {"rule": _rule_name(owner.options(group).rule), "keys": keys}
        groups.append(packed | {"params": [indices[id(param)] for param in group["params"]]})
    if groups and owner.settings.ema_buffers is not None:
        groups[0][progress.KEY][buffer_averages.KEY] = owner.store.buffers.save(owner.settings)
    state |= {key: value for key, value in live.items() if not isinstance(key, torch.Tensor)}
    return {"state": state, "param_groups": groups}


def _functions(owner: Owner, group: Mapping[str, Any]) -> set[str]:
    """A rule's options that are functions. Like a schedule they are code, which `torch.load` would refuse."""
    return {key for key in owner.defaults if callable(group.get(key))}


def _plain(value: Any, depth: int = 8) -> Any:
    """NumPy's scalars, which schedulers leave behind, and hydra's containers do not load with `weights_only=True`."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, torch.Tensor) or not depth:
        return value
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return {key: _plain(item, depth - 1) for key, item in value.items()}
    value = checks.as_tuple(value)
    return type(value)(_plain(item, depth - 1) for item in value) if type(value) in (tuple, list) else value


def _rule_name(rule: Rule) -> str:
    return type(rule).__name__.removesuffix("Rule")


def _held(entry: Mapping[Any, Any]) -> list[str]:
    return sorted(key for key, value in entry.items() if type(key) is str and key.isidentifier() and value is not None)


@dataclass(frozen=True)
class _Saved:
    """One parameter's part of a checkpoint."""

    entry: Any
    keys: list[str] | None  # those that it was saved with, if fusedstep saved it
    is_of_counterpart: bool  # torch's class of the same name saved it, so any further keys are the user's


def prepare_loading(owner: Owner, saved: Any) -> Callable[[], None]:
    """Checks and copies everything, and returns the function that installs it. That one cannot fail."""
    if not isinstance(saved, Mapping) or not isinstance(saved.get("state"), Mapping):
        raise ValueError("not an optimizer's state dict: it needs a dict 'state' and a list 'param_groups'")
    saved = foreign.with_torchs_groups(saved, owner.defaults.keys())
    regrouped = regroup.as_saved(owner.param_groups, saved.get("param_groups")) if owner.may_regroup else None
    targets = regrouped or owner.param_groups
    try:
        groups = _match_groups(targets, saved.get("param_groups"))
    except ValueError:
        _check_rules(owner, saved.get("param_groups"))  # which is the more likely cause
        raise
    record = _progress(owner, groups, saved["state"])
    state: dict[Any, Any] = _foreign_state(groups, saved["state"])
    merged = [_merge(owner, live, group) for live, group in zip(targets, groups, strict=True)]
    if all(_names(group) is not None for group in groups if group["params"]):
        for values, group in zip(merged, groups, strict=True):
            if "param_names" in group:
                values.setdefault("param_names", list(map(str, group["param_names"] or ())))

    _share_numbers(owner, merged, [any(index in saved["state"] for index in group["params"]) for group in groups])

    with devices.outside_autograd():
        for live, group, values in zip(targets, groups, merged, strict=True):
            options = owner.options(values)
            parts = _parts(owner, live, group, saved["state"], options.rule)
            for param, part in zip(live["params"], parts, strict=True):
                if entry := _load_entry(owner, owner.names[id(param)], param, part, values, options):
                    state[param] = entry
                    if COUNT in entry or part.keys is None:
                        record["step"] = max(record["step"], progress.count(entry.get(COUNT, 1)))

    held = [
        group[progress.KEY][buffer_averages.KEY]
        for group in groups
        if buffer_averages.KEY in group.get(progress.KEY, ())
    ]
    averages = buffer_averages.BufferAverages.load(held[0] if held and record["step"] else {}, owner.settings)

    def install() -> None:
        owner.store.buffers = averages
        if regrouped:
            regroup.install(owner.param_groups, regrouped)
        for live, values in zip(owner.param_groups, merged, strict=True):
            live.clear()
            live.update(values | {progress.KEY: record})
        owner.store.state.clear()
        owner.store.state.update(state)
        owner.store.replace(record=record)

    return install


def _progress(owner: Owner, groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any]) -> progress.Progress:
    """That of the group which has come furthest: others may have been added to the checkpoint since it was saved."""
    records = [progress.read(group[progress.KEY]) for group in groups if progress.KEY in group]
    for g, group in enumerate(groups):
        if records and progress.KEY not in group and any(index in state for index in group["params"]):
            raise ValueError(f"group {g} of the checkpoint has state, but lacks the others' {progress.KEY!r} entry")
    record = max(records, key=lambda each: each["step"], default=progress.start(owner.store.progress["seed"]))
    if owner.settings.spike_guard is None:  # a guard in a later run must not judge by norms from long ago
        record["accepted"] = record["rejected"] = ""
    return record


def _share_numbers(owner: Owner, merged: list[dict[str, Any]], has_state: list[bool]) -> None:
    """Each group has the moments that are one number for the whole optimizer. An added group takes the others'."""
    keys = {m.key for values in merged for m in owner.options(values).rule.moments() if m.per == "optimizer"}
    trained = list(compress(merged, has_state)) or merged
    for key in sorted(keys):
        found = {checks.number(key, values[key], low=-math.inf) for values in trained if key in values}
        if len(found) > 1:
            raise ValueError(f"the checkpoint's groups differ in {key!r}, which is one number for the whole optimizer")
        for values in merged if found else ():
            values[key] = min(found)


def _foreign_state(groups: Sequence[Mapping[str, Any]], state: Mapping[Any, Any]) -> dict[Any, Any]:
    """What wrappers keep under keys of their own. A key that looks like a parameter's is one that has been lost."""
    listed = {index for group in groups for index in group["params"]}
    others = {key: value for key, value in state.items() if key not in listed}
    for key, value in others.items():
        is_name = any(isinstance(index, str) for index in listed) and isinstance(value, Mapping)
        if isinstance(key, int | torch.Tensor) or is_name:
            raise ValueError(f"the checkpoint has state for {checks.shown(key)}, which none of its groups lists")
    return convert.copied(others)


def _names(group: Mapping[str, Any]) -> list[str] | None:
    names = group.get("param_names")
    if names is None:
        return None
    if not isinstance(names, list | tuple) or len(names) != len(group["params"]):
        raise ValueError("a group's 'param_names' do not pair with its 'params'")
    if not all(isinstance(name, str) or (isinstance(name, int) and abs(name) < 2**64) for name in names):
        raise ValueError(f"a group's 'param_names' are no names: {checks.shown(names)}")
    return [unwrapped(str(name)) for name in names]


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
                raise ValueError(f"group {g} has other parameters than in the checkpoint: {', '.join(odd[:10]):.500}")
        if len(found["params"]) != len(group["params"]):
            raise ValueError(
                f"group {g} has {len(group['params'])} parameters, the checkpoint's {len(found['params'])}"
            )
        matched.append(found)
        del left[list(map(id, left)).index(id(found))]
    return matched


def _check_rules(owner: Owner, groups: Any) -> None:
    """For a checkpoint whose groups do not pair with the optimizer's."""
    groups = [group for group in groups if isinstance(group, Mapping)] if isinstance(groups, list | tuple) else []
    for group in groups:
        _check_origin(owner, group)
    records = [group.get(progress.KEY) for group in groups]
    theirs = {checks.shown(record["rule"]) for record in records if isinstance(record, Mapping) and "rule" in record}
    ours = {repr(_rule_name(owner.options(group).rule)) for group in owner.param_groups}
    if theirs and theirs != ours:
        found, wanted = (" and ".join(sorted(names)) for names in (theirs, ours))
        raise ValueError(f"the checkpoint is of the rule {found:.200}, not of {wanted}") from None


def _check_origin(owner: Owner, saved: Mapping[str, Any]) -> None:
    """A group of ours names its rule, and may have keys of the user's."""
    if progress.KEY not in saved and (other := recognise.other_rule(saved, owner.defaults)) is not None:
        raise ValueError(f"the checkpoint is of {other}, not of {owner.lineage[0]}") from None


def _merge(owner: Owner, live: dict[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """The saved options replace the live ones, as in torch, but for the formats."""
    _check_origin(owner, saved)
    if (other := recognise.other_class(saved, owner.lineage, owner.defaults)) is not None:
        kept = ", ".join(moment.key for moment in owner.options(live).rule.moments()) or "no moment"
        raise ValueError(f"the checkpoint is of torch's {other}, not of {owner.lineage[0]}, which keeps {kept}")
    if progress.KEY in saved:
        saved = {key: value for key, value in owner.implied.items() if key in live} | dict(saved)
    untouched = {"params", "param_names", *owner.kept}
    optional = {*untouched, *CAUTIONS, *_functions(owner, live)}
    if progress.KEY in saved and (missing := owner.defaults.keys() - saved.keys() - optional):
        raise ValueError(f"a group of the checkpoint lacks {', '.join(sorted(missing))}: is it another optimizer's?")
    for key, value in saved.items():
        if value is None and live.get(key) is True and key not in ("foreach", "fused"):
            raise ValueError(f"the checkpoint's option {checks.shown(key)} is None, not True or False")
    if saved.get("correct_bias") is False and "correct_bias" not in live:  # of the AdamW that transformers had
        raise ValueError("the checkpoint was trained with correct_bias=False, which this optimizer cannot go on with")
    # BertAdam's "schedule" is an option of the groups, unless the constructor was given a function.
    keywords = (key for key in SETTINGS if key not in owner.defaults or getattr(owner.settings, key) is not None)
    ignored = {*untouched, progress.KEY, *keywords}
    return live | convert.copied({key: value for key, value in saved.items() if key not in ignored}) | dict(owner.fixed)


def _saved_keys(saved: Mapping[str, Any], state: Mapping[Any, Any], rule: Rule) -> Sequence[str | None]:
    record, indices = saved.get(progress.KEY, {}), saved["params"]
    if "rule" not in record and "keys" not in record:  # ZeroRedundancyOptimizer saves the live record
        return [None] * len(indices)
    if not isinstance(record.get("rule"), str) or record["rule"] != _rule_name(rule):
        found = checks.shown(record.get("rule"))
        raise ValueError(f"the checkpoint is of the rule {found}, not of {_rule_name(rule)!r}")
    keys = record.get("keys")  # an item is None where a flattened state dict has lost it
    if isinstance(keys, list | tuple) and len(keys) <= len(indices) and all(isinstance(k, str | None) for k in keys):
        added = indices[len(keys) :]  # by the user, to resume with more parameters
        if not any(index in state for index in added):
            return [*keys, *[""] * len(added)]
    raise ValueError("the checkpoint's list of state keys is damaged")


def _parts(
    owner: Owner, live: dict[str, Any], saved: Mapping[str, Any], state: Mapping[Any, Any], rule: Rule
) -> list[_Saved]:
    """Each live parameter's part."""
    count, is_of_counterpart = len(saved["params"]), recognise.is_of_counterpart(saved, owner.lineage)
    parts = [
        _Saved(state.get(index, {}), None if held is None else held.split(), is_of_counterpart)
        for index, held in zip(saved["params"], _saved_keys(saved, state, rule), strict=True)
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
    source = owner.migrate(dict(part.entry) if part.keys else foreign.decoded(name, part.entry), group, param)
    options = options.for_param(name, param) if source and convert.is_at_hand(param) else options
    held = set(_held(source))
    if part.keys:
        # A full state dict is laid over a template, whose arrays stay behind if it has another format.
        formats = [set().union(*spellings(m.key)) for m in options.rule.moments()]
        for alternatives in (*formats, MASTER_ARRAYS.keys()):
            if not alternatives.isdisjoint(part.keys):
                source = {key: value for key, value in source.items() if key in part.keys or key not in alternatives}
        # A distributed checkpoint leaves out the state of a frozen parameter.
        missing = set(part.keys) - held if held or param.requires_grad else set()
    else:
        missing = _missing_from_foreign(owner, name, held, part, options.rule)
    if missing:
        raise ValueError(f"the checkpoint's state of {name} lacks {', '.join(sorted(missing))}")
    if owner.settings.ema is not None and part.keys and AVERAGE in held.difference(part.keys):
        del source[AVERAGE]
        warnings.warn(
            f"the checkpoint's {AVERAGE!r} was not kept up by ema=, so the average starts afresh", stacklevel=1
        )
    averages = owner.settings.ema is not None or AVERAGE in (part.keys or ())
    if not source or not convert.is_at_hand(param):  # it is checked at the parameter's first step
        entry = convert.copied(source)
        origins.remember(param, {key: value for key, value in entry.items() if key != AVERAGE or averages})
        return entry
    layout = Layout.of(param, options, averages, False, source)
    return convert.StateBuilder(name, param, source, copies=True, offloads=options.offload).load(layout)


def _missing_from_foreign(owner: Owner, name: str, held: set[str], part: _Saved, rule: Rule) -> set[str]:
    """For an entry that does not say what it was saved with."""
    moments = [moment for moment in rule.moments() if moment.per != "optimizer"]
    missing = {m.key for m in moments if not any(keys <= held for keys in spellings(m.key))}
    if not held or (part.is_of_counterpart and COUNT not in held and len(missing) == len(moments)):
        return set()  # the parameter has had no update
    if moments and len(missing) == len(moments) and (others := sorted(held - {COUNT})):
        raise ValueError(
            f"the checkpoint's state of {name} lacks {', '.join(sorted(missing))}, and has {', '.join(others):.200}: "
            "it is another optimizer's, or in a format that fusedstep does not know"
        )
    unused = recognise.unused_moments(held, [m.key for m in moments])
    if unused and not missing and not part.is_of_counterpart:
        raise ValueError(
            f"the checkpoint's state of {name} has {', '.join(unused)}, which {owner.lineage[0]} does not keep: "
            "is it another optimizer's?"
        )
    return missing | ({COUNT} - held if rule.saves_count else set())
