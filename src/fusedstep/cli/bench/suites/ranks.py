"""What a second rank saves Muon, and how well a window under DDP hides its traffic."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fusedstep
from fusedstep.cli.bench import ours, timing, two_ranks
from fusedstep.cli.bench.gpt2 import Shapes
from fusedstep.cli.bench.results import Case, Figure, Findings, at_least, at_most, speed_up
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.torch_peers import clip_and_step
from fusedstep.cli.bench.two_ranks import RANKS
from fusedstep.cli.bench.workload import LIMIT, Setup, Workload, elements

TITLE = "two ranks with one thread each, on gloo over loopback"

_LINK = 250e6  # bytes a second, at which a window's traffic takes about as long as one backward


def cases(setup: Setup) -> Iterator[Case]:
    def case(name: str, memory: int, measure: Callable[[Setup], Findings]) -> Case:
        return Case(name, memory, partial(two_ranks.run, partial(measure, setup), 1))

    size = elements(_two_layers(setup))
    yield case("Muon, two layers of GPT-2", 200 * size, _muon)
    yield case("Muon under FSDP2, matrices of 32x32", 2**30, _many_matrices)
    yield case("a window of 2 under DDP, over a slow link", 240 * size, _slow_link)


def _two_layers(setup: Setup) -> Shapes:
    return dataclasses.replace(setup.model, layers=2).hidden


def _sharded_muon(name: str, shapes: Shapes, setup: Setup) -> ours.Ours:
    params, feed = two_ranks.sharded(shapes, setup)
    optimizer = fusedstep.Muon(params, clip=LIMIT)
    return ours.Ours(name, feed, optimizer.step, optimizer)


def _muon(setup: Setup) -> Findings:
    load = Workload(_two_layers(setup), torch.float32, setup)
    idle = Contender("an idle rank", lambda: None, lambda: None)
    alone = idle if dist.get_rank() else ours.enter(load, fusedstep.Muon)
    model = nn.ModuleList(nn.Linear(columns, rows, bias=False) for rows, columns in load.shapes)
    ddp, params = DistributedDataParallel(model), list(model.parameters())
    optimizer = fusedstep.Muon.for_model(ddp, clip=LIMIT, overrides={"*": "muon"})
    own_load = Workload(load.shapes, torch.float32, setup)  # every rank takes equally many gradients from this one
    shared = [
        _sharded_muon("FSDP2", load.shapes, setup),
        ours.Ours("DDP", partial(own_load.feed, params), optimizer.step, optimizer),
    ]
    medians = timing.race([alone, *shared], -(-setup.repeats // 3), two_ranks.slowest, warm_up=1)
    for own in shared:
        yield from own.remarks()
        share = 100 * medians[own] / medians[alone]
        yield Figure(f"under {own.name}, of one process's time", share, "%", at_most(65), medians[own], medians[alone])


def _many_matrices(setup: Setup) -> Findings:
    counts = [len(setup.small_tensors(count)) for count in (500, 4000)]
    few, many = (_sharded_muon(f"{count:,} matrices", [(32, 32)] * count, setup) for count in counts)
    medians = timing.race([few, many], setup.repeats, two_ranks.slowest)
    yield from many.remarks()
    share = 100 * (medians[many] / counts[1]) / (medians[few] / counts[0])
    yield Figure(f"time for each of {many.name}, against {counts[0]}", share, "%", at_most(110), medians[many])


class _Link:
    """A communication hook that delays each bucket by its bytes, one bucket after the other."""

    def __init__(self) -> None:
        self._wire = ThreadPoolExecutor(1)
        self.bytes = 0

    def send(self, bucket: Any) -> torch.futures.Future[torch.Tensor]:
        flat = bucket.buffer().div_(RANKS)
        self.bytes += flat.nbytes
        work = dist.all_reduce(flat, async_op=True)
        arrived: torch.futures.Future[torch.Tensor] = torch.futures.Future()

        def carry() -> None:
            time.sleep(flat.nbytes / _LINK)
            work.wait()
            arrived.set_result(flat)

        self._wire.submit(carry)
        return arrived


class _Replica:
    """A stack of layers under DDP. It notes how much of a window's traffic has started when backward leaves it."""

    def __init__(self, setup: Setup) -> None:
        width, self._link = setup.model.width, _Link()
        layers = [layer for _ in range(24) for layer in (nn.Linear(width, width), nn.LayerNorm(width))]
        self.model = DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=8 * width**2 / 2**20)
        self.model.register_comm_hook(self._link, lambda link, bucket: link.send(bucket))
        self._inputs = torch.randn(width // 3, width, requires_grad=True)
        self._inputs.register_hook(lambda _: setattr(self, "_early", self._link.bytes))
        self._early = 0

    def begin(self) -> None:
        self._link.bytes = 0

    def loss(self) -> Any:
        return self.model(self._inputs).sum()

    @property
    def early_share(self) -> float:
        return 100 * self._early / self._link.bytes


def _slow_link(setup: Setup) -> Findings:
    mine, theirs = _Replica(setup), _Replica(setup)
    optimizer, params = fusedstep.AdamW(mine.model.parameters(), clip=LIMIT), list(theirs.model.parameters())
    stepper, plain = fusedstep.Stepper(optimizer, accumulate=2, model=mine.model), torch.optim.AdamW(params, fused=True)

    def torchs_window() -> None:
        for context in (theirs.model.no_sync, contextlib.nullcontext):
            with context():
                (theirs.loss() / 2).backward()
        clip_and_step(params, plain)
        plain.zero_grad()

    own = ours.Ours("fusedstep", mine.begin, lambda: [stepper.optimize(mine.loss()) for _ in range(2)], optimizer)
    peer = Contender("torch, no_sync + clip_grad_norm_ + fused", theirs.begin, torchs_window)
    medians = timing.race([own, peer], setup.repeats, two_ranks.slowest)
    yield from own.remarks()
    yield speed_up(peer.name, medians[own], medians[peer], 1)
    yield Figure("traffic that starts during the closing backward", mine.early_share, "%", at_least(70))
    yield Figure("the same in torch's loop", theirs.early_share, "%")
