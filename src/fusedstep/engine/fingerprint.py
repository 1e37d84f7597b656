"""Tells cheaply whether tensors are still as they were when they were checked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress
from operator import is_
from typing import Any, NamedTuple

import torch

from fusedstep.engine import pool, shards

# torch.compile's guard compares all of a `Look` in C++, several times as fast. It is private, and also says no for
# reasons of its own (a tensor listed twice, a change of autocast), so it is only ever a short cut to yes.
_TensorGuards: Any = getattr(getattr(torch._C._dynamo, "guards", None), "TensorGuards", None)
_address = torch.Tensor.data_ptr


class Look(NamedTuple):
    """All that a launch assumes of a tensor, but for its address."""

    dtype: torch.dtype
    device: torch.device
    shape: tuple[int, ...]
    stride: tuple[int, ...] | None
    negated: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Look:
        return cls(tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.is_neg() or tensor.is_conj())

    @classmethod
    def of_rows(cls, values: torch.Tensor) -> Look:
        """Of a sparse gradient's values, whose number of rows may change."""
        return cls(values.dtype, values.device, values.shape[1:], None, values.is_neg())


class Shortcut:
    """Recognises tensors that look as these do, which have passed a slow check. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._count = len(tensors)
        try:
            self._guard = _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        except TypeError:  # it is missing, or has changed, or does not take a tensor subclass
            self._guard = None

    def recognises(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._guard is not None and len(tensors) == self._count and bool(self._guard.check(*tensors))


class _Picture:
    """The addresses and looks of some tensors."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._addresses, self._looks = list(map(_address, tensors)), list(map(Look.of, tensors))
        self._shortcut = Shortcut(tensors)

    def shows(self, tensors: list[torch.Tensor]) -> bool:
        if list(map(_address, tensors)) != self._addresses:
            return False
        if not self._shortcut.recognises(tensors):
            if list(map(Look.of, tensors)) != self._looks:
                return False
            self._shortcut = Shortcut(tensors)
        return True


class Fingerprint:
    """The weights and the state that a plan's launches write.

    It holds no large tensor, so moving a model or its state to another device frees the memory at once. The small
    arrays of the state need no look while nobody but the engine has had access to them.
    """

    def __init__(self, params: list[torch.Tensor], state: Mapping[Any, Any], arrays: Iterable[Iterable[str]]) -> None:
        """`arrays` has, for each parameter, the keys of its state that matter."""
        self._params = params
        walked = state if len(state) <= 4 * len(params) else {}
        self._keys, self._all_entries = list(walked), list(walked.values())
        self._entries = [state[param] for param in params]
        self._names = list(chain.from_iterable(self._entries))
        values = self._values()
        matters = [name in keys for entry, keys in zip(self._entries, map(set, arrays), strict=True) for name in entry]
        self._is_small = [m and pool.is_small(value) for m, value in zip(matters, values, strict=True)]
        places = [(entry, name) for entry in self._entries for name in entry]
        self._large = [
            place for place, m, small in zip(places, matters, self._is_small, strict=True) if m and not small
        ]
        self._is_plain = not any(map(shards.is_distributed, params))
        self._epoch: int | None = None
        self._small = list(compress(values, self._is_small))
        self._small_picture = _Picture(self._small)
        self._counters = list({id(v if v._base is None else v._base): v for v in self._small}.values())
        self._loose_picture = _Picture(self._loose())

    def _values(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._entries)))

    def _loose(self) -> list[torch.Tensor]:
        tensors = self._params + [entry[name] for entry, name in self._large]
        return tensors if self._is_plain else shards.all_local(tensors)

    def check(self, state: Mapping[Any, Any], epoch: int | None) -> list[torch.Tensor] | None:
        """None if anything has changed. Otherwise, tensors that between them have all version counters of the state.

        `epoch` is the engine's count of its own changes to the state, or None if others may have made some.
        """
        try:
            if (epoch is None or epoch != self._epoch) and not self._has_the_state(state):
                return None
            if not self._loose_picture.shows(loose := self._loose()):
                return None
        except (TypeError, RuntimeError):  # something that is no dense tensor has been put into the state
            return None
        self._epoch = epoch
        return self._counters + loose[len(self._params) :]

    def _has_the_state(self, state: Mapping[Any, Any]) -> bool:
        return (
            self._has_the_entries(state)
            and list(chain.from_iterable(self._entries)) == self._names
            and all(map(is_, compress(self._values(), self._is_small), self._small))
            and self._small_picture.shows(self._small)
        )

    def _has_the_entries(self, state: Mapping[Any, Any]) -> bool:
        """Looking a tensor up calls its Python `__hash__`, so for many it is quicker to walk the whole mapping."""
        walks = len(state) == len(self._keys) >= len(self._params)
        if walks and all(map(is_, state, self._keys)) and all(map(is_, state.values(), self._all_entries)):
            return True
        return all(map(is_, map(state.get, self._params), self._entries))
