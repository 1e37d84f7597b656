"""Lets a model's own code read other values in place of its weights, while the model itself stays as it is."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusedstep.parallel import shards
from fusedstep.state import origins
from fusedstep.util import overlap, wrappers

_ATTRIBUTES_OF_THE_VALUE = ("data", "dtype", "device", "T", "mT", "H", "mH", "real", "imag")


@dataclass(eq=False)
class Substitute:
    """What stands in for one tensor. It is made when it is first needed, and shares no memory with anything."""

    name: str
    original: torch.Tensor
    make: Callable[[], torch.Tensor]

    @functools.cached_property
    def value(self) -> torch.Tensor:
        return self.make()


class Substitution(TorchFunctionMode):
    """Inside this context, every torch function gets the substitutes in place of the originals.

    A view that was taken of an original beforehand is known by its memory, and becomes the same view of the substitute.
    """

    def __init__(self, substitutes: Iterable[Substitute]) -> None:
        super().__init__()
        self.last_name: str | None = None  # of the last tensor that was replaced, for an error's message
        self._by_id = {id(substitute.original): substitute for substitute in substitutes}
        self._by_memory: dict[torch.UntypedStorage, list[Substitute]] = defaultdict(list)
        self._mirrors: dict[torch.UntypedStorage, torch.Tensor] = {}
        self._made: set[Hashable] = set()  # the identities of the substitutes' values so far
        for substitute in self._by_id.values():
            for part in _parts(substitute.original):
                if (memory := origins.memory(part)) is not None:
                    self._by_memory[memory].append(substitute)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_about_the_value(func):
            args = self._replaced(args)
            kwargs = self._replaced(kwargs)
        return func(*args, **(kwargs or {}))

    def identity(self, value: object) -> Hashable:
        """Equal for two tensors that are the same view of the same memory, as tied weights are after `detach`."""
        if not isinstance(value, torch.Tensor) or (memory := origins.memory(value)) is None:
            return id(value)
        shard = shards.local(value)
        if wrappers.is_opaque(shard) or shard.is_nested or not shard.numel():
            return id(value)
        return memory, shard.storage_offset(), shard.shape, shard.stride(), shard.dtype, shards.placing(value)

    def copy_of(self, value: Any) -> Any:
        """A deep copy, with the substitutes in it. Call it outside the context."""
        if not isinstance(value, torch.Tensor):
            with self:
                return copy.deepcopy(value)
        if torch.nn.parameter.is_lazy(value):
            return copy.deepcopy(value)
        value = self._replaced(value)
        return value if self.identity(value) in self._made else value.detach().clone()

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        if type(value) is dict:
            return {key: self._replaced(item) for key, item in value.items()}
        if not isinstance(value, torch.Tensor):
            return value
        if (substitute := self._by_id.get(id(value))) is not None:
            self.last_name = substitute.name
            self._made.add(self.identity(substitute.value))
            return substitute.value
        memory = origins.memory(value)
        return value if memory is None or memory not in self._by_memory else self._replaced_view(value, memory)

    def _replaced_view(self, view: torch.Tensor, memory: torch.UntypedStorage) -> torch.Tensor:
        shard = shards.local(view)
        owners = self._by_memory[memory]
        originals = {k: shards.local(owner.original) for k, owner in enumerate(owners)}
        is_plain = not any(map(wrappers.is_opaque, (shard, *originals.values())))
        # An empty shard is replaced as the other ranks' are, or a collective would meet two dtypes.
        shared = overlap.sharing(originals, [shard]) if is_plain and shard.numel() else list(originals)
        if not shared:  # it only lies beside them, in one flat buffer
            return view
        self.last_name = owners[shared[0]].name
        if not is_plain or any(original.dtype != shard.dtype for original in originals.values()):
            raise ValueError(
                f"export() cannot give {self.last_name} in full precision: the model's state dict reads its memory "
                f"directly, as {shard.dtype}; read the weights with optimizer.master(param) instead"
            )
        if memory not in self._mirrors:
            self._mirrors[memory] = _mirror(memory, owners)
        return shards.wrap(_view_like(shard, self._mirrors[memory]), view)


def _is_about_the_value(func: Any) -> bool:
    """False for what concerns the parameter as an object, such as `requires_grad`, by which a hook may choose."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") in _ATTRIBUTES_OF_THE_VALUE
    return name not in ("__set__", "__delete__", "__hash__", "requires_grad_")


def _parts(tensor: Any) -> list[torch.Tensor]:
    """The tensors that hold its values. A wrapper subclass has them as attributes."""
    shard: Any = shards.local(tensor)
    if not hasattr(shard, "__tensor_flatten__"):
        return [shard]
    return [part for name in shard.__tensor_flatten__()[0] for part in _parts(getattr(shard, name))]


def _mirror(memory: torch.UntypedStorage, owners: list[Substitute]) -> torch.Tensor:
    """A flat copy of the whole memory, in the substitutes' dtype, with each of them where its original lies."""
    flat = shards.local(owners[0].original).new_empty(0).set_(memory)
    mirror = flat.to(shards.local(owners[0].value), copy=True)
    for owner in owners:
        _view_like(shards.local(owner.original), mirror).copy_(shards.local(owner.value))
    return mirror


def _view_like(view: torch.Tensor, flat: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(view.shape, view.stride(), view.storage_offset())
