"""Validation of what users pass. Every error names the option and its value."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch

_PLAIN = (float, int)


def unboxed(value: object) -> object:
    """The number in a one-element tensor; anything else as it is."""
    has_one = isinstance(value, torch.Tensor) and value.numel() == 1 and not (value.is_meta or value.is_sparse)
    return value.item() if has_one and isinstance(value, torch.Tensor) else value


def number(
    name: str, value: object, *, low: float = 0.0, high: float = math.inf, above: bool = False, below: bool = False
) -> float:
    """A finite number from `low` to `high`, which `above` and `below` exclude. A one-element tensor will do."""
    plain: Any = value if type(value) in _PLAIN else unboxed(value)
    if type(plain) not in _PLAIN and (isinstance(plain, bool) or not isinstance(plain, numbers.Real)):
        raise ValueError(f"invalid {name}: {value!r} is not a number")
    x = float(plain)
    if not (math.isfinite(x) and (x > low if above else x >= low) and (x < high if below else x <= high)):
        bounds = [f"{'>' if above else '>='} {low:g}"] if low > -math.inf else []
        bounds += [f"{'<' if below else '<='} {high:g}"] if high < math.inf else []
        raise ValueError(f"invalid {name}: {value!r} (it must be {' and '.join(['finite', *bounds])})")
    return x


def integer(name: str, value: object, *, low: int = 0) -> int:
    """A whole number of at least `low`. A float such as 1e4 will do."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < low:
        raise ValueError(f"invalid {name}: {value!r} (it must be a whole number >= {low})")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ValueError(f"invalid {name}: {value!r} (it must be True or False)")
    return bool(value)


def choice(name: str, value: object, valid: Collection[str]) -> str:
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"invalid {name}: {value!r} (it must be one of {', '.join(map(repr, valid))})")
    return value


def nearest(word: str, valid: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The valid word most like `word`, if one is at least `cutoff` (0 to 1) alike."""
    word = word.lower()

    def likeness(candidate: str) -> float:
        matcher = difflib.SequenceMatcher(None, candidate, word)
        return matcher.ratio() + matcher.quick_ratio()  # the second forgives swapped letters

    return max(difflib.get_close_matches(word, list(valid), 5, cutoff), key=likeness, default=None)
