"""The quick form of a plan's checks, for one set of tensors with gradients.

It makes the comparisons of `Slot.holds` for all of them at once, in native loops.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress, groupby
from operator import is_, itemgetter
from typing import Any

import numpy as np
import torch

from fusedstep import overlap, scan
from fusedstep.parallel import shards
from fusedstep.step.gradients import Gradients
from fusedstep.step.slot import Slot, look_of


class Guards:
    """Make it when every slot has just been found to hold. It writes the gradients' `addresses`, by place."""

    def __init__(
        self,
        slots: Sequence[Slot],
        state: Mapping[Any, Any],
        gradients: Gradients,
        is_plain: bool,
        addresses: np.ndarray,
    ) -> None:
        self._slots, self._present, self._is_plain, self._addresses = slots, gradients.present, is_plain, addresses
        self._params = [slot.param for slot in slots]
        # Looking a tensor up calls its Python `__hash__`, so the state is walked instead.
        by_param = {id(slot.param): slot for slot in slots if slot.layout}
        self._state_keys = list(state)
        self._is_ours = [id(key) in by_param for key in state]
        in_order = [by_param[id(key)] for key in compress(state, self._is_ours)]
        self._sizes = [len(slot.keys) for slot in in_order]  # a further key may be one that matters
        self._runs: list[tuple[Callable[[Any], Any], slice]] = []  # of entries with the same keys
        for keys, run in groupby(slot.layout.keys for slot in in_order if slot.layout):
            start = self._runs[-1][1].stop if self._runs else 0
            getter = itemgetter(*keys) if len(keys) > 1 else itemgetter(*keys, *keys)  # so that it gives a tuple
            self._runs.append((getter, slice(start, start + len(list(run)))))
        self._fingerprint = scan.fingerprint(self._written(state) or [])
        self._places = np.array([slot.place for slot in slots], np.int64)
        self._ranges = overlap.Ranges([span for slot in slots for span in slot.spans])
        self._locator = (
            scan.Locator(gradients.tensors, addresses, self._places, self._ranges) if gradients.were_ordinary else None
        )

    def check(self, state: Mapping[Any, Any], gradients: Gradients) -> list[torch.Tensor] | None:
        """The tensors that the step will write. None if anything has changed."""
        try:
            if gradients.present != self._present or (written := self._written(state)) is None:
                return None
            if scan.fingerprint(written) != self._fingerprint:
                return None
        except (
            KeyError,
            TypeError,
            AttributeError,
            RuntimeError,
        ):  # something that is no dense tensor has been put into the state
            return None
        is_located = self._locator is not None and self._locator.locate(gradients.tensors)
        return written if is_located or self._locate_slowly(gradients, written) else None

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

    def _locate_slowly(self, gradients: Gradients, written: list[torch.Tensor]) -> bool:
        """For gradients of any kind. One that lies in memory which the step writes is copied first."""
        gradients.normalise()
        pairs = list(zip(self._slots, gradients.tensors, strict=True))
        if any(look_of(tensor, slot.place in gradients.rows) != slot.gradient for slot, tensor in pairs):
            return False
        for slot, tensor in pairs:
            overlap.check_storage(f"the gradient of {slot.name}", tensor)
        starts, ends = np.array(list(map(overlap.span, gradients.tensors)), np.int64).reshape(-1, 2).T
        suspects = {k: gradients.tensors[k] for k in self._ranges.may_overlap(starts, ends).nonzero()[0].tolist()}
        for k in overlap.sharing(suspects, written) if suspects else ():
            gradients.tensors[k] = gradients.tensors[k].detach().clone()
            starts[k] = gradients.tensors[k].data_ptr()
        self._addresses[self._places] = starts
        return True
