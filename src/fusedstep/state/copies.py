"""The state in a pickle or a deep copy of an optimizer. The copy must know which arrays are the user's."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from operator import is_
from typing import Any, TypeVar

import torch

from fusedstep.compat import surgery
from fusedstep.state import convert, origins

_S = TypeVar("_S", bound=dict[Any, Any])


def _entries(state: Mapping[Any, Any]) -> dict[torch.Tensor, Mapping[Any, Any]]:
    return {key: entry for key, entry in state.items() if isinstance(key, torch.Tensor) and isinstance(entry, Mapping)}


def pack(state: _S, averages: bool) -> tuple[_S, list[list[Any]]]:
    """The state to copy, and the keys of the user's arrays in each entry."""
    packed = state
    for param, entry in _entries(state).items():
        mended = surgery.mended(entry, param, averages) if convert.is_at_hand(param) else entry
        if len(mended) < len(entry) or not all(map(is_, mended.values(), entry.values())):
            packed = copy.copy(state) if packed is state else packed
            packed[param] = mended
    entries = _entries(packed).values()
    return packed, [[key for key, value in entry.items() if not origins.is_ours(value)] for entry in entries]


def unpack(state: Mapping[Any, Any], users_keys: Sequence[Sequence[Any]]) -> None:
    for (param, entry), keys in zip(_entries(state).items(), chain(users_keys, repeat(())), strict=False):
        origins.remember(param, entry, [entry[key] for key in keys])
