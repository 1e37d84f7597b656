"""Moments with one number for the whole optimizer. They are kept in every parameter group, where users read them."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch

from fusedstep.backends.base import Fields
from fusedstep.compiler.rule import Rule
from fusedstep.engine.params import Groups
from fusedstep.util import checks, devices


class SharedMoments:
    def __init__(self, rules: Iterable[Rule], groups: Groups, fields: Fields) -> None:
        self._starts = {m.key: m.fill for rule in rules for m in rule.moments() if m.per == "optimizer"}
        self._groups, self._fields = groups, fields

    def __bool__(self) -> bool:
        return bool(self._starts)

    def send(self) -> None:
        if devices.is_capturing():
            raise RuntimeError(
                f"this step cannot be captured in a CUDA graph: the host keeps {', '.join(self._starts)}"
            )
        for key, start in self._starts.items():
            value = checks.number(key, self._groups.dicts[0].get(key, start), low=-math.inf)
            self._fields(f"old.{key}").fill_(value)

    def fetch(self) -> None:
        """On a GPU this waits for the step."""
        numbers = torch.stack([self._fields("go"), *(self._fields(f"new.{key}") for key in self._starts)]).cpu().numpy()
        for index in numbers[0].nonzero()[0][:1]:
            for group in self._groups.dicts:
                group.update(zip(self._starts, numbers[1:, index].tolist(), strict=True))
