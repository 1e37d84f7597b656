"""What the engine keeps between steps, and what it reads from the optimizer at the start of each."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from operator import is_
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch

from fusedstep import spike_guard
from fusedstep.engine import pool, progress
from fusedstep.engine.options import GroupOptions, Settings
from fusedstep.engine.progress import Progress
from fusedstep.engine.roster import Roster
from fusedstep.report import DivergedError, StepReport

if TYPE_CHECKING:
    from fusedstep.engine.plan import Plan

_NO_OPTIONS = ("params", "param_names", progress.KEY)


def _is_fixed(value: object) -> bool:
    return all(map(_is_fixed, value)) if isinstance(value, tuple) else isinstance(value, float | int | str | None)


class Engine:
    """All that changes lives in this one object, as some trainers' wrappers keep attribute writes to themselves."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.state: defaultdict[torch.Tensor, Any] = defaultdict(dict)
        self.progress = progress.start(settings.seed)
        self.report: StepReport | None = None
        self.plans: dict[int | None, Plan] = {}  # None: all parameters; a place: that one, inside backward
        self.pending: Callable[[], object] | None = None  # books the last step, once its verdict has reached the host
        self.failure: DivergedError | None = None
        self.delegate: Callable[[bool], None] | None = None  # told the verdict, it updates in place of the kernels
        self.epoch: int | None = None  # counts changes to the state's structure; None if others can make them too
        self.in_hooks = False
        self.view: str | None = None  # the context that has replaced the weights
        self._model_names: Mapping[int, str] = {}
        self._roster: Roster | None = None
        self._options: tuple[list[GroupOptions], list[tuple[object, ...]]] = [], []
        self._read_from: list[object] = []
        self._warned: set[str] = set()
        self._warnings: list[str] = []

    def __getstate__(self) -> tuple[Settings, Progress, list[tuple[torch.Tensor, Any]]]:
        self.settle()
        state = [(param, {k: pool.detached(v) for k, v in entry.items()}) for param, entry in self.state.items()]
        return self.settings, self.progress, state

    def __setstate__(self, saved: tuple[Settings, Progress, list[tuple[torch.Tensor, Any]]]) -> None:
        Engine.__init__(self, saved[0])
        self.progress = saved[1]
        self.state.update(saved[2])

    def settle(self) -> None:
        pending, self.pending = self.pending, None
        if pending is not None:
            pending()

    def note_change(self) -> None:
        if self.epoch is not None:
            self.epoch += 1

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warnings.append(message)

    def give_warnings(self) -> None:
        while self._warnings:
            warnings.warn(self._warnings.pop(0), RuntimeWarning, stacklevel=2)

    def use_names(self, names: Mapping[int, str]) -> None:
        self._model_names, self._roster = names, None

    def roster(self, groups: list[dict[str, Any]]) -> Roster:
        if self._roster is None or not self._roster.describes(groups):
            self._roster = Roster.of(groups, self._model_names)
        return self._roster

    def options(self, owner: Owner) -> tuple[list[GroupOptions], list[tuple[object, ...]]]:
        """Each group's options and their static part. They are read again whenever a value may have changed."""
        groups = owner.param_groups
        values = [self.settings, *(x for group in groups for item in group.items() for x in item)]
        if len(values) != len(self._read_from) or not all(map(is_, values, self._read_from)):
            options = [owner._options(group) for group in groups]
            self._options = options, [group.static() for group in options]
            # A tensor or a list can change while it stays the same object.
            fixed = all(_is_fixed(value) for group in groups for key, value in group.items() if key not in _NO_OPTIONS)
            self._read_from = values if fixed else []
        return self._options

    def current_progress(self, groups: list[dict[str, Any]]) -> Progress:
        """Follows a record that a wrapper has loaded straight into the groups."""
        found = groups[0].get(progress.KEY, self.progress) if groups else self.progress
        if found is not self.progress:
            progress.read(found)
            self.progress = cast(Progress, found)
        return self.progress


class Owner(Protocol):
    """The optimizer, as the engine sees it."""

    _engine: Engine

    @property
    def param_groups(self) -> list[dict[str, Any]]: ...

    def _options(self, group: dict[str, Any]) -> GroupOptions: ...


@dataclass(frozen=True, eq=False)
class Survey:
    """An optimizer as it stands before a step."""

    engine: Engine
    state: MutableMapping[torch.Tensor, Any]
    roster: Roster
    options: list[GroupOptions]
    statics: list[tuple[object, ...]]
    rates: list[float]  # of each group, for the coming update
    progress: Progress
    is_empty: bool  # no parameter has any state yet

    @classmethod
    def of(cls, owner: Owner) -> Survey:
        engine, groups = owner._engine, owner.param_groups
        engine.settle()
        record = engine.current_progress(groups)
        options, statics = engine.options(owner)
        factor = engine.settings.factor(record["step"] + 1)
        rates = [group.lr * factor for group in options]
        is_empty = not any(engine.state.values())
        return cls(engine, engine.state, engine.roster(groups), options, statics, rates, record, is_empty)

    @cached_property
    def spike_threshold(self) -> float:
        guard = self.engine.settings.spike_guard
        return spike_guard.threshold(guard, progress.read_history(self.progress["accepted"])) if guard else math.inf

    def shown_rates(self) -> list[float]:
        """The rates with a rule's own schedule in them."""
        count = self.progress["step"] + 1
        return [rate * group.rule.own_factor(count) for rate, group in zip(self.rates, self.options, strict=True)]
