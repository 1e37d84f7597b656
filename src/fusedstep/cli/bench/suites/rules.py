"""Every rule against torch's fastest form of it, and the cost of statistics."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fusedstep
from fusedstep.cli.bench import ours, timing, torch_peers
from fusedstep.cli.bench.results import Case, Figure, Findings, at_most
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.torch_peers import Torch
from fusedstep.cli.bench.workload import LIMIT, Setup, Workload, elements

TITLE = "each rule with clipping, on GPT-2 in fp32"

RULES: dict[str, dict[str, Any]] = {
    "Adam": {},
    "AdamW": {},
    "SGD": {"momentum": 0.9},
    "Adagrad": {},
    "Adadelta": {},
    "Adamax": {},
    "RMSprop": {},
    "NAdam": {},
    "RAdam": {},
    "ASGD": {},
    "Rprop": {},
    "Adafactor": {},
}


def cases(setup: Setup) -> Iterator[Case]:
    n = elements(setup.model.shapes)
    for name, options in RULES.items():
        yield Case(" with ".join([name, *options]), 40 * n, partial(_rule, setup, name))
    yield Case("BertAdam", 32 * n, partial(_bert_adam, setup))
    yield Case("AdamW, stats=True", 30 * n, partial(_statistics, setup))


def _rule(setup: Setup, name: str) -> Findings:
    load = Workload(setup.model.shapes, torch.float32, setup)
    peer = Torch(load, getattr(torch.optim, name), **RULES[name])
    peers: dict[Contender, float | None] = {peer.fastest_form(): setup.target(1.25 if peer.has_fused else 3)}
    if peer.has_fused:
        peers[peer.fastest_scaled()] = None
    yield from ours.against(ours.enter(load, getattr(fusedstep, name), **RULES[name]), peers, load)


def _bert_adam(setup: Setup) -> Findings:
    load = Workload(setup.model.shapes, torch.float32, setup)
    own = ours.enter(load, fusedstep.BertAdam, lr=1e-4, max_grad_norm=LIMIT, clip=None)
    yield from ours.against(own, {torch_peers.bert_adam(load, lr=1e-4): setup.target(4)}, load)


def _statistics(setup: Setup) -> Findings:
    load = Workload(setup.model.shapes, torch.float32, setup)
    without, counted = ours.enter(load), ours.enter(load, stats=True)

    def step_and_read() -> object:
        counted.step()
        return counted.optimizer.report and counted.optimizer.report.tensors

    read = Contender(counted.name, counted.prepare, step_and_read)
    medians = timing.race([without, read], 2 * setup.repeats, setup.clock)  # a small difference needs more rounds
    yield from counted.remarks()
    extra = 100 * (medians[read] / medians[without] - 1)
    yield Figure("more time than stats=False", extra, "%", at_most(10), medians[read], medians[without])
