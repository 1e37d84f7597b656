"""Builds fusedstep's optimizer where a script under `fusedstep run` asks for one of torch's."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from fusedstep import spec
from fusedstep.compat import model_search
from fusedstep.integrations import advice, groups
from fusedstep.optimizer import Optimizer, engine_of
from fusedstep.rules.adam import Adam
from fusedstep.rules.routing.routed import Routed
from fusedstep.rules.schedule_free import ScheduleFree
from fusedstep.util import text

if TYPE_CHECKING:
    from fusedstep.integrations.startup.sitecustomize import ScriptRun

_BY_NAME = {cls.__name__: cls for cls in spec.CLASSES} | {"Adam": Adam}
_ANY_RULES = ("lr", "weight_decay", "maximize")
_ROUTING = {"adamw", "overrides", "embedding_lr", "head_lr", "vector_lr", "split_heads"}  # only `for_model` takes these
_ADAMS_OWN = ("betas", "eps")


def check(chosen: str) -> None:
    """Refuses a spec before the script starts. One without a name must suit at least one rule."""
    errors = []
    for usual in [Adam] if advice.has_name(chosen) else _BY_NAME.values():
        try:
            cls, options = advice.read(chosen, usual, lambda _: {"lr": 1e-3})
            spec.take_sums(options, cls)
            cls([torch.zeros(1, 1)], **{k: v for k, v in options.items() if k not in _ROUTING})
            return
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def optimizer(original: type, args: tuple[Any, ...], kwargs: dict[str, Any], launch: ScriptRun) -> Optimizer | None:
    """Ours for `original(*args, **kwargs)`, or None if the call is left to torch."""
    signature, name = inspect.signature(original), f"torch.optim.{original.__name__}"
    try:
        given = dict(signature.bind(*args, **kwargs).arguments)
    except TypeError:
        return None  # torch raises its own error
    if given.get("differentiable"):
        launch.say(f"kept {name}, as fusedstep has no differentiable=True")
        return None
    params, usual = given.pop("params"), _BY_NAME[original.__name__]
    chosen = launch.spec if launch.trainer is None else launch.trainer.fused_spec()
    defaults = {"weight_decay": decay.default} if (decay := signature.parameters.get("weight_decay")) else {}
    cls, options = advice.read(chosen, usual, lambda cls: _carried(defaults | given, usual, cls))
    keys = advice.keys_in(chosen)
    sums = spec.take_sums(options, cls)
    advice.warn(cls, options, keys)
    if isinstance(params, torch.Tensor | set):
        return None  # torch's error says what it takes

    listed = groups.listed(params)
    for key in spec.arguments_of(usual).keys() - _shared_keys(usual, cls):
        for group in listed:  # its keys that are no options, such as a name, stay
            group.pop(key, None)
    for key in sorted(key for key in keys if all(key in group for group in listed)):
        warnings.warn(f"the spec's {key} has no effect, as each of the script's groups has its own", stacklevel=3)
    if issubclass(cls, Routed) and (not issubclass(cls, usual) or options.keys() & _ROUTING):
        model = model_search.around([groups.tensor_of(item) for group in listed for item in group["params"]])
        ours: Optimizer = groups.routed(cls, model, listed, options)
    else:
        ours = cls(listed, **options)
    engine_of(ours).sums_asked_for = sums
    if launch.trainer is None:
        launch.replaced(f"replaced {name} with {described(ours, chosen)}")
        if isinstance(ours, ScheduleFree):
            launch.say("warning: the script must call optimizer.eval() before it evaluates or saves the model")
    else:
        launch.trainer._fused_has_chosen = True
    return ours


def described(ours: Optimizer, chosen: str) -> str:
    return f"fusedstep.{type(ours).__name__}" + (f" ({text.one_line(chosen)})" if chosen else "")


def _shared_keys(usual: type[Optimizer], cls: type[Optimizer]) -> set[str]:
    """The options of `usual` that mean the same to `cls`. Lion's betas, for one, are not Adam's."""
    if cls is usual:
        return set(spec.arguments_of(cls))
    takes_adams = issubclass(usual, advice.ADAMS) and issubclass(cls, (*advice.ADAMS, Routed))
    return {key for key in _ANY_RULES if key in spec.arguments_of(cls)} | set(_ADAMS_OWN if takes_adams else ())


def _carried(given: Mapping[str, Any], usual: type[Optimizer], cls: type[Optimizer]) -> dict[str, Any]:
    """The script's options, as `cls` takes them."""
    options = {key: value for key, value in given.items() if key in _shared_keys(usual, cls)}
    if issubclass(cls, Routed) and cls is not usual:
        options["adamw"] = {key: options.pop(key) for key in _ADAMS_OWN if key in options}
    return options
