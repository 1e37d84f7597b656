"""What an optimizer's parameter groups say. Users and schedulers edit them, so each step looks for changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from operator import is_
from typing import Any

import torch

from fusedstep.options import Group, GroupOptions, Settings
from fusedstep.parallel.owners import Copies


@dataclass(frozen=True)
class AttachedModel:
    """What an optimizer has been told of its model."""

    names: dict[int, str]  # by the parameter's `id`, in the model's order
    overrides_names: bool  # these names count even where the parameter groups have their own


@dataclass(frozen=True, eq=False)
class ParamList:
    """The parameters, each once. The rest of the engine knows a parameter by its index here."""

    params: list[torch.Tensor]
    names: list[str]
    groups: list[int]  # each parameter's group

    @classmethod
    def of(cls, groups: Sequence[dict[str, Any]], model: AttachedModel | None = None) -> ParamList:
        """A parameter that a group lists twice is taken once."""
        param_list = cls([], [], [])
        seen: dict[int, int] = {}
        taken = set()
        for g, group in enumerate(groups):
            given = list(group.get("param_names") or ())
            has_names = len(given) == len(group["params"])
            model_names = model.names if model is not None and (model.overrides_names or not has_names) else {}
            for i, param in enumerate(group["params"]):
                position = f"group{g}.{i}"
                name = model_names.get(id(param)) or (str(given[i]) if has_names else position)
                if not isinstance(param, torch.Tensor):
                    raise TypeError(f"{name} is a {type(param).__name__}, not a tensor")
                if (first := seen.get(id(param))) is not None:
                    if param_list.groups[first] != g:
                        raise ValueError(
                            "some parameters appear in more than one parameter group: "
                            f"{param_list.names[first]} is {name}"
                        )
                    continue
                seen[id(param)] = len(param_list.params)
                param_list.params.append(param)
                param_list.names.append(f"{name} ({position})" if name in taken else name)
                param_list.groups.append(g)
                taken.add(name)
        return param_list

    def equals(self, other: ParamList) -> bool:
        return (self.names, self.groups) == (other.names, other.groups) and _are_same(self.params, other.params)

    @cached_property
    def is_plain(self) -> bool:
        return set(map(type, self.params)) <= {torch.Tensor, torch.nn.Parameter}

    @cached_property
    def by_name(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.names, self.params, strict=True))

    @cached_property
    def by_id(self) -> dict[int, int]:
        return {id(param): i for i, param in enumerate(self.params)}


def _are_same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


class Groups:
    """The last reading of the groups. Each of `roster`, `options` and `statics` stays one object until it changes."""

    def __init__(self, read_options: Callable[[Group], GroupOptions], read_rate: Callable[[Group], float]) -> None:
        self._read_options, self._read_rate = read_options, read_rate
        self.model: AttachedModel | None = None
        self._settings: Settings | None = None
        self._keys: list[str] | None = None
        self._values: list[object] = []  # all but the rates
        self._is_rate: list[bool] = []
        self._is_option: list[bool] = []
        self._lists: list[list[Any]] = []  # those among the values, which may be edited in place
        self._lengths: list[int] = []
        self._items: list[object] = []
        self._known: dict[int, tuple[list[object], GroupOptions]] = {}  # by group, with what each was read from
        self.param_list = ParamList([], [], [])
        self.options: list[GroupOptions] = []
        self.statics: list[GroupOptions] = []
        self.rates: list[float] = []
        self.dicts: Sequence[dict[str, Any]] = []
        self.replicas: Copies | None = None  # where they are known, their ranks share the work on matrices

    def attach(self, model: torch.nn.Module, overrides_names: bool) -> None:
        self.model = AttachedModel({id(param): name for name, param in model.named_parameters()}, overrides_names)
        self.replicas = Copies.under_ddp(model) or self.replicas
        self._keys = None

    def read_params(self, groups: Sequence[dict[str, Any]]) -> ParamList:
        """This alone works whatever the options are."""
        if not self._is_unchanged(groups, list(chain.from_iterable(map(dict.values, groups)))):
            self._keys, param_list = None, ParamList.of(groups, self.model)
            self.param_list = self.param_list if param_list.equals(self.param_list) else param_list
        return self.param_list

    def read(self, groups: Sequence[dict[str, Any]], settings: Settings) -> None:
        self.dicts, values = groups, list(chain.from_iterable(map(dict.values, groups)))
        if settings is not self._settings or not self._is_unchanged(groups, values):
            self._read_afresh(groups, settings, values)
        elif len(self._known) < len(groups):
            self._read_options_of(groups, settings)
        rates = self.rates = list(compress(values, self._is_rate))
        if not (
            len(rates) == len(groups) and set(map(type, rates)) == {float} and 0 <= min(rates) <= sum(rates) < math.inf
        ):
            self.rates = [self._read_rate(Group(group, settings)) for group in groups]

    def _is_unchanged(self, groups: Sequence[dict[str, Any]], values: list[Any]) -> bool:
        return (
            list(chain.from_iterable(groups)) == self._keys
            and all(map(is_, compress(values, self._is_option), self._values))
            and list(map(len, self._lists)) == self._lengths
            and all(map(is_, chain.from_iterable(self._lists), self._items))
        )

    def _read_afresh(self, groups: Sequence[dict[str, Any]], settings: Settings, values: list[Any]) -> None:
        self.read_params(groups)
        if settings is not self._settings:
            self._known = {}
        self._keys, self._settings = None, settings
        self._read_options_of(groups, settings)
        keys = list(chain.from_iterable(groups))
        self._is_rate, self._is_option = [key == "lr" for key in keys], [key != "lr" for key in keys]
        self._values = list(compress(values, self._is_option))
        self._lists = [value for value in self._values if isinstance(value, list)]
        self._lengths, self._items = list(map(len, self._lists)), list(chain.from_iterable(self._lists))
        self._keys = keys

    def _read_options_of(self, groups: Sequence[dict[str, Any]], settings: Settings) -> None:
        options, known = [], {}
        for g, group in enumerate(groups):
            source = [*group, *(value for key, value in group.items() if key != "lr")]
            source += [
                item for key, value in group.items() if type(value) is list and key != "params" for item in value
            ]
            if g in self._known and _are_same(source, self._known[g][0]):
                known[g] = self._known[g]
                options.append(known[g][1])
                continue
            options.append(self._read_options(reader := Group(group, settings)))
            if not reader.is_volatile:
                known[g] = source, options[-1]
        self.options, self._known = options, known
        if (statics := [each.static for each in options]) != self.statics:
            self.statics = statics
