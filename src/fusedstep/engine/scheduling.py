"""Applies a `schedule=` that is a dict. Its keys name numbers of the groups, as "momentum" and "head.betas[0]" do."""

from __future__ import annotations

import numbers
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from fusedstep.util import checks

Schedules = Mapping[str, Callable[[int], float]]

_KEY = re.compile(r"(?:(.+)\.)?(\w+)(?:\[(\d{1,3})\])?")


class ScheduledNumber(NamedTuple):
    group: str | None  # its index or its "name"; None for all
    option: str
    item: int | None  # of an option that is a tuple

    def selects(self, index: int, group: Mapping[str, Any]) -> bool:
        return self.group is None or self.group in (str(index), group.get("name"))

    def number_in(self, group: Mapping[str, Any]) -> float | None:
        value = checks.as_tuple(group.get(self.option))
        if self.item is not None:
            value = value[self.item] if isinstance(value, tuple | list) and self.item < len(value) else None
        value = checks.unboxed(value)
        return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else None


@cache
def _target(key: str) -> ScheduledNumber:
    if (match := _KEY.fullmatch(key)) is None:
        raise ValueError(f"invalid key of schedule: {checks.shown(key)} (write 'momentum', 'betas[0]' or '1.lr')")
    return ScheduledNumber(match[1], match[2], None if match[3] is None else int(match[3]))


def of_options(schedule: object) -> Schedules:
    """The part of a `schedule=` that is not for learning rates."""
    given = schedule if isinstance(schedule, dict) else {}
    return {key: each for key, each in given.items() if _target(key).option != "lr"}


def _factor(schedules: Schedules, key: str, step: int) -> float:
    return checks.number(f"schedule factor of {key!r} at step {step}", schedules[key](step))


def rates(schedules: Schedules, groups: Sequence[Mapping[str, Any]], given: list[float], step: int) -> list[float]:
    for key in schedules:
        if (target := _target(key)).option == "lr":
            factor = _factor(schedules, key, step)
            given = [rate * factor if target.selects(g, groups[g]) else rate for g, rate in enumerate(given)]
    return given


def options(schedules: Schedules, groups: Sequence[dict[str, Any]], step: int) -> list[dict[str, Any]]:
    """Copies of the groups, with their options as they are at this step."""
    copies = [dict(group) for group in groups]
    for key in schedules:
        target, factor = _target(key), _factor(schedules, key, step)
        for g, group in enumerate(copies):
            if not target.selects(g, group) or (number := target.number_in(group)) is None:
                continue
            if target.item is None:
                group[target.option] = number * factor
            else:
                items = group[target.option] = list(checks.as_tuple(group[target.option]))
                items[target.item] = number * factor
    return copies


def check(schedules: Schedules, groups: Sequence[Mapping[str, Any]], constant: Collection[str]) -> None:
    """Each key must name a number that the groups have. `constant` are those that a schedule must not change."""
    for key in schedules:
        target = _target(key)
        if not {target.option, f"{target.option}[{target.item}]"}.isdisjoint(constant):
            raise ValueError(f"{key!r} cannot have a schedule: the optimizer's state depends on its value")
        chosen = [group for g, group in enumerate(groups) if target.selects(g, group)]
        found = [target.number_in(group) for group in chosen or groups]
        if all(number is None for number in found):
            valid = sorted({name for group in chosen or groups for name in _numbers_of(group)})
            hint = checks.nearest(key, valid)
            raise ValueError(f"the schedule's key {key!r} names no number of a group; did you mean {hint!r}?")
        if not chosen:
            message = f"has no effect until a group has the index or the 'name' {target.group!r}"
            warnings.warn(f"the schedule of {key!r} {message}", stacklevel=4)
        elif not any(found) and target.option != "lr":
            warnings.warn(f"the schedule of {key!r} has no effect, as it is a factor on 0", stacklevel=4)


def _numbers_of(group: Mapping[str, Any]) -> list[str]:
    targets = [ScheduledNumber(None, key, item) for key in group if key != "params" for item in (None, 0, 1, 2)]
    found = [target for target in targets if target.number_in(group) is not None]
    return [each.option if each.item is None else f"{each.option}[{each.item}]" for each in found]
