"""What an optimizer's parameter groups say. Users and schedulers edit them, so each step looks for changes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import is_
from typing import Any

import torch

from fusedstep.engine import scheduling
from fusedstep.engine.shared import SharedNumbers
from fusedstep.options import Group, GroupOptions, Settings
from fusedstep.parallel.twins import Copies
from fusedstep.state.progress import Progress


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


def _copy(group: dict[str, Any]) -> dict[str, Any]:
    """With lists of its own, as those may be edited in place."""
    return {key: value.copy() if type(value) is list else value for key, value in group.items()}


def shared_keys(options: Iterable[GroupOptions]) -> dict[str, float]:
    """The keys of the moments that are one number for the whole optimizer, each with its first value."""
    moments = (moment for rule in dict.fromkeys(each.rule for each in options) for moment in rule.moments())
    return {moment.key: moment.fill for moment in moments if moment.per == "optimizer"}


class Groups:
    """The groups as last read. `param_list`, `options` and `statics` each stay one object until they change."""

    def __init__(self, read_options: Callable[[Group], GroupOptions], read_rate: Callable[[Group], float]) -> None:
        self._read_options, self._read_rate = read_options, read_rate
        self.model: AttachedModel | None = None
        self._settings: Settings | None = None
        self._copies: list[tuple[dict[str, Any], list[str]]] | None = None  # each group, and its free keys
        self._params: list[Any] = []  # as the groups list them
        self._known: dict[int, tuple[list[object], GroupOptions]] = {}  # by group, with what each was read from
        self.param_list = ParamList([], [], [])
        self.options: list[GroupOptions] = []
        self.statics: list[GroupOptions] = []
        self.rates: list[float] = []
        self.is_volatile = False  # an option can change while the groups do not, as a tensor or a scheduled one does
        self.shared_keys: dict[str, float] = {}  # the rules' numbers for the whole optimizer, with their first values
        self.shared_numbers = SharedNumbers()
        self.replicas: Copies | None = None  # where they are known, their ranks share the work on matrices

    def attach(self, model: torch.nn.Module, overrides_names: bool) -> None:
        self.model = AttachedModel({id(param): name for name, param in model.named_parameters()}, overrides_names)
        self.replicas = Copies.under_ddp(model) or self.replicas
        self._copies = None

    def read_params(self, groups: Sequence[dict[str, Any]]) -> ParamList:
        """This alone works whatever the options are."""
        if not self._is_unchanged(groups):
            self._copies = None
            param_list = ParamList.of(groups, self.model)
            if not param_list.equals(self.param_list):
                self.param_list = param_list
        return self.param_list

    def read(self, groups: Sequence[dict[str, Any]], settings: Settings, record: Progress | None = None) -> None:
        """With `record`, scheduled options are as at the step that follows this progress."""
        self.shared_numbers.groups = groups
        if settings is not self._settings or not self._is_unchanged(groups):
            self._read_afresh(groups, settings, record)
        elif self.is_volatile:
            self._read_options_of(groups, settings, record)
        rates = []
        for group in groups:
            rate = group.get("lr")
            if type(rate) is not float or not 0 <= rate < math.inf:
                rate = self._read_rate(Group(group, settings))
            rates.append(rate)
        self.rates = rates

    def _is_unchanged(self, groups: Sequence[dict[str, Any]]) -> bool:
        if self._copies is None:
            return False
        params: list[Any] = []
        try:
            for group, (copy, free_keys) in zip(groups, self._copies, strict=True):
                for key in free_keys:
                    copy[key] = group[key]
                if group != copy:
                    return False
                params += group["params"]
        except Exception:  # a key or a group is gone, or a new value, such as an array, cannot be compared
            return False
        return len(params) == len(self._params) and all(map(is_, params, self._params))

    def _read_afresh(self, groups: Sequence[dict[str, Any]], settings: Settings, record: Progress | None) -> None:
        self.read_params(groups)
        if settings is not self._settings:
            self._known = {}
        self._copies = None
        self._settings = settings
        self._read_options_of(groups, settings, record)
        self._params = [param for group in groups for param in group["params"]]
        # Comparing tensors would compute, so the parameters are compared apart. The others change at every step.
        free_keys = ["params", "lr", *self.shared_keys]
        self._copies = [(_copy(group), [key for key in free_keys if key in group]) for group in groups]

    def _read_options_of(self, groups: Sequence[dict[str, Any]], settings: Settings, record: Progress | None) -> None:
        options, known = [], {}
        schedules = scheduling.of_options(settings.schedule)
        step = record["step"] + 1 if schedules and record else None
        if step:
            groups = scheduling.options(schedules, groups, step)
        for g, group in enumerate(groups):
            source = [*group, *(value for key, value in group.items() if key != "lr")]
            source += [
                item for key, value in group.items() if type(value) is list and key != "params" for item in value
            ]
            if g in self._known and _are_same(source, self._known[g][0]):
                known[g] = self._known[g]
                options.append(known[g][1])
                continue
            try:
                options.append(self._read_options(reader := Group(group, settings)))
            except ValueError as error:
                if not step:
                    raise
                raise ValueError(f"at step {step} of the schedule of {', '.join(schedules)}: {error}") from None
            if not reader.is_volatile:
                known[g] = source, options[-1]
        self.options = options
        self._known = known
        self.is_volatile = len(known) < len(groups) or bool(schedules)
        if (statics := [each.static for each in options]) != self.statics:
            self.statics = statics
            self.shared_keys = shared_keys(options)
