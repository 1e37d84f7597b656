"""The weights and gradients that contenders step on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusedstep.cli.bench import gpt2, timing
from fusedstep.cli.bench.gpt2 import Shapes

LIMIT = 1.0
"""Everyone's clipping limit. The gradients are large enough that even one bias of GPT-2 exceeds it."""

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_NOISE = 65536
_PLACES, _STRIDE = 61, 2048  # where the gradients may start, and how many elements lie between two such places
_ALIGNMENT = 256  # elements; no worse than torch's allocators


@dataclass(frozen=True)
class Setup:
    device: torch.device
    repeats: int
    quick: bool
    runs: int = 1
    judges: bool = True  # figures keep their targets

    @property
    def model(self) -> gpt2.Architecture:
        return gpt2.TINY if self.quick else gpt2.SMALL

    @property
    def clock(self) -> timing.Clock:
        return timing.cuda_clock if self.device.type == "cuda" else timing.wall_clock

    def target(self, on_cpu: float, on_gpu: float = 1) -> float:
        """A speed-up that is asked of this device. Of a GPU we mostly ask only that it is not slower."""
        return on_cpu if self.device.type == "cpu" else on_gpu

    def small_tensors(self, count: int) -> Shapes:
        return [(32, 32)] * (count // 100 if self.quick else count)


def elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


class Workload:
    """Gives each contender weights of its own, and before each step new gradients at new addresses.

    The gradients are views of one buffer, at an offset that moves on each time. Allocating them anew would spend most
    of the benchmark on page faults. The buffer is filled again each time, because torch's clipping writes to it.
    """

    def __init__(self, shapes: Shapes, dtype: torch.dtype, setup: Setup) -> None:
        self.shapes, self.dtype, self.setup = shapes, dtype, setup
        noise = 0.1 * torch.randn(_NOISE, generator=torch.Generator().manual_seed(0))
        self._noise = noise.to(setup.device, dtype)
        self._sizes = list(map(math.prod, shapes))
        self._starts = [0, *itertools.accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in self._sizes)]
        self._buffer = self._noise.new_empty(self._starts[-1] + _PLACES * _STRIDE)
        self._offsets = itertools.cycle(range(0, _PLACES * _STRIDE, _STRIDE))

    def weights(self) -> list[torch.Tensor]:
        return [torch.nn.Parameter(self._fill(self._noise.new_empty(shape))) for shape in self.shapes]

    def gradients(self) -> list[torch.Tensor]:
        moved = self._fill(self._buffer)[next(self._offsets) :]
        places = zip(self._starts, self._sizes, self.shapes, strict=False)
        return [moved[start : start + size].view(shape) for start, size, shape in places]

    def feed(self, params: Sequence[torch.Tensor]) -> None:
        for param, gradient in zip(params, self.gradients(), strict=True):
            param.grad = gradient

    def _fill(self, tensor: torch.Tensor) -> torch.Tensor:
        flat, (times, rest) = tensor.view(-1), divmod(tensor.numel(), _NOISE)
        flat[: times * _NOISE].view(times, _NOISE).copy_(self._noise)
        flat[times * _NOISE :].copy_(self._noise[:rest])
        return tensor
