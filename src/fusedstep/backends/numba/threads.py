"""Runs a list of CPU kernels in one native call, without the GIL, each on as many threads as it asks for.

Where torch runs on OpenMP, the kernels borrow torch's own threads. They are still spinning after the backward pass,
so a second pool would have to compete with them.
"""

from __future__ import annotations

import ctypes
import os
from array import array
from collections.abc import Callable, Sequence
from concurrent import futures
from functools import cache, partial
from itertools import chain
from typing import NamedTuple

from fusedstep.backends.items import Kernel
from fusedstep.backends.numba import jit
from fusedstep.compat import internals

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_PAUSE_SOFT = 1

# The list begins with its length and the address of GOMP_parallel. Each call is a function, a job and its threads.
_LOOP = """
define void @run(ptr %list) {
entry:
  %count = load i64, ptr %list
  %parallel.at = getelementptr ptr, ptr %list, i64 1
  %parallel = load ptr, ptr %parallel.at
  %calls = getelementptr i64, ptr %list, i64 2
  br label %next
next:
  %k = phi i64 [0, %entry], [%k.next, %alone], [%k.next, %together]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %open, label %done
open:
  %k.next = add i64 %k, 1
  %call.at = getelementptr { ptr, ptr, i64 }, ptr %calls, i64 %k
  %call = load { ptr, ptr, i64 }, ptr %call.at
  %function = extractvalue { ptr, ptr, i64 } %call, 0
  %job = extractvalue { ptr, ptr, i64 } %call, 1
  %threads = extractvalue { ptr, ptr, i64 } %call, 2
  %has_several = icmp sgt i64 %threads, 1
  br i1 %has_several, label %together, label %alone
alone:
  call void %function(ptr %job)
  br label %next
together:
  %team = trunc i64 %threads to i32
  call void %parallel(ptr %function, ptr %job, i32 %team, i32 0)
  br label %next
done:
  ret void
}
"""


class NativeCall(NamedTuple):
    """Each of `threads` threads calls the function at `address` with the pointer `job`."""

    address: int
    job: int
    threads: int
    memory: object  # all that the job points to


class _CpuLauncher:
    def __str__(self) -> str:
        return "numba on cpu"

    def join(self, launches: Sequence[NativeCall]) -> Callable[[], object]:
        call = _joined(launches)
        if call is None:
            return partial(_on_our_pool, launches)
        pointer = ctypes.c_void_p(call.job)
        vars(pointer)["memory"] = call.memory  # which thus lives as long as the function does
        return partial(_Function(call.address), pointer)


LAUNCHER = _CpuLauncher()


def as_one_call(items: Sequence[object]) -> NativeCall | None:
    """What runs all these items of a plan, for native code to call. None unless all are CPU kernels."""
    kernels = [item for item in items if isinstance(item, Kernel) and item.launcher is LAUNCHER]
    return _joined([call for kernel in kernels for call in kernel.launches]) if len(kernels) == len(items) else None


def _joined(launches: Sequence[NativeCall]) -> NativeCall | None:
    """None if they need threads, and only Python can start those."""
    parallel = _openmp()
    if not parallel and any(call.threads > 1 for call in launches):
        return None
    calls = array("q", [len(launches), parallel, *chain.from_iterable(call[:3] for call in launches)])
    return NativeCall(jit.load(_LOOP).address("run"), calls.buffer_info()[0], 1, (calls, launches))


def _on_our_pool(launches: Sequence[NativeCall]) -> None:
    for call in launches:
        work = partial(_Function(call.address), call.job)
        helpers = []
        try:
            for _ in range(call.threads - 1):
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
def _openmp() -> int:
    """The address of GOMP_parallel, or 0 where torch has no such pool."""
    try:
        library = internals.library()
        parallel, pause = library.GOMP_parallel, library.omp_pause_resource_all
    except (OSError, AttributeError):
        return 0
    # A forked child would wait for ever on pool threads that it does not have. Both sides restart a paused pool.
    os.register_at_fork(before=lambda: pause(_PAUSE_SOFT))
    return ctypes.cast(parallel, ctypes.c_void_p).value or 0
