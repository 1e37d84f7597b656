"""A seeded state machine: two ranks make random moves within and between windows, beside one float64 process.

Both ranks draw the moves of both from one seed, so each can compute the whole reference by itself.
"""

import contextlib
import copy
import itertools
import math
import random
import time
from dataclasses import dataclass, replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from twin import through_a_file
from world import on_ranks, whole

import fusedstep as fs

RANKS, LIMIT = (0, 1), 0.5
KINDS = {
    "ddp": {},
    "ddp-unused": {"find_unused_parameters": True},
    "ddp-unused-views": {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    "ddp-small-views": {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True},
    "ddp-static": {"static_graph": True},
    "fsdp": {},
    "fsdp-offload": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
    "fsdp-kept": {"reshard_after_forward": False},
    "fsdp-wide": {"mp_policy": MixedPrecisionPolicy(reduce_dtype=torch.float64)},
}
# In float64 every format sums exactly. test_sum_options.py has the narrow ones.
OPTIONS = [{"sum_format": "fp32"}, {"sum_format": "int8"}, {"offload_sums": True}, {"drop_nonfinite": True}]
SHARDED = [{"shard_sums": True} | options for options in [{}, {}, *OPTIONS]]


@dataclass(frozen=True)
class Batch:
    seed: int
    experts: tuple[bool, bool]
    weight: float
    factor: float = 1  # of the loss
    fails_at: str | None = None


def fail(_=None):
    raise torch.OutOfMemoryError


class Net(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.head = nn.Linear(4, 5), nn.Linear(5, 1)
        self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(2))
        self.register_buffer("shared", torch.zeros(1))
        self.to(dtype)

    def forward(self, batch):
        def place(name, x):
            if batch.fails_at == name and x.requires_grad:
                x.register_hook(fail)
            return x

        x = torch.randn(3, 4, generator=torch.Generator().manual_seed(batch.seed), requires_grad=True)
        x = self.trunk(place("input", x.to(self.trunk.weight.dtype) * 1).clone()).tanh()
        if batch.fails_at == "forward":
            fail()
        for expert in itertools.compress(self.experts, batch.experts):
            x = x + expert(x).tanh()
        return place("output", (self.head(place("middle", x)) - 1).square().mean() * batch.factor)


def optimizers(net, adamw):
    body = [*net.trunk.parameters(), *net.experts.parameters()]
    return [
        adamw(body, lr=0.02, eps=1e-2, weight_decay=0.1),
        torch.optim.SGD(net.head.parameters(), lr=0.05, momentum=0.5),
    ]


class OneProcess:
    """torch's optimizers and clipping, in float64, on the micro-batches of both ranks."""

    def __init__(self, dtype):
        self.net = Net(dtype).double()
        self.params, self.optimizers = list(self.net.parameters()), optimizers(self.net, torch.optim.AdamW)
        self.window, self.scale, self.streak = [], 256, 0
        self.dropped, self.is_lost = (), False

    def add(self, batch, weight, share=1):
        self.window += [(batch, weight * share)] if weight else []

    def step(self, total):
        scale, dropped, is_lost = self.scale, self.dropped, self.is_lost
        window, self.window, self.dropped, self.is_lost = self.window, [], (), False
        reason, norm = ("failed backward", None) if is_lost else self.update(window, total)
        if dropped:
            self.scale, self.streak = max(scale / 2, 1), 0
        return "nonfinite" if dropped and not total else reason, norm

    def update(self, window, total):
        if not total:
            return "no gradients", None
        self.net.zero_grad()
        for batch, weight in window:
            (self.net(batch) * weight / total).backward()
        norm = nn.utils.clip_grad_norm_(self.params, LIMIT).item()
        if not math.isfinite(norm):
            self.scale, self.streak = max(self.scale / 2, 1), 0
            return "nonfinite", None
        for optimizer in self.optimizers:
            optimizer.step()
        self.streak = (self.streak + 1) % 3
        self.scale *= 1 if self.streak else 2
        return None, norm


class Run:
    def __init__(self, kind, accumulate, seed, mesh, has_options):
        self.kind, self.accumulate, self.mesh, self.rank = kind, accumulate, mesh, dist.get_rank()
        self.random, self.is_ddp = random.Random(f"{kind} {accumulate} {seed}"), kind.startswith("ddp")
        self.dtype, self.tolerance = (torch.float32, 2e-5) if kind == "fsdp-wide" else (torch.float64, 1e-10)
        choices = [
            each
            for each in OPTIONS + SHARDED * (not self.is_ddp)
            if each.get("sum_format") != "int8" or kind != "fsdp-wide"
        ]
        self.options = self.random.choice(choices) if has_options else {}
        self.folds = "sum_format" in self.options or "offload_sums" in self.options
        self.has_sums = accumulate > 1 or self.folds or "drop_nonfinite" in self.options
        self.is_local = self.has_sums and "shard_sums" not in self.options  # a backward sends nothing
        self.one, self.count, self.weight = OneProcess(self.dtype), 0, 0
        self.fixed_experts = (True, kind != "ddp-static" or self.chance(0.5))
        self.other = nn.Parameter(torch.ones((), dtype=self.dtype))
        self.rival = fs.Stepper(fs.SGD([self.other], lr=0))
        self.build()

    def build(self):
        net = Net(self.dtype)
        if self.is_ddp:
            self.model = DistributedDataParallel(net, **KINDS[self.kind])
            if self.chance(0.5):
                self.model.register_comm_hook(None, default_hooks.allreduce_hook)
        else:
            for module in (net.trunk, net.experts[0], net):  # the second expert and the head belong to the root
                self.model = fully_shard(module, mesh=self.mesh, **KINDS[self.kind])
        self.params, self.optimizers = list(net.parameters()), optimizers(net, fs.AdamW)
        scale = fs.LossScale(init=256, interval=3)
        self.stepper = fs.Stepper(
            self.optimizers, accumulate=self.accumulate, model=self.model, loss_scale=scale, clip=LIMIT, **self.options
        )
        # In its first backward, a static graph learns what it will do in every other.
        self.is_learning = self.kind == "ddp-static" and not self.has_sums

    def chance(self, p):
        return self.random.random() < p

    def batches(self, is_sent=False):
        """One for each rank, with as much freedom to leave parameters unused as torch itself gives."""
        is_local, draw = self.is_local and not is_sent, self.random
        experts = [(self.chance(0.5), self.chance(0.5)) for _ in RANKS]
        if not self.is_ddp:
            experts[1] = experts[0][0], experts[int(is_local)][1]
        elif not self.has_sums and "unused" not in self.kind:
            experts = [self.fixed_experts] * 2
        weights = [draw.choice([0, 1, 1, 2, 5, 1000]) for _ in RANKS]
        factors = [math.inf if self.chance(0.04) else 1 for _ in RANKS]
        return [Batch(draw.randrange(10**6), experts[r], weights[r], factors[r]) for r in RANKS]

    def kept(self, batches):
        bad = ["drop_nonfinite" in self.options and batch.weight and batch.factor != 1 for batch in batches]
        return [
            batch for batch, is_bad in zip(batches, bad, strict=True) if not (is_bad if self.is_local else any(bad))
        ]

    def add(self, batches):
        if self.kept(batches) != batches:
            self.one.dropped += (self.count,)
        for batch in self.kept(batches):
            self.one.add(batch, batch.weight)
            self.weight += batch.weight
        self.count += 1
        self.is_learning = False

    def closed(self, report):
        assert report.dropped == self.one.dropped
        reason, norm = self.one.step(self.weight)
        assert report.reason == reason
        assert reason or report.grad_norm == pytest.approx(norm, rel=self.tolerance)
        self.count = self.weight = 0

    def after(self, report):
        if self.count < self.accumulate:
            assert report is None
        else:
            self.closed(report)

    def distract(self):
        """A forward that leads to nothing. Under DDP one rank may run it alone."""
        batch, mode = self.batches(is_sent=True)[self.rank], self.random.choice([torch.no_grad, torch.enable_grad])
        who = self.random.choice([(0,), (1,), RANKS]) if self.is_ddp else RANKS
        if self.rank in who:
            with mode():
                self.model(batch)

    # The moves

    def optimize(self):
        batches, in_no_sync, distracts = self.batches(), self.chance(0.2), self.chance(0.3)
        with self.model.no_sync() if self.is_ddp and in_no_sync else contextlib.nullcontext():
            loss = self.model(batches[self.rank])
        if self.chance(0.5) and self.is_ddp and not (self.is_learning or batches[self.rank].weight):
            loss = torch.tensor(math.nan)  # as of an empty batch
        if distracts:
            self.distract()
        self.add(batches)
        self.after(self.stepper.optimize(loss, batches[self.rank].weight))

    def backward_and_later_step(self):
        batches = self.batches()
        self.stepper.backward(self.model(batches[self.rank]), batches[self.rank].weight)
        self.add(batches)
        self.random.choice([self.distract, self.rivals_backward, self.add_own_gradient, tuple])()
        self.closed(self.stepper.step())

    def add_own_gradient(self):
        """At the end of a window, it is a micro-batch of weight 1."""
        batches = [replace(batch, weight=1) for batch in self.batches()]
        self.stepper.scale(self.model(batches[self.rank])).backward()
        self.add(batches)

    def own_gradient_and_step(self):
        self.add_own_gradient()
        self.closed(self.stepper.step())

    def own_gradient_and_optimize(self):
        """It joins the next micro-batch. A wrapper that was free to send it has averaged it over the ranks."""
        own = [replace(batch, factor=1) for batch in self.batches()]
        batches = [replace(batch, weight=batch.weight or 3) for batch in self.batches()]
        self.stepper.scale(self.model(own[self.rank])).backward()
        for r, source in itertools.product(RANKS, RANKS):
            if batches[r] in self.kept(batches) and (r == source or not self.is_local):
                self.one.add(own[source], batches[r].weight, 1 if self.is_local else 0.5)
        self.add(batches)
        self.after(self.stepper.optimize(self.model(batches[self.rank]), batches[self.rank].weight))

    def dropped_backward(self):
        self.model(self.batches(is_sent=True)[self.rank]).backward()
        self.is_learning = False
        self.model(self.batches(is_sent=True)[self.rank])  # DDP may now sort its buckets, which takes all ranks
        for optimizer in self.optimizers:
            optimizer.zero_grad()

    def rivals_backward(self):
        """As a GAN's generator runs backward through the critic."""
        self.rival.optimize(self.model(replace(self.batches(is_sent=True)[self.rank], factor=1)) * self.other)
        self.is_learning = False

    def rival_and_optimize(self):
        self.rivals_backward()
        self.optimize()

    def fail_in_backward(self):
        """FSDP2 gathers weights in backward, so there all ranks must fail alike."""
        batches, place = self.batches(), self.random.choice(["output", "middle", "input"])
        who = self.random.choice([(0,), (1,), RANKS]) if self.is_ddp else RANKS
        own = batches[self.rank]
        # Traffic starts in a window's closing backward, so the other rank must be closing its window too.
        is_last, report = self.count + 1 >= self.accumulate, None
        if self.rank in who:
            with pytest.raises(torch.OutOfMemoryError):
                self.stepper.optimize(self.model(replace(own, fails_at=place)), own.weight)
        elif is_last or self.folds:
            report = self.stepper.optimize(self.model(own), own.weight)
        if self.folds:
            self.one.is_lost, self.count = True, self.count + 1
            if is_last or not self.is_ddp:
                self.closed(self.stepper.report)
        elif not self.has_sums:
            assert self.rank in who or report.reason == "no gradients"
        elif is_last and self.is_ddp:
            if who != RANKS:
                self.add([batches[1 - who[0]]])
            report = report or self.stepper.flush()
            self.closed(report) if self.count else self.after(report)
        self.is_learning = False

    def fail_in_forward(self):
        batch = replace(self.batches()[self.rank], fails_at="forward")
        if self.rank in (self.random.choice([(0,), (1,)]) if self.is_ddp else RANKS):
            with pytest.raises(torch.OutOfMemoryError):
                self.model(batch)

    def flush(self):
        report = self.stepper.flush()
        self.closed(report) if self.count else self.after(report)

    def end_unevenly(self):
        batch, who = self.batches()[0], self.random.choice(RANKS)
        if self.is_ddp and not self.is_learning:
            report = self.stepper.optimize(self.model(batch), batch.weight) if self.rank == who else None
            self.add([batch])
            self.closed(report or self.stepper.flush())

    def flip_flags(self):
        on = self.chance(0.5)
        if not self.is_ddp:
            self.model.set_requires_gradient_sync(on)
            self.optimize()
        elif self.has_sums:
            self.model.require_backward_grad_sync = on

    def resume(self):
        weights, state = through_a_file((self.model.state_dict(), self.stepper.state_dict()))
        if self.chance(0.5):
            self.build()
        elif not self.is_learning:  # go on for a while, and then turn back
            before = copy.deepcopy(self.one), self.count, self.weight
            self.optimize()
            self.one, self.count, self.weight = before
        self.model.load_state_dict(weights)
        self.stepper.load_state_dict(state)

    def check(self):
        ours = torch.cat([whole(param).double().flatten() for param in self.params])
        theirs = torch.cat([param.detach().flatten() for param in self.one.params])
        torch.testing.assert_close(ours, theirs, rtol=0, atol=self.tolerance)
        assert self.stepper.state_dict()["loss_scale"]["scale"] == self.one.scale
        first = ours.clone()
        dist.broadcast(first, 0)
        assert torch.equal(first, ours)


MOVES = [Run.optimize] * 6 + [Run.fail_in_backward] * 2
MOVES += [Run.backward_and_later_step, Run.own_gradient_and_step, Run.own_gradient_and_optimize, Run.dropped_backward]
MOVES += [Run.rival_and_optimize, Run.distract, Run.fail_in_forward, Run.flush, Run.end_unevenly, Run.flip_flags]
MOVES += [Run.resume]


def search(family, seeds, moves, seconds=math.inf):
    mesh, end, runs = init_device_mesh("cpu", (2,)), time.monotonic() + seconds, 0
    for seed, kind, (accumulate, has_options) in itertools.product(
        seeds, KINDS, ((1, False), (3, False), (None, True))
    ):
        if not kind.startswith(family):
            continue
        accumulate = accumulate or random.Random(f"{kind} {seed}").choice([1, 3, 3])
        run, made = Run(kind, accumulate, seed, mesh, has_options), []
        try:
            for move in run.random.choices(MOVES, k=moves):
                made.append(move.__name__)
                move(run)
                run.check()
        except BaseException as error:
            raise AssertionError(
                f"{kind}, accumulate={accumulate}, {run.options}, seed {seed}, after {made}"
            ) from error
        runs, is_late = runs + 1, torch.tensor(float(time.monotonic() > end))
        dist.broadcast(is_late, 0)
        if is_late:
            break
    print(f"{runs} runs of {moves} moves")


@pytest.mark.parametrize("family", ["ddp", "fsdp"])
def test_random_moves_leave_the_ranks_equal_to_one_process(family):
    on_ranks(2, search, family, [0], 40)


@pytest.mark.slow
def test_random_moves_for_ten_minutes():
    on_ranks(2, search, "", range(1, 10**5), 40, 600, patience=900)
