"""Makes the pickle of a public object name nothing internal, so that it opens wherever its class has moved to.

Left alone, `pickle` names a class by the module that defines it. Here it names `fusedstep.unpickle` instead, with the
class's public name as an argument. A user's subclass is not affected: it is pickled by its own name, as usual.
"""

from __future__ import annotations

import copyreg
import dataclasses
import enum
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from fusedstep.report import LazyReport, StepReport

_RECORDS = ("fusedstep.LossScale", "fusedstep.SpikeGuard", "fusedstep.StepReport", "fusedstep.TensorStats")
_classes: dict[str, type] = {}  # by public name
_names: dict[type, str] = {}


def install(packages: Iterable[ModuleType], unpickle: Callable[..., object]) -> None:
    """Takes over the pickling, and so the copying, of the classes that these packages export."""

    def reduce(instance: Any) -> tuple[Any, ...]:
        if type(instance) is LazyReport:
            instance = StepReport(*(getattr(instance, field.name) for field in dataclasses.fields(StepReport)))
        name = _names[type(instance)]
        if isinstance(instance, enum.Enum):
            return unpickle, (name, instance.value)
        if isinstance(instance, BaseException):
            return unpickle, (name, *instance.args), vars(instance)
        _, (_, *arguments), *state = instance.__reduce_ex__(2)  # the first two are `copyreg.__newobj__` and the class
        return unpickle, (name, *arguments), *state

    for package in packages:
        for name in package.__all__:
            if isinstance(cls := getattr(package, name), type):
                _names[cls] = f"{package.__name__}.{name}"
                _classes[_names[cls]] = cls
    for cls in (*_names, LazyReport):
        copyreg.pickle(cls, reduce)
    # `torch.load(weights_only=True)` knows a class by its module, which release 0.1.0 gave as the public one. Programs
    # that allowed one of these classes there go on working. They only hold values.
    records = [(_classes[name], name) for name in _RECORDS]
    torch.serialization.add_safe_globals([unpickle, *records])


def public_class(name: str) -> Any:
    if name not in _classes:
        raise ValueError(f"the pickle holds a {name!r}, which this release lacks: did a later release save it?")
    return _classes[name]
