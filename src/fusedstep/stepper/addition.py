"""The plan that adds some gradients to their sums."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from operator import is_

import numpy as np
import torch

from fusedstep.backends.base import Operand, is_addressable
from fusedstep.compiler import fields, passes
from fusedstep.compiler.programs import GRADIENT
from fusedstep.engine.batches import BatchSet, Binder
from fusedstep.engine.buffers import Buffers, FieldBuffer
from fusedstep.engine.gradients import StoredSum, Total
from fusedstep.engine.guards import scan
from fusedstep.engine.plan import Plan
from fusedstep.parallel import shards
from fusedstep.util import devices, overlap


class Addition:
    """It serves all gradients that look like those it was made for."""

    def __init__(self, backend: str, sums: dict[int, Total], gradients: Mapping[int, torch.Tensor]) -> None:
        self.sums = sums
        self._keys = list(sums)
        given = [gradients[key] for key in sums]
        local = shards.all_local(given)
        self._placings = list(map(shards.placing, given)) if any(map(shards.is_distributed, given)) else []
        count, device = max(len(given), 1), devices.for_verdict(gradient.device for gradient in local)
        inputs = FieldBuffer(fields.SumInputs._fields, fields.SUM_COLUMNS, count, device)
        self._buffers = Buffers(inputs, FieldBuffer((), (), count, device), count)
        inputs.columns["present"].fill(1)
        addresses = inputs.columns[GRADIENT].view(np.int64)
        addresses[: len(given)] = [gradient.data_ptr() for gradient in local]
        self._locator = scan.Locator(scan.looks(local) or b"", addresses, range(len(given)), overlap.Ranges([]))

        self._operands = _Operands()
        batches = BatchSet(Binder(backend, self._buffers, self._operands.live))
        for index, (total, gradient) in enumerate(zip(sums.values(), map(shards.real, given), strict=True)):
            stored = total if isinstance(total, StoredSum) else StoredSum(total, None, gradient.device)
            operand = stored.operand(index)
            rounds = passes.accumulate(gradient.dtype, operand.arrays[passes.SUM].dtype)
            self._operands.sums.append((self._keys[index], operand))
            on_kernels = all(is_addressable(each.program, operand, gradient, False) for each in rounds if each.program)
            batches.find(rounds, gradient.device, on_kernels).add(f"gradient {index}", operand)
        label = "add to the sums"
        additions = [item for batch in batches for item in (*batch.scalars(-1, label), *batch.passes(-1, label))]
        self.plan = Plan([*self._buffers.upload(), *additions])

    def takes(self, gradients: Mapping[int, torch.Tensor], totals: Mapping[int, Total]) -> bool:
        """Whether its plan can add these gradients. It then has their addresses."""
        if list(gradients) != self._keys or not self._locator.locate(shards.all_local(list(gradients.values()))):
            return False
        placings = map(shards.placing, gradients.values()) if self._placings else ()
        sums = self.sums.values()
        return list(placings) == self._placings and all(map(is_, map(totals.get, self._keys, sums), sums))

    def choose_noise(self, inputs: fields.SumInputs, streams: Sequence[int]) -> None:
        """For the sums that are rounded stochastically."""
        self._buffers.write(inputs)
        self._buffers.inputs.columns["stream"][: len(streams)] = streams

    def run(self, gradients: Mapping[int, torch.Tensor], weight: float, started: Collection[int]) -> None:
        columns = self._buffers.inputs.columns
        columns["adds"][: len(self._keys)] = list(map(started.__contains__, self._keys))
        columns["weight"].fill(weight)
        self._operands.gradients = gradients
        try:
            self.plan.run()
        finally:
            self._operands.gradients = {}


class _Operands:
    """For the passes that are bound anew each time."""

    def __init__(self) -> None:
        self.sums: list[tuple[int, Operand]] = []  # each with its parameter's `id`
        self.gradients: Mapping[int, torch.Tensor] = {}

    def live(self, indices: Mapping[int, object], whole: bool) -> list[Operand]:
        return [
            operand._replace(arrays=operand.arrays | {GRADIENT: shards.real(self.gradients[key])})
            for key, operand in map(self.sums.__getitem__, indices)
        ]
