"""Norms are true at any size, and a step that cannot be applied leaves no trace."""

import math
import warnings

import pytest
import torch
from oracle import norm, wide
from twin import (
    DTYPES,
    RULES,
    Twin,
    bits,
    clones,
    every_dtype,
    every_rule,
    gradients_for,
    linear_loss,
    on_cpu_backends,
    parameter,
    skips_quietly,
    snapshot,
    step_with,
)

import fusedstep as fs

SQUARE_NOTHING = ["SGD", "Lion", "Adamax", "ASGD", "Rprop", "SGDScheduleFree"]


@on_cpu_backends
def test_the_norm_of_forty_million_values(backend):
    part = torch.randn(1_000_000)
    weight = torch.nn.Parameter(torch.zeros(40_000_000))
    report = step_with(fs.SGD([weight], backend=backend), [part.repeat(40)])
    assert report.grad_norm == pytest.approx(norm([wide(part)]) * math.sqrt(40), rel=1e-6)


EXTREMES = [
    (torch.float32, 16, 1e19),
    (torch.float32, 16, 3e38),
    (torch.float32, 16, 1e-24),
    (torch.float32, 16, 1e-42),
    (torch.bfloat16, 16, 1e30),
    (torch.bfloat16, 16, 1e-30),
    (torch.float16, 10_000, 1000),
    (torch.float16, 16, 6e-8),
    (torch.float64, 16, 1e200),
    (torch.float64, 16, 1e-200),
]


@pytest.mark.parametrize(("dtype", "size", "value"), EXTREMES, ids=str)
def test_norms_whose_squares_leave_the_range(dtype, size, value, backend, device):
    weight = torch.nn.Parameter(torch.zeros(size, dtype=dtype, device=device))
    twin = Twin("SGD", [weight], backend, {"stats": True}, lr=1.0, clip=1.0)
    report = twin.step([torch.full_like(weight, value)])
    assert report.applied
    assert report.tensors["group0.0"].grad_norm == pytest.approx(twin.outcome.grad_norm, rel=1e-6, abs=0)


@on_cpu_backends
@pytest.mark.parametrize("p", [0.5, 1, 3, 40, math.inf])
@pytest.mark.parametrize("size", [1e-24, 1, 1e19])
def test_other_orders_of_norm(size, p, backend):
    twin = Twin("SGD", [parameter(33), parameter(5)], backend, lr=1.0, clip=("global", 1.0, p))
    assert twin.step([size * g for g in gradients_for(twin.params)]).applied


@on_cpu_backends
@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_statistics_of_weights_whose_squares_leave_the_range(size, backend):
    weight = torch.nn.Parameter(torch.full((16,), size))
    stats = step_with(fs.SGD([weight], lr=0.5, stats=True, backend=backend), [weight.detach().clone()]).tensors
    [found] = stats.values()
    assert (found.weight_norm, found.update_norm) == pytest.approx((2 * size, 2 * size), rel=1e-6, abs=0)


@skips_quietly
@on_cpu_backends
@pytest.mark.parametrize("name", [name for name in RULES if name not in SQUARE_NOTHING])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1e21), (torch.bfloat16, -1e21), (torch.float64, 1e160)])
def test_a_gradient_too_large_to_square_is_skipped(name, dtype, size, backend):
    twin = Twin(name, [parameter(9, dtype=dtype)], backend, **RULES[name])
    twin.step()
    before, [gradient] = snapshot(twin.optimizer), gradients_for(twin.params)
    gradient[4] = size
    report = step_with(twin.optimizer, [gradient])
    assert (report.reason, report.nonfinite) == ("nonfinite", ("group0.0",))
    assert snapshot(twin.optimizer) == before
    twin.step()


@skips_quietly
@pytest.mark.parametrize("clip", [None, 1.0, ("tensor", 1.0), ("value", 1.0)], ids=str)
def test_a_huge_gradient_is_applied_once_it_is_clipped(clip, backend, device):
    twin = Twin("AdamW", [parameter(9, device=device)], backend, **RULES["AdamW"], clip=clip)
    gradient = torch.ones(9, device=device)
    gradient[4] = 1e21
    assert twin.step([gradient]).applied if clip else step_with(twin.optimizer, [gradient]).reason == "nonfinite"


@on_cpu_backends
@pytest.mark.parametrize("name", SQUARE_NOTHING)
def test_a_rule_that_squares_nothing_takes_a_huge_gradient(name, backend):
    twin = Twin(name, [parameter(9)], backend, **RULES[name])
    assert twin.step([torch.full((9,), 1e21)]).applied


@on_cpu_backends
@pytest.mark.parametrize("name", ["Adam", "Adagrad", "RMSprop", "Adadelta"])
@pytest.mark.parametrize("state_format", ["fp32", "bf16", "int8"])
def test_gradients_just_small_enough_to_square_ruin_nothing(state_format, name, backend):
    weight = parameter(64, 64)
    optimizer = getattr(fs, name)([weight], state_format=state_format, backend=backend)
    for _ in range(4):
        assert step_with(optimizer, [torch.full_like(weight, 1.5e19)]).applied
    assert weight.isfinite().all()
    if name != "Adagrad":  # its sum of squares is truly beyond fp32
        assert all(value.isfinite().all() for value in optimizer.state[weight].values())


@on_cpu_backends
@skips_quietly
def test_an_fp64_gradient_beyond_the_range_of_its_weight_is_skipped(backend):
    weight = parameter(9)
    optimizer, before = fs.SGD([weight], lr=0.1, backend=backend), bits(weight)
    assert optimizer.apply_gradients([(torch.full((9,), 1e60, dtype=torch.float64), weight)]).reason == "nonfinite"
    assert bits(weight) == before


@pytest.mark.parametrize("dtype", [*DTYPES.values(), torch.complex64], ids=str)
def test_a_nonfinite_gradient_is_skipped_with_one_warning(dtype, backend, device):
    good, bad = params = [parameter(3, device=device), parameter(37, dtype=dtype, device=device)]
    optimizer = fs.SGD([("good", good), ("bad", bad)], lr=0.1, clip=fs.clip.Value(1), backend=backend)
    before = snapshot(optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for place, value in [(0, math.nan), (36, math.inf), (17, -math.inf)]:
            gradients = gradients_for(params)
            gradients[1][place] = value
            report = step_with(optimizer, gradients)
            assert (report.applied, report.reason, report.nonfinite) == (False, "nonfinite", ("bad",))
    [message] = [str(warning.message) for warning in caught if "fusedstep" in str(warning.message)]
    assert "bad" in message and "good" not in message
    assert snapshot(optimizer) == before


@skips_quietly
@on_cpu_backends
@every_dtype
@pytest.mark.parametrize("clip", [None, fs.clip.GlobalNorm(1, math.inf), fs.clip.GlobalNorm(1, 3)], ids=str)
def test_a_nan_is_found_anywhere(clip, dtype, backend):
    weight = parameter(65_536 + 37, dtype=dtype)
    optimizer = fs.SGD([weight], clip=clip, backend=backend)
    for place in (0, 15, 16, 65_535, 65_536, -1):
        gradient = torch.ones_like(weight)
        gradient[place] = -math.nan
        assert step_with(optimizer, [gradient]).reason == "nonfinite"


@skips_quietly
@on_cpu_backends
@every_rule
@pytest.mark.parametrize("stats", [False, True])
def test_a_skipped_first_step_is_as_if_it_had_never_been(stats, name, backend):
    params = [parameter(20, dtype=torch.bfloat16)]
    options = RULES[name] | {"schedule": lambda step: 1 / step, "ema": 0.5, "stats": stats, "backend": backend}
    skipped, unbroken = (getattr(fs, name)(own, **options) for own in (params, clones(params)))
    step_with(skipped, [torch.full_like(params[0], math.inf)])
    assert snapshot(skipped) == snapshot(unbroken)
    for _ in range(2):
        gradients = gradients_for(params)
        assert step_with(skipped, gradients).lr == step_with(unbroken, gradients).lr
    assert snapshot(skipped) == snapshot(unbroken)


@skips_quietly
def test_a_skipped_first_step_of_sgd_leaves_no_momentum(backend, device):
    twin = Twin("SGD", [parameter(9, device=device)], backend, **RULES["SGD"])
    twin.step([torch.full((9,), math.nan, device=device)])
    twin.step()


def sparse_gradient(optimizer, last):
    last.grad = torch.ones_like(last).to_sparse()


def wrong_state(optimizer, last):
    optimizer.state[last]["exp_avg"] = "text"


def negative_rate(optimizer, last):
    optimizer.param_groups[-1]["lr"] = -1


def nan_beta(optimizer, last):
    optimizer.param_groups[-1]["betas"] = (0.9, math.nan)


@pytest.mark.parametrize("damage", [sparse_gradient, wrong_state, negative_rate, nan_beta])
@pytest.mark.parametrize("several", [False, True], ids=["last group", "last optimizer"])
def test_an_error_in_the_last_place_writes_nothing(several, damage, backend, device):
    first, last = params = [parameter(9, device=device), parameter(9, device=device)]
    lists = [[first], [last]] if several else [[{"params": [first]}, {"params": [last]}]]
    optimizers = [fs.Lion(own, backend=backend) for own in lists]
    stepper = fs.Stepper(optimizers)
    first.grad, last.grad = gradients_for(params)
    damage(optimizers[-1], last)
    before = bits(params)
    with pytest.raises(ValueError, match=r"group\d\.0|-1|nan"):
        stepper.step() if several else optimizers[0].step()
    assert bits(params) == before
    assert not optimizers[0].state.get(first)


@pytest.mark.parametrize("factor", [math.nan, -1.0, math.inf, None, ZeroDivisionError])
def test_a_schedule_that_fails_writes_nothing(factor):
    def schedule(step):
        return 1.0 if step == 1 else 1 / 0 if factor is ZeroDivisionError else factor

    twin = Twin("AdamW", [parameter(9)], "auto", **RULES["AdamW"], schedule=schedule)
    twin.step()
    before = snapshot(twin.optimizer)
    with pytest.raises((ValueError, ZeroDivisionError)):
        twin.optimizer.step()
    assert snapshot(twin.optimizer) == before


@skips_quietly
def test_max_skips_counts_skips_in_a_row():
    weight = parameter(3)
    optimizer = fs.Adam([("good", parameter(3)), ("bad", weight)], max_skips=3)
    nan, fine, none = [torch.ones(3), torch.full((3,), math.nan)], [torch.ones(3)] * 2, [None] * 2
    with pytest.warns(RuntimeWarning, match="no gradients"):
        for gradients in (nan, nan, fine, nan, none, none, none, nan):
            step_with(optimizer, gradients)
    with pytest.raises(fs.DivergedError, match="bad"):
        step_with(optimizer, nan)
    assert step_with(optimizer, fine).step == 2


@on_cpu_backends
@pytest.mark.parametrize("max_skips", [None, 100])
def test_the_loss_scale_has_a_floor(max_skips, backend):
    twin = Twin("Adam", [parameter(9, dtype=torch.float16)], backend, {"max_skips": max_skips}, lr=0.1)
    stepper, before = fs.Stepper(twin.optimizer), bits(twin.params)
    for _ in range(200 if max_skips is None else 99):
        report = stepper.optimize(twin.params[0].float().sum() * math.nan)
    assert report.loss_scale == 1
    if max_skips:
        with pytest.raises(fs.DivergedError, match=r"group0\.0"):
            stepper.optimize(twin.params[0].float().sum() * math.nan)
    assert bits(twin.params) == before
    gradients = gradients_for(twin.params)
    assert stepper.optimize(linear_loss(twin.params, gradients)).applied
    twin.oracle.step(gradients)
    twin.check()
