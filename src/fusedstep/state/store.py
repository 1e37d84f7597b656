"""All that an optimizer remembers: each parameter's state, and its own progress."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fusedstep.state import progress
from fusedstep.state.buffer_averages import BufferAverages
from fusedstep.state.progress import Progress
from fusedstep.util import devices


class Store:
    """On a GPU the host learns a result after the step has returned. Any look at the store commits it first."""

    def __init__(self, seed: int) -> None:
        self._state: defaultdict[Any, Any] = defaultdict(dict)
        self._progress = progress.start(seed)
        self.buffers = BufferAverages()
        self.pending: deque[Callable[[], object]] = deque()  # each waits for the device, and enters what it has done
        self.follow_graphs: Callable[[Store], None] | None = None  # set once a CUDA graph may be replayed at any time

    @property
    def state(self) -> defaultdict[Any, Any]:
        if self.pending or self.follow_graphs:
            self.settle()
        return self._state

    @property
    def progress(self) -> Progress:
        if self.pending or self.follow_graphs:
            self.settle()
        return self._progress

    def is_empty(self) -> bool:
        """Whether no parameter has state. A wrapper may keep anything under keys of its own."""
        return not any(entry for key, entry in self.state.items() if isinstance(key, torch.Tensor))

    def settle(self) -> None:
        """Commits what the device has done. Nothing may wait during a capture, so then the store stays behind."""
        if devices.is_capturing():
            return
        for commit in tuple(self.pending):
            commit()
            if commit in self.pending:  # another thread may be looking too
                self.pending.remove(commit)
        follow_graphs = self.follow_graphs
        if follow_graphs is not None:
            self.follow_graphs = None  # it looks at the store itself
            try:
                follow_graphs(self)
            finally:
                self.follow_graphs = follow_graphs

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

    def retract(self, params: Iterable[torch.Tensor]) -> None:
        """Takes back the state that was made for an update which did not happen."""
        for param in params:
            self._state.pop(param, {}).clear()
