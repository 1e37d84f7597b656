"""Where each array of the state came from, which tells fusedstep's own from those that the user has put there.

Arrays are known by their memory, so a view counts as the array itself. Nothing is kept alive, and no tensor is marked
or weakly referenced: a mark would be pickled, and `torch.utils.swap_tensors` refuses a tensor with a weak reference.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from fusedstep.parallel import shards
from fusedstep.util import wrappers


def memory(value: object) -> torch.UntypedStorage | None:
    shard: Any = value
    if type(value) not in wrappers.PLAIN:
        if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
            return None
        shard = shards.local(value)
    return shard.untyped_storage() if shard.layout is torch.strided else None


class Seen:
    """A parameter and its arrays, as they were when they were last checked together."""

    def __init__(self, param: torch.Tensor, arrays: Mapping[str, torch.UntypedStorage]) -> None:
        weight = memory(param)
        self._weight = None if weight is None else weakref.ref(weight)
        self._arrays = {key: weakref.ref(array) for key, array in arrays.items()}
        self._id, self._kind = id(param), (param.dtype, param.device)
        self._shape = None if weight is None else param.shape

    @property
    def keys(self) -> set[str]:
        return set(self._arrays)

    def still_has(self, key: str, value: object) -> bool:
        return key in self._arrays and (found := memory(value)) is not None and self._arrays[key]() is found

    def has_other_memory(self, param: torch.Tensor) -> bool:
        """Whether the weight has been replaced, and not merely cast or moved to another device."""
        if self._weight is None or self._kind != (param.dtype, param.device):
            return False
        return self._weight() is not memory(param) or self._shape != param.shape

    def is_of(self, param: torch.Tensor) -> bool:
        return (self._id, self._shape) == (id(param), param.shape)


_ours: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
_seen: weakref.WeakKeyDictionary[torch.UntypedStorage, Seen] = weakref.WeakKeyDictionary()


def remember(param: torch.Tensor, entry: Mapping[str, Any], given: Iterable[object] = ()) -> None:
    """`entry` has been made for `param`. Its arrays are ours, but for those among `given`."""
    arrays = {key: found for key, value in entry.items() if (found := memory(value)) is not None}
    seen, theirs = Seen(param, arrays), set(map(memory, given))
    for array in arrays.values():
        _seen[array] = seen
        if array not in theirs:
            _ours.add(array)


def is_ours(value: object) -> bool:
    return (found := memory(value)) is not None and found in _ours


def is_the_users(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not is_ours(value)


def last_seen(value: object) -> Seen | None:
    return None if (found := memory(value)) is None else _seen.get(found)


def is_shared(value: object) -> bool:
    """Whether other processes may be reading it. torch calls every CUDA tensor shared."""
    return (found := memory(value)) is not None and found.device.type == "cpu" and found.is_shared()
