"""Tells whose gradients a Stepper finds in `.grad`, when it did not put them there itself."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence

import torch

from fusedstep import internals

_all: weakref.WeakSet[Strays] = weakref.WeakSet()
_lock = threading.Lock()


class Strays:
    """One Stepper's knowledge of them."""

    def __init__(self) -> None:
        self.are_expected = False  # the user has asked for the loss scale, to make gradients by hand
        self._params: Sequence[torch.Tensor] = ()
        self._thread = threading.get_ident()
        self._foreign: dict[int, tuple[weakref.ref[torch.Tensor], int]] = {}  # as another Stepper's backward left them
        self._is_mixed = False  # such a backward has added to gradients that were there
        with _lock:
            _all.add(self)

    def watch(self, params: Sequence[torch.Tensor]) -> None:
        self._params, self._thread = params, threading.get_ident()

    def reset(self) -> None:
        """When `.grad` has been emptied."""
        self.are_expected = self._is_mixed = False
        self._foreign = {}

    def drop_foreign(self) -> None:
        for param in self._params if self._foreign else ():
            if self._is_foreign(param):
                param.grad = None
        self._is_mixed |= any(id(param) in self._foreign and param.grad is not None for param in self._params)
        self._foreign = {}

    def _is_foreign(self, param: torch.Tensor) -> bool:
        if (known := self._foreign.get(id(param))) is None or param.grad is None:
            return False
        return known[0]() is param.grad and known[1] == internals.version(param.grad)

    @property
    def has_foreign(self) -> bool:
        return self._is_mixed or bool(self._foreign and any(map(self._is_foreign, self._params)))

    def during(self, backward: Callable[[], None]) -> None:
        """Runs this Stepper's backward, and tells the others which gradients it has left on their parameters."""
        if len(_all) == 1:
            return backward()
        with _lock:
            others = [other for other in _all if other is not self and other._thread == threading.get_ident()]
        before = [other._own_gradients() for other in others]
        try:
            backward()
        finally:
            for other, own in zip(others, before, strict=True):
                other._note(own)

    def _own_gradients(self) -> dict[int, tuple[torch.Tensor, int]]:
        found = ((param, param.grad) for param in self._params if not self._is_foreign(param))
        return {id(param): (grad, internals.version(grad)) for param, grad in found if grad is not None}

    def _note(self, own: dict[int, tuple[torch.Tensor, int]]) -> None:
        for param in self._params:
            if (grad := param.grad) is None:
                continue
            before, version = own.get(id(param), (None, 0))
            if before is None:
                self._foreign[id(param)] = weakref.ref(grad), internals.version(grad)
            elif before is not grad or version != internals.version(grad):
                self._is_mixed = True
