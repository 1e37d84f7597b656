"""Runs a kernel on several threads, without the GIL.

Where torch runs on OpenMP, the kernel borrows torch's own threads. They are still spinning after the backward pass,
so a second pool would have to compete with them.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from concurrent import futures
from functools import cache, partial

from fusedstep.compat import internals

Pointer = ctypes.c_void_p
Function = ctypes.CFUNCTYPE(None, Pointer)
_PAUSE_SOFT = 1


def on(threads: int, address: int, job: Pointer) -> Callable[[], object]:
    """What calls the function at `address` with `job` on each of `threads` threads."""
    if threads <= 1:
        return partial(Function(address), job)
    if parallel := _openmp():
        return partial(parallel, address, job, threads, 0)
    return partial(_on_our_pool, partial(Function(address), job), threads)


def _on_our_pool(work: Callable[[], object], threads: int) -> None:
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool(os.getpid()).submit(work))
    except RuntimeError:  # no more threads to be had: those that started share the work
        pass
    work()
    futures.wait([helper for helper in helpers if not helper.cancel()])


@cache
def _pool(process: int) -> futures.ThreadPoolExecutor:
    """Its threads stay, as starting them costs milliseconds. A forked child has none of them, so it gets its own."""
    return futures.ThreadPoolExecutor(1024, "fusedstep")


@cache
def _openmp() -> Callable[[int, Pointer, int, int], None] | None:
    try:
        library = internals.library()
        parallel, pause = library.GOMP_parallel, library.omp_pause_resource_all
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = (Pointer, Pointer, ctypes.c_uint, ctypes.c_uint), None
    # A forked child would wait for ever on pool threads that it does not have. Both sides restart a paused pool.
    os.register_at_fork(before=lambda: pause(_PAUSE_SOFT))
    return parallel
