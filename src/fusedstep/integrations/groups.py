"""Builds Muon or SOAP from parameter groups that a trainer or a script made for another optimizer."""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from fusedstep.rules.routing.routed import Routed
from fusedstep.state.names import unwrapped
from fusedstep.util import checks

_ADAMS_OWN = ("betas", "eps")  # they stay out of the hidden matrices' groups: Muon's `eps`, for one, is another
_NOT_OPTIONS = ("params", "param_names")


def listed(params: Iterable[Any]) -> list[dict[str, Any]]:
    """Any form of an optimizer's first argument as a list of groups, each with a list under "params".

    As in torch, they are the caller's own dicts, in which a script may later set the learning rate.
    """
    items = list(params)
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]
    for group in groups:
        if isinstance(members := group["params"], set):
            raise TypeError("a group's parameters must be in an ordered collection, and the order of a set can change")
        group["params"] = [members] if isinstance(members, torch.Tensor) else list(members)
    return groups


def tensor_of(item: Any) -> torch.Tensor:
    """An item of a group is a tensor, or a pair of a name and a tensor."""
    tensor: torch.Tensor = item[1] if isinstance(item, tuple) else item
    return tensor


def routed(cls: type[Routed], model: nn.Module, groups: list[dict[str, Any]], options: dict[str, Any]) -> Routed:
    """`cls.for_model` for the parameters in `groups`, each of which keeps the options of its group.

    Those that are not the model's, such as a loss's own weights, go to AdamW. `options["overrides"]` has the last word.
    """
    rule, flag = cls.rule_name, f"use_{cls.rule_name}"
    names = {id(param): unwrapped(name) for name, param in model.named_parameters()}
    group_of = {id(tensor_of(item)): group for group in groups for item in group["params"]}
    with _frozen([param for param in model.parameters() if id(param) not in group_of]):
        routing = cls.for_model(model, **options).routing
        overrides = {}
        for param in model.parameters():
            if param.requires_grad:
                name = names[id(param)]
                dropped = (*_NOT_OPTIONS, *_ADAMS_OWN) if routing[name] == rule else _NOT_OPTIONS
                own = {key: value for key, value in group_of[id(param)].items() if key not in dropped}
                overrides[glob.escape(name)] = own
        for pattern, value in options.get("overrides", {}).items():
            # Later patterns win, so a name that the user overrides too must move to the end.
            own = overrides.pop(pattern, {})
            if isinstance(value, str):
                value = {flag: checks.choice(f"override of {pattern!r}", value, (rule, "adamw")) == rule}
            overrides[pattern] = own | dict(value)
        options = options | {"overrides": overrides}
        optimizer = cls.for_model(model, **options)
    for g, group in enumerate(groups):
        tensors = enumerate(map(tensor_of, group["params"]))
        if others := [(f"group{g}.{k}", param) for k, param in tensors if id(param) not in names]:
            own = {key: value for key, value in group.items() if key not in _NOT_OPTIONS}
            optimizer.add_param_group(options.get("adamw", {}) | own | {"params": others, flag: False})
    return optimizer


@contextlib.contextmanager
def _frozen(params: list[nn.Parameter]) -> Iterator[None]:
    """`for_model` leaves out the parameters that require no gradient."""
    trainable = [param for param in params if param.requires_grad]
    try:
        for param in trainable:
            param.requires_grad = False
        yield
    finally:
        for param in trainable:
            param.requires_grad = True
