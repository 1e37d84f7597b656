"""The quick form of a plan's checks.

It makes the comparisons of `Slot.holds` for all tensors at once, in native loops. It also watches the tensors that
have no gradient at this step, so that one which has a gradient at the next needs no checks of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress, filterfalse, groupby
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedstep.engine.gradients import Gradients
from fusedstep.engine.guards import scan
from fusedstep.engine.guards.checked import Slot, look_of
from fusedstep.parallel import shards
from fusedstep.util import overlap, wrappers

_LOOK: tuple[Callable[[torch.Tensor], object], ...] = (  # the fields of `scan.Look`, each read without a Python call
    *map(attrgetter, ("dtype", "device", "shape")),
    torch.Tensor.stride,
    torch.Tensor.is_neg,
)
_KEPT = 64  # selections: the buckets of a backward come round again, and so do the turns of a GAN


class Selection(NamedTuple):
    """The tensors that have gradients at one step."""

    present: list[bool]  # by place
    slots: list[Slot]
    indices: np.ndarray
    is_written: bytes | None  # a flag for each watched array; None if all are
    locator: scan.Locator | None


class Guards:
    """Make it when every slot has just been found to hold. It writes the gradients' `addresses`, by place."""

    def __init__(self, slots: Sequence[Slot], state: Mapping[Any, Any], is_plain: bool, addresses: np.ndarray) -> None:
        self._watched, self._is_plain, self._addresses = slots, is_plain, addresses
        self._params = [slot.param for slot in slots]
        self.chosen: Selection | None = None  # at the last check
        self._selections: dict[bytes, Selection] = {}
        # Looking a tensor up calls its Python `__hash__`, so the state is walked instead.
        by_param = {id(slot.param): slot for slot in slots if slot.layout}
        self._state_keys = list(state)
        self._is_ours = [id(key) in by_param for key in state]
        in_order = [by_param[id(key)] for key in compress(state, self._is_ours)]
        self._sizes = [len(slot.keys) for slot in in_order]  # a further key may be one that matters
        self._runs: list[tuple[Callable[[Any], Any], slice]] = []  # of entries with the same keys
        for keys, run in groupby([slot.layout.keys for slot in in_order if slot.layout]):
            start = self._runs[-1][1].stop if self._runs else 0
            getter = itemgetter(*keys) if len(keys) > 1 else itemgetter(*keys, *keys)  # so that it gives a tuple
            self._runs.append((getter, slice(start, start + len(list(run)))))
        self._fingerprint = scan.fingerprint(self._written(state) or [])
        self._ranges = overlap.Ranges([span for slot in slots for span in slot.spans])
        self._all_places = np.array([slot.index for slot in slots], np.int64)
        counts = [max(len(slot.layout.keys), 2) for slot in in_order if slot.layout]
        of_arrays = np.repeat(np.array([slot.index for slot in in_order], np.int64), counts)
        self._owners = np.concatenate([self._all_places, of_arrays])  # the place of each tensor that `_written` gives
        self._looks = [slot.gradient for slot in slots]

    def check(self, state: Mapping[Any, Any], gradients: Gradients) -> list[torch.Tensor] | None:
        """The tensors that the step will write. None if anything has changed."""
        if (written := self._unchanged(state)) is None:
            return None
        if (chosen := self.chosen) is None or gradients.present != chosen.present:
            if (chosen := self._select(gradients)) is None:
                return None
            self.chosen = chosen
        if chosen.is_written is not None:
            written = list(compress(written, chosen.is_written))
        is_located = chosen.locator is not None and chosen.locator.locate(gradients.tensors)
        return written if is_located or self._locate_slowly(chosen, gradients, written) else None

    def vouched_for(self, state: Mapping[Any, Any]) -> set[Slot]:
        """The slots whose weights and state are known to be as they were: all that it watches, or none."""
        return set() if self._unchanged(state) is None else set(self._watched)

    def _unchanged(self, state: Mapping[Any, Any]) -> list[torch.Tensor] | None:
        try:
            written = self._written(state)
            return written if written is not None and scan.fingerprint(written) == self._fingerprint else None
        except (KeyError, TypeError, AttributeError, RuntimeError):  # something that is no dense tensor is in the state
            return None

    def _select(self, gradients: Gradients) -> Selection | None:
        """None if a tensor that has a gradient is not watched."""
        if (key := bytes(gradients.present)) in self._selections:
            return self._selections[key]
        present = np.frombuffer(key, bool)
        chosen, tensors = present[self._all_places], gradients.tensors
        if chosen.sum() != len(tensors):
            return None
        gradients.normalise()
        slots, indices, locator = list(compress(self._watched, chosen.tolist())), self._all_places[chosen], None
        if gradients.were_ordinary:
            looks = zip(*(map(read, tensors) for read in _LOOK), strict=True)
            if list(looks) == list(compress(self._looks, chosen.tolist())):
                locator = scan.Locator(tensors, self._addresses, indices, self._ranges)
        is_written = None if chosen.all() else present[self._owners].tobytes()
        selection = Selection(gradients.present, slots, indices, is_written, locator)
        if len(self._selections) < _KEPT:
            self._selections[key] = selection
        return selection

    def _written(self, state: Mapping[Any, Any]) -> list[torch.Tensor] | None:
        if len(state) != len(self._state_keys) or not all(map(is_, state, self._state_keys)):
            return None
        entries = list(compress(state.values(), self._is_ours))
        if list(map(len, entries)) != self._sizes:
            return None
        tensors = self._params.copy()
        for getter, run in self._runs:
            tensors += chain.from_iterable(map(getter, entries[run]))
        return tensors if self._is_plain else shards.all_local(tensors)

    def _locate_slowly(self, chosen: Selection, gradients: Gradients, written: list[torch.Tensor]) -> bool:
        """For gradients of any kind. One that lies in memory which the step writes is copied first."""
        gradients.normalise()
        pairs = list(zip(chosen.slots, gradients.tensors, strict=True))
        if any(look_of(tensor, slot.index in gradients.rows) != slot.gradient for slot, tensor in pairs):
            return False
        for slot, tensor in pairs:
            overlap.check_storage(f"the gradient of {slot.name}", tensor)
        starts, ends = np.array(list(map(overlap.span, gradients.tensors)), np.int64).reshape(-1, 2).T
        suspects = {k: gradients.tensors[k] for k in self._ranges.may_overlap(starts, ends).nonzero()[0].tolist()}
        for k in overlap.sharing(suspects, filterfalse(wrappers.is_subclass, written)) if suspects else ():
            gradients.tensors[k] = gradients.tensors[k].detach().clone()
            starts[k] = gradients.tensors[k].data_ptr()
        self._addresses[chosen.indices] = starts
        return True
