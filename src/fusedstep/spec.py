"""Builds an optimizer from a string such as XLM's: `name,key=value,...`."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.optim.optimizer import ParamsT

from fusedstep import schedules
from fusedstep.compiler.formats import sum_formats
from fusedstep.optimizer import Optimizer, engine_of
from fusedstep.options import OPTIONS
from fusedstep.rules import spec_keys
from fusedstep.rules.adadelta import Adadelta
from fusedstep.rules.adafactor import Adafactor
from fusedstep.rules.adagrad import Adagrad
from fusedstep.rules.adam import AdamW
from fusedstep.rules.adamax import Adamax
from fusedstep.rules.ademamix import AdEMAMix
from fusedstep.rules.asgd import ASGD
from fusedstep.rules.bert_adam import BertAdam
from fusedstep.rules.lamb import Lamb
from fusedstep.rules.lars import Lars
from fusedstep.rules.lion import Lion
from fusedstep.rules.muon import Muon
from fusedstep.rules.nadam import NAdam
from fusedstep.rules.novograd import NovoGrad
from fusedstep.rules.prodigy import Prodigy
from fusedstep.rules.radam import RAdam
from fusedstep.rules.rmsprop import RMSprop
from fusedstep.rules.routing.routed import Routed
from fusedstep.rules.rprop import Rprop
from fusedstep.rules.schedule_free import AdamWScheduleFree, SGDScheduleFree
from fusedstep.rules.sgd import SGD
from fusedstep.rules.soap import SOAP
from fusedstep.util import checks, signatures

_WORDS = {"true": True, "false": False, "none": None}
_LONGEST = 4096  # characters
# A string sets each number of these by a key of its own, such as `beta1`.
_NUMBERED = {"betas": "beta", "eps": "eps", "etas": "eta", "step_sizes": "step_size"}
_ONLY_AS_KEYWORDS = ("betas", "adamw", "overrides", "ema_buffers", "norm_group")
SUM_KEYS = ("sum_format", "offload_sums")  # not the optimizer's own: a Stepper or a trainer's adapter acts on them


def _inverse_sqrt(
    lr: float, *, warmup_updates: int = 4000, warmup_init_lr: float = 1e-7, exp_factor: float = 0.5
) -> schedules.XlmWarmup:
    warmup = checks.integer("warmup_updates", warmup_updates, low=1)
    after = schedules.WarmupRsqrt(warmup, power=checks.number("exp_factor", exp_factor))
    return schedules.XlmWarmup(checks.number("warmup_init_lr", warmup_init_lr) / lr, after)


def _cosine(
    lr: float,
    *,
    warmup_updates: int = 4000,
    warmup_init_lr: float = 1e-7,
    min_lr: float = 1e-9,
    init_period: int = 1_000_000,
    period_mult: float = 1,
    lr_shrink: float = 0.75,
) -> schedules.XlmWarmup:
    after = schedules.CosineRestarts(
        checks.integer("warmup_updates", warmup_updates),
        checks.integer("init_period", init_period, low=1),
        period_mult,
        checks.number("lr_shrink", lr_shrink, high=1),
        checks.number("min_lr", min_lr, high=lr) / lr,
    )
    return schedules.XlmWarmup(checks.number("warmup_init_lr", warmup_init_lr) / lr, after)


@dataclass(frozen=True)
class _Recipe:
    cls: type[Optimizer]
    presets: Mapping[str, Any] = field(default_factory=dict)
    schedule: Callable[..., schedules.XlmWarmup] | None = None
    has_model: bool = False  # so Muon is made by `for_model`, which has further keywords

    def arguments(self) -> dict[str, Any]:
        """The class's options, with their defaults."""
        return _defaults(self.cls) | dict(self.presets)

    def schedule_keys(self) -> list[str]:
        return [] if self.schedule is None else list(_defaults(self.schedule))

    def keys(self) -> list[str]:
        """Of the string and of the keywords beside it."""
        numbers = [key for parts in self.numbered().values() for key in parts]
        keys = [*self.arguments(), *numbers, *self.schedule_keys()]
        if self.has_model and issubclass(self.cls, Routed):
            keys += [*_defaults(self.cls.for_model), *spec_keys.ROUTING]
        # The signature of a user's subclass may hide the common keywords behind a `**`.
        keys += [*OPTIONS, *SUM_KEYS, *spec_keys.SPIKE_GUARD, *(spec_keys.SCHEDULE if self.takes_schedules() else ())]
        return list(dict.fromkeys(keys))

    def numbered(self) -> dict[str, dict[str, Any]]:
        """For each option that is a tuple, the key and the default of each of its numbers."""
        return {
            option: {f"{stem}{k}": number for k, number in enumerate(default, 1)}
            for option, stem in _NUMBERED.items()
            if isinstance(default := self.arguments().get(option), tuple)
        }

    def takes_schedules(self) -> bool:
        """BertAdam's `schedule` is a word for a schedule of its own."""
        return not issubclass(self.cls, BertAdam)


def _defaults(function: Callable[..., object]) -> dict[str, Any]:
    """Of the named arguments after the first."""
    return {argument.name: argument.default for argument in signatures.named(function)}


_XLM_ADAM = {"eps_hat": True, "weight_decay": 0}
CLASSES: tuple[type[Optimizer], ...] = (
    AdamW,
    SGD,
    Adadelta,
    Adagrad,
    Adamax,
    RMSprop,
    BertAdam,
    Lion,
    NovoGrad,
    ASGD,
    Rprop,
    NAdam,
    RAdam,
    Adafactor,
    Muon,
    SOAP,
    Lamb,
    Lars,
    AdEMAMix,
    Prodigy,
    AdamWScheduleFree,
    SGDScheduleFree,
)
_RECIPES = {
    "adam": _Recipe(AdamW, _XLM_ADAM),
    "adam_inverse_sqrt": _Recipe(AdamW, _XLM_ADAM, _inverse_sqrt),
    "adam_cosine": _Recipe(AdamW, _XLM_ADAM, _cosine),
    **{cls.__name__.lower(): _Recipe(cls) for cls in CLASSES},
}
_OURS = frozenset(_RECIPES)


def register(name: str, cls: type[Optimizer]) -> None:
    """A user's own name may be given again, as when a notebook's cell is run twice."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"invalid spec name: {checks.shown(name)} (it must be letters, digits and underscores)")
    if name.lower() in _OURS:
        raise ValueError(f"the spec name {name!r} is taken by one of fusedstep's optimizers")
    _RECIPES[name.lower()] = _Recipe(cls)


def from_spec(params: ParamsT | nn.Module, spec: str, **keywords: Any) -> Optimizer:
    """The optimizer that `spec` names. `keywords` are more options, for those that a string cannot hold.

    Spaces and letter case do not matter. A value is a number, `true`, `false`, `none` or a word: nothing is evaluated.
    As in XLM, `adam` is `AdamW(eps_hat=True, weight_decay=0)`. docs/spec.md lists the names.
    A key with a dot sets a part of an option, as in `schedule=warmup_constant,schedule.warmup=100`.
    `params` may be the model itself, whose parameters `muon` then sorts as `Muon.for_model` does.

    >>> optimizer = fs.from_spec(torch.nn.Linear(2, 1).parameters(), "adam, lr=1e-4, beta2=0.98", clip=5.0)
    >>> type(optimizer).__name__, optimizer.defaults["lr"], optimizer.defaults["betas"]
    ('AdamW', 0.0001, (0.9, 0.98))
    """
    cls, options = read(spec, keywords, has_model=isinstance(params, nn.Module))
    sums = take_sums(options, cls)
    optimizer: Optimizer
    if isinstance(params, nn.Module) and issubclass(cls, Routed):
        optimizer = cls.for_model(params, **options)
    else:
        optimizer = cls(params.named_parameters() if isinstance(params, nn.Module) else params, **options)
    engine_of(optimizer).sums_asked_for = sums
    return optimizer


def take_sums(options: dict[str, Any], cls: type[Optimizer] = Optimizer) -> dict[str, Any]:
    """Takes the options of the sums out of `options`, unless they are the class's own. Returns those that are on."""
    given = {key: options.pop(key) for key in SUM_KEYS if key in options and key not in _defaults(cls)}
    sums: dict[str, Any] = {}
    if given.get("sum_format") is not None:
        sums["sum_format"] = checks.choice("sum_format", given["sum_format"], sum_formats.MODES)
    if checks.flag("offload_sums", given.get("offload_sums", False)):
        sums["offload_sums"] = True
    return sums


def arguments_of(cls: type[Optimizer]) -> dict[str, Any]:
    """The class's options, with their defaults."""
    return _Recipe(cls).arguments()


def read(
    spec: str,
    keywords: Mapping[str, Any],
    fallbacks: Callable[[type[Optimizer]], Mapping[str, Any]] = lambda cls: {},
    cls: type[Optimizer] | None = None,
    has_model: bool = False,
) -> tuple[type[Optimizer], dict[str, Any]]:
    """The class and its options. `fallbacks` stand in for its defaults. With `cls`, the name only serves in errors."""
    if not isinstance(spec, str):
        raise TypeError(f"invalid spec: {checks.shown(spec)} (it must be a string such as 'adam,lr=1e-4')")
    if len(spec) > _LONGEST:
        raise ValueError(f"invalid spec: it has {len(spec):,} characters, and the limit is {_LONGEST:,}")
    name, *items = (item.strip() for item in spec.split(","))
    name = name.lower()
    if cls is None and name not in _RECIPES:
        raise ValueError(spec_keys.unknown("optimizer", name, _RECIPES))
    recipe = _RECIPES[name] if cls is None else _Recipe(cls)
    recipe = replace(recipe, presets={**recipe.presets, **fallbacks(recipe.cls)}, has_model=has_model)
    options = _options(name, recipe, [item for item in items if item], keywords)
    arguments = recipe.arguments()

    for option, parts in recipe.numbered().items():
        if options.keys() & parts.keys():
            if option in options:
                raise ValueError(f"give either {option}, or {' and '.join(parts)}")
            numbers = {key: options.pop(key, default) for key, default in parts.items()}
            if option == "betas":
                numbers = {key: checks.number(key, beta, high=1, below=True) for key, beta in numbers.items()}
            options[option] = tuple(numbers.values())
    if recipe.takes_schedules():
        spec_keys.build_schedule(options)
    spec_keys.build_spike_guard(options)
    spec_keys.build_routing(options, recipe.presets, getattr(recipe.cls, "rule_name", "muon"))
    if recipe.schedule is not None:
        if options.get("schedule") is not None:
            raise ValueError(f"{name} has a schedule of its own: use 'adam' with schedule=")
        lr = checks.number("lr", options.get("lr", arguments["lr"]), above=True)
        options["schedule"] = recipe.schedule(lr, **{k: options.pop(k) for k in recipe.schedule_keys() if k in options})
    for key, default in arguments.items():
        if default is inspect.Parameter.empty and key not in options:
            raise ValueError(f"{name} has no default for {key}: write '{name},{key}=...'")
    return recipe.cls, {**recipe.presets, **options}


def _options(name: str, recipe: _Recipe, items: list[str], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The spec's items and the keywords together, each known to the optimizer and given once."""
    keys, arguments = recipe.keys(), recipe.arguments()
    tuples = [key for key, default in arguments.items() if isinstance(default, tuple) and key != "ns_coefficients"]
    settable = [key for key in keys if key not in (*tuples, *_ONLY_AS_KEYWORDS)]
    options = dict(keywords)
    for key in [key for key in options if key not in keys]:
        raise ValueError(spec_keys.unknown(f"{name} option", key, keys))
    for item in items:
        key, _, text = (part.strip() for part in item.partition("="))
        key, text = spec_keys.normal(key), text.lower()
        if not key or not text:
            raise ValueError(f"invalid item in the spec: {checks.shown(item)} (it must be key=value)")
        if key in tuples:
            way = ",".join(f"{part}=..." for part in recipe.numbered().get(key, ()))
            way = f"write {way}, or pass it as a keyword" if way else "pass it to from_spec as a keyword"
            raise ValueError(f"{key} is a pair, which a spec cannot hold: {way}")
        if key in options:
            raise ValueError(f"{key} is given twice: as {options[key]!r}, and in the spec as {text!r}")
        if spec_keys.listed_as(key) in spec_keys.ROUTING and issubclass(recipe.cls, Routed) and not recipe.has_model:
            raise ValueError(f"{key:.200} sorts a model's parameters, so from_spec needs the model itself")
        # `none` is what these have by default, so it has always been accepted.
        if spec_keys.listed_as(key) not in settable and not (key in OPTIONS and text == "none"):
            raise ValueError(spec_keys.unknown(f"{name} option", key, settable))
        options[key] = _value(text)
    return options


def _value(text: str) -> object:
    for read in (int, float):
        with contextlib.suppress(ValueError):
            return read(text)
    return _WORDS.get(text, text)
