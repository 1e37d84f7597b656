"""Everything that depends on whether a parameter is a DTensor. The rest of a step sees local, real tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from fusedstep.compat import internals
from fusedstep.util import wrappers


def is_distributed(tensor: object) -> bool:
    return _is_distributed_type(type(tensor))


def _is_distributed_type(kind: type) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and no DTensor exists before it is
    return module is not None and issubclass(kind, module.DTensor)


def local(tensor: Any) -> torch.Tensor:
    is_plain = type(tensor) in wrappers.PLAIN or not is_distributed(tensor)
    return tensor if is_plain else internals.local_tensor(tensor)


def whole(tensor: Any) -> torch.Tensor:
    full: torch.Tensor = tensor.full_tensor() if is_distributed(tensor) else tensor
    return full


def all_local(tensors: list[Any]) -> list[torch.Tensor]:
    distributed = {kind for kind in set(map(type, tensors)) if _is_distributed_type(kind)}
    return [internals.local_tensor(t) if type(t) in distributed else t for t in tensors] if distributed else tensors


def real(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements, outside autograd; a complex number is two of them. Of an opaque tensor it is a copy."""
    tensor = wrappers.plain(local(tensor))
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def check_supported(name: str, param: Any) -> None:
    if internals.is_of_fsdp1(param):
        raise ValueError(f"{name} belongs to FSDP1 (FullyShardedDataParallel), which is not supported: use fully_shard")
    if not is_distributed(param):
        return
    internals.require_dtensor(param)
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"{name} has a Partial placement, which is not supported: {param.placements}")


def local_gradient(name: str, param: Any, gradient: Any, may_cut: bool = True) -> torch.Tensor:
    if placing(gradient) != placing(param):
        if may_cut and _covers(gradient, param):
            return local(gradient.detach().redistribute(placements=param.placements))  # only cuts, and sends nothing
        found, wanted = (t.placements if is_distributed(t) else "no DTensor" for t in (gradient, param))
        raise ValueError(
            f"the gradient of {name} is placed as {found}, its parameter as {wanted}: "
            "redistribute it first (a Partial gradient is not reduced here)"
        )
    shard: Any = local(gradient)
    waited: torch.Tensor = shard.wait() if type(shard).__name__ == "AsyncCollectiveTensor" else shard
    return waited


def _covers(gradient: Any, param: Any) -> bool:
    if not (is_distributed(gradient) and is_distributed(param)) or gradient.device_mesh != param.device_mesh:
        return False
    return all(
        has.is_replicate() or has == wants for has, wants in zip(gradient.placements, param.placements, strict=True)
    )


def placing(tensor: Any) -> object:
    return (tensor.device_mesh, tensor.placements) if is_distributed(tensor) else None


def keeps_rows_whole(param: Any) -> bool:
    return not is_distributed(param) or all(p.is_replicate() or p.dim == 0 for p in param.placements)


def first_element(param: Any) -> int:
    """Where this rank's shard begins in the whole tensor."""
    if not is_distributed(param):
        return 0
    return sum(offset * math.prod(param.shape[dim + 1 :]) for dim, offset in enumerate(internals.shard_offsets(param)))


def wrap(shard: torch.Tensor, param: Any, shape: Sequence[int] | None = None, placements: Any = None) -> torch.Tensor:
    """`shard` as part of a tensor that has this shape and these placements, or the parameter's."""
    if not is_distributed(param):
        return shard
    outline = torch.empty(param.shape if shape is None else shape, device="meta")
    is_offloaded = shard.is_cpu and param.device_mesh.device_type != "cpu"  # `from_local` would move it
    wrapped: torch.Tensor = type(param).from_local(
        torch.empty_like(shard, device="meta") if is_offloaded else shard,
        param.device_mesh,
        placements or param.placements,
        run_check=False,
        shape=outline.shape,
        stride=outline.stride(),
    )
    return internals.with_shard(wrapped, shard) if is_offloaded else wrapped


def unwrap(tensor: Any, param: Any) -> torch.Tensor:
    """This rank's part of `tensor`, which is either placed as `param` is, or whole."""
    if is_distributed(tensor):
        if placing(tensor) != placing(param):
            raise ValueError(f"it is a DTensor placed as {tensor.placements}, unlike its parameter")
    elif is_distributed(param):
        from torch.distributed.tensor import distribute_tensor

        tensor = distribute_tensor(tensor.detach(), param.device_mesh, param.placements, src_data_rank=None)
    return local(tensor)
