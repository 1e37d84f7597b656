"""Asks Linux for huge pages under large arrays of state, as NumPy does under its own.

They take 512 times fewer faults to fill, and a step over scattered rows no longer misses the TLB at each one.
"""

from __future__ import annotations

import ctypes
import mmap

import torch

_HUGE = 2**21
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_madvise = None if _ADVICE is None else ctypes.CDLL(None).madvise


def prefer_huge(new: torch.Tensor) -> torch.Tensor:
    """For a dense tensor that is yet to be filled. Only pages that lie wholly inside it, so it costs no memory."""
    if _madvise is not None and new.is_cpu and new.nbytes >= 2 * _HUGE:
        start, end = -(-new.data_ptr() // _HUGE) * _HUGE, (new.data_ptr() + new.nbytes) // _HUGE * _HUGE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _ADVICE)  # it may decline
    return new
