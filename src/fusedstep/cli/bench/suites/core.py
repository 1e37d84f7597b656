"""The headline figures on a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from fusedstep.cli.bench import libraries, ours, timing, torch_peers
from fusedstep.cli.bench.results import Case, Findings, speed_up
from fusedstep.cli.bench.roof import Roof
from fusedstep.cli.bench.torch_peers import Torch
from fusedstep.cli.bench.workload import Setup, Workload, elements

TITLE = "clipping and AdamW"


def cases(setup: Setup) -> Iterator[Case]:
    n, small = elements(setup.model.shapes), elements(setup.small_tensors(1000))
    yield Case("GPT-2, fp32", 42 * n, partial(_fp32, setup))
    yield Case("GPT-2, fp32", 34 * n, partial(_default, setup))
    yield Case("GPT-2, fp32", 30 * n, partial(_deepspeed, setup))
    yield Case("GPT-2, bf16", 34 * n, partial(_sixteen_bits, setup, torch.bfloat16, 2.1))
    yield Case("GPT-2, fp16", 36 * n, partial(_sixteen_bits, setup, torch.float16, None))
    yield Case("1,000 tensors of 32x32", 30 * small, partial(_small_tensors, setup))


def _fp32(setup: Setup) -> Findings:
    load = Workload(setup.model.shapes, torch.float32, setup)
    peer = Torch(load)
    peers = {peer.clipped(): 1.35, peer.fastest_scaled(): 1.2, Roof(load).contender(): 0.93}
    yield from ours.against(ours.enter(load), peers, load)


def _default(setup: Setup) -> Findings:
    load = Workload(setup.model.shapes, torch.float32, setup)
    peer = torch_peers.plain("torch, clip_grad_norm_ + default", load, torch.optim.AdamW)
    yield from ours.against(ours.enter(load), {peer: None}, load)


def _deepspeed(setup: Setup) -> Findings:
    load = Workload(setup.model.shapes, torch.float32, setup)
    yield from libraries.against(lambda: ours.enter(load), [libraries.DEEPSPEED], load)


def _sixteen_bits(setup: Setup, dtype: torch.dtype, target: float | None) -> Findings:
    load = Workload(setup.model.shapes, dtype, setup)
    peer = Torch(load)
    yield from ours.against(ours.enter(load), {peer.clipped(): target, peer.fastest_scaled(): None}, load)


def _small_tensors(setup: Setup) -> Findings:
    load = Workload(setup.small_tensors(1000), torch.float32, setup)
    own, peer = ours.enter(load), Torch(load)
    peers = [peer.clipped(), peer.fastest_scaled()]
    medians = timing.race([own, *peers], 5 * setup.repeats, setup.clock)  # short steps are noisy
    yield from own.remarks()
    faster = min(peers, key=medians.__getitem__)
    for each in peers:
        yield speed_up(each.name, medians[own], medians[each], 4 if each is faster else None)
