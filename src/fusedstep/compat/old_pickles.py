"""Opens the optimizers and Steppers that release 201b291 pickled whole.

Those files name its internal modules and classes. Here each stands for a plain record of attributes, from which
`__setstate__` gets what a pickle of today holds.
"""

from __future__ import annotations

import dataclasses
import sys
import types
from collections import defaultdict
from typing import Any

_RULES = {"adam": "Adam AdamW", "sgd": "SGD", "adadelta": "Adadelta", "adagrad": "Adagrad", "adamax": "Adamax"}
_RULES |= {"rmsprop": "RMSprop", "lion": "Lion", "novograd": "NovoGrad", "bert_adam": "BertAdam"}
_GONE = {"engine.core": "Engine", "engine.options": "Settings", "stepper.plain": "Plain"}
_GONE |= {"stepper.members": "Members"}


class _Record:
    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"parts": state})


def install() -> None:
    """Gives the old names a meaning. Classes that kept theirs get their old attributes, and are read as records too."""
    for module, names in _RULES.items():
        vars(_module(f"optimizers.{module}")).update({name: getattr(_module(""), name) for name in names.split()})
    for module, name in _GONE.items():
        setattr(_module(module), name, _Record)
    vars(_module("spec"))["_XlmSchedule"] = _module("schedules").XlmWarmup


def _module(name: str) -> types.ModuleType:
    path = f"fusedstep.{name}".rstrip(".")
    if path not in sys.modules:
        _module(name.rpartition(".")[0])
        sys.modules[path] = types.ModuleType(path)
        sys.modules[path].__path__ = []
    return sys.modules[path]


def optimizer(state: dict[str, Any]) -> dict[str, Any]:
    if "_engine" not in state:
        return state
    settings, progress, entries = state["_engine"].parts
    rest = {key: value for key, value in state.items() if key != "_engine"}
    return rest | {
        "state": defaultdict(dict, entries),
        "fusedstep": {"settings": dict(vars(settings)), "progress": progress},
    }


def stepper(state: dict[str, Any]) -> dict[str, Any]:
    if "_members" not in state:
        return state
    members, scaler, reporter, window = (
        vars(state.pop(key)) for key in ("_members", "_scaler", "_reporter", "_window")
    )
    plain = {key: member for key, member in members["by_key"].items() if isinstance(member, _Record)}
    arguments = {key: state.pop(f"_{key}") for key in ("accumulate", "in_backward", "model")}
    arguments["optimizers"] = members["by_key"] | {key: vars(member)["optimizer"] for key, member in plain.items()}
    arguments["loss_scale"] = "auto" if scaler["is_automatic"] else scaler["_policy"] or scaler["_fixed"]
    loss_sum = 0.0 if window["loss_sum"] is None else float(window["loss_sum"])
    return {
        "arguments": arguments | {"loggers": reporter["_loggers"]},
        "progress": {key: vars(member)["_engine"].parts[1] for key, member in plain.items()},
        "scale": scaler["state"] and dataclasses.asdict(scaler["state"]),
        "window": {key: window[key] for key in ("count", "weight", "loss_weight", "extras")} | {"loss_sum": loss_sum},
        "sums": state.pop("sums"),
        "report": reporter["last"],
        "attributes": {key: state[key] for key in state.keys() - {"_replicas", "_holders", "_done"}},
    }
