"""Rules that work on rows, columns or whole matrices, where those are many and small."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import torch

import fusedstep
from fusedstep.cli.bench import ours, torch_peers
from fusedstep.cli.bench.gpt2 import Shapes
from fusedstep.cli.bench.plain_soap import PERIOD, PlainSOAP
from fusedstep.cli.bench.results import Case, Findings
from fusedstep.cli.bench.workload import Setup, Workload, elements
from fusedstep.cli.demo.recipe import Recipe

TITLE = "Adafactor and SOAP with clipping, on small matrices in fp32"

_AWKWARD: dict[str, Shapes] = {
    "200 small shapes": [(8 + 3 * (k // 20), 8 + 3 * (k % 20)) for k in range(200)],
    "30 1x1 convolutions": [(64 * (1 + k % 4), 64 * (1 + k % 3), 1, 1) for k in range(30)],
}


def cases(setup: Setup) -> Iterator[Case]:
    for name, shapes in _AWKWARD.items():
        shapes = shapes[:: 25 if setup.quick else 1]
        yield Case(f"Adafactor, {name}", 40 * elements(shapes), partial(_adafactor, setup, shapes))
    yield Case(f"SOAP, {PERIOD} steps on the demo's model", 2**28, partial(_soap, setup))


def _adafactor(setup: Setup, shapes: Shapes) -> Findings:
    load = Workload(shapes, torch.float32, setup)
    peer = torch_peers.Torch(load, torch.optim.Adafactor).fastest_form()
    yield from ours.against(ours.enter(load, fusedstep.Adafactor), {peer: 1}, load)


def _soap(setup: Setup) -> Findings:
    """The original is no package, so its formulas stand in for it. Each timing has one refresh."""
    load = Workload([tuple(param.shape) for param in Recipe().model().parameters()], torch.float32, setup)
    own, peer = ours.enter(load, fusedstep.SOAP), torch_peers.plain("a loop of torch operations", load, PlainSOAP)
    own = dataclasses.replace(own, step=partial(_for_a_period, own.step))
    peer = dataclasses.replace(peer, step=partial(_for_a_period, peer.step))
    yield from ours.against(own, {peer: setup.target(1.5)}, load)


def _for_a_period(step: Callable[[], object]) -> None:
    for _ in range(PERIOD):
        step()
