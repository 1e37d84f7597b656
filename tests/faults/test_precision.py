"""Small updates, long decays, long sums and large counts all keep their digits."""

import math

import pytest
import torch
from oracle import Oracle, wide
from twin import (
    RULES,
    Twin,
    assert_near,
    bits,
    every_rule,
    gradients_for,
    on_cpu_backends,
    parameter,
    step_with,
    through_a_file,
)

import fusedstep as fs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_updates_below_a_weights_last_digit_add_up(dtype, backend, device):
    weight = torch.nn.Parameter(torch.ones(3, dtype=dtype, device=device))
    optimizer, steps = fs.Adam([weight], lr=1e-3, backend=backend), 500
    weight.grad = torch.tensor([1, 1e-3, 0], dtype=dtype, device=device)
    for _ in range(steps):
        optimizer.step()
    expected = torch.tensor([1 - steps * 1e-3, 1 - steps * 1e-3, 1], dtype=torch.float64)
    assert_near(optimizer.master(weight), expected, 1e-5)
    assert torch.equal(weight.cpu(), expected.to(dtype))


@on_cpu_backends
def test_moments_decay_through_a_thousand_zero_gradients(backend):
    weight = parameter(33, dtype=torch.bfloat16)
    optimizer = fs.Adam([weight], backend=backend)
    step_with(optimizer, [torch.ones_like(weight)])
    weight.grad.zero_()
    for _ in range(1000):
        optimizer.step()
    state = optimizer.state[weight]
    torch.testing.assert_close(state["exp_avg_sq"], torch.full((33,), 1e-3 * 0.999**1000), rtol=1e-4, atol=0)
    assert not state["exp_avg"].any()  # 0.1 x 0.9^1000 is 2e-47; gradual underflow would stick at a subnormal


def assert_no_subnormal_is_left(name, backend, device, state_format="fp32"):
    options = {key: 0 if key == "weight_decay" else value for key, value in RULES[name].items()}
    weight = parameter(33, device=device)
    optimizer = getattr(fs, name)([weight], **options, state_format=state_format, backend=backend)
    step_with(optimizer, gradients_for([weight]))
    tiny = torch.finfo(torch.float32).tiny
    moments = [value for value in optimizer.state[weight].values() if value.shape == weight.shape]
    for moment in moments:
        moment.fill_(tiny)
    step_with(optimizer, [torch.zeros_like(weight)])
    assert moments
    assert all(((moment == 0) | (moment.abs() >= tiny)).all() for moment in moments)


@on_cpu_backends
@every_rule
@pytest.mark.parametrize("state_format", ["fp32", "bf16"])
def test_no_moment_decays_into_subnormals(state_format, name, backend):
    assert_no_subnormal_is_left(name, backend, "cpu", state_format)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_no_moment_decays_into_subnormals_on_triton(backend, device):
    assert_no_subnormal_is_left("AdamW", backend, device)


@on_cpu_backends
@every_rule
@pytest.mark.parametrize("size", [0, 1e-30, 1e-10, 1e10])
def test_gradients_of_any_size_at_the_default_options(size, name, backend):
    weight = parameter(33)
    optimizer, oracle = getattr(fs, name)([weight], lr=0.01, backend=backend), Oracle(name, [weight], lr=0.01)
    for _ in range(3):
        gradients = [size * (1 + torch.rand(33))]
        oracle.step(gradients)
        step_with(optimizer, gradients)
    assert_near(weight, oracle.weights[0], 3e-6)


@on_cpu_backends
def test_centered_rmsprop_survives_a_constant_gradient(backend):
    """Its variance is a difference that rounding can make negative."""
    weight = parameter(64)
    optimizer = fs.RMSprop([weight], lr=1e-6, alpha=0.5, centered=True, backend=backend)
    weight.grad = torch.randn(64)
    for _ in range(40):
        optimizer.step()
    assert weight.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("counts", [(10, 100, 7), (10, 0, 100), (0, 0, 5), (100, 10), (3,)], ids=str)
def test_a_window_gives_the_gradient_of_the_joined_batch(counts, dtype, backend, device):
    weight = torch.nn.Parameter(torch.zeros(5, dtype=dtype, device=device))
    stepper = fs.Stepper(fs.SGD([weight], lr=1.0, backend=backend), accumulate=3)
    batches = [torch.rand(count, 5).to(device) / 2 for count in counts]
    for batch in batches:
        loss = (batch @ weight.float()).sum() / len(batch)  # NaN for an empty batch
        report = stepper.optimize(loss, weight=len(batch))
    report = report or stepper.flush()
    assert (report.applied, report.step, report.loss) == (True, 1, 0)
    assert_near(weight, -wide(torch.cat(batches)).mean(0), 1e-6 if dtype is torch.float32 else 5e-4)
    assert stepper.flush() is None


def test_a_window_of_no_weight_changes_nothing():
    weight = parameter(5)
    stepper, before = fs.Stepper(fs.AdamW([weight], weight_decay=1.0), accumulate=2), bits(weight)
    for _ in range(2):
        report = stepper.optimize(weight.sum() * math.nan, weight=0)
    assert (report.reason, report.step) == ("no gradients", 0)
    assert bits(weight) == before


def test_a_gradient_that_only_some_micro_batches_have():
    always, once = params = [torch.nn.Parameter(torch.zeros(2)) for _ in range(2)]
    stepper = fs.Stepper(fs.SGD(params, lr=1.0), accumulate=2)
    stepper.optimize(always.sum() + once.sum(), weight=1)
    stepper.optimize(always.sum(), weight=3)
    assert (always == -1).all() and (once == -0.25).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_sixteen_bit_gradients_are_summed_in_fp32(dtype):
    weight = torch.nn.Parameter(torch.zeros(4, dtype=dtype))
    stepper = fs.Stepper(fs.SGD([weight], lr=1.0), accumulate=1024, loss_scale=128)
    for _ in range(1024):
        report = stepper.optimize(weight.sum(), weight=4096)
    assert report.grad_norm == 2
    assert (weight == -1).all()


@on_cpu_backends
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad", "Adamax", "NovoGrad", "BertAdam"])
def test_each_tensor_has_its_own_count(name, backend):
    schedule = {"t_total": 100, "warmup": 0.1} if name == "BertAdam" else {}
    params = [parameter(5, dtype=torch.float64) for _ in range(3)]
    twin = Twin(name, params, backend, **RULES[name], **schedule)
    for step in range(1, 53):
        always, late, third = gradients_for(params)
        gradients = [always, late if step >= 50 else None, third if step % 3 == 0 else None]
        twin.oracle.step(gradients)
        step_with(twin.optimizer, gradients)
    twin.check()
    assert twin.oracle.counts == [52, 3, 17]


def test_a_gradient_that_comes_and_goes(backend, device):
    twin = Twin("AdamW", [parameter(5, device=device), parameter(5, device=device)], backend, **RULES["AdamW"])
    for present in [(1, 0), (1, 1), (0, 1)]:
        twin.step([g if there else None for g, there in zip(gradients_for(twin.params), present, strict=True)])


@pytest.mark.parametrize("count", [2**24, 2**40])
def test_a_large_count_stays_exact(count, backend, device):
    twin = Twin("Adam", [parameter(5, device=device)], backend, lr=0.1, betas=(0.9, 1 - 1 / count))
    twin.step()
    checkpoint = twin.optimizer.state_dict()
    checkpoint["state"][0]["step"] = twin.oracle.counts[0] = count
    twin.optimizer.load_state_dict(checkpoint)
    twin.oracle.state[0]["exp_avg_sq"] = wide(twin.optimizer.state[twin.params[0]]["exp_avg_sq"].fill_(1))
    gradients = gradients_for(twin.params)
    twin.oracle.step(gradients)
    step_with(twin.optimizer, gradients)
    twin.optimizer.load_state_dict(through_a_file(twin.optimizer.state_dict()))
    twin.check()
    assert int(twin.optimizer.state[twin.params[0]]["step"]) == count + 1
