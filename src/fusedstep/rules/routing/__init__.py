"""Sorts a model's parameters into the groups of `Muon.for_model` and `SOAP.for_model`."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fusedstep.compat import added_groups
from fusedstep.rules.routing import fusion
from fusedstep.rules.routing.printout import Routing, Row, split_of
from fusedstep.rules.routing.roles import Finding, Role, Roles
from fusedstep.state.names import unwrapped
from fusedstep.util import checks

_RATES = {Role.EMBEDDING: "embedding_lr", Role.HEAD: "head_lr", Role.VECTOR: "vector_lr"}


@dataclass(frozen=True)
class Route:
    name: str
    param: torch.Tensor
    role: Role
    options: dict[str, Any]  # of its group
    is_split_by_head: bool


@dataclass
class Router:
    """What `for_model` was asked for. It holds plain data only, so an optimizer's pickle keeps it."""

    overrides: dict[str, dict[str, Any]]
    adamw: dict[str, Any]
    rates: dict[str, float]  # by keyword, such as "head_lr"
    split_heads: bool
    reasons: dict[str, tuple[bool, str, str]] = field(default_factory=dict)  # by name: its flag, the split, and why
    rule: str = "muon"  # of the hidden matrices

    @property
    def flag(self) -> str:
        """The option that is False in a group of AdamW."""
        return f"use_{self.rule}"

    @property
    def _title(self) -> str:
        return {"muon": "Muon"}.get(self.rule, self.rule.upper())

    @classmethod
    def checked(
        cls,
        overrides: Mapping[str, Any],
        adamw: Mapping[str, Any],
        rates: Mapping[str, Any],
        split_heads: bool,
        rule: str,
    ) -> Router:
        by_pattern = {}
        for pattern, value in overrides.items():
            if not isinstance(value, Mapping):
                value = {f"use_{rule}": checks.choice(f"override of {pattern!r}", value, (rule, "adamw")) == rule}
            by_pattern[pattern] = dict(value)
        numbers = {key: checks.number(key, rate) for key, rate in rates.items() if rate is not None}
        return cls(by_pattern, dict(adamw), numbers, checks.flag("split_heads", split_heads), rule=rule)

    def route_model(self, model: nn.Module, options_of: Mapping[bool, Collection[str]]) -> list[Route]:
        """`options_of` has the options that have an effect, by the flag. Any other that was given is warned of."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"for_model takes the model itself, not a {type(model).__name__}")
        if any(map(nn.parameter.is_lazy, model.parameters())):
            raise ValueError("for_model goes by the parameters' shapes, so run a batch through a lazy model first")
        matches = self._matches(model)
        for pattern, matched in matches.items():
            if not matched:
                hint = checks.nearest(pattern, [unwrapped(name) for name, _ in model.named_parameters()])
                raise ValueError(f"the override {pattern!r} matches no parameter; did you mean {hint!r}?")
        trained = [(unwrapped(name), param) for name, param in model.named_parameters() if param.requires_grad]
        routes = self._route_all(model, trained, matches)
        if not routes:
            raise ValueError("the model has no parameter that requires a gradient")
        for complaint in self._without_effect(routes, matches, options_of):
            warnings.warn(complaint, stacklevel=5)
        return routes

    def route_group(
        self, group: dict[str, Any], model: nn.Module | None, others: Sequence[Mapping[str, Any]], usual_rate: Any
    ) -> list[dict[str, Any]]:
        """What takes the place of a group that is added later. Its options stand in for those of `for_model`."""
        given = group.get("params")
        if not isinstance(given, Iterable) or isinstance(given, set):
            return [group]  # which torch refuses
        items = [given] if isinstance(given, torch.Tensor) else list(given)
        model = nn.Module() if model is None else model
        names = {id(param): unwrapped(name) for name, param in model.named_parameters()}
        named = [
            item if isinstance(item, tuple) else (names.get(id(item), f"group{len(others)}.{k}"), item)
            for k, item in enumerate(items)
        ]
        is_plain = all(isinstance(param, torch.Tensor) and not nn.parameter.is_lazy(param) for _, param in named)
        is_muons = is_plain and all(isinstance(item, tuple) and item[1].dim() > 1 for item in items)
        if self.flag in group or "param_names" in group or is_muons or not is_plain:
            group["params"] = items if "param_names" in group else named
            return [group]
        parts = groups(self._route_all(model, named, self._matches(model)), self.flag)
        if isinstance(rate := group.get("lr"), int | float):
            usual = [float(part.get("lr", usual_rate)) for part in parts]
            parts[0]["lr"] = rate
            for part, own in zip(parts[1:], usual[1:], strict=True):
                part[added_groups.RATIO] = own / usual[0] if usual[0] else 1.0
                part["lr"] = rate * part[added_groups.RATIO]
        return [group | part for part in reversed(parts)]

    def _route_all(
        self, model: nn.Module, named: Iterable[tuple[str, torch.Tensor]], matches: dict[str, set[int]]
    ) -> list[Route]:
        roles = Roles(model)
        routes = []
        for name, param in named:
            given: dict[str, Any] = {}
            for pattern, matched in matches.items():  # a later pattern wins
                if id(param) in matched:
                    given |= self.overrides[pattern]
            routes.append(self._route(name, param, roles.of(param), given))
        return routes

    def _route(self, name: str, param: torch.Tensor, finding: Finding, given: dict[str, Any]) -> Route:
        reason, by_head = finding.reason, None
        if given.get(self.flag, finding.role is Role.HIDDEN):
            if self.split_heads and (by_head := fusion.by_head(finding.matrices, tuple(param.shape))):
                reason = by_head.what
            parts = (by_head or finding.matrices).options()
            options = {self.flag: True} | {k: x for k, x in parts.items() if self.rule == "muon" or k == "batched"}
        else:
            options = {self.flag: False, **self.adamw}
            if (key := _RATES.get(finding.role, "")) in self.rates:
                options["lr"] = self.rates[key]
        if not finding.decays:
            options["weight_decay"] = 0.0
        if "split" in given:
            options.pop("split_repeats", None)
        options |= given
        if not given.keys().isdisjoint((self.flag, "split", "batched")):
            reason = f"overridden; {reason}"
        self.reasons[unwrapped(name)] = (options[self.flag], split_of(options, self.rule), reason)
        return Route(name, param, finding.role, options, by_head is not None)

    def _matches(self, model: nn.Module) -> dict[str, set[int]]:
        """For each override, the `id` of each parameter that it names."""
        named = [(unwrapped(name), param) for name, param in model.named_parameters(remove_duplicate=False)]
        return {
            pattern: {id(param) for name, param in named if fnmatch.fnmatchcase(name, plain)}
            for pattern, plain in zip(self.overrides, map(unwrapped, self.overrides), strict=True)
        }

    def _without_effect(
        self, routes: list[Route], matches: dict[str, set[int]], options_of: Mapping[bool, Collection[str]]
    ) -> Iterable[str]:
        uses_muon = {id(route.param): bool(route.options[self.flag]) for route in routes}
        if not any(uses_muon.values()):
            yield (
                f"{self._title}.for_model found no hidden matrix with both sides of 8 or more, so AdamW trains "
                "everything: print optimizer.routing for the reasons, and use overrides= to send a tensor to "
                f"{self._title}"
            )
        yield from _unused("adamw=", self.adamw, {False}, options_of, self._title)
        for pattern, options in self.overrides.items():
            rules = {uses_muon[key] for key in matches[pattern] if key in uses_muon}
            yield from _unused(f"the override {pattern!r}", options, rules or {True, False}, options_of, self._title)
        roles = {route.role for route in routes if not route.options[self.flag]}
        for role, key in _RATES.items():
            if key in self.rates and role not in roles:
                tied = " (a head that is tied to an embedding has embedding_lr)" if key == "head_lr" else ""
                yield f"{key} has no effect: AdamW trains no {role.name.lower()} of this model{tied}"
        if self.split_heads and not any(route.is_split_by_head for route in routes):
            yield "split_heads has no effect: no attention module says how many heads it has; use overrides= with split"


def _unused(
    where: str, options: Iterable[str], rules: set[bool], options_of: Mapping[bool, Collection[str]], title: str
) -> Iterable[str]:
    valid = {key for use_muon in rules for key in options_of[use_muon]}
    names = " or ".join(title if use_muon else "AdamW" for use_muon in sorted(rules))
    for key in options:
        if key not in valid:
            hint = checks.nearest(str(key), valid)
            yield f"{key!r} in {where} has no effect, as it is no option of {names} groups; did you mean {hint!r}?"


def groups(routes: Iterable[Route], flag: str) -> list[dict[str, Any]]:
    """One for each set of options, with AdamW's last."""
    by_options: dict[str, dict[str, Any]] = {}
    for route in routes:
        group = by_options.setdefault(repr(sorted(route.options.items())), route.options | {"params": []})
        group["params"].append((route.name, route.param))
    return sorted(by_options.values(), key=lambda group: not group[flag])


def table(named: Iterable[tuple[str, torch.Tensor, Mapping[str, Any]]], router: Router | None, rule: str) -> Routing:
    """Of each name, parameter and group. A reason is shown only while the group still does what was decided."""
    rows = []
    for name, param, group in named:
        use_muon, split, reason = router.reasons.get(unwrapped(name), (None, "", "")) if router else (None, "", "")
        if (use_muon, split) != (group.get(f"use_{rule}", True), split_of(group, rule)):
            reason = "as its group says" if use_muon is None else "as a checkpoint or an edit has set it"
        rows.append(Row.of(name, () if nn.parameter.is_lazy(param) else param.shape, group, rule, reason))
    return Routing(rows)
