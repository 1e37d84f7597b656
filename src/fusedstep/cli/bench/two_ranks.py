"""Runs a measurement on two fresh ranks, which talk through gloo over loopback."""

from __future__ import annotations

import datetime
import os
import socket
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from fusedstep.cli.bench import fresh, timing
from fusedstep.cli.bench.gpt2 import Shapes
from fusedstep.cli.bench.results import Figure, Findings
from fusedstep.cli.bench.workload import Setup, Workload

RANKS = 2


def run(measure: Callable[[], Findings], threads: int) -> Findings:
    """What the first rank finds. Each rank has this many threads."""
    if not (dist.is_available() and dist.is_gloo_available()):
        yield "this build of torch has no gloo"
        return
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "store").as_uri()
        yield from fresh.together(*(partial(_as_rank, measure, rank, store, threads) for rank in range(RANKS)))[0]


def _as_rank(measure: Callable[[], Findings], rank: int, store: str, threads: int) -> list[Figure | str]:
    torch.set_num_threads(threads)
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
    dist.init_process_group("gloo", store, datetime.timedelta(minutes=5), world_size=RANKS, rank=rank)
    try:
        return list(measure())
    finally:
        dist.destroy_process_group()


def slowest(work: Callable[[], object]) -> float:
    """A clock that starts the ranks together, and stops with the last."""
    dist.barrier()
    seconds = torch.tensor(timing.wall_clock(work), dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def sharded(shapes: Shapes, setup: Setup) -> tuple[Sequence[torch.Tensor], Callable[[], None]]:
    """Weights as FSDP2 shards them, and what gives them new gradients."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    mesh, model = init_device_mesh("cpu", (RANKS,)), torch.nn.Module()
    for i, shape in enumerate(shapes):
        model.register_parameter(f"p{i}", torch.nn.Parameter(torch.full(shape, 0.1)))
    fully_shard(model, mesh=mesh)
    params = [param for param in model.parameters() if isinstance(param, DTensor)]
    load = Workload([tuple(param.to_local().shape) for param in params], torch.float32, setup)

    def feed() -> None:
        for param, local in zip(params, load.gradients(), strict=True):
            param.grad = DTensor.from_local(local, mesh, param.placements, shape=param.shape, stride=param.stride())

    return params, feed
