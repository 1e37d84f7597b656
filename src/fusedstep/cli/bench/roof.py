"""The memory roof: AdamW's traffic, with next to no arithmetic and no checks."""

from __future__ import annotations

import torch

from fusedstep import backends
from fusedstep.backends.base import Gradients, Operand
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.workload import Workload
from fusedstep.tracing.program import GRADIENT, Array, Program, Trace
from fusedstep.tracing.value import cast

_NAMES = ("w", "m", "v")
_FP32 = Array(torch.float32)


def _squares() -> Program:
    trace = Trace()
    g = trace.load(GRADIENT, _FP32)
    trace.total("sum", cast(g * g, "f64"))
    return trace.finish()


def _additions() -> Program:
    trace = Trace()
    g = trace.load(GRADIENT, _FP32)
    for name in _NAMES:
        trace.store(name, _FP32, trace.load(name, _FP32) + g)
    return trace.finish()


class Roof:
    """A pass that sums the gradients' squares, then one that adds g to w, m and v."""

    def __init__(self, load: Workload) -> None:
        triples = zip(*(load.weights() for _ in _NAMES), strict=True)
        self.arrays = [dict(zip(_NAMES, triple, strict=True)) for triple in triples]
        operands = [Operand(arrays, 1, arrays["w"].numel()) for arrays in self.arrays]
        self._measure, self._add = (
            backends.NUMBA.prepare(program, operands, load.setup.device) for program in (_squares(), _additions())
        )
        self._no_scalars = torch.empty(len(operands), 0, dtype=torch.float64)
        self._load = load
        self.prepare()

    def prepare(self) -> None:
        self.gradients = Gradients.of(self._load.gradients())

    def step(self) -> torch.Tensor:
        squares = self._measure(self.gradients, self._no_scalars)
        self._add(self.gradients, self._no_scalars)
        return squares

    def contender(self) -> Contender:
        return Contender("the memory roof", self.prepare, self.step)
