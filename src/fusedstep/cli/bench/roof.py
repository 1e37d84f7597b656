"""The memory roof: bare loops that move a step's bytes, with next to no arithmetic and no checks.

They are C, built by the system's compiler with OpenMP, so they owe nothing to fusedstep's own kernels.
"""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.workload import Workload
from fusedstep.state import pages

_PIECE = 2**18  # elements

# Each takes a table with a row for each piece of a tensor: its length, and its address in each array.
_SOURCE = """
#include <stdint.h>
#include <string.h>

double sum_squares(const int64_t (*pieces)[2], int64_t count, int threads) {
    double total = 0;
    #pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(+ : total)
    for (int64_t k = 0; k < count; k++) {
        const float *g = (float *)pieces[k][1];
        float part = 0;
        #pragma omp simd reduction(+ : part)
        for (int64_t i = 0; i < pieces[k][0]; i++) part += g[i] * g[i];
        total += part;
    }
    return total;
}

double add_to_three(const int64_t (*pieces)[5], int64_t count, int threads) {
    #pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t k = 0; k < count; k++) {
        const float *g = (float *)pieces[k][1];
        float *w = (float *)pieces[k][2], *m = (float *)pieces[k][3], *v = (float *)pieces[k][4];
        int64_t length = pieces[k][0];
        #pragma omp simd
        for (int64_t i = 0; i < length; i++) w[i] += g[i], m[i] += g[i], v[i] += g[i];
    }
    return 0;
}

double add_bf16(const int64_t (*pieces)[3], int64_t count, int threads) {
    #pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t k = 0; k < count; k++) {
        const uint16_t *g = (uint16_t *)pieces[k][1];
        float *sum = (float *)pieces[k][2];
        int64_t length = pieces[k][0];
        #pragma omp simd
        for (int64_t i = 0; i < length; i++) {
            union { uint32_t bits; float value; } wide = {(uint32_t)g[i] << 16};
            sum[i] += wide.value;
        }
    }
    return 0;
}
"""


@functools.cache
def _library() -> ctypes.CDLL | str:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        built = Path(directory, "roof.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-xc", "-", "-o", str(built)]
        try:
            subprocess.run([*shlex.split(os.environ.get("CC", "cc")), *flags], input=_SOURCE.encode(), check=True)
            return ctypes.CDLL(str(built))
        except (OSError, subprocess.CalledProcessError):
            return "the memory roof needs a C compiler with OpenMP, as `cc` or in CC"


def missing() -> str | None:
    """Why the loops cannot run here, if they cannot."""
    return found if isinstance(found := _library(), str) else None


def _bind(name: str, *arrays: Sequence[torch.Tensor]) -> functools.partial[float]:
    table = [
        [min(_PIECE, tensors[0].numel() - start), *(t.data_ptr() + start * t.itemsize for t in tensors)]
        for tensors in zip(*arrays, strict=True)
        for start in range(0, tensors[0].numel(), _PIECE)
    ]
    function = getattr(_library(), name)
    function.restype, function.argtypes = ctypes.c_double, (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int)
    pointer = np.array(table, np.int64).ctypes.data_as(ctypes.c_void_p)
    return functools.partial(function, pointer, len(table), torch.get_num_threads())


class Roof:
    """AdamW's traffic: a pass that sums the gradients' squares, then one that adds g to w, m and v."""

    def __init__(self, load: Workload) -> None:
        weights = load.weights()
        moments = ([pages.prefer_huge(torch.empty_like(w)).copy_(w.detach()) for w in weights] for _ in "mv")
        self.arrays = [weights, *moments]
        self._load = load
        self.prepare()

    def prepare(self) -> None:
        self.gradients = self._load.gradients()
        self._passes = _bind("sum_squares", self.gradients), _bind("add_to_three", self.gradients, *self.arrays)

    def step(self) -> float:
        return sum(each() for each in self._passes)

    def contender(self) -> Contender:
        return Contender("the memory roof", self.prepare, self.step)


class FoldingRoof:
    """Accumulation's traffic: a pass that adds bf16 gradients to fp32 sums."""

    def __init__(self, load: Workload) -> None:
        self.sums = [torch.zeros(shape) for shape in load.shapes]
        self._load = load
        self.prepare()

    def prepare(self) -> None:
        self.gradients = self._load.gradients()
        self.step = _bind("add_bf16", self.gradients, self.sums)

    def contender(self) -> Contender:
        return Contender("the memory roof", self.prepare, lambda: self.step())
