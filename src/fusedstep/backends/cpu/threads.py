"""Runs a kernel on as many threads as torch uses.

Where torch runs on OpenMP, the kernel borrows torch's own threads. They are still spinning after the backward pass,
so a second pool would have to compete with them.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from functools import cache

import torch

_Work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PAUSE_SOFT = 1


def run(address: int, job: int, threads: int) -> None:
    """Calls the function at `address` with `job` on each of `threads` threads, without the GIL."""
    if threads == 1:
        _Work(address)(job)
    elif parallel := _openmp():
        parallel(address, job, threads, 0)
    else:
        _run_on_python_threads(address, job, threads)


def _run_on_python_threads(address: int, job: int, threads: int) -> None:
    helpers = []
    try:
        for _ in range(threads - 1):
            helper = threading.Thread(target=_Work(address), args=(job,))
            helper.start()
            helpers.append(helper)
    except RuntimeError:  # no more threads to be had: those that started share the work
        pass
    _Work(address)(job)
    for helper in helpers:
        helper.join()


@cache
def _openmp() -> Callable[[int, int, int, int], None] | None:
    try:
        library = ctypes.CDLL(torch._C.__file__)  # a look-up here also searches the libraries that torch links to
        parallel, pause = library.GOMP_parallel, library.omp_pause_resource_all
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    # A forked child would wait for ever on pool threads that it does not have. Both sides restart a paused pool.
    os.register_at_fork(before=lambda: pause(_PAUSE_SOFT))
    return parallel
