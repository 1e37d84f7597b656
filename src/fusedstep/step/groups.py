"""What an optimizer's parameter groups say. Users and schedulers edit them, so each step looks for changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress
from operator import is_
from typing import Any

import torch

from fusedstep.options import Group, GroupOptions, Settings
from fusedstep.parallel.owners import Copies


@dataclass(frozen=True, eq=False)
class Roster:
    """The parameters, each once. A parameter's index here is its *place*."""

    params: list[torch.Tensor]
    names: list[str]
    groups: list[int]  # each parameter's group

    @classmethod
    def of(cls, groups: Sequence[dict[str, Any]], model_names: Mapping[int, str]) -> Roster:
        """A parameter that a group lists twice is taken once. `model_names` are by `id`."""
        roster = cls([], [], [])
        seen: dict[int, int] = {}
        taken = set()
        for g, group in enumerate(groups):
            given = list(group.get("param_names") or ())
            for i, param in enumerate(group["params"]):
                place = f"group{g}.{i}"
                name = model_names.get(id(param)) or (str(given[i]) if len(given) == len(group["params"]) else place)
                if not isinstance(param, torch.Tensor):
                    raise TypeError(f"{name} is a {type(param).__name__}, not a tensor")
                if (first := seen.get(id(param))) is not None:
                    if roster.groups[first] != g:
                        raise ValueError(
                            f"some parameters appear in more than one parameter group: {roster.names[first]} is {name}"
                        )
                    continue
                seen[id(param)] = len(roster.params)
                roster.params.append(param)
                roster.names.append(f"{name} ({place})" if name in taken else name)
                roster.groups.append(g)
                taken.add(name)
        return roster

    def equals(self, other: Roster) -> bool:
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
        self._model_names: Mapping[int, str] = {}
        self.model_order: Sequence[str] = ()  # the names in the model's order, if that is known
        self._settings: Settings | None = None
        self._keys: list[str] | None = None
        self._values: list[object] = []  # all but the rates
        self._is_rate: list[bool] = []
        self._is_option: list[bool] = []
        self._lists: list[list[Any]] = []  # those among the values, which may be edited in place
        self._lengths: list[int] = []
        self._items: list[object] = []
        self._known: dict[int, tuple[list[object], GroupOptions]] = {}  # by group, with what each was read from
        self.roster = Roster([], [], [])
        self.options: list[GroupOptions] = []
        self.statics: list[GroupOptions] = []
        self.rates: list[float] = []
        self.dicts: Sequence[dict[str, Any]] = []
        self.replicas: Copies | None = None  # where they are known, their ranks share the work on matrices

    def use_names(self, names: Mapping[int, str]) -> None:
        self._model_names, self.model_order, self._keys = names, list(names.values()), None

    def read_roster(self, groups: Sequence[dict[str, Any]]) -> Roster:
        """This alone works whatever the options are."""
        if not self._is_unchanged(groups, list(chain.from_iterable(map(dict.values, groups)))):
            self._keys, roster = None, Roster.of(groups, self._model_names)
            self.roster = self.roster if roster.equals(self.roster) else roster
        return self.roster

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
        self.read_roster(groups)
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
