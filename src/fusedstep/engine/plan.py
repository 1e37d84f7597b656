"""A plan is the work of a step, as a list of typed items. This module runs it and prints it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar

from fusedstep.backends.items import HostCall, Item, Kernel, Launcher


@dataclass(frozen=True)
class Meeting:
    """A point at which the plans of a Stepper's optimizers wait for each other, and join some of their singles."""

    kind: ClassVar[str] = "meeting"
    name: str
    orders: Mapping[str, float]  # each of these singles becomes the norm of this order over all optimizers


class Plan:
    def __init__(self, items: Iterable[Item | Meeting]) -> None:
        self.items = tuple(items)
        self.meetings: list[Meeting] = []
        self._sections: list[list[Callable[[], object]]] = [[]]
        for launcher, neighbours in groupby(self.items, _launcher_of):
            if launcher is not None:
                launches = [launch for item in neighbours if isinstance(item, Kernel) for launch in item.launches]
                self._sections[-1].append(launcher.join(launches))
                continue
            for item in neighbours:
                if isinstance(item, Meeting):
                    self.meetings.append(item)
                    self._sections.append([])
                else:
                    self._sections[-1].append(item.function)

    def run(self, section: int = 0) -> None:
        """Runs the items after that many meetings, up to the next one. A lone optimizer's plan has no meeting."""
        for call in self._sections[section]:
            call()

    def first_host_call(self) -> HostCall | None:
        """A plan that has none can be captured in a CUDA graph."""
        return next((item for item in self.items if isinstance(item, HostCall)), None)

    def __str__(self) -> str:
        lines = []
        for launcher, neighbours in groupby(self.items, _launcher_of):
            if launcher is None:
                lines += [f"{item.kind:<12}{item.name}" for item in neighbours]
            else:
                lines.append(f"{'one call':<12}{launcher}")
                lines += [f"  {item.kind:<10}{item.name}" for item in neighbours]
        return "\n".join(lines)


def _launcher_of(item: Item | Meeting) -> Launcher | None:
    return item.launcher if isinstance(item, Kernel) else None
