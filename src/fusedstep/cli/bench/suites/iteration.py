"""How much of training the step is: a faster step gains no more than that."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import fusedstep
from fusedstep.cli.bench import gpt2, torch_peers
from fusedstep.cli.bench.results import Case, Figure, Findings, at_most, speed_up
from fusedstep.cli.bench.timing import Contender, race, with_sides
from fusedstep.cli.bench.workload import DTYPES, LIMIT, Setup, elements

TITLE = "the step within a whole training iteration"


def cases(setup: Setup) -> Iterator[Case]:
    n, on_gpu = elements(setup.model.shapes), setup.device.type == "cuda"
    precision, batch = ("bf16", 8) if on_gpu else ("fp32", 1)
    name = f"GPT-2, {precision}, batch {batch} x"
    measure = partial(_measure, setup, DTYPES[precision], batch)
    yield Case(f"{name} {setup.model.context:,} tokens", 48 * n, measure)
    if on_gpu:
        yield Case(f"{name} {setup.model.context:,} tokens, Muon", 48 * n, partial(measure, with_muon=True))
    tokens = setup.model.context if on_gpu else min(setup.model.context, 128)  # so few that the step's share is large
    measure = partial(_in_backward, setup, DTYPES[precision], batch, tokens)
    yield Case(f"{name} {tokens:,} tokens, in_backward=True", 34 * n, measure)
    measure = partial(_sum_formats, setup, DTYPES[precision], batch, tokens)
    yield Case(f"{name} {tokens:,} tokens, accumulate=2", 64 * n, measure)


def _measure(setup: Setup, dtype: torch.dtype, batch: int, with_muon: bool = False) -> Findings:
    """Under Muon, both sides give it the hidden matrices, whole, and give the rest to AdamW."""
    model = gpt2.Model(setup.model, dtype).to(setup.device)
    params: list[torch.Tensor] = list(model.parameters())
    hidden = [k for k, param in enumerate(params) if with_muon and k >= 2 and param.dim() == 2]
    own: fusedstep.Optimizer
    if with_muon:
        own = fusedstep.Muon([params[k] for k in hidden], lr=1e-5, clip=LIMIT)
        own.add_param_group({"params": [x for k, x in enumerate(params) if k not in hidden], "use_muon": False})
    else:
        own = fusedstep.AdamW(params, lr=1e-5, clip=LIMIT)

    def differentiate() -> None:
        model.zero_grad()
        model(setup.model.context, batch).backward()

    # Both step on the same backward pass, which takes seconds. Ours goes first: it leaves the gradients as they are.
    parts = differentiate, own.step, torch_peers.fused_step(params, hidden, lr=1e-5)
    count = min(setup.repeats, 3) if setup.device.type == "cpu" else setup.repeats
    rounds = [[setup.clock(part) for part in parts] for _ in range(1 + count)]
    passes, step, peer_step = map(statistics.median, zip(*rounds[1:], strict=True))
    if setup.device.type == "cuda":
        step = with_sides(Contender("fusedstep", differentiate, own.step), step, count)
        peer_step = with_sides(Contender("torch", differentiate, parts[2]), peer_step, count)
    yield Figure("forward and backward", passes, "s")
    yield Figure("share of fusedstep's step", 100 * step / (passes + step), "%", seconds=step)
    peer = "clip_grad_norm_ + fused" + " + batched Muon" * with_muon
    yield Figure(f"share of {peer}", 100 * peer_step / (passes + peer_step), "%", peer_seconds=peer_step)
    yield speed_up("a whole iteration with torch's step", passes + step, passes + peer_step)


def _in_backward(setup: Setup, dtype: torch.dtype, batch: int, tokens: int) -> Findings:
    def enter(in_backward: bool) -> Contender:
        model = gpt2.Model(setup.model, dtype).to(setup.device)
        optimizer = fusedstep.AdamW(model.parameters(), lr=1e-5, clip=fusedstep.clip.LaggedNorm(LIMIT))
        stepper = fusedstep.Stepper(optimizer, in_backward=in_backward)
        return Contender(f"in_backward={in_backward}", lambda: None, lambda: stepper.optimize(model(tokens, batch)))

    inside, after = enter(True), enter(False)
    medians = race([inside, after], setup.repeats, setup.clock)
    extra = 100 * (medians[inside] / medians[after] - 1)
    yield Figure("more time than a step after backward", extra, "%", at_most(3), medians[inside], medians[after])


def _sum_formats(setup: Setup, dtype: torch.dtype, batch: int, tokens: int) -> Findings:
    def enter(sum_format: Any) -> Contender:
        model = gpt2.Model(setup.model, dtype).to(setup.device)
        optimizer = fusedstep.AdamW(model.parameters(), lr=1e-5, clip=LIMIT)
        stepper = fusedstep.Stepper(optimizer, accumulate=2, sum_format=sum_format)
        return Contender(sum_format, lambda: None, lambda: [stepper.optimize(model(tokens, batch)) for _ in range(2)])

    without, *others = contenders = [enter(each) for each in (None, "fp32", "bf16", "int8")]
    medians = race(contenders, setup.repeats, setup.clock)
    for own in others:
        extra = 100 * (medians[own] / medians[without] - 1)
        yield Figure(f"more time with sum_format={own.name}", extra, "%", at_most(3), medians[own], medians[without])
