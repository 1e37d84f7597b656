"""Muon against a plain loop, and against torch's class."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch

import fusedstep
from fusedstep.cli.bench import ours, timing, torch_peers
from fusedstep.cli.bench.batched_muon import BatchedMuon
from fusedstep.cli.bench.gpt2 import Shapes
from fusedstep.cli.bench.results import Case, Figure, Findings, at_most, speed_up
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.workload import LIMIT, Setup, Workload, elements

TITLE = "Muon with clipping, on GPT-2's hidden matrices in fp32"


def cases(setup: Setup) -> Iterator[Case]:
    layer = dataclasses.replace(setup.model, layers=1).hidden
    if setup.device.type == "cuda":
        yield Case("all layers", 64 * elements(setup.model.hidden), partial(_all_layers, setup))
    yield Case("two layers", 120 * elements(layer), partial(_two_layers, setup, 2 * layer))
    yield Case("one square matrix", 40 * elements(layer), partial(_against_torch, setup, layer[1:2]))


def _all_layers(setup: Setup) -> Findings:
    load = Workload(setup.model.hidden, torch.float32, setup)
    own, peers = ours.enter(load, fusedstep.Muon), [_torchs(load), batched(load)]
    medians = timing.race([own, *peers], setup.repeats, setup.clock)
    yield from own.remarks()
    yield from ours.against_the_best(own, peers, medians, 1)
    yield Figure("the step", 1e3 * medians[own], "ms", at_most(6), medians[own])


def _two_layers(setup: Setup, shapes: Shapes) -> Findings:
    load = Workload(shapes, torch.float32, dataclasses.replace(setup, repeats=-(-setup.repeats // 5)))
    peers = {loop(load): setup.target(1.5), batched(load): None}
    yield from ours.against(ours.enter(load, fusedstep.Muon), peers, load)


def _against_torch(setup: Setup, shapes: Shapes) -> Findings:
    """It multiplies in bf16, which takes seconds on a CPU without instructions for that, so there it gets one round."""
    load = Workload(shapes, torch.float32, setup)
    own, peer = ours.enter(load, fusedstep.Muon), _torchs(load)
    medians = timing.race([own, peer], 1 if setup.device.type == "cpu" else setup.repeats, setup.clock, warm_up=1)
    yield from own.remarks()
    yield speed_up(peer.name, medians[own], medians[peer], 1)


def _torchs(load: Workload) -> Contender:
    return torch_peers.plain("torch.optim.Muon, in bf16", load, torch.optim.Muon)


def batched(load: Workload) -> Contender:
    return torch_peers.plain(
        f"batched by shape, in {'fp32' if load.setup.device.type == 'cpu' else 'bf16'}", load, BatchedMuon
    )


def loop(load: Workload) -> Contender:
    """Muon's formulas with torch's defaults, a matrix at a time."""
    params = load.weights()
    momenta = [torch.zeros_like(param) for param in params]

    @torch.no_grad()
    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, LIMIT)
        for w, m in zip(params, momenta, strict=True):
            assert w.grad is not None
            is_tall = w.shape[0] > w.shape[1]
            x = w.grad.lerp(m.lerp_(w.grad, 0.05), 0.95)
            x = (x.T if is_tall else x).div_(x.norm().clamp(min=1e-7))
            for _ in range(5):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            w.mul_(1 - 1e-3 * 0.1).add_(x.T if is_tall else x, alpha=-1e-3 * max(1, w.shape[0] / w.shape[1]) ** 0.5)

    return Contender("a loop of torch operations, in fp32", lambda: load.feed(params), step)
