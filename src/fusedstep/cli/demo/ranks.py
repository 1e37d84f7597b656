"""Everything in the demo that depends on --parallel or --device."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fusedstep.cli.demo.corpus import BATCH
from fusedstep.parallel import shards
from fusedstep.util import checks, devices

MODES = ("ddp", "fsdp")


@dataclass(frozen=True)
class Ranks:
    mode: str | None = None
    rank: int = 0
    size: int = 1
    device: torch.device = devices.CPU

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def wrap(self, model: nn.Sequential) -> nn.Module:
        """It also moves the model to the device."""
        model.to(self.device)
        if self.mode == "ddp":
            return nn.parallel.DistributedDataParallel(model)
        if self.mode == "fsdp":
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh(self.device.type, (self.size,))
            for unit in (*model, model):
                fully_shard(unit, mesh=mesh)
        return model

    def share(self, batch: torch.Tensor) -> torch.Tensor:
        """The ranks split one process's batch, so they follow its loss."""
        return batch.tensor_split(self.size)[self.rank].to(self.device)

    def highest(self, value: int) -> int:
        if self.mode is None:
            return value
        message = torch.tensor(value, device=self.device)
        dist.all_reduce(message, dist.ReduceOp.MAX)
        return int(message)

    def clock(self) -> float:
        """The time, once the device has done all that it was asked."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()


def _device(name: str, mode: str | None) -> torch.device:
    """Under a launcher, "cuda" is the GPU of this process's local rank."""
    if name == "cpu":
        return devices.CPU
    found = torch.accelerator.current_accelerator(check_available=True)
    count = 0 if found is None else torch.accelerator.device_count()
    numbered = [] if found is None else [f"{found.type}:{index}" for index in range(count)]
    checks.choice("--device", name, ["cpu", *([] if found is None else [found.type]), *([] if mode else numbered)])
    device = torch.device(name)
    index = int(os.environ.get("LOCAL_RANK", 0)) if mode else device.index or 0
    if index >= count:
        raise ValueError(f"--device {name} needs a device for each process, and this machine has {count}")
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


@contextlib.contextmanager
def joined(mode: str | None, device_name: str = "cpu") -> Iterator[Ranks]:
    size = int(os.environ.get("WORLD_SIZE", 0))
    if mode is None:
        if size > 1:
            raise ValueError(f"this is one of {size} processes: add --parallel ddp or --parallel fsdp")
        yield Ranks(device=_device(device_name, mode))
        return
    if not size:
        raise ValueError(
            f"--parallel needs a launcher: torchrun --nproc-per-node 2 -m fusedstep demo --parallel {mode}"
        )
    if size > BATCH:
        raise ValueError(f"a batch has {BATCH} rows, too few for {size} processes")
    device = _device(device_name, mode)
    dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
    try:
        yield Ranks(mode, dist.get_rank(), size, device)
        dist.barrier()
    finally:
        dist.destroy_process_group()


def gathered(state: Any) -> Any:
    """A state dict with whole tensors in place of shards. All ranks must call it."""
    if isinstance(state, dict):
        return {key: gathered(value) for key, value in state.items()}
    return state.full_tensor() if shards.is_distributed(state) else state


def load_weights(model: nn.Module, weights: dict[str, torch.Tensor]) -> None:
    """Gives a model, sharded or not, its part of whole weights."""
    live = model.state_dict()
    model.load_state_dict({name: shards.wrap(shards.unwrap(weights[name], p), p) for name, p in live.items()})
