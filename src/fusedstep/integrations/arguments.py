"""Chooses an optimizer from Hugging Face's `TrainingArguments`, whose `optim_args` is read as a spec."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from transformers import TrainingArguments

from fusedstep import spec
from fusedstep.integrations import advice, groups
from fusedstep.optimizer import Optimizer
from fusedstep.options import OPTIONS
from fusedstep.rules.adagrad import Adagrad
from fusedstep.rules.adam import AdamW
from fusedstep.rules.prodigy import Prodigy
from fusedstep.rules.rmsprop import RMSprop
from fusedstep.rules.routing.routed import Routed
from fusedstep.rules.sgd import SGD

Choice: TypeAlias = tuple[Any, dict[str, Any]]
"""A class and its keywords, as Trainer takes them."""

COUNTERPARTS: dict[Any, type[Optimizer]] = {
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
    torch.optim.Adagrad: Adagrad,
    torch.optim.RMSprop: RMSprop,
}
GROUP_KEYS = ("params", "model", "optimizer_dict")  # under which a subclass of Trainer hands over groups of its own
_USUAL_ADAM = {
    "betas": (TrainingArguments.adam_beta1, TrainingArguments.adam_beta2),
    "eps": TrainingArguments.adam_epsilon,
}
_BY_OPTIM: dict[Any, type[Optimizer]] = {
    "adamw_torch": AdamW,
    "adamw_torch_fused": AdamW,
    "sgd": SGD,
    "adagrad": Adagrad,
    "rmsprop": RMSprop,
}


def have_a_spec(args: TrainingArguments) -> bool:
    """Whether `optim_args` is meant for fusedstep. Another library's optimizer reads it in its own way."""
    if not args.optim_args:
        return False
    if args.optim in _BY_OPTIM or advice.has_name(args.optim_args):
        return True
    keys = {key.partition(".")[0] for key in advice.keys_in(args.optim_args)}
    if ours := sorted(keys & {*OPTIONS, *spec.SUM_KEYS}):
        optim = getattr(args.optim, "value", args.optim)
        raise ValueError(
            f"optim_args sets {ours[0]}, which optim={optim!r} would ignore, as it is not one of fusedstep's: "
            "begin optim_args with the name of a rule, such as 'adamw,'"
        )
    return False


def without_spec(args: TrainingArguments) -> TrainingArguments:
    """Arguments for which Trainer chooses an optimizer of torch's, if the rule is for a spec to choose."""
    if not have_a_spec(args):
        return args
    plain = copy.copy(args)
    plain.optim, plain.optim_args = args.optim if args.optim in _BY_OPTIM else "adamw_torch", None
    return plain


def resolve(args: TrainingArguments, given: Choice | None, inherited: Mapping[str, Any] = {}) -> Choice:
    """`given` is the user's `optimizer_cls_and_kwargs`, and `inherited` what the trainer's other bases would pass."""
    cls, keywords = given or (_BY_OPTIM.get(args.optim, AdamW), {})

    def fallbacks(chosen: type[Optimizer]) -> dict[str, Any]:
        return _defaults(args, chosen) | dict(inherited) | keywords

    if not args.optim_args:
        return cls, fallbacks(cls)
    try:
        named, options = advice.read(args.optim_args, cls, fallbacks)
        if given is not None and not issubclass(cls, named):
            raise ValueError(f"it names {named.__name__}, but optimizer_cls_and_kwargs has {cls.__name__}")
        return named if given is None else cls, options
    except ValueError as error:
        raise ValueError(f"invalid optim_args: {error}") from None


def _defaults(args: TrainingArguments, cls: type[Optimizer]) -> dict[str, Any]:
    """Trainer would leave these out for a class of the user's, which would then train at its default rate."""
    defaults: dict[str, Any] = {"lr": args.learning_rate}
    adam = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    if issubclass(cls, Routed):
        chosen = {key: value for key, value in adam.items() if value != _USUAL_ADAM[key]}
        return defaults | {"weight_decay": args.weight_decay, "adamw": chosen}
    if issubclass(cls, Prodigy) and args.learning_rate == type(args).learning_rate:
        return {}  # the default rate is nobody's choice, and Prodigy's own is 1
    return defaults | adam if issubclass(cls, advice.ADAMS) else defaults


def choose(args: TrainingArguments, given: Choice | None, inherited: Mapping[str, Any] = {}) -> Choice:
    """As `resolve`, in the form that Trainer builds an optimizer from."""
    cls, keywords = resolve(args, given, inherited)
    spec.take_sums(keywords, cls)
    keys = advice.keys_in(args.optim_args or "")
    if given is not None and "lr" in given[1]:
        keys.add("lr")
    advice.warn(cls, keywords, keys)
    if not issubclass(cls, Routed):
        return cls, keywords

    def build(model: torch.nn.Module, **options: Any) -> Optimizer:
        own = [group for key in GROUP_KEYS if key in options for group in groups.listed(options.pop(key))]
        optimizer: Optimizer = groups.routed(cls, model, own, options) if own else cls.for_model(model, **options)
        return optimizer

    # It sorts the parameters itself, so it needs the model, which Trainer gives only to a factory.
    def factory() -> Callable[..., Optimizer]:
        return build

    return factory, keywords
