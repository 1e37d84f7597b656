"""Lets a run that `Muon.for_model` routed in one way resume in an optimizer that it has routed in another.

The saved groups replace the new ones, so the run goes on as it was.
"""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from fusedstep.state.names import unwrapped

_BY_GROUP = ("base_lrs", "lr_lambdas", "min_lrs", "max_lrs")  # the lists of torch's schedulers


def as_saved(live: Sequence[dict[str, Any]], saved: Any) -> list[dict[str, Any]] | None:
    """The live parameters in the saved groups; None unless these are the same parameters, grouped otherwise.

    Each new group starts from the options of the group that its first parameter is in now.
    """
    if not isinstance(saved, list | tuple) or not all(isinstance(group, Mapping) for group in saved):
        return None
    ours, theirs = ([_names(group) for group in groups] for groups in (live, saved))
    if not all(ours) or not all(theirs) or sorted(map(sorted, ours)) == sorted(map(sorted, theirs)):
        return None
    places = {name: (group, k) for group, names in zip(live, ours, strict=True) for k, name in enumerate(names)}
    if sorted(name for names in theirs for name in names) != sorted(places) or len(places) < sum(map(len, ours)):
        return None
    groups = []
    for names in theirs:
        members = [places[name] for name in names]
        lists = {key: [group[key][k] for group, k in members] for key in ("params", "param_names")}
        groups.append(members[0][0] | lists)
    return groups


def _names(group: Mapping[str, Any]) -> list[str]:
    names = group.get("param_names")
    is_named = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    return list(map(unwrapped, group["param_names"])) if is_named else []


def install(live: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    """Replaces the groups in place, and gives the schedulers that are already made an item for each new group.

    An optimizer does not know its schedulers, which leaves the garbage collector's list.
    """
    places = {id(param): g for g, group in enumerate(live) for param in group["params"]}
    sources = [places[id(group["params"][0])] for group in groups]
    if len(groups) != len(live):
        for scheduler in (found for found in gc.get_objects() if issubclass(type(found), LRScheduler)):
            if getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is not live:
                continue
            for key in _BY_GROUP:
                if len(items := vars(scheduler).get(key, ())) == len(live):
                    setattr(scheduler, key, [items[g] for g in sources])
    live[:] = groups
