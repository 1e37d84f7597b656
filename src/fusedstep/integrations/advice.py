"""Lays a spec over settings that were meant for another optimizer, and warns where it is not what it seems."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from fusedstep import spec
from fusedstep.optimizer import Optimizer
from fusedstep.rules.adafactor import Adafactor
from fusedstep.rules.adam import Adam
from fusedstep.rules.adamax import Adamax
from fusedstep.rules.muon import Muon
from fusedstep.rules.nadam import NAdam
from fusedstep.rules.prodigy import Prodigy
from fusedstep.rules.radam import RAdam
from fusedstep.rules.schedule_free import AdamWScheduleFree

ADAMS = (Adam, Adamax, NAdam, RAdam, AdamWScheduleFree)  # whose betas and eps mean the same
_LEAST_FOR_PRODIGY = 0.1  # a lower rate was chosen for Adam


def keys_in(text: str) -> set[str]:
    return {item.partition("=")[0].strip().lower() for item in text.split(",") if "=" in item}


def has_name(text: str) -> bool:
    """Whether it begins with the name of a rule."""
    first = text.partition(",")[0]
    return bool(first.strip()) and "=" not in first


def read(
    text: str, usual: type[Optimizer], fallbacks: Callable[[type[Optimizer]], Mapping[str, Any]]
) -> tuple[type[Optimizer], dict[str, Any]]:
    """The class and its options. A spec that names no rule is for `usual`."""
    if has_name(text):
        return spec.read(text, {}, fallbacks, has_model=True)
    return spec.read(f"{usual.__name__},{text}", {}, fallbacks, usual, has_model=True)


def warn(cls: type[Optimizer], options: Mapping[str, Any], keys: Collection[str]) -> None:
    """`options` are what the class is built with, and `keys` those that the user set for it."""
    messages = []
    if issubclass(cls, Muon):
        if "beta2" in keys and {"adamw.beta2", "normuon"}.isdisjoint(keys):
            messages.append("Muon's beta2 turns on NorMuon. For the beta2 of its AdamW groups, write adamw.beta2")
        if "eps" in keys and "adamw.eps" not in keys:
            messages.append("Muon's eps is that of its Newton-Schulz iteration. For its AdamW groups, write adamw.eps")
    elif issubclass(cls, Prodigy) and "lr" not in keys and options.get("lr", 1) < _LEAST_FOR_PRODIGY:
        messages.append(
            f"Prodigy multiplies its own estimate by the learning rate, so at {options['lr']:g} it will barely move: "
            "write 'prodigy,lr=1'"
        )
    elif issubclass(cls, Adafactor) and "lr" in options and not {"lr", "eps", "eps2"} & set(keys):
        messages.append(
            "this Adafactor is torch's, which multiplies the learning rate by each tensor's root mean square, so it "
            "moves far less than transformers' does. For steps of that size, write 'adafactor,eps2=1'"
        )
    for message in messages:
        warnings.warn(message, stacklevel=1)
