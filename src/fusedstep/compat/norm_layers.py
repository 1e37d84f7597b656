"""Finds the norm layers of a model, given only its parameters.

`update_bn` wipes their running statistics before any forward, so no hook would come in time, and a parameter does not
know its module. That leaves the garbage collector's list, which is read once for each set of parameters.
"""

from __future__ import annotations

import gc
import weakref

from torch.nn import Module

from fusedstep.engine.params import ParamList

_models: weakref.WeakKeyDictionary[ParamList, list[weakref.ref[Module]]] = weakref.WeakKeyDictionary()


def of(model: Module) -> list[Module]:
    return [module for module in model.modules() if hasattr(type(module), "reset_running_stats")]


def around(param_list: ParamList) -> list[Module]:
    """Those of all modules that have one of these parameters, at any depth."""
    if param_list not in _models:
        modules = [found for found in gc.get_objects() if issubclass(type(found), Module)]
        _models[param_list] = [weakref.ref(module) for module in modules if _has_any(module, param_list)]
    models = [model for held in _models[param_list] if (model := held()) is not None]
    return list({id(layer): layer for model in models for layer in of(model)}.values())


def _has_any(module: Module, param_list: ParamList) -> bool:
    try:
        return any(id(param) in param_list.by_id for param in Module.parameters(module))
    except Exception:  # it is anybody's module, and may be half made
        return False
