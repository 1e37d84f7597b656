"""Weights in and out at full precision: `master` and `set_master`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from fusedstep.backends.base import Operand
from fusedstep.backends.torch.torch_backend import run_once
from fusedstep.compat import modes, surgery
from fusedstep.compiler.formats import floats, noise, weights
from fusedstep.compiler.passes import AVERAGE, RESULT
from fusedstep.compiler.programs import Round
from fusedstep.compiler.trace import Trace
from fusedstep.engine.engine import Engine
from fusedstep.engine.guards.scan import mark_written
from fusedstep.parallel import fsdp, shards
from fusedstep.state import convert
from fusedstep.state.convert import Entry, StateBuilder
from fusedstep.state.layout import Layout, check_weight
from fusedstep.state.live import prepare
from fusedstep.util import checks, devices, overlap, wrappers
from fusedstep.util.signals import Uninterrupted

ParamGroups = list[dict[str, Any]]


def _index_of(engine: Engine, param_groups: ParamGroups, param: torch.Tensor, caller: str) -> int:
    param_list = engine.groups.read_params(param_groups)
    if id(param) not in param_list.by_id:
        raise ValueError(f"{caller}() was given a tensor that is not among this optimizer's parameters")
    return param_list.by_id[id(param)]


def can_be_written(param: torch.Tensor) -> bool:
    """A frozen parameter may have been emptied, quantised or freed since its last update."""
    return convert.is_at_hand(param) and (param.requires_grad or convert.has_memory(param))


def _check(name: str, param: torch.Tensor) -> None:
    modes.refuse_stand_in(name, param)
    check_weight(name, param)


def prepared(engine: Engine, index: int) -> tuple[Layout, Entry]:
    """A parameter's state as a step would have it. It is not put into the store."""
    param_list = engine.groups.param_list
    name = param_list.names[index]
    param = param_list.params[index]
    options = engine.groups.options[param_list.groups[index]]
    _check(name, param)
    live = engine.store.state.get(param, {})
    home = devices.for_verdict([shards.local(param).device])
    return prepare(name, param, live, options, engine.settings.ema is not None, home=home)


def require_average(engine: Engine, caller: str) -> None:
    if engine.settings.ema is None:
        raise ValueError(f"{caller} needs an optimizer that was made with ema=, such as ema=0.999")


def value_of(engine: Engine, index: int, averaged: bool) -> torch.Tensor:
    """A copy of the master, or of the average. Before its first update, a weight is its own average."""
    name = engine.groups.param_list.names[index]
    param = engine.groups.param_list.params[index]
    _check(name, param)
    entry = surgery.mended(engine.store.state.get(param, {}), param, engine.settings.ema is not None)
    if averaged and entry.get(AVERAGE) is not None:
        return StateBuilder(name, param, entry, copies=True).average()
    is_hidden = engine.view == "predicted"  # what is kept beside the weight then belongs to another value
    return StateBuilder(name, param, {} if is_hidden else entry).master()


def read(engine: Engine, param_groups: ParamGroups, param: torch.Tensor) -> torch.Tensor:
    with engine.lock, modes.set_aside():
        return value_of(engine, _index_of(engine, param_groups, param, "master"), engine.view == "averaged")


def write(engine: Engine, param_groups: ParamGroups, param: torch.Tensor, value: torch.Tensor) -> None:
    modes.refuse_fake("set_master()")
    with engine.lock, modes.set_aside():
        refuse_view(engine, "set_master()")
        engine.groups.read(param_groups, engine.settings)
        commit(engine, [stage(engine, _index_of(engine, param_groups, param, "set_master"), value)])


def refuse_view(engine: Engine, caller: str) -> None:
    if engine.view is not None:
        raise RuntimeError(f"{caller} cannot be used inside {engine.view}(), which restores the weights")


@dataclass(frozen=True)
class Staged:
    """A new master in the form in which it is stored, so that only copies are left to do."""

    param: torch.Tensor
    weight: torch.Tensor  # this rank's part, in real numbers
    beside: dict[str, torch.Tensor]  # the rest of the master, by its key in the state
    entry: Entry | None  # the parameter's state from now on, if it needs any


def stage(engine: Engine, index: int, value: object) -> Staged:
    """Does all of setting a master that can fail, and changes nothing. The groups must have been read."""
    param_list = engine.groups.param_list
    name = param_list.names[index]
    param = param_list.params[index]
    _check(name, param)
    if not wrappers.is_subclass(shards.local(param)):
        overlap.check_elements(name, shards.local(param))
    full = _checked(name, param, value)
    format = weights.choose(param.dtype.to_real(), engine.groups.options[param_list.groups[index]].master_weights)
    weight = torch.empty_like(shards.real(param))
    beside = {key: torch.empty_like(weight, dtype=array.dtype) for key, array in format.arrays().items()}
    arrays = beside | {weights.WEIGHT: weight, RESULT: shards.real(full)}
    run_once(_split(format), Operand.of(0, 1, weight.numel(), arrays))

    live = engine.store.state.get(param)
    if not live and not beside:
        return Staged(param, weight, beside, entry=None)
    _, entry = prepared(engine, index)  # whole, as torch's tools take an entry for the sign of a first step
    if not live or AVERAGE not in live:
        entry.pop(AVERAGE, None)  # it starts at the next update
    return Staged(param, weight, beside, entry)


def commit(engine: Engine, changes: Sequence[Staged]) -> None:
    with Uninterrupted():
        fsdp.drop_gathered_copies([change.param for change in changes])
        for change in changes:
            shard = shards.local(change.param)
            if wrappers.is_opaque(shard):
                wrappers.write_back(shard, change.weight)
            else:
                shards.real(shard).copy_(change.weight)
            mark_written([change.param, shard])
            if change.entry is not None:
                for key, array in change.beside.items():
                    shards.real(change.entry[key]).copy_(array)
                engine.store.put(change.param, change.entry)


def _checked(name: str, param: torch.Tensor, value: object) -> torch.Tensor:
    """A copy of this rank's part, in the master's dtype."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_meta:
        raise TypeError(f"the value for {name} must be a dense tensor, not {checks.shown(value)}")
    modes.refuse_stand_in(f"the value for {name}", value)
    if value.shape != param.shape:
        raise ValueError(f"the value for {name} has shape {list(value.shape)}, not {list(param.shape)}")
    if value.is_complex() and not param.is_complex():
        raise ValueError(f"the value for {name} is complex, but the parameter is {param.dtype}")
    part = wrappers.plain(shards.unwrap(value, param))
    return part.to(shards.local(param).device, floats.arithmetic(param.dtype), copy=True)


@cache
def _split(format: weights.WeightFormat) -> list[Round]:
    trace = Trace("go")
    format.store(trace, floats.load(trace, RESULT, floats.arithmetic(format.dtype)), noise.nearest())
    return trace.finish()
