"""Registers the optimizers with timm's factory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from fusedstep import spec
from fusedstep.integrations.groups import listed, tensor_of
from fusedstep.optimizer import Optimizer
from fusedstep.rules.adafactor import Adafactor
from fusedstep.rules.adam import Adam
from fusedstep.rules.muon import Muon
from fusedstep.rules.routing.routed import Routed

_CLASSES: tuple[type[Optimizer], ...] = (Adam, *spec.CLASSES)
_PREFIX = "fs"  # with no underscore, at which timm would cut the name and build its own optimizer


def register_with_timm() -> list[str]:
    """Lets `timm.optim.create_optimizer_v2` build "fsadamw", "fslion", "fsmuon" and so on. Returns those names."""
    try:
        from timm.optim._optim_factory import OptimInfo, default_registry
    except ModuleNotFoundError as error:
        raise ImportError(f"register_with_timm needs {error.name}: pip install timm") from error

    known, names = default_registry.list_optimizers(), []
    for cls in _CLASSES:
        name, arguments = cls.__name__.lower(), spec.arguments_of(cls)
        names.append(_PREFIX + name)
        if names[-1] in known:
            continue
        # timm's "sgd" has Nesterov's momentum, for one.
        theirs = (default_registry.get_optimizer_info(name).defaults if name in known else None) or {}
        info = OptimInfo(
            name=names[-1],
            opt_class=_registered(cls),
            description=f"fusedstep.{cls.__name__}",
            has_eps="eps" in arguments,
            has_momentum="momentum" in arguments,
            has_betas="betas" in arguments or cls is Muon,
            num_betas=len(arguments.get("betas", (0, 0))),
            defaults={key: value for key, value in theirs.items() if key in arguments},
        )
        default_registry.register(info)
    return sorted(names)


def _registered(cls: type[Optimizer]) -> type:
    """timm's registry holds classes. This subclass takes timm's keywords, and makes an instance of `cls` itself."""

    def build(_: type, params: Iterable[Any], *args: Any, **options: Any) -> torch.optim.Optimizer:
        return _build(cls, params, **dict(zip(spec.arguments_of(cls), args, strict=False)), **options)

    members: dict[str, Any] = {"__new__": build, "__doc__": cls.__doc__}
    if cls is Muon:  # timm reads from the signature that it takes `betas`, which are for the AdamW groups
        members["__init__"] = lambda self, params, lr=None, momentum=None, betas=None, eps=None, **keywords: None
    return type(cls.__name__, (cls,), members)


def _build(cls: Any, params: Iterable[Any], **options: Any) -> torch.optim.Optimizer:
    groups = listed(params)
    for key in {"weight_decay", "foreach"} - spec.arguments_of(cls).keys():  # timm passes these to every class
        if key == "weight_decay" and any(group.get(key) for group in (options, *groups)):
            raise ValueError(f"{cls.__name__} has no weight decay")
        options.pop(key, None)
    if cls is Adafactor and isinstance(options.get("eps"), float):  # timm has one, and torch's form a pair
        options["eps"] = options["eps"], spec.arguments_of(cls)["eps"][1]
    adamw: dict[str, Any] = {key: options[key] for key in ("betas", "eps") if key in options}
    if issubclass(cls, Routed):
        groups = [part for group in groups for part in _routed(group, adamw, f"use_{cls.rule_name}")]
    if cls is Muon:
        options = {"adjust_lr_fn": "match_rms_adamw"} | {key: x for key, x in options.items() if key not in adamw}
    optimizer: torch.optim.Optimizer = cls(groups, **options)
    if options.get("schedule") is not None:
        # Layer-wise decay is applied by timm's schedulers, and this schedule takes their place.
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * group.pop("lr_scale", 1)
    return optimizer


def _routed(group: dict[str, Any], adamw: dict[str, Any], flag: str) -> list[dict[str, Any]]:
    """Vectors, and whatever `fallback_list` names, go to AdamW."""
    matrices: list[Any] = []
    others: list[Any] = []
    for item in group["params"]:
        shape = tensor_of(item).shape
        # A leading 1 marks a class token or a table of positions.
        is_matrix = len(shape) > 1 and shape[0] > 1 and shape[1:].numel() > 1 and not group.get("use_fallback")
        (matrices if is_matrix else others).append(item)
    parts = [group | {"params": matrices}, adamw | group | {"params": others, flag: False}]
    return [part for part in parts if part["params"]]
