"""Tells whether a checkpoint that does not name its rule is another optimizer's."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch

# No wrapper would give these names to state of its own, and no option of a rule turns them off.
_MOMENTS = {"exp_avg", "exp_avg_sq", "exp_inf", "square_avg", "acc_delta", "mu_product", "ax", "row_var", "col_var"}
# Options that only these rules have. Most of them keep their state under Adam's keys, where it means something else.
_MARKS = {
    "d0": "Prodigy or D-Adaptation",
    "growth_rate": "Prodigy or D-Adaptation",
    "weight_lr_power": "a schedule-free optimizer",
    "trust_coeff": "LARS",
    "always_adapt": "LAMB or LARS",
    "beta3_warmup": "AdEMAMix",
    "precondition_frequency": "SOAP or Shampoo",
    "no_prox": "Adan",
    "clip_exp": "ADOPT",
    "wd_ratio": "AdamP or SGDP",
    "mars_type": "MARS",
    "fixed_decay": "AdaBelief",
}


def other_rule(group: Mapping[str, Any], own: Collection[str]) -> str | None:
    """The rule from outside torch that saved this group, if it is not the one with the options `own`."""
    return next((f"{rule} (it has {key!r})" for key, rule in _MARKS.items() if key in group and key not in own), None)


@cache
def _options_of_torchs() -> dict[str, frozenset[str]]:
    """By class. SparseAdam is left out: its state is Adam's, and its few options are in many other classes."""
    classes = {name: cls for name, cls in vars(torch.optim).items() if isinstance(cls, type)}
    options = {
        name: frozenset(inspect.signature(cls).parameters) - {"params"}
        for name, cls in classes.items()
        if issubclass(cls, torch.optim.Optimizer) and name not in ("Optimizer", "SparseAdam")
    }
    return options | {"AdamW": options["Adam"]}  # it saves the option that it does not take


def _candidates(group: Mapping[str, Any]) -> dict[str, frozenset[str]]:
    """The classes whose options the group has. Adamax's are among Adam's, so it is a candidate only if Adam is not."""
    found = {name: options for name, options in _options_of_torchs().items() if options <= group.keys()}
    return {name: options for name, options in found.items() if not any(options < other for other in found.values())}


def is_of_counterpart(group: Mapping[str, Any], lineage: Collection[str]) -> bool:
    """Whether torch's class with one of the names in `lineage` saved this group."""
    return not _candidates(group).keys().isdisjoint(lineage)


def other_class(group: Mapping[str, Any], lineage: Collection[str], own: Collection[str]) -> str | None:
    """The class of torch's that saved this group, if it is not the one with the options `own`."""
    known, ours = _options_of_torchs(), group.keys() & set(own)
    if is_of_counterpart(group, lineage) or not any(ours <= options for options in _candidates(group).values()):
        return None
    return max(known, key=lambda name: (len(known[name] & group.keys()), -len(known[name]), name != "AdamW"))


def unused_moments(keys: Collection[str], own: Collection[str]) -> list[str]:
    return sorted(_MOMENTS.intersection(keys).difference(own))
