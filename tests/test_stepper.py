"""The Stepper's loss scale, its several optimizers, and its report."""

import copy
import gc
import math
import weakref

import pytest
import torch
from oracle import Oracle
from torch.nn import Parameter

import fusedstep as fs


def ones(dtype=torch.float32, device="cpu"):
    return Parameter(torch.ones(4, dtype=dtype, device=device))


def test_the_scale_falls_after_overflows_and_rises_after_updates_within_its_bounds(backend, device):
    p = ones(device=device)
    scale = fs.LossScale(init=8, interval=2, factor=2, minimum=2, maximum=16, hysteresis=2)
    stepper = fs.Stepper(fs.SGD([p], lr=1, backend=backend), loss_scale=scale)
    events = "++++-+--" + "----" + "++"
    reports = [stepper.optimize(p.sum() * (1 if event == "+" else math.inf)) for event in events]
    assert [report.loss_scale for report in reports] == [8, 8, 16, 16, 16, 16, 16, 8, 8, 4, 4, 2, 2, 2]
    assert [report.applied for report in reports] == [event == "+" for event in events]
    assert stepper.scale(torch.ones((), device=device)) == 4
    assert (p == 1 - events.count("+")).all()


@pytest.mark.parametrize(
    ("dtype", "choice", "scale"),
    [(torch.float16, "auto", 2**16), (torch.bfloat16, "auto", 1), (torch.float16, None, 1), (torch.float32, 3, 3)],
)
def test_the_choice_of_scale_follows_the_dtype_at_the_time_of_use(dtype, choice, scale):
    model = torch.nn.Linear(1, 1)
    stepper = fs.Stepper(fs.SGD(model.parameters()), loss_scale=choice)
    report = stepper.optimize(model.to(dtype).weight.float().sum() / 1024)
    assert (report.loss_scale, report.grad_norm) == (scale, pytest.approx(1 / 1024))


def test_the_scale_saves_small_fp16_gradients_and_token_counts_do_not_overflow():
    p = ones(torch.float16)
    optimizer = fs.SGD([p], lr=2.0**20)
    stepper = fs.Stepper(optimizer, accumulate=2)
    for weight in (100_000, 300_000):
        report = stepper.optimize(p.float().sum() * 2.0**-30 * weight / 100_000, weight=torch.tensor(weight))
    assert report.applied
    assert (optimizer.master(p) == 1 - 2.5 * 2.0**-10).all()


def test_the_scale_and_its_counts_resume():
    def make():
        p = ones()
        return p, fs.Stepper(fs.SGD([p]), loss_scale=fs.LossScale(init=8, interval=3, hysteresis=2))

    def feed(p, stepper, events):
        return [stepper.optimize(p.sum() * (1 if event == "+" else math.nan)).loss_scale for event in events]

    for before, after in [("--++", "++"), ("+-", "-+")]:
        first, second = make(), make()
        feed(*first, before)
        second[1].load_state_dict(first[1].state_dict())
        assert feed(*second, after) == feed(*first, after)


def test_optimizers_clip_apart_and_skip_together(backend, device):
    a, b, c = (ones(device=device) for _ in range(3))
    optimizers = {
        "first": fs.Adam([a], lr=0.1, clip=1.0, backend=backend),
        "second": fs.SGD([b], lr=0.2, clip=3.0, backend=backend),
        "torch": torch.optim.SGD([c], lr=0.3, momentum=0.5),
    }
    oracles = [
        Oracle("Adam", [a], lr=0.1, clip=1.0),
        Oracle("SGD", [b], lr=0.2, clip=3.0),
        Oracle("SGD", [c], lr=0.3, momentum=0.5),
    ]
    stepper = fs.Stepper(optimizers, accumulate=2, loss_scale=64)
    for faulty in (None, 0, 2, None):
        for weight in (1, 3):
            terms = [p.sum() * weight * (math.inf if k == faulty else k + 1) for k, p in enumerate((a, b, c))]
            report = stepper.optimize(sum(terms), weight, extras={"epoch": 3})
        if faulty is None:
            for k, oracle in enumerate(oracles):
                oracle.step([torch.full((4,), 2.5 * (k + 1))])
        else:
            assert report.nonfinite == (f"{list(optimizers)[faulty]}/group0.0",)
        assert {own.reason for own in report.optimizers.values()} == {None if faulty is None else "nonfinite"}
        for p, oracle in zip((a, b, c), oracles, strict=True):
            torch.testing.assert_close(p.detach().cpu().double(), oracle.weights[0], rtol=0, atol=1e-6)
            assert p.grad is None
    assert report.grad_norm == pytest.approx(5 * 14**0.5)
    assert report.optimizers["second"].grad_norm == pytest.approx(10)
    assert (report.lr, report.step, report.extras) == ((0.1, 0.2, 0.3), 2, {"epoch": 3})
    assert report.clip_factor == pytest.approx(0.2)
    assert report.seconds > 0


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("kinds", ["f", "p", "ff", "fp", "pfp"], ids=lambda kinds: f"fused or plain: {kinds}")
def test_the_steppers_clip_is_one_norm_over_all_optimizers(kinds, accumulate, backend, device):
    ours = [ones(device=device) for _ in kinds]
    theirs = [ones(torch.float64) for _ in kinds]
    optimizers = [
        fs.SGD([p], lr=0.1, momentum=0.5, backend=backend) if kind == "f" else torch.optim.SGD([p], 0.1, 0.5)
        for kind, p in zip(kinds, ours, strict=True)
    ]
    stepper = fs.Stepper(optimizers, accumulate=accumulate, loss_scale=64, clip=2.0)
    reference, weights = torch.optim.SGD(theirs, 0.1, 0.5), range(1, accumulate + 1)
    for size in (10, 0.01):
        reference.zero_grad()
        for weight in weights:
            gradients = size * torch.randn(len(kinds), 4)
            report = stepper.optimize((torch.stack(ours) * gradients.to(device)).sum(), weight)
            ((torch.stack(theirs) * gradients).sum() * weight / sum(weights)).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs, 2.0).item()
        reference.step()
        assert (report.grad_norm, report.clip_factor) == pytest.approx((norm, min(2 / norm, 1)), rel=1e-5)
        torch.testing.assert_close(torch.stack(ours).cpu().double(), torch.stack(theirs), rtol=0, atol=1e-6)


def test_an_optimizers_own_limit_holds_beside_the_steppers():
    a, b = ones(), ones()
    stepper = fs.Stepper([fs.SGD([a], lr=1, clip=0.6), fs.SGD([b], lr=1)], clip=fs.clip.GlobalNorm(5))
    a, b, stepper = copy.deepcopy((a, b, stepper))
    stepper.optimize(3 * a.sum() + 4 * b.sum())
    assert [a[0].item(), b[0].item()] == pytest.approx([1 - 0.3, 1 - 2], rel=1e-5)


def test_a_loaded_window_is_finished_whole_or_refused():
    p = ones()
    saver = fs.Stepper(fs.SGD([p], lr=1), accumulate=4)
    for factor in (1, 2, 3):
        saver.optimize(factor * p.sum())
    for accumulate in (1, 2, 4):
        q = ones()
        stepper = fs.Stepper(fs.SGD([q]), accumulate=accumulate)
        stepper.load_state_dict(saver.state_dict())
        assert stepper.optimize(6 * q.sum()).applied
        assert (q == 1 - 3).all()
    optimizer = fs.SGD([p], lr=5)
    with pytest.raises(ValueError, match=r"half-filled window.*in_backward"):
        fs.Stepper(optimizer, in_backward=True).load_state_dict(saver.state_dict())
    assert optimizer.param_groups[0]["lr"] == 5


def test_an_optimizer_without_gradients_holds_nobody_back(recwarn):
    a, b = ones(), ones()
    report = fs.Stepper([fs.SGD([a], lr=1), fs.SGD([b], lr=1)]).optimize(a.sum())
    assert (report.applied, report.optimizers[1].reason, report.loss) == (True, "no gradients", 4)
    assert (a.tolist(), b.tolist(), len(recwarn)) == ([0] * 4, [1] * 4, 0)


def test_a_plain_optimizer_that_raises_leaves_the_others_and_the_window():
    a, table = ones(), torch.nn.Embedding(3, 2, sparse=True)
    stepper = fs.Stepper([fs.SGD([a], lr=1), torch.optim.Adam(table.parameters())])
    with pytest.raises(RuntimeError, match="sparse"):
        stepper.optimize(a.sum() + table(torch.tensor([1])).sum())
    assert (a == 1).all()
    table.weight.grad = table.weight.grad.to_dense()
    assert stepper.step().applied
    assert (a == 0).all()


def test_a_plain_optimizer_resumes_with_the_stepper():
    def make():
        p = ones()
        return p, fs.Stepper(torch.optim.Adam([p], lr=0.1), accumulate=2)

    (p, first), (q, second) = make(), make()
    for _ in range(3):
        first.optimize(p.square().sum())
    second.load_state_dict(first.state_dict())
    q.data.copy_(p)
    assert first.optimize(p.square().sum()).step == second.optimize(q.square().sum()).step == 2
    assert torch.equal(p, q)


def test_backward_and_step_may_be_called_apart():
    p = ones()
    stepper = fs.Stepper(fs.SGD([p], lr=1), loss_scale=4)
    stepper.backward(p.sum())
    assert (p.grad == 4).all()  # accumulate=1 keeps no buffer of its own
    stepper.backward(5 * p.sum(), weight=3)
    assert stepper.step().loss == 16
    stepper.scale(2 * p.sum()).backward()
    assert stepper.step().applied
    assert (p == 1 - 4 - 2).all()
    for factor in (1, 2):
        stepper.backward(factor * p.sum())
    stepper.state_dict()  # takes the gradients out of `.grad`
    stepper.scale(6 * p.sum()).backward()
    assert stepper.step().grad_norm == 2 * 3
    assert stepper.flush() is None


def test_a_backward_that_fails_leaves_the_window_as_it_was():
    def fail(_):
        raise MemoryError

    a, b = ones(), ones()
    stepper = fs.Stepper(fs.SGD([a, b], lr=1), accumulate=2)
    stepper.optimize(a.sum())
    hidden = b * 1
    hidden.register_hook(fail)
    with pytest.raises(MemoryError):
        stepper.optimize(hidden.sum() + 100 * a.sum())
    assert stepper.optimize(a.sum()).applied
    assert (a == 0).all()


def test_the_model_names_the_tensors_and_divergence_is_raised_after_the_loggers_ran():
    model, seen = torch.nn.Linear(2, 2), []
    stepper = fs.Stepper(fs.SGD(model.parameters(), max_skips=2), model=model, loss_scale=2, loggers=[seen.append])
    stepper.optimize(model.bias.sum() * math.nan)
    with pytest.raises(fs.DivergedError, match="bias"):
        stepper.optimize(model.bias.sum() * math.nan)
    assert [(report.nonfinite, math.isnan(report.loss)) for report in seen] == [(("bias",), True)] * 2
    assert copy.deepcopy(seen[0]).nonfinite == ("bias",)
    assert stepper.optimize(model.bias.sum()).applied


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda o, p: fs.Stepper(o, accumulate=0), "accumulate: 0"),
        (lambda o, p: fs.Stepper(o, loss_scale="dynamic"), "dynamic"),
        (lambda o, p: fs.Stepper(o, loss_scale=-1), "-1"),
        (lambda o, p: fs.Stepper(o, loggers=["console"]), "console"),
        (lambda o, p: fs.Stepper(o, clip=0), "clip limit: 0"),
        (lambda o, p: fs.Stepper(o, clip=fs.clip.Value(1)), "clip limit"),
        (lambda o, p: fs.Stepper(o, clip=1, in_backward=True), "global clipping"),
        (lambda o, p: fs.Stepper([]), "at least one"),
        (lambda o, p: fs.Stepper([p]), "Parameter"),
        (lambda o, p: fs.Stepper([o, fs.SGD([p])]), "overlap"),
        (lambda o, p: fs.Stepper(o).optimize(p * 2), r"shape \[4\]"),
        (lambda o, p: fs.Stepper(o).optimize(1.0), "float"),
        (lambda o, p: fs.Stepper(o).optimize(p.detach().sum()), "require grad"),
        (lambda o, p: fs.Stepper(o).optimize(p.sum(), weight=-1), "weight: -1"),
        (lambda o, p: fs.LossScale(factor=1), "factor: 1"),
        (lambda o, p: fs.LossScale(init=0.5), "init: 0.5"),
    ],
)
def test_bad_input_is_named(call, message):
    p = ones()
    with pytest.raises((ValueError, TypeError), match=message):
        call(fs.SGD([p]), p)
    assert (p == 1).all()


def test_a_deleted_stepper_frees_its_state_at_once_though_reports_are_kept():
    p = Parameter(torch.ones(100_000))
    fs.Adam([p])  # torch's first optimizer imports a good deal, and leaves cycles of frames behind
    optimizer = fs.Adam([p], stats=True)
    stepper = fs.Stepper(optimizer, loss_scale=fs.LossScale())
    gc.disable()
    try:
        reports = [stepper.optimize(p.sum()), optimizer.report]
        moment = weakref.ref(optimizer.state[p]["exp_avg"])
        del optimizer, stepper
        assert moment() is None
    finally:
        gc.enable()
    assert [report.step for report in reports] == [1, 1]
