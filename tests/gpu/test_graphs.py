"""With capturable=True, a replayed step is the ordinary step, bit for bit."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from twin import RULES, bits, clones, gradients_for, parameter, skips_quietly, snapshot, step_with

import fusedstep as fs

pytestmark = [pytest.mark.gpu, skips_quietly]


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def fields(report):
    names = [field.name for field in dataclasses.fields(fs.StepReport) if field.name != "parameters"]
    return repr([getattr(report, name) for name in names])


class Pair:
    """A capturable optimizer with gradients that stay in place, and an ordinary one that it must equal."""

    def __init__(self, name="AdamW", dtype=torch.float32, **options):
        self.params = [parameter(*shape, dtype=dtype, device="cuda") for shape in [(64, 70), (5,), (3,)]]
        self.rate = torch.tensor(0.125, device="cuda")

        def build(params, lr, **more):
            groups = [{"params": params[:2], "lr": lr}, {"params": params[2:]}]
            return getattr(fs, name)(groups, **{"clip": 1.0} | RULES[name] | options | more)

        self.ours, self.plain = build(self.params, self.rate, capturable=True), build(clones(self.params), 0.125)
        for param in self.params:
            param.grad = torch.zeros_like(param)

    def step(self, work, factor=1, rate=0.125):
        gradients = [factor * gradient for gradient in gradients_for(self.params)]
        for param, gradient in zip(self.params, gradients, strict=True):
            param.grad.copy_(gradient)
        self.rate.fill_(rate)
        work()
        self.plain.param_groups[0]["lr"] = rate
        step_with(self.plain, gradients)

    def check(self):
        assert fields(self.ours.report) == fields(self.plain.report)
        assert self.ours.report.backends == ("triton",)
        ours, plain = (each.state_dict() for each in (self.ours, self.plain))
        assert bits(ours["state"]) == bits(plain["state"])
        assert ours["param_groups"][0]["fusedstep"] == plain["param_groups"][0]["fusedstep"]
        assert snapshot(self.ours)[0] == snapshot(self.plain)[0]


CASES = {
    "fp32": {},
    "noise": {"dtype": torch.bfloat16, "master_weights": "stochastic", "state_format": "int8", "seed": 2**40 + 1},
    "lagged": {"name": "SGD", "clip": fs.clip.LaggedNorm(1.0), "stats": True, "ema": 0.5},
}


@pytest.mark.parametrize("looks", [True, False], ids=["looking after each", "looking at the end"])
@pytest.mark.parametrize("case", CASES)
def test_clipping_skips_counts_noise_and_the_rate_are_right_on_every_replay(case, looks):
    pair = Pair(**CASES[case])
    pair.step(pair.ours.step)
    graph = capture(pair.ours.step)
    pair.check()  # a capture is no step
    for k, factor in enumerate([1, 1e-3, math.nan, math.inf, 30, 1, math.nan, math.nan]):
        pair.step(graph.replay, factor, rate=2.0**-k)
        if looks:
            pair.check()
    pair.check()
    assert (pair.ours.report.step, pair.ours.report.reason, pair.ours.report.lr[0]) == (5, "nonfinite", 2.0**-7)


def test_two_graphs_and_ordinary_steps_take_turns():
    pair = Pair(**CASES["noise"])
    pair.step(pair.ours.step)
    first = capture(pair.ours.step)
    pair.step(first.replay)
    second = capture(pair.ours.step)
    for k, work in enumerate([second.replay, first.replay, pair.ours.step, second.replay, second.replay, first.replay]):
        pair.step(work, math.nan if k == 3 else 1)
        if k % 2:
            pair.check()


def test_a_skipped_warm_up_and_too_many_skips():
    pair = Pair(max_skips=3)
    pair.step(pair.ours.step, math.nan)
    graph = capture(pair.ours.step)
    pair.step(graph.replay)
    pair.check()
    pair.params[1].grad.fill_(math.inf)
    for _ in range(3):
        graph.replay()
    with pytest.raises(fs.DivergedError, match=r"3 steps in a row.*group0\.1"):
        pair.ours.step()


@pytest.mark.parametrize("clip", [0.1, None])
def test_a_whole_iteration_with_a_grad_scaler_and_a_scheduler_follows_torch(clip):
    models = [nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1)).cuda() for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    ours = fs.AdamW(models[0].parameters(), torch.tensor(0.01, device="cuda"), eps=1e-3, clip=clip, capturable=True)
    theirs = torch.optim.AdamW(models[1].parameters(), 0.01, eps=1e-3)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, theirs)]
    x, scaler = torch.randn(4, 8).cuda(), torch.amp.GradScaler("cuda", init_scale=8, growth_interval=2)

    def iterate():
        ours.zero_grad()
        scaler.scale(models[0](x).square().mean()).backward()
        scaler.step(ours)
        scaler.update()

    def follow():
        theirs.zero_grad()
        models[1](x).square().mean().backward()
        nn.utils.clip_grad_norm_(models[1].parameters(), clip or math.inf)
        theirs.step()
        for scheduler in schedulers:
            scheduler.step()

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        iterate()
    torch.cuda.current_stream().wait_stream(side)
    follow()
    graph = capture(iterate)
    for step in range(4):
        x.copy_(torch.randn(4, 8) * (math.nan if step == 2 else 1))
        graph.replay()
        if step != 2:
            follow()
    assert (ours.report.step, ours.report.loss_scale, ours.report.lr) == (4, 8, pytest.approx((0.01 / 8,)))
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("change", ["a load", "new state"])
def test_a_graph_whose_state_is_gone_writes_nothing_and_a_new_one_goes_on(change):
    pair = Pair()
    pair.step(pair.ours.step)
    old = capture(pair.ours.step)
    pair.step(old.replay)
    with pytest.warns(RuntimeWarning, match="capture them again"):
        if change == "a load":
            pair.ours.load_state_dict(pair.plain.state_dict())
            pair.ours.param_groups[0]["lr"] = pair.rate
        else:
            pair.ours.state[pair.params[0]]["exp_avg"] = pair.ours.state[pair.params[0]]["exp_avg"].clone()
            pair.step(pair.ours.step)
    before = snapshot(pair.ours)
    old.replay()
    assert snapshot(pair.ours) == before
    pair.step(pair.ours.step)
    pair.step(capture(pair.ours.step).replay)
    pair.check()


def tensors(device="cuda"):
    return [parameter(4, 4, device=device)]


REFUSED = {
    "capturable=False": lambda: fs.AdamW(tensors()),
    "schedule=": lambda: fs.AdamW(tensors(), capturable=True, schedule=lambda step: 1.0),
    "spike_guard=": lambda: fs.AdamW(tensors(), capturable=True, spike_guard=fs.SpikeGuard()),
    "ema_warmup=": lambda: fs.AdamW(tensors(), capturable=True, ema=0.9, ema_warmup=3),
    "a rate in a CPU tensor": lambda: fs.AdamW(tensors(), torch.tensor(0.1), capturable=True),
    "a tensor as betas": lambda: fs.AdamW(tensors(), betas=(torch.tensor(0.9).cuda(), 0.9), capturable=True),
    "group0.1.* on cpu": lambda: fs.AdamW(tensors() + tensors("cpu"), capturable=True),
    "group0.0.* torch back end": lambda: fs.AdamW(tensors(), capturable=True, backend="torch"),
    "group0.0.* row by row": lambda: fs.AdamW([{"params": tensors(), "is_embedding": True}], capturable=True),
}


def assert_refused(work, optimizer, words):
    """The step after the refusal shows that nothing was lost."""
    before, filler = snapshot(optimizer), torch.zeros(1, device="cuda")

    def attempt():
        filler.add_(1)  # torch warns of an empty graph
        with pytest.raises(RuntimeError, match=words) as caught:
            work()
        assert "cannot be captured" in str(caught.value)

    capture(attempt).replay()
    assert snapshot(optimizer) == before
    optimizer.step()
    assert optimizer.report.applied


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_captured_is_refused_by_name(words):
    optimizer = REFUSED[words]()
    step_with(optimizer, gradients_for(optimizer.param_groups[0]["params"]))
    assert_refused(optimizer.step, optimizer, words)


def test_a_first_step_a_first_gradient_and_a_stepper_are_refused():
    optimizer = fs.AdamW(params := tensors() + tensors(), capturable=True)
    for param in params:
        [param.grad] = gradients_for([param])
        assert_refused(optimizer.step, optimizer, "apply one ordinary step")
    stepper, pairs = fs.Stepper(optimizer, accumulate=2), [(param.grad, param) for param in params]
    assert_refused(lambda: stepper.apply_gradients(pairs), optimizer, "a Stepper")
    assert_refused(stepper.step, optimizer, "a Stepper")
