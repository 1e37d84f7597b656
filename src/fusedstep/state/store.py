"""All that an optimizer remembers: each parameter's state, and its own progress."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fusedstep.state import progress
from fusedstep.state.buffer_averages import BufferAverages
from fusedstep.state.progress import Progress
from fusedstep.util import devices


class Store:
    """On a GPU the host learns a verdict after the step has returned. Any look at the store books that step first."""

    def __init__(self, seed: int) -> None:
        self._state: defaultdict[Any, Any] = defaultdict(dict)
        self._progress = progress.start(seed)
        self.buffers = BufferAverages()
        self._book: Callable[[], object] | None = None
        self._book_replays: Callable[[Store], None] | None = None
        self._created: dict[int, torch.Tensor] = {}

    @property
    def state(self) -> defaultdict[Any, Any]:
        if self._book is not None:
            self.settle()
        return self._state

    @property
    def progress(self) -> Progress:
        if self._book is not None:
            self.settle()
        return self._progress

    def is_empty(self) -> bool:
        """Whether no parameter has state. A wrapper may keep anything under keys of its own."""
        return not any(entry for key, entry in self.state.items() if isinstance(key, torch.Tensor))

    def settle(self) -> None:
        """Books what the device has done. Nothing may wait during a capture, so then the store stays behind."""
        if self._book is None or devices.is_capturing():
            return
        self._book()
        self._book = None
        if self._book_replays is not None:
            try:
                self._book_replays(self)
            finally:
                self._book = _nothing

    def watch(self, book_replays: Callable[[Store], None]) -> None:
        """A graph may be replayed at any time, so from now on every look calls `book_replays`."""
        self._book, self._book_replays = self._book or _nothing, book_replays

    def expect(self, book: Callable[[], object]) -> None:
        """`book` waits for a step's verdict, and enters it in the store."""
        self._book = book

    def replace(self, state: defaultdict[Any, Any] | None = None, record: Progress | None = None) -> None:
        self._state = self.state if state is None else state
        self._progress = self.progress if record is None else record

    def follow(self, groups: Sequence[Mapping[str, Any]]) -> Progress:
        """The progress, which a wrapper may have loaded straight into the groups."""
        own = self.progress
        found = groups[0].get(progress.KEY, own) if groups else own
        if found is not own:
            progress.read(found)
            self._progress = found
        return self._progress

    def put(self, param: torch.Tensor, entry: Mapping[Any, Any]) -> None:
        """The parameter's dict stays the same one, as the user may hold it."""
        live = self.state.setdefault(param, {})
        live.clear()
        live.update(entry)

    def note_created(self, params: dict[int, torch.Tensor]) -> None:
        """These, by place, were given state for a step that may yet be skipped."""
        self._created |= params

    def take_created(self) -> dict[int, torch.Tensor]:
        created, self._created = self._created, {}
        return created

    def retract(self, params: Iterable[torch.Tensor]) -> None:
        """Takes back the state that was made for an update which did not happen."""
        for param in params:
            self._state.pop(param, {}).clear()


def _nothing() -> None:
    pass
