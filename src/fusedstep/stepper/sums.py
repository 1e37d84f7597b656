"""Sums a window's gradients, in buffers that last from one window to the next.

Weights enter here, in fp32, and not through the loss, where a count of tokens times the loss scale would overflow
fp16. Gradients are taken away from autograd after each backward, as it would sum them in their own 16 bits.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from operator import is_

import numpy as np
import torch

from fusedstep.backends import choice
from fusedstep.backends.base import Operand
from fusedstep.compiler import fields, passes
from fusedstep.compiler.formats import floats
from fusedstep.compiler.programs import GRADIENT
from fusedstep.engine.batches import BatchSet, Binder
from fusedstep.engine.buffers import Buffers, FieldBuffer
from fusedstep.engine.guards import scan
from fusedstep.engine.plan import Plan
from fusedstep.parallel import shards
from fusedstep.util import devices, overlap


class Sums:
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._buffers: dict[int, torch.Tensor] = {}
        self._addition: _Addition | None = None
        self.totals: dict[int, torch.Tensor] = {}  # Σ weight x gradient of this window, by the parameter's `id`

    def restart(self, totals: Mapping[int, torch.Tensor] = {}) -> None:
        """Begins a window. It takes `totals` over."""
        self.totals = dict(totals)
        if totals:
            self._buffers.update(totals)
            self._addition = None

    def keep_only(self, keys: Collection[int]) -> None:
        self._buffers, self._addition = {key: b for key, b in self._buffers.items() if key in keys}, None

    def add(self, gradients: Mapping[int, torch.Tensor], weight: float) -> None:
        """All or nothing."""
        if not weight or not gradients:
            return
        addition, others = self._addition, {}
        if addition is None or not addition.takes(gradients, self.totals):
            with devices.outside_autograd():
                buffers = {key: b for key, g in gradients.items() if (b := self._buffer(key, g)) is not None}
                others = {
                    key: _sum(self.totals.get(key), g, weight) for key, g in gradients.items() if key not in buffers
                }
                addition = self._addition = _Addition(self._backend, buffers, gradients)
        addition.run(gradients, weight, self.totals)
        self.totals |= addition.sums | others

    def _buffer(self, key: int, gradient: torch.Tensor) -> torch.Tensor | None:
        """None if no pass can add this gradient."""
        local, total = shards.local(gradient), self.totals.get(key)
        if type(local) is not torch.Tensor or local.layout is not torch.strided or local.is_conj():
            return None
        if local.dtype.to_real() not in floats.DTYPES:
            raise ValueError(f"a gradient has dtype {local.dtype}, which cannot be summed")
        overlap.check_storage("a gradient", local)
        buffer = self._buffers.get(key) if total is None else total
        fits = buffer is not None and _kind(buffer) == _kind(gradient)
        if total is None and not fits:
            buffer = self._buffers[key] = shards.wrap(
                torch.empty_like(local, dtype=floats.arithmetic(local.dtype)), gradient
            )
        return buffer if total is None or fits else None


def _kind(tensor: torch.Tensor) -> object:
    return tensor.layout, tensor.shape, tensor.device, floats.arithmetic(tensor.dtype), shards.placing(tensor)


def _sum(total: torch.Tensor | None, gradient: torch.Tensor, weight: float) -> torch.Tensor:
    term = gradient.detach().to(floats.arithmetic(gradient.dtype)) * weight
    if total is None:
        return term
    if total.shape != term.shape:
        raise ValueError(f"a gradient has shape {list(term.shape)}, but had {list(total.shape)} earlier in the window")
    first, second = sorted([total.to(term.device), term], key=lambda each: each.layout is not torch.strided)
    return first + second  # torch adds sparse to dense, not dense to sparse


class _Addition:
    """The plan that adds gradients like these to their buffers."""

    def __init__(self, backend: str, sums: dict[int, torch.Tensor], gradients: Mapping[int, torch.Tensor]) -> None:
        self.sums = sums
        self._keys = list(sums)
        given = [gradients[key] for key in sums]
        local = shards.all_local(given)
        self._placings = list(map(shards.placing, given)) if any(map(shards.is_distributed, given)) else []
        count, device = max(len(given), 1), devices.for_verdict(gradient.device for gradient in local)
        inputs = FieldBuffer((), fields.SUM_COLUMNS, count, device)
        self._buffers = Buffers(inputs, FieldBuffer((), (), count, device), count)
        inputs.columns["present"].fill(1)
        addresses = inputs.columns[GRADIENT].view(np.int64)
        addresses[: len(given)] = [gradient.data_ptr() for gradient in local]
        self._locator = scan.Locator(scan.looks(local) or b"", addresses, range(len(given)), overlap.Ranges([]))

        self._operands = _SumOperands()
        batches = BatchSet(Binder(backend, self._buffers, self._operands.live))
        for index, (buffer, gradient) in enumerate(zip(sums.values(), given, strict=True)):
            total, gradient = shards.real(buffer), shards.real(gradient)
            rounds = passes.accumulate(gradient.dtype, total.dtype)
            operand = Operand.of(index, 1, total.numel(), {passes.SUM: total})
            self._operands.sums.append((self._keys[index], operand))
            on_kernels = all(choice.takes(each.program, operand, gradient, False) for each in rounds if each.program)
            batches.find(rounds, total.device, on_kernels).add(f"gradient {index}", operand)
        additions = [item for batch in batches for item in batch.passes(-1, "add to the sums")]
        self.plan = Plan([*self._buffers.upload(), *additions])

    def takes(self, gradients: Mapping[int, torch.Tensor], totals: Mapping[int, torch.Tensor]) -> bool:
        """Whether its plan can add these gradients. It then has their addresses."""
        if list(gradients) != self._keys or not self._locator.locate(shards.all_local(list(gradients.values()))):
            return False
        placings = map(shards.placing, gradients.values()) if self._placings else ()
        sums = self.sums.values()
        return list(placings) == self._placings and all(map(is_, map(totals.get, self._keys, sums), sums))

    def run(self, gradients: Mapping[int, torch.Tensor], weight: float, started: Collection[int]) -> None:
        columns = self._buffers.inputs.columns
        columns["adds"][: len(self._keys)] = list(map(started.__contains__, self._keys))
        columns["weight"].fill(weight)
        self._operands.gradients = gradients
        try:
            self.plan.run()
        finally:
            self._operands.gradients = {}


class _SumOperands:
    """For the passes that are bound anew each time."""

    def __init__(self) -> None:
        self.sums: list[tuple[int, Operand]] = []  # each with its parameter's `id`
        self.gradients: Mapping[int, torch.Tensor] = {}

    def live(self, indices: Mapping[int, object], whole: bool) -> list[Operand]:
        return [
            operand._replace(arrays=operand.arrays | {GRADIENT: shards.real(self.gradients[key])})
            for key, operand in map(self.sums.__getitem__, indices)
        ]
