"""Steps that take a few milliseconds or less, where the fixed costs decide.

They are timed as people use them: `optimizer.state` has been read, and one of torch's schedulers rewrites the rates.
"""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import fusedstep
from fusedstep.cli.bench import timing
from fusedstep.cli.bench.results import Case, Findings, speed_up
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.torch_peers import clip_and_step
from fusedstep.cli.bench.workload import LIMIT, Setup, Workload
from fusedstep.cli.demo.corpus import Corpus
from fusedstep.cli.demo.model import next_byte_loss
from fusedstep.cli.demo.recipe import Recipe

TITLE = "AdamW on small models and on many tensors, in fp32"

_WIDTH = _BATCH = _COLUMNS = 64
_MEMORY = 2**26  # more than any but the sparse case needs

Problem = tuple[list[Any], Callable[[], object]]
"""Parameter groups or parameters, and what gives them new gradients."""


def cases(setup: Setup) -> Iterator[Case]:
    yield Case("an MLP of width 64, clipped", _MEMORY, partial(_step, setup, _mlp, 4, 40))
    yield Case("the same, unclipped", _MEMORY, partial(_step, setup, _mlp, 2, 40, clips=False))
    yield Case("its whole iteration, under a Stepper", _MEMORY, partial(_iteration, setup))
    yield Case("1,000 tensors of 32x32", _MEMORY, partial(_step, setup, partial(_tensors, 1000, False), 5, 5))
    yield Case("300 groups of one tensor", _MEMORY, partial(_step, setup, partial(_tensors, 300, True), 4, 5))
    rows, touched = (1000, 32) if setup.quick else (1_000_000, 4096)
    name = f"sparse Adam, {touched:,} of {rows:,} x {_COLUMNS}"
    yield Case(name, 26 * rows * _COLUMNS, partial(_sparse, setup, rows, touched))
    yield Case("the first 50 steps of 200 experts, 8 at a time", _MEMORY, partial(_experts, setup))
    yield Case("the demo's model", _MEMORY, partial(_step, setup, _demo, 2, 5))


def _network(setup: Setup) -> tuple[nn.Module, Callable[[], torch.Tensor]]:
    """An MLP, and its loss on one batch."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        layers = [nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, 10)]
        model, x, y = nn.Sequential(*layers), torch.randn(_BATCH, _WIDTH), torch.randint(10, (_BATCH,))
    model, x, y = model.to(setup.device), x.to(setup.device), y.to(setup.device)
    return model, lambda: nn.functional.cross_entropy(model(x), y)


def _by_backward(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Problem:
    def differentiate() -> None:
        model.zero_grad()
        loss().backward()

    return list(model.parameters()), differentiate


def _mlp(setup: Setup) -> Problem:
    return _by_backward(*_network(setup))


def _demo(setup: Setup) -> Problem:
    model, rows = Recipe().model().to(setup.device), Corpus.python_manual().batch(0, 0).to(setup.device)
    return _by_backward(model, lambda: next_byte_loss(model, rows))


def _tensors(count: int, apart: bool, setup: Setup) -> Problem:
    load = Workload(setup.small_tensors(count), torch.float32, setup)
    params = load.weights()
    groups = [{"params": [param], "lr": 1e-3 / (1 + k)} for k, param in enumerate(params)]
    return groups if apart else params, partial(load.feed, params)


def _in_use(optimizer: torch.optim.Optimizer, first_step: Callable[[], object]) -> Callable[[], None]:
    """Takes a step, reads the state, and returns the scheduler's `step`."""
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    first_step()
    if not all(entry["exp_avg"].isfinite().all() for entry in optimizer.state.values()) or not optimizer.state:
        raise RuntimeError("the first step made no finite state")
    return scheduler.step


def _contender(
    name: str, optimizer: torch.optim.Optimizer, feed: Callable[[], object], step: Callable[[], object]
) -> Contender:
    reschedule = _in_use(optimizer, lambda: (feed(), step()))
    return Contender(name, lambda: (reschedule(), feed()), step)


def _race(own: Contender, peer: Contender, rounds: int, setup: Setup, *targets: float) -> Findings:
    medians = timing.race([own, peer], rounds * setup.repeats, setup.clock)  # short steps are noisy, so more are timed
    yield speed_up(peer.name, medians[own], medians[peer], setup.target(*targets))


def _step(
    setup: Setup, problem: Callable[[Setup], Problem], target: float, rounds: int, clips: bool = True
) -> Findings:
    (mine, feed_mine), (theirs, feed_theirs) = problem(setup), problem(setup)
    optimizer, peer = fusedstep.AdamW(mine, clip=LIMIT if clips else None), torch.optim.AdamW(theirs, fused=True)
    params = [param for group in peer.param_groups for param in group["params"]]
    name, step = "torch, fused", partial(lambda: peer.step())
    if clips:
        name, step = "torch, clip_grad_norm_ + fused", partial(clip_and_step, params, peer)
    own = _contender("fusedstep", optimizer, feed_mine, lambda: optimizer.step())  # a scheduler replaces `step`
    yield from _race(own, _contender(name, peer, feed_theirs, step), rounds, setup, target)


def _iteration(setup: Setup) -> Findings:
    (mine, my_loss), (theirs, their_loss) = _network(setup), _network(setup)
    params: list[torch.Tensor] = list(theirs.parameters())
    optimizer, peer = fusedstep.AdamW(mine.parameters(), clip=LIMIT), torch.optim.AdamW(params, fused=True)
    stepper = fusedstep.Stepper(optimizer)

    def with_torch() -> None:
        their_loss().backward()
        clip_and_step(params, peer)
        peer.zero_grad()

    def enter(name: str, optimizer: torch.optim.Optimizer, iterate: Callable[[], object]) -> Contender:
        reschedule = _in_use(optimizer, iterate)
        return Contender(name, lambda: None, lambda: (iterate(), reschedule()))

    own = enter("fusedstep", optimizer, lambda: stepper.optimize(my_loss()))
    yield from _race(own, enter("torch, clip_grad_norm_ + fused", peer, with_torch), 40, setup, 1.3)


def _experts(setup: Setup) -> Findings:
    """Nearly every step has tensors with their first gradient. Each round has new optimizers, and times their steps."""
    count, steps = (20, 5) if setup.quick else (200, 50)
    draw = random.Random(0)
    turns = [draw.sample(range(count), 8) for _ in range(steps)]
    with torch.random.fork_rng([]):
        experts = [nn.Linear(_WIDTH, _WIDTH).to(setup.device) for _ in range(count)]
    params = [param for expert in experts for param in expert.parameters()]
    x = torch.ones(_BATCH, _WIDTH, device=setup.device)

    def seconds(make: Callable[[list[nn.Parameter]], torch.optim.Optimizer]) -> float:
        optimizer, total = make(params), 0.0
        for chosen in turns:
            optimizer.zero_grad()
            torch.stack([experts[k](x).square().mean() for k in chosen]).sum().backward()
            total += setup.clock(optimizer.step)
        return total

    rounds = [(seconds(fusedstep.AdamW), seconds(torch.optim.AdamW)) for _ in range(1 + setup.repeats)]
    own, peer = map(statistics.median, zip(*rounds[1:], strict=True))  # the first round compiles
    yield speed_up("torch, default", own, peer, setup.target(0.5))


def _sparse(setup: Setup, rows: int, touched: int) -> Findings:
    """Neither clips: `clip_grad_norm_` does not take sparse gradients."""
    generator = torch.Generator().manual_seed(0)

    def enter(name: str, make: Callable[[list[torch.Tensor]], torch.optim.Optimizer]) -> Contender:
        table = nn.Parameter(torch.ones(rows, _COLUMNS, device=setup.device))

        def feed() -> None:
            """Rows in no order, a few of them twice, and not coalesced, as `nn.Embedding(sparse=True)` gives them."""
            indices = torch.randint(rows, (1, touched), generator=generator)
            values = torch.randn(touched, _COLUMNS, generator=generator)
            table.grad = torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False).to(setup.device)

        optimizer = make([table])
        return _contender(name, optimizer, feed, lambda: optimizer.step())

    yield from _race(
        enter("fusedstep", fusedstep.Adam), enter("torch, SparseAdam", torch.optim.SparseAdam), 5, setup, 2, 1.5
    )
