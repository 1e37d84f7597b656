"""The step on the shards of FSDP2."""

from __future__ import annotations

import datetime
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import fusedstep
from fusedstep.cli.bench import fresh, ours, timing
from fusedstep.cli.bench.results import Case, Figure, Findings, speed_up
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.torch_peers import clip_and_step
from fusedstep.cli.bench.workload import LIMIT, Setup, Workload, elements

TITLE = "clipping and AdamW under FSDP2, on gloo over loopback"

_RANKS = 2


def cases(setup: Setup) -> Iterator[Case]:
    yield Case(f"GPT-2, fp32, {_RANKS} ranks", 44 * elements(setup.model.shapes), partial(_measure, setup))


def _measure(setup: Setup) -> Findings:
    if not (dist.is_available() and dist.is_gloo_available()):
        yield "this build of torch has no gloo"
        return
    threads = max(torch.get_num_threads() // _RANKS, 1)
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "store").as_uri()
        yield from fresh.together(*(partial(_as_rank, setup, rank, store, threads) for rank in range(_RANKS)))[0]


def _as_rank(setup: Setup, rank: int, store: str, threads: int) -> list[Figure | str]:
    torch.set_num_threads(threads)
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
    dist.init_process_group("gloo", store, datetime.timedelta(minutes=5), world_size=_RANKS, rank=rank)
    try:
        return list(_race(setup))
    finally:
        dist.destroy_process_group()


def _race(setup: Setup) -> Findings:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor

    mesh = init_device_mesh("cpu", (_RANKS,))

    def shards() -> list[DTensor]:
        model = torch.nn.Module()
        for i, shape in enumerate(setup.model.shapes):
            model.register_parameter(f"p{i}", torch.nn.Parameter(torch.full(shape, 0.1)))
        fully_shard(model, mesh=mesh)
        return [param for param in model.parameters() if isinstance(param, DTensor)]

    mine, theirs = shards(), shards()
    load = Workload([tuple(param.to_local().shape) for param in mine], torch.float32, setup)

    def feed(params: list[DTensor]) -> None:
        for param, local in zip(params, load.gradients(), strict=True):
            param.grad = DTensor.from_local(local, mesh, param.placements, shape=param.shape, stride=param.stride())

    optimizer = fusedstep.AdamW(mine, clip=LIMIT)
    own = ours.Ours("fusedstep", partial(feed, mine), optimizer.step, optimizer)
    peer_step = partial(clip_and_step, theirs, torch.optim.AdamW(theirs, fused=True))
    peer = Contender("torch, clip_grad_norm_ + fused", partial(feed, theirs), peer_step)
    medians = timing.race([own, peer], setup.repeats, _slowest_rank)
    yield from own.remarks()
    yield speed_up(peer.name, medians[own], medians[peer], 1.35)


def _slowest_rank(work: Callable[[], object]) -> float:
    dist.barrier()
    seconds = torch.tensor(timing.wall_clock(work), dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)
