"""Finds the model that some parameters belong to, where an unedited script has handed over only the parameters."""

from __future__ import annotations

import gc
from collections.abc import Sequence

import torch
from torch import nn


def around(params: Sequence[torch.Tensor]) -> nn.Module:
    """The outermost module whose trainable parameters are these. Failing that, the outermost that has them all.

    If none has them all, as with an encoder and a decoder, it is a list of the modules that have them between them.
    """
    wanted = {id(param) for param in params if param.requires_grad}
    gc.collect()
    holdings: dict[nn.Module, set[int]] = {}
    for module in [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]:
        if "_modules" in vars(module):  # or it is still being built
            held = {id(param) for param in module.parameters() if param.requires_grad}
            if held & wanted:
                holdings[module] = held
    if not holdings:
        raise ValueError("Muon and SOAP sort parameters by the modules that hold them, but no module holds these")
    wanted &= set().union(*holdings.values())
    outermost_first = sorted(holdings, key=lambda module: -len(list(module.modules())))
    whole = [module for module in outermost_first if holdings[module] >= wanted]
    if whole:
        return next((module for module in whole if holdings[module] == wanted), whole[0])
    parts = []
    for module in outermost_first:
        if holdings[module] & wanted:
            parts.append(module)
            wanted -= holdings[module]
    order = {id(param): place for place, param in enumerate(params)}
    return nn.ModuleList(sorted(parts, key=lambda part: min(order.get(key, len(order)) for key in holdings[part])))
