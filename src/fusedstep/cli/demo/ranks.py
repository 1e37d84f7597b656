"""Everything in the demo that depends on --parallel."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fusedstep.cli.demo.corpus import BATCH
from fusedstep.parallel import shards

MODES = ("ddp", "fsdp")


@dataclass(frozen=True)
class Ranks:
    mode: str | None = None
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def wrap(self, model: nn.Sequential) -> nn.Module:
        if self.mode == "ddp":
            return nn.parallel.DistributedDataParallel(model)
        if self.mode == "fsdp":
            from torch.distributed.device_mesh import init_device_mesh
            from torch.distributed.fsdp import fully_shard

            mesh = init_device_mesh("cpu", (self.size,))
            for unit in (*model, model):
                fully_shard(unit, mesh=mesh)
        return model

    def share(self, batch: torch.Tensor) -> torch.Tensor:
        """The ranks split one process's batch, so they follow its loss."""
        return batch.tensor_split(self.size)[self.rank]

    def highest(self, value: int) -> int:
        if self.mode is None:
            return value
        message = torch.tensor(value)
        dist.all_reduce(message, dist.ReduceOp.MAX)
        return int(message)


@contextlib.contextmanager
def joined(mode: str | None) -> Iterator[Ranks]:
    size = int(os.environ.get("WORLD_SIZE", 0))
    if mode is None:
        if size > 1:
            raise ValueError(f"this is one of {size} processes: add --parallel ddp or --parallel fsdp")
        yield Ranks()
        return
    if not size:
        raise ValueError(
            f"--parallel needs a launcher: torchrun --nproc-per-node 2 -m fusedstep demo --parallel {mode}"
        )
    if size > BATCH:
        raise ValueError(f"a batch has {BATCH} rows, too few for {size} processes")
    dist.init_process_group("gloo")
    try:
        yield Ranks(mode, dist.get_rank(), size)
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
