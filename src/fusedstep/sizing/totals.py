"""The memory that training will take, worked out from the layouts of the optimizer state, with nothing allocated."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fusedstep.compiler.formats import floats
from fusedstep.engine.gradients import StoredSum
from fusedstep.optimizer import Optimizer, engine_of
from fusedstep.options import GroupOptions
from fusedstep.sizing import scratch
from fusedstep.spec import from_spec, take_sums
from fusedstep.state.layout import Layout, block_rows, sum_dtype
from fusedstep.stepper.arrivals import bucket_bytes
from fusedstep.util import checks, pretrained

_MOST_RANKS = 2**20
_NUMBER = 8  # bytes of a count, or of another number that a tensor or a row has to itself


@dataclass(frozen=True)
class Estimate:
    """Bytes on each rank. Activations are not counted, nor what the libraries and the allocator keep for themselves.

    Attributes:
        weights: The parameters, frozen ones included, and the buffers.
        gradients: Those of the trained parameters, and a Stepper's sums of them under gradient accumulation.
        state: The optimizer state, with the master weights and the EMA.
        scratch: What a step needs while it runs, and under FSDP2 the layers that are gathered at one time.
        offloaded: The part of `state` and of `gradients` that `offload` and `offload_sums` keep in host memory.
    """

    weights: int
    gradients: int
    state: int
    scratch: int
    offloaded: int

    @property
    def total(self) -> int:
        """All that is on the device."""
        return self.weights + self.gradients + self.state + self.scratch - self.offloaded


def estimate(
    model: nn.Module | str | os.PathLike[str] | Any,
    spec: str = "adamw",
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    ranks: int = 1,
    accumulate: int = 1,
    sum_format: str | None = None,
    offload_sums: bool = False,
    shard_sums: bool = False,
    **keywords: Any,
) -> Estimate:
    """The bytes that training `model` with `from_spec(model, spec, **keywords)` takes. It allocates no weight or state.

    Args:
        model: A module, which may be on the meta device, or a Hugging Face model's name, folder, config or config file.
        spec: The optimizer, such as "muon,state_format=int8".
        dtype: The dtype in which the floating-point parameters will be trained. The default is what they have now.
        device: Where they will be trained. The default is where they are, or a GPU if that is the meta device.
        ranks: The number of ranks over which FSDP2 shards the model. Under DDP leave it at 1.
        accumulate: The argument of a Stepper, which keeps fp32 sums above 1. A loop that sums in `.grad` needs none.
        sum_format: The format of the sums of gradients, as in a Stepper. The spec can set it too.
        offload_sums: Whether those sums live in host memory. The spec can set it too.
        shard_sums: Whether each of the `ranks` keeps only its shard of the sums, as in a Stepper.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> model = torch.nn.Linear(4096, 4096, bias=False, device="meta")
        >>> fs.estimate(model, "adamw,state_format=bf16", dtype=torch.bfloat16).state // 2**20
        96
    """
    ranks, accumulate = checks.integer("ranks", ranks, low=1), checks.integer("accumulate", accumulate, low=1)
    checks.number("ranks", ranks, high=_MOST_RANKS)
    if dtype is not None and dtype not in floats.DTYPES:
        raise ValueError(f"invalid dtype: {checks.shown(dtype)} (it must be a dtype such as torch.bfloat16)")
    model = _module(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("an estimate goes by the parameters' shapes, so run a batch through a lazy model first")
    shapes = {param: _stand_in(param, dtype) for param in model.parameters()}
    is_on_cpu = all(param.is_cpu for param in shapes) if device is None else torch.device(device).type == "cpu"

    optimizer = from_spec(model, spec, **keywords)
    sums = take_sums({"sum_format": sum_format, "offload_sums": offload_sums}) or engine_of(optimizer).sums_asked_for
    sum_format = sums.get("sum_format", "fp32") if sums else None
    shard_sums = checks.flag("shard_sums", shard_sums)

    gradients = summed = state = offloaded = 0
    trained = []
    for param, options, averages in _trained(optimizer):
        shape = shapes[param]
        gradients += _shard(shape, shape.nbytes, ranks)
        if accumulate > 1 or sum_format:
            summed += _shard(shape, _sum(shape, sum_format or "fp32"), ranks if shard_sums else 1)
        arrays, numbers = _state(shape, Layout.of(shape, options, averages, False, {}))
        state += _shard(shape, arrays, ranks) + numbers
        if options.offload and not is_on_cpu:
            offloaded += _shard(shape, arrays, ranks)
        trained.append((shape, options))

    if sum_format and (shard_sums or ranks == 1):  # a bucket is folded once it has passed its limit
        gradients = min(gradients, bucket_bytes(gradients) + max((shape.nbytes for shape, _ in trained), default=0))
    if "offload_sums" in sums and not is_on_cpu:
        offloaded += summed
    weights = sum(_shard(shape, shape.nbytes, ranks) for shape in shapes.values())
    weights += sum(_stand_in(buffer, dtype).nbytes for buffer in model.buffers())
    working = scratch.of_a_step(trained, is_on_cpu, ranks) + (_gathered(model, shapes) if ranks > 1 else 0)
    return Estimate(weights, gradients + summed, state, working, offloaded)


def _sum(shape: torch.Tensor, sum_format: str) -> int:
    dtype = sum_dtype(shape, shape.dtype, sum_format)
    scales = math.prod(StoredSum.shape_of_scales(shape)) if dtype is torch.int8 else 0
    return shape.numel() * dtype.itemsize + 4 * scales


def _module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, str | os.PathLike):
        return pretrained.empty_model(pretrained.read_config(model))
    if hasattr(model, "model_type"):
        return pretrained.empty_model(model)
    raise TypeError(f"estimate takes a module, or a model's name, folder or config, not a {type(model).__name__}")


def _stand_in(tensor: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """A tensor on the meta device with the shape, the order in memory and the dtype that this one will have."""
    dtype = dtype if dtype is not None and tensor.is_floating_point() else tensor.dtype
    if tensor.layout is not torch.strided:
        return torch.empty(0, dtype=dtype, device="meta")
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")


def _trained(optimizer: Optimizer) -> Iterator[tuple[Any, GroupOptions, bool]]:
    """Each parameter that gets state, with its options, and whether it has an EMA."""
    engine = engine_of(optimizer)
    engine.groups.read(optimizer.param_groups, engine.settings)
    for group, options in zip(optimizer.param_groups, engine.groups.options, strict=True):
        for name, param in zip(group["param_names"], group["params"], strict=True):
            if param.requires_grad:
                yield param, options.for_param(name, param), engine.settings.ema is not None


def _state(param: torch.Tensor, layout: Layout) -> tuple[int, int]:
    """The bytes that are sharded as the parameter is, and those that every rank has whole."""
    wide = floats.arithmetic(param.dtype).itemsize
    rows, columns = block_rows(param)
    columns *= 2 if param.is_complex() else 1
    arrays = [*layout.weights.arrays().values()]
    arrays += [array for moment in layout.moments for array in moment.arrays().values()]
    sharded = sum(math.prod(array.shape(rows, columns)) * array.dtype.itemsize for array in arrays)
    sharded += layout.averages * param.numel() * wide + layout.counts_rows * rows * _NUMBER
    sharded += sum(math.prod(shape) * wide for _, shape in layout.shaped)
    return sharded, len(layout.cells) * _NUMBER + sum(math.prod(shape) * wide for _, shape in layout.lines)


def _shard(param: torch.Tensor, size: int, ranks: int) -> int:
    """The largest share of `size` that a rank gets, as FSDP2 deals out whole rows."""
    rows = max(len(param), 1) if param.dim() else 1
    return size * -(-rows // ranks) // rows


def _gathered(model: nn.Module, shapes: dict[nn.Parameter, torch.Tensor]) -> int:
    """FSDP2 holds whole what lies outside the blocks, and two blocks, each with its gradients."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]
    blocks = [set(block.parameters()) for blocks in lists for block in blocks]

    def size(params: set[nn.Parameter]) -> int:
        return sum(shapes[param].nbytes * (1 + param.requires_grad) for param in params)

    return size(shapes.keys() - set().union(*blocks)) + 2 * max(map(size, blocks), default=0)
