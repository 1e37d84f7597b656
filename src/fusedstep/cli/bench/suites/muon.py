"""Muon against a plain loop, and against torch's class."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch

import fusedstep
from fusedstep.cli.bench import ours, timing, torch_peers
from fusedstep.cli.bench.gpt2 import Shapes
from fusedstep.cli.bench.results import Case, Findings, speed_up
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.workload import LIMIT, Setup, Workload, elements

TITLE = "Muon with clipping, on GPT-2's hidden matrices in fp32"


def cases(setup: Setup) -> Iterator[Case]:
    layer: Shapes = [shape for shape in dataclasses.replace(setup.model, layers=1).shapes[2:] if len(shape) == 2]
    if setup.device.type == "cuda":
        yield Case("all layers", 480 * elements(layer), partial(_against_torch, setup, setup.model.layers * layer))
    yield Case("two layers", 80 * elements(layer), partial(_against_a_loop, setup, 2 * layer))
    yield Case("one square matrix", 40 * elements(layer), partial(_against_torch, setup, layer[1:2]))


def _against_a_loop(setup: Setup, shapes: Shapes) -> Findings:
    load = Workload(shapes, torch.float32, dataclasses.replace(setup, repeats=-(-setup.repeats // 5)))
    yield from ours.against(ours.enter(load, fusedstep.Muon), {loop(load): setup.target(1.3)}, load)


def _against_torch(setup: Setup, shapes: Shapes) -> Findings:
    """It multiplies in bf16, which takes seconds on a CPU without instructions for that, so there it gets one round."""
    load = Workload(shapes, torch.float32, setup)
    own, peer = ours.enter(load, fusedstep.Muon), torch_peers.plain("torch.optim.Muon, in bf16", load, torch.optim.Muon)
    medians = timing.race([own, peer], 1 if setup.device.type == "cpu" else setup.repeats, setup.clock, warm_up=1)
    yield from own.remarks()
    yield speed_up(peer.name, medians[own], medians[peer])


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
