"""Sums a window's gradients, in buffers that last from one window to the next.

Weights enter here, in fp32, and not through the loss, where a count of tokens times the loss scale would overflow
fp16. Gradients are taken away from autograd, as it would sum them in their own 16 bits.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from fusedstep.compiler import fields
from fusedstep.compiler.formats import floats, noise
from fusedstep.compiler.formats.sum_formats import NARROW
from fusedstep.engine.engine import Engine
from fusedstep.engine.gradients import StoredSum, Total, as_floats
from fusedstep.parallel import shards
from fusedstep.state import layout, pinned
from fusedstep.stepper.addition import Addition
from fusedstep.util import devices, overlap

_KEPT = 4  # times the parameters: the gradients in all additions that are kept, as a backward's buckets come again


class Sums:
    """`engine` lends its back end, and its seed and step count for the noise."""

    def __init__(self, engine: Engine, format: str | None, offloads: bool) -> None:
        self.totals: dict[int, Total] = {}  # Σ weight x gradient of this window, by the parameter's `id`
        self._engine = engine
        self._format = format or "fp32"
        self._offloads = offloads
        self._params: dict[int, tuple[int, torch.Tensor]] = {}  # each with its index
        self._buffers: dict[int, Total] = {}
        self._additions: dict[tuple[int, ...], Addition] = {}
        self._is_loaded = False  # the totals came from a checkpoint, and may have another format than buffers would
        self._micro_batch = -1
        self._turns: Counter[int] = Counter()  # how often each sum has been added to in that micro-batch

    def restart(self, totals: Mapping[int, Total] = {}) -> None:
        """Begins a window. It takes `totals` over."""
        self.totals = dict(totals)
        self._micro_batch = -1
        if totals or self._is_loaded:
            self._buffers, self._additions, self._is_loaded = {}, {}, bool(totals)

    def follow(self, params: Sequence[torch.Tensor]) -> None:
        self._params = {id(param): (index, param) for index, param in enumerate(params)}
        self._buffers = {key: buffer for key, buffer in self._buffers.items() if key in self._params}
        self._additions = {}

    def finished(self) -> dict[int, Total]:
        """The totals, for the host to read."""
        if self._offloads:
            for device in {total.device for total in self.totals.values() if total.device.type == "cuda"}:
                torch.cuda.current_stream(device).synchronize()
        return self.totals

    def add(self, gradients: Mapping[int, torch.Tensor], weight: float, micro_batch: int) -> None:
        """All or nothing."""
        if not weight or not gradients:
            return
        addition, others = self._additions.get(tuple(gradients)), {}
        if addition is None or not addition.takes(gradients, self.totals):
            with devices.outside_autograd():
                buffers = {key: b for key, g in gradients.items() if (b := self._buffer(key, g)) is not None}
                others = {key: self._sum(key, g, weight) for key, g in gradients.items() if key not in buffers}
                addition = Addition(self._engine.settings.backend, buffers, gradients)
            if sum(map(len, self._additions)) > _KEPT * len(self._params):
                self._additions.clear()
            self._additions[tuple(gradients)] = addition
        if self._format != "fp32":
            self._choose_noise(addition, micro_batch)
        addition.run(gradients, weight, self.totals)
        self.totals |= addition.sums | others

    def _choose_noise(self, addition: Addition, micro_batch: int) -> None:
        """Each addition to each sum has a stream of its own. They are negative, and those of an update are not."""
        if micro_batch != self._micro_batch:
            self._micro_batch, self._turns = micro_batch, Counter()
        self._turns.update(addition.sums.keys())
        streams = [-(self._params[key][0] + 2**24 * (self._turns[key] + 2**10 * micro_batch)) for key in addition.sums]
        record = self._engine.store.progress
        addition.choose_noise(fields.SumInputs(*noise.halves(record["seed"]), record["step"]), streams)

    def _buffer(self, key: int, gradient: torch.Tensor) -> Total | None:
        """None if no pass can add this gradient."""
        local, total = shards.local(gradient), self.totals.get(key)
        if type(local) is not torch.Tensor or local.layout is not torch.strided or local.is_conj():
            return None
        if local.dtype.to_real() not in floats.DTYPES:
            raise ValueError(f"a gradient has dtype {local.dtype}, which cannot be summed")
        overlap.check_storage("a gradient", local)
        if total is not None:
            return total if _kind(total) == _kind(gradient) else None
        if key not in self._buffers or _kind(self._buffers[key]) != _kind(gradient):
            if key in self._buffers:
                self._additions = {}  # some would keep the old buffer alive
            dtype = layout.sum_dtype(self._params[key][1], local.dtype, self._format)
            self._buffers[key] = self._new(gradient, dtype, local.device)
        return self._buffers[key]

    def _new(self, like: torch.Tensor, dtype: torch.dtype, device: torch.device) -> Total:
        """Placed as `like` is. Scales are of this rank's part."""
        local, is_offloaded = shards.local(like), self._offloads and device.type == "cuda"

        def allocated(outline: torch.Tensor) -> torch.Tensor:
            return pinned.empty_like(outline, device) if is_offloaded else torch.empty_like(outline, device=device)

        if dtype is torch.int8:
            codes = torch.empty(local.shape, dtype=dtype, device="meta")
            scales = torch.empty(StoredSum.shape_of_scales(codes), dtype=torch.float32, device="meta")
            return StoredSum(shards.wrap(allocated(codes), like), allocated(scales), device)
        values = shards.wrap(allocated(torch.empty_like(local, dtype=dtype, device="meta")), like)
        return StoredSum(values, None, device) if is_offloaded else values

    def _sum(self, key: int, gradient: torch.Tensor, weight: float) -> torch.Tensor:
        """For what no pass can add, such as a sparse gradient."""
        term = gradient.detach().to(floats.arithmetic(gradient.dtype)) * weight
        if key not in self.totals:
            return term
        total = as_floats(self.finished()[key])
        if total.shape != term.shape:
            shapes = f"{list(term.shape)}, but had {list(total.shape)}"
            raise ValueError(f"a gradient has shape {shapes} earlier in the window")
        first, second = sorted([total.to(term.device), term], key=lambda each: each.layout is not torch.strided)
        return first + second  # torch adds sparse to dense, not dense to sparse

    def adopt(self, param: torch.Tensor, values: torch.Tensor, scales: torch.Tensor | None = None) -> Total:
        """A copy of a saved sum. A narrow one stays as it is, unless this Stepper keeps that sum in fp32."""
        device, values = shards.local(param).device, values.detach()
        is_dense = type(shards.local(values)) is torch.Tensor and values.layout is torch.strided
        own = layout.sum_dtype(param, param.dtype, self._format)
        if not (is_dense and values.dtype is own and own in NARROW):
            values = values if scales is None else as_floats(StoredSum(values, scales, values.device))
            values, scales = values.to(floats.arithmetic(values.dtype)), None
        if not is_dense:
            return values.to(device, copy=True)
        total = self._new(values, values.dtype, device)
        for target, source in zip(StoredSum.parts_of(total), (values, scales), strict=True):
            if target is not None and source is not None:
                shards.local(target).copy_(shards.local(source))
        return total


def _kind(tensor: Total) -> object:
    values, _ = StoredSum.parts_of(tensor)
    return values.layout, values.shape, tensor.device, floats.arithmetic(values.dtype), shards.placing(values)
