"""The step on the shards of FSDP2."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import fusedstep
from fusedstep.cli.bench import ours, timing, two_ranks
from fusedstep.cli.bench.results import Case, Findings, speed_up
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.torch_peers import clip_and_step
from fusedstep.cli.bench.two_ranks import RANKS
from fusedstep.cli.bench.workload import LIMIT, Setup, elements

TITLE = "clipping and AdamW under FSDP2, on gloo over loopback"


def cases(setup: Setup) -> Iterator[Case]:
    measure = partial(two_ranks.run, partial(_race, setup), max(torch.get_num_threads() // RANKS, 1))
    yield Case(f"GPT-2, fp32, {RANKS} ranks", 48 * elements(setup.model.shapes), measure)


def _race(setup: Setup) -> Findings:
    (mine, feed_mine), (theirs, feed_theirs) = (two_ranks.sharded(setup.model.shapes, setup) for _ in range(2))
    optimizer = fusedstep.AdamW(mine, clip=LIMIT)
    own = ours.Ours("fusedstep", feed_mine, optimizer.step, optimizer)
    peer_step = partial(clip_and_step, list(theirs), torch.optim.AdamW(theirs, fused=True))
    peer = Contender("torch, clip_grad_norm_ + fused", feed_theirs, peer_step)
    medians = timing.race([own, peer], setup.repeats, two_ranks.slowest)
    yield from own.remarks()
    yield speed_up(peer.name, medians[own], medians[peer], 1.35)
