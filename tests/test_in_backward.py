"""The update inside backward."""

import math

import pytest
import torch
from oracle import Oracle
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedstep as fs


class Tied(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.block, self.reentrant = nn.Embedding(9, 6), nn.Linear(6, 6), reentrant

    def forward(self, tokens):
        x = self.table(tokens)
        for _ in range(2):
            layer = lambda x: self.block(x).tanh()  # noqa: E731
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(x @ self.table.weight.T, tokens.roll(1))


CLIPS = {
    "tensor": (fs.clip.PerTensorNorm(0.2), ("tensor", 0.2)),
    "value": (fs.clip.Value(0.05), ("value", 0.05)),
    "lagged": (fs.clip.LaggedNorm(0.2), ("lagged", 0.2)),
}


def follow_the_oracle(clip, reentrant, backend="auto", device="cpu"):
    model, twin = Tied(reentrant).to(device), Tied().double()
    options = {"lr": 0.05, "eps": 1e-3, "schedule": fs.schedules.WarmupConstant(3)}
    optimizer = fs.AdamW(model.parameters(), clip=CLIPS[clip][0], backend=backend, stats=True, **options)
    oracle = Oracle("AdamW", list(twin.parameters()), clip=CLIPS[clip][1], **options)
    stepper = fs.Stepper(optimizer, in_backward=True, loss_scale=8, model=model)
    for step in range(1, 4):
        tokens = torch.randint(9, (5,))
        report = stepper.optimize(model(tokens.to(device)))
        gradients = torch.autograd.grad(twin(tokens), list(twin.parameters()))
        oracle.step(gradients)
        for p, q, expected in zip(model.parameters(), twin.parameters(), oracle.weights, strict=True):
            q.data.copy_(expected)
            torch.testing.assert_close(p.detach().cpu().double(), expected, rtol=0, atol=1e-5)
            assert p.grad is None
        assert (report.step, len(report.tensors)) == (step, 3)
        assert report.grad_norm == pytest.approx(math.hypot(*(g.norm() for g in gradients)), rel=1e-5)


@pytest.mark.parametrize("clip", CLIPS)
def test_tied_weights_follow_the_oracle(clip, backend, device):
    follow_the_oracle(clip, None, backend, device)


def test_activation_checkpointing_works_in_both_forms():
    follow_the_oracle("lagged", reentrant=False)
    with pytest.warns(RuntimeWarning, match="reentrant"):
        follow_the_oracle("lagged", reentrant=True)


def without_gradient(x, w):
    with torch.no_grad():
        teacher = w.exp()
    return x * teacher


@pytest.mark.parametrize(
    "use",
    [lambda x, w: x * w.detach(), lambda x, w: x * w.data.sin(), lambda x, w: (x * w.item()).sin(), without_gradient],
)
def test_recomputing_from_an_updated_weight_is_refused(use):
    a, w = nn.Parameter(torch.ones(1)), nn.Parameter(torch.full((1,), 2.0))
    stepper = fs.Stepper(fs.SGD([a, w], lr=0.5), in_backward=True)
    with pytest.raises(RuntimeError, match="already updated"):
        stepper.optimize((checkpoint(lambda x: use(x, w), a, use_reentrant=False) * w).sum())
    assert (a.item(), type(w)) == (1, nn.Parameter)


def test_recomputing_may_ask_an_updated_weight_for_its_dtype_or_shape():
    a, w = nn.Parameter(torch.ones(1)), nn.Parameter(torch.full((1,), 2.0))

    def square(x):
        return (x.to(w.dtype).type_as(w).to(w).view(w.shape) + w.new_zeros(w.size()) + torch.zeros_like(w)).square()

    fs.Stepper(fs.SGD([a, w], lr=0.5), in_backward=True).optimize(
        (checkpoint(square, a, use_reentrant=False) * w).sum()
    )
    assert (a.item(), w.item()) == (-1, 1.5)


def test_each_gradient_is_freed_before_the_next_layer_gets_its_own():
    model, alive = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(5))), []
    for p in model.parameters():
        p.register_hook(lambda _: alive.append(sum(q.grad is not None for q in model.parameters())))
    fs.Stepper(fs.Adam(model.parameters()), in_backward=True).optimize(model(torch.ones(3)).sum())
    assert alive == [0] * 5
    model(torch.ones(3)).sum().backward()  # a backward of the user's own updates nothing
    assert all(p.grad is not None for p in model.parameters())


def test_a_nonfinite_gradient_skips_its_own_tensor_and_lowers_the_scale():
    a, b = (nn.Parameter(torch.ones(2)) for _ in range(2))
    optimizer = fs.SGD([("a", a), ("b", b)], lr=1, momentum=0.5)
    stepper = fs.Stepper(optimizer, in_backward=True, loss_scale=fs.LossScale(init=8))
    report = stepper.optimize(a.sum() + b.sum() * math.inf)
    assert (report.applied, report.nonfinite, a.tolist(), b.tolist()) == (True, ("b",), [0, 0], [1, 1])
    assert b not in optimizer.state
    report = stepper.optimize((a.sum() + b.sum()) * math.nan)
    assert (report.reason, report.step, report.loss_scale) == ("nonfinite", 1, 4)
    assert stepper.optimize(a.sum() * math.nan, weight=0).reason == "no gradients"


def test_one_tensor_that_is_always_skipped_raises():
    a, b = (nn.Parameter(torch.ones(2)) for _ in range(2))
    stepper = fs.Stepper(fs.SGD([("a", a), ("bad", b)], max_skips=2), in_backward=True, loss_scale=2)
    stepper.optimize(a.sum() + b.sum() * math.nan)
    with pytest.raises(fs.DivergedError, match="bad"):
        stepper.optimize(a.sum() + b.sum() * math.nan)


def test_low_bit_formats_give_the_bits_of_an_ordinary_step_across_a_resume():
    def make(in_backward):
        torch.manual_seed(0)
        model = nn.Linear(64, 64).bfloat16()
        formats = {"master_weights": "stochastic", "state_format": "int8"}
        optimizer = fs.AdamW(model.parameters(), clip=fs.clip.LaggedNorm(0.1), **formats)
        return model, fs.Stepper(optimizer, in_backward=in_backward)

    results = []
    for in_backward in (False, True):
        model, stepper = make(in_backward)
        for step in range(4):
            if step == 2:
                weights, state = model.state_dict(), stepper.state_dict()
                model, stepper = make(in_backward)
                model.load_state_dict(weights)
                stepper.load_state_dict(state)
            stepper.optimize(model(torch.full((64,), step + 1.0).bfloat16()).square().mean())
        results.append(model.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "accumulate", "reason"),
    [
        (lambda params: fs.Adam(params, clip=1.0), 1, "global clipping.*LaggedNorm"),
        (fs.Adam, 2, "accumulate=2"),
        (lambda params: fs.Adam(params, spike_guard=fs.SpikeGuard()), 1, "spike_guard"),
        (torch.optim.Adam, 1, "torch's Adam"),
    ],
)
def test_what_cannot_be_right_is_refused_with_the_reason(make, accumulate, reason):
    with pytest.raises(ValueError, match=reason):
        fs.Stepper(make(Tied().parameters()), in_backward=True, accumulate=accumulate)
