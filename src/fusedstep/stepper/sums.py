"""Sums a window's gradients, in buffers that last from one window to the next.

Weights enter here, in fp32, and not through the loss, where a count of tokens times the loss scale would overflow
fp16. Gradients are taken away from autograd after each backward, as it would sum them in their own 16 bits.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from operator import is_

import numpy as np
import torch

from fusedstep.backends import choice
from fusedstep.backends.base import Backend, Launch, Operand
from fusedstep.compiler import passes
from fusedstep.compiler.formats import floats
from fusedstep.compiler.programs import GRADIENT, Program
from fusedstep.engine.buffers import Board
from fusedstep.engine.guards import scan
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
        self.totals |= addition.buffers | others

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
    """The launches that add gradients like these to their buffers."""

    def __init__(self, backend: str, buffers: dict[int, torch.Tensor], gradients: Mapping[int, torch.Tensor]) -> None:
        self.buffers, self._keys = buffers, list(buffers)
        given = [gradients[key] for key in buffers]
        self._placings = list(map(shards.placing, given)) if any(map(shards.is_distributed, given)) else []
        self._board = Board(len(given), devices.for_verdict(shards.local(gradient).device for gradient in given))
        self._inputs = self._board.buffer((), [GRADIENT, "present", "weight", "adds"])
        self._inputs.columns["present"][:] = 1
        self._addresses = self._inputs.columns[GRADIENT].view(np.int64)
        self._addresses[: len(given)] = [shards.local(gradient).data_ptr() for gradient in given]
        self._locator = scan.Locator(
            shards.all_local(given), self._addresses, np.arange(len(given)), overlap.Ranges([])
        )

        batches: dict[tuple[Program, torch.device, bool], list[Operand]] = defaultdict(list)
        for index, (buffer, gradient) in enumerate(zip(buffers.values(), given, strict=True)):
            total, gradient = shards.real(buffer), shards.real(gradient)
            program = passes.accumulate(gradient.dtype, total.dtype)
            operand = Operand.of(index, 1, total.numel(), {passes.SUM: total})
            batches[program, total.device, choice.takes(program, operand, gradient, False)].append(operand)
        self._launches: list[Launch] = []
        self._unbound: list[tuple[Backend, Program, list[Operand], torch.device]] = []
        for (program, device, on_kernels), operands in batches.items():
            chosen = choice.choose(backend if on_kernels else "torch", program, device)
            if chosen.by_address:
                self._launches += chosen.bind(program, operands, self._board.field, device)
            else:
                self._unbound.append((chosen, program, operands, device))

    def takes(self, gradients: Mapping[int, torch.Tensor], totals: Mapping[int, torch.Tensor]) -> bool:
        """Whether its launches can add these gradients. It then has their addresses."""
        if list(gradients) != self._keys or not self._locator.locate(shards.all_local(list(gradients.values()))):
            return False
        placings = map(shards.placing, gradients.values()) if self._placings else ()
        buffers = self.buffers.values()
        return list(placings) == self._placings and all(map(is_, map(totals.get, self._keys, buffers), buffers))

    def run(self, gradients: Mapping[int, torch.Tensor], weight: float, started: Collection[int]) -> None:
        columns = self._inputs.columns
        columns["adds"][: len(self._keys)] = list(map(started.__contains__, self._keys))
        columns["weight"].fill(weight)
        self._inputs.send()
        for launch in self._launches:
            launch()
        for backend, program, operands, device in self._unbound:
            operands = [
                o._replace(arrays=o.arrays | {GRADIENT: shards.real(gradients[self._keys[o.param_index]])})
                for o in operands
            ]
            for launch in backend.bind(program, operands, self._board.field, device):
                launch()
