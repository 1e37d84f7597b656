"""A schedule-free optimizer's `eval()` and `train()`, which exchange the training point and the average.

With z the fast iterate in the state, x the average and y the training point, y = β·x + (1 − β)·z.
"""

from __future__ import annotations

from typing import Any

import torch

from fusedstep.compat import modes
from fusedstep.compiler.passes import COUNT
from fusedstep.engine.engine import Engine
from fusedstep.parallel import shards
from fusedstep.state.convert import Entry
from fusedstep.util.signals import Uninterrupted
from fusedstep.weights import masters
from fusedstep.weights.masters import ParamGroups, Staged

# Keys of a parameter's state. They are no identifiers, so a distributed checkpoint may leave them out.
_TRAINING_POINT = "weights before eval()"
_PASSED_OVER = "passed over at step"  # the weight is still in the mode that its group has left


def switch(engine: Engine, param_groups: ParamGroups, train_mode: bool) -> None:
    """Every new weight is worked out before the first one is written, so an error changes nothing."""
    caller = "train()" if train_mode else "eval()"
    modes.refuse_fake(caller)
    if all(group["train_mode"] == train_mode for group in param_groups):
        return
    with engine.lock, modes.set_aside():
        engine.groups.read(param_groups, engine.settings)
        param_list = engine.groups.param_list
        changes: list[Staged] = []
        passed_over: list[Entry] = []
        caught_up: list[Entry] = []
        for index, param in enumerate(param_list.params):
            entry = engine.store.state.get(param, {})
            if "z" not in entry or param_groups[param_list.groups[index]]["train_mode"] == train_mode:
                continue
            if _PASSED_OVER in entry and entry[_PASSED_OVER] == int(entry[COUNT]):
                caught_up.append(entry)  # it missed the last switch, so it is where this one would put it
            elif masters.can_be_written(param):
                masters.refuse_view(engine, caller)
                changes.append(_staged(engine, index, train_mode))
            else:
                passed_over.append(entry)

        with Uninterrupted():
            masters.commit(engine, changes)
            for entry in passed_over:
                entry[_PASSED_OVER] = int(entry[COUNT])
            for entry in caught_up:
                del entry[_PASSED_OVER]
            for group in param_groups:
                group["train_mode"] = train_mode


def _staged(engine: Engine, index: int, train_mode: bool) -> Staged:
    param_list = engine.groups.param_list
    rule: Any = engine.groups.options[param_list.groups[index]].rule
    now = masters.value_of(engine, index, averaged=False)
    _, entry = masters.prepared(engine, index)  # which checks z
    # The template of a distributed checkpoint has had no update, so its z has not yet begun.
    z = entry["z"].to(now.device) if int(entry[COUNT]) else now

    def average_of(training_point: torch.Tensor) -> torch.Tensor:
        average: torch.Tensor = training_point + (training_point - z) * (1 / rule.beta - 1)
        return average

    if not train_mode:
        value = average_of(now)
    else:
        value = now + (z - now) * (1 - rule.beta)
        before = entry.get(_TRAINING_POINT)
        if before is not None and before.shape == now.shape:
            before = shards.wrap(shards.unwrap(before, now), now).to(now)  # a full state dict has it whole
            value = torch.where(_shows(engine, index, average_of(before)), before, value)

    change = masters.stage(engine, index, value)
    assert change.entry is not None
    change.entry.pop(_PASSED_OVER, None)
    change.entry.pop(_TRAINING_POINT, None)
    if not train_mode:
        change.entry[_TRAINING_POINT] = now
    return change


def _shows(engine: Engine, index: int, master: torch.Tensor) -> torch.Tensor:
    """True at each element where the weight is still what this master rounds to."""
    param = engine.groups.param_list.params[index]
    is_same = masters.stage(engine, index, master).weight == shards.real(param)
    return shards.wrap(is_same.all(-1) if param.is_complex() else is_same, param)
