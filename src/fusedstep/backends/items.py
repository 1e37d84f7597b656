"""The kinds of item that a plan is made of. Back ends make some of them, and engine/plan.py runs them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeAlias


class Launcher(Protocol):
    """Starts the kernels of one back end on one device. As a string it names the two."""

    def join(self, launches: Sequence[Any]) -> Callable[[], object]:
        """One call that makes all these launches in order."""


@dataclass(frozen=True, eq=False)
class Kernel:
    """A compiled program, bound to addresses. Neighbours with the same launcher run as one native call."""

    kind: ClassVar[str] = "kernel"
    name: str
    launcher: Launcher
    launches: tuple[Any, ...]  # in the launcher's own form; they keep their tables alive

    @property
    def function(self) -> Callable[[], object]:
        return self.launcher.join(self.launches)


@dataclass(frozen=True, eq=False)
class TorchCall:
    """torch's own operations, which the host only queues."""

    kind: ClassVar[str] = "torch call"
    name: str
    function: Callable[[], object]


@dataclass(frozen=True, eq=False)
class Copy:
    """Moves fields between the host and a device, or between two devices."""

    kind: ClassVar[str] = "copy"
    name: str
    function: Callable[[], object]


@dataclass(frozen=True, eq=False)
class Collective:
    """Every rank has it at the same point of its plan, whichever gradients that rank has."""

    kind: ClassVar[str] = "collective"
    name: str
    function: Callable[[], object]


@dataclass(frozen=True, eq=False)
class HostCall:
    """Work that needs the host's own numbers at every step. A plan that has one cannot be captured in a CUDA graph."""

    kind: ClassVar[str] = "host call"
    name: str
    function: Callable[[], object]
    why: str  # the host is needed, for the message that refuses a capture


Item: TypeAlias = Kernel | TorchCall | Copy | Collective | HostCall
