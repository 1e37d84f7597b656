"""Validation of what users pass. Every error names the option and its value."""

from __future__ import annotations

import difflib
import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch

_PLAIN = (float, int)
_LARGEST = 1e300  # whole number


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 80, 200

    def repr_int(self, x: int, level: int) -> str:
        """Python takes quadratic time to print a huge number, or refuses to."""
        return f"a number of about {math.log10(abs(x)):.0f} digits" if abs(x) > _LARGEST else super().repr_int(x, level)


shown = _Brief().repr
"""`repr` for a message, which stays short however large the value is."""


def unboxed(value: object) -> object:
    """The number in a one-element tensor or array; anything else as it is."""
    if isinstance(value, torch.Tensor):
        return value.item() if _is_readable(value) and value.numel() == 1 else value
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value


def _is_readable(tensor: torch.Tensor) -> bool:
    lacks_negation = tensor.is_neg() and tensor.dtype not in (torch.float32, torch.float64)
    return tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or lacks_negation)


def as_tuple(value: Any) -> Any:
    """A sequence that is no list, such as hydra's or a vector, as a tuple; anything else as it is."""
    if isinstance(value, np.ndarray) or (isinstance(value, torch.Tensor) and _is_readable(value)):
        return tuple(value.tolist()) if value.ndim == 1 and 1 < len(value) <= 64 else value
    is_sequence = isinstance(value, Sequence) and not isinstance(value, list | tuple | range | str | bytes | bytearray)
    return tuple(map(as_tuple, value)) if is_sequence else value


def number(
    name: str, value: object, *, low: float = 0.0, high: float = math.inf, above: bool = False, below: bool = False
) -> float:
    """A finite number from `low` to `high`, which `above` and `below` exclude. A one-element tensor will do."""
    plain: Any = value if type(value) in _PLAIN else unboxed(value)
    if type(plain) not in _PLAIN and (isinstance(plain, bool) or not isinstance(plain, numbers.Real)):
        raise ValueError(f"invalid {name}: {shown(value)} is not a number")
    try:
        x = float(plain)
    except OverflowError:
        x = math.nan
    if not (math.isfinite(x) and (x > low if above else x >= low) and (x < high if below else x <= high)):
        bounds = [f"{'>' if above else '>='} {low:g}"] if low > -math.inf else []
        bounds += [f"{'<' if below else '<='} {high:g}"] if high < math.inf else []
        raise ValueError(f"invalid {name}: {shown(value)} (it must be {' and '.join(['finite', *bounds])})")
    return x


def integer(name: str, value: object, *, low: int = 0) -> int:
    """A whole number of at least `low`. A float such as 1e4 will do."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < low:
        raise ValueError(f"invalid {name}: {shown(value)} (it must be a whole number >= {low})")
    if int(value) > _LARGEST:
        raise ValueError(f"invalid {name}: {shown(value)} (it must be at most {_LARGEST:g})")
    return int(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ValueError(f"invalid {name}: {shown(value)} (it must be True or False)")
    return bool(value)


def choice(name: str, value: object, valid: Collection[str]) -> str:
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"invalid {name}: {shown(value)} (it must be one of {', '.join(map(repr, valid))})")
    return value


def nearest(word: str, valid: Iterable[str], cutoff: float = 0.0) -> str | None:
    """The valid word most like `word`, if one is at least `cutoff` (0 to 1) alike."""
    word = word[:100].lower()

    def likeness(candidate: str) -> float:
        matcher = difflib.SequenceMatcher(None, candidate, word)
        return matcher.ratio() + matcher.quick_ratio() + candidate.startswith(word)  # the second forgives swaps

    return max(difflib.get_close_matches(word, list(valid), 5, cutoff), key=likeness, default=None)
