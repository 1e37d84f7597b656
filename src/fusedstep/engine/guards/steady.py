"""The checks of a steady step.

They make the comparisons of `CheckedTensor.holds` for all tensors at once, in native loops. Only the tensors that have
a gradient are looked at, so an idle one costs nothing here, and is compared when it next has one.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping
from itertools import chain, compress, count, filterfalse
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch

from fusedstep.engine.gradients import Gradients
from fusedstep.engine.guards import scan
from fusedstep.engine.guards.checked import NOT_A_TENSOR, CheckedTensor
from fusedstep.parallel import shards
from fusedstep.util import overlap, wrappers

_KEPT = 64  # selections: the buckets of a backward come round again, and so do the turns of a GAN


def _each(tensors: list[CheckedTensor], attribute: str) -> Iterable[Any]:
    return map(attrgetter(attribute), tensors)


class Selection:
    """What is expected of the tensors that have gradients at one step. It is made with no Python call for each."""

    def __init__(
        self,
        present: list[bool],
        tensors: list[CheckedTensor],
        positions: list[int],
        addresses: np.ndarray,
        written: overlap.Ranges,
    ) -> None:
        self.present = present
        self.tensors = tensors
        self.indices: list[int] = [*_each(tensors, "index")]
        self.params: list[torch.Tensor] = [*_each(tensors, "param")]
        self.positions = positions  # of their entries in the optimizer's state
        self.keys = [*chain.from_iterable(_each(tensors, "keys"))]
        is_ours = [*chain.from_iterable(_each(tensors, "is_ours"))]
        self.is_ours = None if all(is_ours) else is_ours  # for each key; the others are the user's
        self.watch = scan.Watch(b"".join(chain(_each(tensors, "weight_seen"), _each(tensors, "state_seen"))))
        self.locator = scan.Locator(b"".join(_each(tensors, "gradient_seen")), addresses, self.indices, written)


class Guards:
    """The tensors that have been checked. It writes their gradients' `addresses`, by the parameter's index."""

    def __init__(self, count: int, is_plain: bool, addresses: np.ndarray) -> None:
        self._is_plain = is_plain
        self._addresses = addresses
        self._by_index: list[Any] = [None] * count
        self._spans = array("q")
        self._written = overlap.Ranges(self._spans)  # by a step on any of the tensors
        # Looking a tensor up in the state would call its Python `__hash__`, so entries are found by their position.
        self._state_keys: list[object] = []
        self._positions: dict[int, int] = {}  # by the key's `id`
        self._selections: dict[bytes, Selection] = {}
        self.chosen: Selection | None = None  # at the last check
        self.may_be_stale = False  # a gradient lay where an idle tensor was, which may have moved since

    def add(self, tensors: Iterable[CheckedTensor]) -> None:
        for tensor in tensors:
            self._by_index[tensor.index] = tensor
            self._spans.extend(chain.from_iterable(tensor.spans))
        self._written = overlap.Ranges(self._spans)
        self._selections = {}
        self.chosen = None

    def check(self, state: Mapping[Any, Any], gradients: Gradients) -> list[torch.Tensor] | None:
        """The tensors that the step will write. None if one of those with a gradient is new, or has changed."""
        if len(state) != len(self._state_keys) or not all(map(is_, state, self._state_keys)):
            self._follow_keys(state)
        chosen = self.chosen
        if chosen is None or gradients.present != chosen.present:
            chosen = self._select(state, gradients)
            if chosen is None:
                return None
        written = self._unchanged(state, chosen)
        if written is None:
            return None
        is_located = self._is_plain and chosen.locator.locate(gradients.tensors)
        if not (is_located or self._locate_slowly(chosen, gradients, written)):
            return None
        self.chosen = chosen
        return written

    def _unchanged(self, state: Mapping[Any, Any], chosen: Selection) -> list[torch.Tensor] | None:
        """The weights and the state of the chosen tensors, if they are as they were."""
        entries = [*state.values()]
        keys: list[object] = []
        values: list[torch.Tensor] = []
        try:
            for position in chosen.positions:
                keys += entries[position]
                values += entries[position].values()
            written = chosen.params + (values if chosen.is_ours is None else [*compress(values, chosen.is_ours)])
            if not self._is_plain:
                written = shards.all_local(written)
            return written if keys == chosen.keys and chosen.watch.matches(written) else None
        except NOT_A_TENSOR:
            return None

    def _follow_keys(self, state: Mapping[Any, Any]) -> None:
        self._state_keys = [*state]
        self._positions = dict(zip(map(id, state), count()))
        self._selections = {}
        self.chosen = None

    def _select(self, state: Mapping[Any, Any], gradients: Gradients) -> Selection | None:
        key = bytes(gradients.present)
        if key in self._selections:
            return self._selections[key]
        tensors = [*compress(self._by_index, gradients.present)]
        if None in tensors:
            return None
        if self._written.may_overlap_each_other():  # then they may take turns, but not step together
            if not all(tensor.holds(state.get(tensor.param)) for tensor in tensors):
                return None
            check_disjoint(tensors, {tensor.index: state.get(tensor.param, {}) for tensor in tensors})
        ids = [*map(id, compress(_each(tensors, "param"), _each(tensors, "keys")))]
        if not all(map(self._positions.__contains__, ids)):
            return None
        positions = [*map(self._positions.__getitem__, ids)]
        selection = Selection(gradients.present, tensors, positions, self._addresses, self._written)
        if len(self._selections) < _KEPT:
            self._selections[key] = selection
        return selection

    def _locate_slowly(self, chosen: Selection, gradients: Gradients, written: list[torch.Tensor]) -> bool:
        """For gradients of any kind. One that lies in memory which the step writes is copied first."""
        gradients.normalise()
        if not gradients.rows and chosen.locator.locate(gradients.tensors):
            return True
        pairs = list(zip(chosen.tensors, gradients.tensors, strict=True))
        if not all(tensor.expects(gradients) for tensor in chosen.tensors):
            return False
        for tensor, gradient in pairs:
            overlap.check_storage(f"the gradient of {tensor.name}", gradient)
        starts, ends = np.array(list(map(overlap.span, gradients.tensors)), np.int64).reshape(-1, 2).T
        suspects = {k: gradients.tensors[k] for k in self._written.may_overlap(starts, ends).nonzero()[0].tolist()}
        if suspects:
            shared = overlap.sharing(suspects, filterfalse(wrappers.is_subclass, written))
            self.may_be_stale = len(shared) < len(suspects) and False in gradients.present
            for k in shared:
                starts[k] = gradients.copy(k).data_ptr()
        self._addresses[chosen.indices] = starts
        return True


def check_disjoint(tensors: list[CheckedTensor], entries: Mapping[int, Mapping[Any, Any]]) -> None:
    """Raises if the weights and the state of these tensors overlap anywhere. `entries` have the state, by index."""
    if overlap.Ranges([span for tensor in tensors for span in tensor.spans]).may_overlap_each_other():
        overlap.check_disjoint(named for tensor in tensors for named in tensor.labelled(entries[tensor.index]))
