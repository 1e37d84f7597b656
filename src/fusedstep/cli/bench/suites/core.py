"""The headline figures on a CPU."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

import fusedstep
from fusedstep.cli.bench import libraries, ours, roof, timing, torch_peers
from fusedstep.cli.bench.results import Case, Findings, speed_up
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.torch_peers import Torch
from fusedstep.cli.bench.workload import Setup, Workload, elements

TITLE = "clipping and AdamW"


def cases(setup: Setup) -> Iterator[Case]:
    n = elements(setup.model.shapes)
    yield Case("GPT-2, fp32", 62 * n, partial(_fp32, setup))
    yield Case("GPT-2, fp32", 34 * n, partial(_default, setup))
    yield Case("GPT-2, fp32", 30 * n, partial(_deepspeed, setup))
    yield Case("GPT-2, bf16", 42 * n, partial(_sixteen_bits, setup, torch.bfloat16, 2.1))
    yield Case("GPT-2, fp16", 36 * n, partial(_sixteen_bits, setup, torch.float16, None))
    yield Case("GPT-2, adding a bf16 micro-batch", 12 * n, partial(_accumulation, setup))


def _fp32(setup: Setup) -> Findings:
    load = Workload(setup.model.shapes, torch.float32, setup)
    own, peer = ours.enter(load), Torch(load)
    peers = [peer.clipped(), peer.fastest_scaled(), *(yield from torch_peers.compiled_if_possible(load))]
    roofs = [] if roof.missing() else [roof.Roof(load).contender()]
    medians = timing.race([own, *peers, *roofs], setup.repeats, setup.clock)
    yield from own.remarks()
    yield from ours.against_the_best(own, peers, medians, 1)
    yield roof.missing() or speed_up(roofs[0].name, medians[own], medians[roofs[0]], 0.93)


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
    peers = {peer.clipped(): target, peer.fastest_scaled(): None}
    if dtype is torch.bfloat16:  # in fp16 it ends in NaN
        peers[torch_peers.without_masters(load)] = None
    yield from ours.against(ours.enter(load), peers, load)


def _accumulation(setup: Setup) -> Findings:
    if why := roof.missing():
        yield why
        return
    load = Workload(setup.model.shapes, torch.bfloat16, setup)
    params = load.weights()
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []
    stepper = fusedstep.Stepper(fusedstep.AdamW(params), accumulate=2**30)

    def prepare() -> None:
        pairs[:] = zip(load.gradients(), params, strict=True)

    own, bare = (
        Contender("fusedstep", prepare, lambda: stepper.apply_gradients(pairs)),
        roof.FoldingRoof(load).contender(),
    )
    medians = timing.race([own, bare], 2 * setup.repeats, setup.clock)
    yield speed_up(bare.name, medians[own], medians[bare], 0.9)
