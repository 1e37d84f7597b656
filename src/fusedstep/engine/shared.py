"""Moments with one number for the whole optimizer, such as Prodigy's `d`.

One object owns them. Every parameter group shows them, as that is where users and checkpoints read and set them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import torch
import torch.distributed as dist

from fusedstep.backends.items import HostCall, Item
from fusedstep.engine.buffers import Buffers
from fusedstep.parallel import ranks
from fusedstep.util import checks


class SharedNumbers:
    def __init__(self) -> None:
        self.groups: Sequence[dict[str, Any]] = []  # the live ones
        self._values: dict[str, float] = {}
        self._shown_in: list[dict[str, Any]] = []

    def read(self, starts: Mapping[str, float], buffers: Buffers) -> list[Item]:
        """What puts the numbers among a step's inputs. `starts` has each one's first value."""
        if not starts:
            return []
        keys = ", ".join(starts)
        return [HostCall(f"read {keys}", partial(self._read, starts, buffers), f"the host keeps {keys}")]

    def write(self, starts: Mapping[str, float], buffers: Buffers, groups: Sequence[dist.ProcessGroup]) -> list[Item]:
        """What takes the new numbers from a step. On a GPU it waits for that step.

        A rank that has updated nothing takes them from another in these groups.
        """
        if not starts:
            return []
        keys = ", ".join(starts)
        columns = [buffers.field(name) for name in ("go", *(f"new.{key}" for key in starts))]
        return [
            HostCall(f"write {keys}", partial(self._write, list(starts), columns, groups), f"the host keeps {keys}")
        ]

    def _read(self, starts: Mapping[str, float], buffers: Buffers) -> None:
        for key, start in starts.items():
            shown = [*map(methodcaller("get", key), self.groups)]
            if key not in self._values or shown.count(self._values[key]) < len(shown):
                self._values[key] = checks.number(key, self._edited(key, start), low=-math.inf)
                for group in self._shown_in:  # or, at a second read, those that were not edited would seem to be
                    group[key] = self._values[key]
            buffers.inputs.columns[f"old.{key}"][0] = self._values[key]

    def _edited(self, key: str, start: float) -> object:
        """A group that showed the number and now has another was edited. A group that is new says nothing."""
        known = {*map(id, self._shown_in)}
        earlier = [group for group in self.groups if id(group) in known]
        if not earlier or key not in self._values:
            return self.groups[0].get(key, start)
        own = self._values[key]
        return next((group[key] for group in earlier if group.get(key, own) != own), own)

    def _write(self, keys: list[str], columns: list[torch.Tensor], groups: Sequence[dist.ProcessGroup]) -> None:
        numbers = _first_updated(torch.stack(columns).cpu().T)
        for others in groups:
            numbers = _first_updated(ranks.gather(numbers, others))
        is_updated, *values = numbers.tolist()
        if is_updated:
            self._values.update(zip(keys, values, strict=True))
        self._shown_in = list(self.groups)
        for group in self._shown_in:
            group.update(self._values)


def _first_updated(rows: torch.Tensor) -> torch.Tensor:
    """Each row begins with its flag. If none is set, it is the first row."""
    return rows[int(rows[:, 0].numpy().argmax())]
