"""`export`: a model's state dict with the master weights, or their moving average, in place of the weights."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection
from typing import Any

import torch

from fusedstep.compat import modes
from fusedstep.engine.engine import Engine
from fusedstep.parallel import shards
from fusedstep.state import convert
from fusedstep.weights import masters
from fusedstep.weights.masters import ParamGroups
from fusedstep.weights.substitution import Substitute, Substitution


def export(
    engine: Engine, param_groups: ParamGroups, model: torch.nn.Module, averaged: bool, offloaded: Collection[int]
) -> dict[str, Any]:
    """`offloaded` are the groups for whose masters the GPU has no room."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"export() takes the model, not a {type(model).__name__}")
    if averaged:
        masters.require_average(engine, "export(averaged=True)")
    with engine.lock, modes.set_aside():
        # This comes first, since FSDP2's hook puts the sharded parameters back into the model.
        saved = model.state_dict(keep_vars=True)
        trained = engine.groups.read_params(param_groups).by_id.keys()
        own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        listed = set(map(id, saved.values()))
        if trained.isdisjoint(own | listed):
            raise ValueError("export() was given a model that has none of this optimizer's parameters")
        substitution = Substitution(_substitutes(engine, model, averaged, offloaded))
        if listed <= own | trained and own & trained <= listed:
            return _copied(saved, substitution)
        # A hook has made other values of the weights, or has left some out. It is run again, on the masters.
        shapes = {key: shape for key, value in saved.items() if (shape := _shape(value)) is not None}
        del saved
        return _copied(_through_hooks(model, substitution, shapes), substitution)


def _substitutes(
    engine: Engine, model: torch.nn.Module, averaged: bool, offloaded: Collection[int]
) -> list[Substitute]:
    param_list = engine.groups.param_list
    names = {id(tensor): name for name, tensor in (*model.named_parameters(), *model.named_buffers())}

    def value_of(index: int) -> torch.Tensor:
        value = masters.value_of(engine, index, averaged or engine.view == "averaged")
        if value.is_cuda and param_list.groups[index] in offloaded:
            return shards.wrap(shards.local(value).cpu(), param_list.params[index])
        return value

    substitutes = [
        Substitute(names.get(id(param), param_list.names[index]), param, functools.partial(value_of, index))
        for index, param in enumerate(param_list.params)
        if convert.is_at_hand(param)
    ]
    # Inside averaged() the buffers show their average already, or what `update_bn` has made of it.
    if averaged and engine.view != "averaged":
        averages = engine.store.buffers.by_id(engine.settings)
        for name, buffer in model.named_buffers():
            if id(buffer) in averages:
                substitutes.append(Substitute(name, buffer, averages[id(buffer)].clone))
    return substitutes


def _shape(value: object) -> torch.Size | None:
    return value.shape if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value) else None


def _through_hooks(model: torch.nn.Module, substitution: Substitution, shapes: dict[str, torch.Size]) -> dict[str, Any]:
    """The state dict that the model would give if it held the substitutes. `shapes` are those of its ordinary one."""
    advice = "read the weights with optimizer.master(param) instead"
    try:
        with substitution:
            saved = model.state_dict()
    except (RuntimeError, TypeError, AttributeError, AssertionError) as error:
        if substitution.last_name is None or isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(
            f"export() cannot pass {substitution.last_name} through the model's state-dict hooks in full precision "
            f"({type(error).__name__}: {error}); {advice}"
        ) from error
    for key, value in saved.items():
        if key in shapes and (shape := _shape(value)) is not None and shape != shapes[key]:
            raise ValueError(
                f"export() cannot give {key} in full precision: a state-dict hook makes its shape depend on the "
                f"weights' dtype or values ({list(shape)}, not {list(shapes[key])}); {advice}"
            )
    return saved


def _copied(saved: dict[str, Any], substitution: Substitution) -> dict[str, Any]:
    """A copy that shares no memory with the model. Tied weights stay tied."""
    result = copy.copy(saved)  # with the versions of the modules, which `load_state_dict` reads
    copies: dict[object, Any] = {}
    for key, value in saved.items():
        identity = substitution.identity(value)
        if identity not in copies:
            copies[identity] = substitution.copy_of(value)
        result[key] = copies[identity]
    return result
