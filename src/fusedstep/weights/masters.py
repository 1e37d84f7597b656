"""Weights in and out at full precision: `master`, `set_master` and `export`."""

from __future__ import annotations

import copy
from functools import cache
from typing import Any

import torch

from fusedstep.backends.base import Operand
from fusedstep.backends.torch.torch_backend import run_once
from fusedstep.compat import surgery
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
from fusedstep.util import checks, devices, wrappers
from fusedstep.util.signals import Uninterrupted

ParamGroups = list[dict[str, Any]]


def _index_of(engine: Engine, param_groups: ParamGroups, param: torch.Tensor, caller: str) -> int:
    param_list = engine.groups.read_params(param_groups)
    if id(param) not in param_list.by_id:
        raise ValueError(f"{caller}() was given a tensor that is not among this optimizer's parameters")
    return param_list.by_id[id(param)]


def prepared(engine: Engine, index: int, source: Entry | None = None) -> tuple[Layout, Entry]:
    """A parameter's state, or `source`, as a step would have it. It is not put into the store."""
    param_list = engine.groups.param_list
    name, param, options = (
        param_list.names[index],
        param_list.params[index],
        engine.groups.options[param_list.groups[index]],
    )
    check_weight(name, param)
    live = engine.store.state.get(param, {}) if source is None else source
    home = devices.for_verdict([shards.local(param).device])
    return prepare(name, param, live, options, engine.settings.ema is not None, home=home)


def require_average(engine: Engine, caller: str) -> None:
    if engine.settings.ema is None:
        raise ValueError(f"{caller} needs an optimizer that was made with ema=, such as ema=0.999")


def value_of(engine: Engine, index: int, averaged: bool) -> torch.Tensor:
    """A copy of the master, or of the average. Before its first update, a weight is its own average."""
    name, param = engine.groups.param_list.names[index], engine.groups.param_list.params[index]
    check_weight(name, param)
    with devices.outside_autograd():
        entry = surgery.mended(engine.store.state.get(param, {}), param, engine.settings.ema is not None)
        if averaged and entry.get(AVERAGE) is not None:
            return StateBuilder(name, param, entry, copies=True).average()
        is_hidden = engine.view == "predicted"  # what is kept beside the weight then belongs to another value
        return StateBuilder(name, param, {} if is_hidden else entry).master()


def read(engine: Engine, param_groups: ParamGroups, param: torch.Tensor) -> torch.Tensor:
    with engine.lock:
        return value_of(engine, _index_of(engine, param_groups, param, "master"), engine.view == "averaged")


def export(engine: Engine, param_groups: ParamGroups, model: torch.nn.Module, averaged: bool) -> dict[str, Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"export() takes the model, not a {type(model).__name__}")
    if averaged:
        require_average(engine, "export(averaged=True)")
    with engine.lock, devices.outside_autograd():
        param_list, saved = engine.groups.read_params(param_groups), model.state_dict(keep_vars=True)
        if not any(id(value) in param_list.by_id for value in saved.values()):
            raise ValueError("export() was given a model that has none of this optimizer's parameters")
        # Inside averaged() the buffers show their average already, or what `update_bn` has made of it.
        averages = engine.store.buffers.by_id(engine.settings) if averaged and engine.view != "averaged" else {}
        copies: dict[int, Any] = {}  # tied weights stay tied
        for value in saved.values():
            if id(value) in copies:
                continue
            if id(value) in param_list.by_id and convert.is_at_hand(value):
                index = param_list.by_id[id(value)]
                master = copies[id(value)] = value_of(engine, index, averaged or engine.view == "averaged")
                if value.is_cuda and param_groups[param_list.groups[index]].get(
                    "offload"
                ):  # the GPU has no room for all
                    copies[id(value)] = shards.wrap(shards.local(master).cpu(), value)
            elif isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
                copies[id(value)] = averages.get(id(value), value).detach().clone()
            else:
                copies[id(value)] = copy.deepcopy(value)
        result = copy.copy(saved)  # with the versions of the modules, which `load_state_dict` reads
        result.update({key: copies[id(value)] for key, value in saved.items()})
        return result


def write(engine: Engine, param_groups: ParamGroups, param: torch.Tensor, value: torch.Tensor) -> None:
    with engine.lock, devices.outside_autograd():
        if engine.view is not None:
            raise RuntimeError(f"set_master() cannot be used inside {engine.view}(), which restores the weights")
        engine.groups.read(param_groups, engine.settings)
        index = _index_of(engine, param_groups, param, "set_master")
        param_list, store = engine.groups.param_list, engine.store
        check_weight(param_list.names[index], param)
        full = _checked(param_list.names[index], param, value)
        format = weights.choose(param.dtype.to_real(), engine.groups.options[param_list.groups[index]].master_weights)
        weight = shards.real(param)
        entry = prepared(engine, index)[1] if store.state.get(param) else None
        beside = {
            key: torch.empty_like(weight, dtype=array.dtype) if entry is None else shards.real(entry[key])
            for key, array in format.arrays().items()
        }
        with Uninterrupted():
            fsdp.drop_gathered_copies([param])
            arrays = beside | {weights.WEIGHT: weight, RESULT: shards.real(full)}
            run_once(_split(format), Operand.of(0, 1, weight.numel(), arrays))
            wrappers.write_back(shards.local(param), weight)
            mark_written([param, shards.local(param)])
            if entry is None and beside:  # whole, as torch's tools take an entry for the sign of a first step
                entry = prepared(engine, index, {key: shards.wrap(t, param) for key, t in beside.items()})[1]
            if entry is not None:
                if AVERAGE not in store.state.get(param, ()):
                    entry.pop(AVERAGE, None)  # it starts at the next update
                store.put(param, entry)


def _checked(name: str, param: torch.Tensor, value: object) -> torch.Tensor:
    """A copy of this rank's part, in the master's dtype."""
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_meta:
        raise TypeError(f"the value for {name} must be a dense tensor, not {checks.shown(value)}")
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
