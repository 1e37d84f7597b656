"""How much of training the step is: a faster step gains no more than that."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial

import torch

import fusedstep
from fusedstep.cli.bench import gpt2
from fusedstep.cli.bench.results import Case, Figure, Findings, at_most, speed_up
from fusedstep.cli.bench.timing import Contender, race, wall_clock
from fusedstep.cli.bench.torch_peers import clip_and_step
from fusedstep.cli.bench.workload import LIMIT, Setup, elements

TITLE = "the step within a whole training iteration"


def cases(setup: Setup) -> Iterator[Case]:
    name = f"GPT-2, fp32, batch 1 x {setup.model.context:,} tokens"
    yield Case(name, 48 * elements(setup.model.shapes), partial(_measure, setup))
    tokens = min(setup.model.context, 128)  # so few that the step's share is large
    name = f"GPT-2, fp32, batch 1 x {tokens} tokens, in_backward=True"
    yield Case(name, 34 * elements(setup.model.shapes), partial(_in_backward, setup, tokens))


def _measure(setup: Setup) -> Findings:
    model = gpt2.Model(setup.model, torch.float32)
    params: list[torch.Tensor] = list(model.parameters())
    own, peer = fusedstep.AdamW(params, lr=1e-5, clip=LIMIT), torch.optim.AdamW(params, lr=1e-5, fused=True)

    def differentiate() -> None:
        model.zero_grad()
        model(setup.model.context).backward()

    # Both step on the same backward pass, which takes seconds. Ours goes first: it leaves the gradients as they are.
    parts = differentiate, own.step, partial(clip_and_step, params, peer)
    rounds = [[wall_clock(part) for part in parts] for _ in range(1 + min(setup.repeats, 3))]
    passes, step, peer_step = map(statistics.median, zip(*rounds[1:], strict=True))
    yield Figure("forward and backward", passes, "s")
    yield Figure("share of fusedstep's step", 100 * step / (passes + step), "%", seconds=step)
    yield Figure(
        "share of clip_grad_norm_ + fused", 100 * peer_step / (passes + peer_step), "%", peer_seconds=peer_step
    )
    yield speed_up("a whole iteration with torch's step", passes + step, passes + peer_step)


def _in_backward(setup: Setup, tokens: int) -> Findings:
    def enter(in_backward: bool) -> Contender:
        model = gpt2.Model(setup.model, torch.float32)
        optimizer = fusedstep.AdamW(model.parameters(), lr=1e-5, clip=fusedstep.clip.LaggedNorm(LIMIT))
        stepper = fusedstep.Stepper(optimizer, in_backward=in_backward)
        return Contender(f"in_backward={in_backward}", lambda: None, lambda: stepper.optimize(model(tokens)))

    inside, after = enter(True), enter(False)
    medians = race([inside, after], setup.repeats, wall_clock)
    extra = 100 * (medians[inside] / medians[after] - 1)
    yield Figure("more time than a step after backward", extra, "%", at_most(3), medians[inside], medians[after])
