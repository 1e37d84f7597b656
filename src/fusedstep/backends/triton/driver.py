"""Launches a list of compiled Triton kernels in one native call to CUDA's driver.

Triton's own launcher takes some twenty Python calls for each kernel. It remains the way on ROCm, in the interpreter,
for a kernel that wants more than its arguments, and whenever the driver refuses a launch.
"""

from __future__ import annotations

import ctypes
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fusedstep.backends.numba import jit
from fusedstep.compat import internals

_SCRATCH_POINTERS = 2  # Triton adds them to a kernel's parameters, and they are null unless it asks for scratch
_SPECIAL = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid", "launch_pdl")

# It returns how many launches the driver took. The words of a record are those of `_LaunchRecord`.
_LOOP = """
define i64 @run(ptr %launch, ptr %records, i64 %count, ptr %stream) {
entry:
  br label %next
next:
  %k = phi i64 [0, %entry], [%k.next, %open]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %open, label %done
open:
  %record = getelementptr [9 x ptr], ptr %records, i64 %k
  %stream.at = getelementptr ptr, ptr %record, i64 4
  %function.at = getelementptr ptr, ptr %record, i64 7
  %parameters.at = getelementptr ptr, ptr %record, i64 8
  store ptr %stream, ptr %stream.at
  %function = load ptr, ptr %function.at
  %parameters = load ptr, ptr %parameters.at
  %status = call i32 %launch(ptr %record, ptr %function, ptr %parameters, ptr null)
  %k.next = add i64 %k, 1
  %is_taken = icmp eq i32 %status, 0
  br i1 %is_taken, label %next, label %done
done:
  ret i64 %k
}
"""


class _LaunchRecord(ctypes.Structure):
    """CUDA's `CUlaunchConfig`, and then the other two arguments of `cuLaunchKernelEx`."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
        ("function", ctypes.c_void_p),
        ("parameters", ctypes.c_void_p),
    )


class GpuLaunch(NamedTuple):
    kernel: Any  # compiled; in the interpreter, the jitted function
    instances: int
    arguments: tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class TritonLauncher:
    device: torch.device

    def __str__(self) -> str:
        return f"triton on {self.device}"

    def join(self, launches: Sequence[GpuLaunch]) -> Callable[[], object]:
        if self.device.type != "cuda":
            return partial(_interpret, launches)
        if _launch_function() and all(_is_simple(launch.kernel, len(launch.arguments)) for launch in launches):
            return _NativeRun(launches, self.device)
        return partial(_through_triton, launches, self.device)


class _NativeRun:
    def __init__(self, launches: Sequence[GpuLaunch], device: torch.device) -> None:
        self._launches = launches
        self._device = device
        self._records = (_LaunchRecord * len(launches))()
        self._parameters = []
        for record, (kernel, instances, arguments) in zip(self._records, launches, strict=True):
            values = np.array([*(argument.data_ptr() for argument in arguments), *[0] * _SCRATCH_POINTERS], np.uint64)
            addresses = np.arange(len(values), dtype=np.uint64) * np.uint64(8) + np.uint64(values.ctypes.data)
            self._parameters.append((values, addresses))
            record.grid = instances, 1, 1
            record.block = 32 * kernel.metadata.num_warps, 1, 1
            record.shared_bytes = kernel.metadata.shared
            record.function = kernel.function
            record.parameters = addresses.ctypes.data
        self._run = partial(_loop(), _launch_function(), self._records, len(launches))
        self._current_device, self._current_stream = internals.cuda_getters()

    def __call__(self) -> None:
        index = self._device.index
        if self._current_device() == index:
            taken = self._run(self._current_stream(index))
        else:
            with torch.cuda.device(index):
                taken = self._run(self._current_stream(index))
        if taken < len(self._launches):  # Triton gives a new thread its context, or else says what is wrong
            _through_triton(self._launches[taken:], self._device)


def _through_triton(launches: Sequence[GpuLaunch], device: torch.device) -> None:
    with torch.cuda.device(device):
        for kernel, instances, arguments in launches:
            kernel[instances, 1, 1](*arguments)


def _interpret(launches: Sequence[GpuLaunch]) -> None:
    from fusedstep.backends.triton import build

    with np.errstate(all="ignore"):  # Triton's interpreter computes with NumPy
        for kernel, instances, arguments in launches:
            kernel[(instances,)](*arguments, **build.options(nvidia=False))


@cache
def _is_simple(kernel: Any, arguments: int) -> bool:
    """Whether it takes our pointers and Triton's null ones, and no attribute of a launch."""
    entry = re.search(r"\.entry\s+\w+\s*\((.*?)\)", kernel.asm["ptx"], re.DOTALL)
    types = re.findall(r"\.param\s+\.(\w+)", entry[1]) if entry else []
    if types != ["u64"] * (arguments + _SCRATCH_POINTERS):
        return False
    metadata = kernel.metadata
    return getattr(metadata, "num_ctas", 1) == 1 and not any(getattr(metadata, name, 0) for name in _SPECIAL)


@cache
def _launch_function() -> int:
    """The address of `cuLaunchKernelEx`, or 0 where there is none."""
    if torch.version.hip is not None:
        return 0
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return ctypes.cast(library.cuLaunchKernelEx, ctypes.c_void_p).value or 0
    except (OSError, AttributeError):
        return 0


@cache
def _loop() -> Callable[..., int]:
    pointer, word = ctypes.c_void_p, ctypes.c_int64
    return ctypes.CFUNCTYPE(word, pointer, pointer, word, pointer)(jit.load(_LOOP).address("run"))
