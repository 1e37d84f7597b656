"""Tells whose gradients a Stepper finds in `.grad`, when it did not put them there itself."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from fusedstep.compat import internals
from fusedstep.parallel import shards
from fusedstep.parallel.replicas import LocalGradients

_all: weakref.WeakSet[Ownership] = weakref.WeakSet()
_lock = threading.Lock()

_R = TypeVar("_R")
_Mark = tuple[weakref.ref[torch.Tensor], int]


class Ownership:
    """One Stepper's knowledge of them. Those that another Stepper's backward has left are foreign."""

    def __init__(self, local_gradients: LocalGradients, warn: Callable[[str, str], None]) -> None:
        self.are_expected = False  # the user has asked for the loss scale, to make gradients by hand
        self._local_gradients, self._warn, self._has_warned = local_gradients, warn, False
        self._params: Sequence[torch.Tensor] = ()
        self._thread = threading.get_ident()
        self._foreign: dict[int, _Mark] = {}
        self._own: dict[int, _Mark] = {}  # what was there when another Stepper's backward began
        self._is_mixed = False  # such a backward has added to gradients that were there
        with _lock:
            _all.add(self)

    def watch(self, params: Sequence[torch.Tensor]) -> None:
        self._params, self._thread = params, threading.get_ident()

    def reset(self) -> None:
        """When `.grad` has been emptied."""
        self.are_expected = self._is_mixed = False
        self._foreign, self._own = {}, {}

    def meet(self, drops_foreign: bool) -> bool:
        """Whether there are gradients that this Stepper did not make, but that will count."""
        if drops_foreign and self._foreign:
            self.drop_foreign()
        if not (found := self._local_gradients.find(self._params)):
            return False
        is_doubtful = self._is_mixed or (not self.are_expected if drops_foreign else bool(self._still_foreign()))
        if is_doubtful and not self._has_warned and not all(map(_is_zero, found.values())):
            self._has_warned = True
            self._warn(
                "outside gradients",
                "the Stepper found gradients in .grad that it did not make, and counts them. If they are another "
                "loss's, call zero_grad() first. If they are meant to count, make them from stepper.scale(loss).",
            )
        return True

    def drop_foreign(self) -> None:
        if self._foreign:
            untouched = self._still_foreign()
            self._local_gradients.clear([param for param in self._params if id(param) in untouched])
            self._is_mixed |= not self._foreign.keys().isdisjoint(self._gradients())
            self._foreign = {}

    def during(self, backward: Callable[[], _R]) -> _R:
        """Runs this Stepper's backward, and tells the others which gradients it has left on their parameters."""
        if len(_all) == 1:
            return backward()
        with _lock:
            others = [other for other in _all if other is not self and other._thread == threading.get_ident()]
        for other in others:
            foreign = other._still_foreign()
            other._own = {key: _mark(grad) for key, grad in other._gradients().items() if key not in foreign}
        try:
            result = backward()
            for other in others:
                if other._gradients().keys() - other._own.keys():
                    other._local_gradients.settle()
            return result
        finally:
            for other in others:
                other._note()

    def _gradients(self) -> dict[int, torch.Tensor]:
        return self._local_gradients.find(self._params)

    def _still_foreign(self) -> set[int]:
        found = self._gradients() if self._foreign else {}
        return {key for key, mark in self._foreign.items() if key in found and _fits(mark, found[key])}

    def _note(self) -> None:
        for key, grad in self._gradients().items():
            if key not in self._own:
                self._foreign[key] = _mark(grad)
            elif not _fits(self._own[key], grad):
                self._is_mixed = True
        self._own = {}


def _mark(grad: torch.Tensor) -> _Mark:
    return weakref.ref(grad), internals.version(grad) + internals.version(shards.local(grad))


def _fits(mark: _Mark, grad: torch.Tensor) -> bool:
    return mark[0]() is grad and mark[1] == _mark(grad)[1]


def _is_zero(grad: torch.Tensor) -> bool:
    """As `zero_grad(set_to_none=False)` leaves it."""
    grad = shards.local(grad)
    return not (internals.sparse_parts(grad)[1] if grad.is_sparse else grad.to_dense()).any()
