"""`master`, `predicted`, `averaged`, `apply_gradients` and the report."""

import math

import pytest
import torch
from oracle import wide
from twin import (
    RULES,
    Twin,
    assert_near,
    bits,
    clones,
    every_dtype,
    gradients_for,
    on_cpu_backends,
    parameter,
    skips_quietly,
    snapshot,
    step_with,
    tolerance,
)

import fusedstep as fs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("steps", [0, 1])
def test_master_is_an_fp32_copy(steps, dtype):
    weight = parameter(3, 4, dtype=dtype)
    twin = Twin("AdamW", [weight], "auto", **RULES["AdamW"])
    for _ in range(steps):
        twin.step()
    before, master = snapshot(twin.optimizer), twin.optimizer.master(weight)
    assert (master.dtype, master.requires_grad) == (torch.float32, False)
    assert_near(master, twin.oracle.weights[0], 1e-6)
    master.zero_()
    assert snapshot(twin.optimizer) == before


def test_master_refuses_a_stranger():
    with pytest.raises(ValueError, match="not among"):
        fs.SGD([parameter(2)]).master(parameter(2))


def assert_predicts(twin, steps):
    before = snapshot(twin.optimizer)
    with twin.optimizer.predicted(steps):
        for i, param in enumerate(twin.params):
            limit = max(tolerance(param.dtype), torch.finfo(param.dtype).eps / 2)
            assert_near(param, twin.oracle.predicted(i, steps), limit)
    assert snapshot(twin.optimizer) == before


@every_dtype
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"nesterov": True, "dampening": 0, "maximize": True}),
        ("Adam", {"amsgrad": True, "betas": (0.8, 0.5), "maximize": True}),
        ("AdamW", {}),
        ("AdamW", {"eps_hat": True}),
        ("BertAdam", {"schedule": "warmup_linear", "t_total": 5}),
    ],
)
def test_predicted_follows_the_momentum_at_the_next_updates_rate(name, options, dtype):
    params = [parameter(3, 9, dtype=dtype), parameter(4, dtype=dtype), parameter(2, dtype=dtype)]
    twin = Twin(name, params, "auto", **{"schedule": lambda step: 1 / step} | RULES[name] | options)
    assert_predicts(twin, 3)
    twin.step([*gradients_for(params[:1]), None, None])
    twin.step([*gradients_for(params[:2]), None])
    for steps in (0, 1, 3):
        assert_predicts(twin, steps)
    twin.step()


def test_predicted_uses_each_rows_count(backend, device):
    table = parameter(3, 4, device=device)
    twin = Twin("AdamW", [{"params": [table], "is_embedding": True}], backend, **RULES["AdamW"])
    for mask in ([1, 0, 0], [1, 1, 0]):
        twin.step([(torch.randn(3, 4) * torch.tensor(mask)[:, None]).to(device)])
    assert_predicts(twin, 2)


@pytest.mark.parametrize("name", ["SGD", "Adadelta", "Adagrad", "RMSprop"])
def test_a_rule_with_no_momentum_refuses_to_predict(name):
    with pytest.raises(ValueError, match="momentum"), getattr(fs, name)([parameter(2)]).predicted(1):
        pass


@pytest.mark.parametrize("steps", [-1, math.nan, "2"])
def test_predicted_refuses_a_bad_distance(steps):
    with pytest.raises(ValueError, match=str(steps)), fs.Adam([parameter(2)]).predicted(steps):
        pass


def test_averaged_needs_ema():
    with pytest.raises(ValueError, match="ema"), fs.Adam([parameter(2)]).averaged():
        pass


@on_cpu_backends
def test_the_average_of_sixteen_bit_weights_is_kept_in_fp32(backend):
    weight = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = fs.SGD([weight], lr=1.0, ema=0.999, backend=backend)
    with optimizer.averaged():
        assert (weight == 1).all()
    for step in range(100):
        step_with(optimizer, [torch.full_like(weight, 0.5 if step == 0 else 0)])
    with optimizer.averaged():
        assert torch.equal(weight, torch.full_like(weight, 0.5 + 0.5 * 0.999**100))


VIEWS = {"predicted": lambda optimizer: optimizer.predicted(2), "averaged": lambda optimizer: optimizer.averaged()}


@pytest.fixture(params=VIEWS)
def view(request):
    twin = Twin("AdamW", [parameter(9, dtype=torch.bfloat16), parameter(4)], "auto", **RULES["AdamW"], ema=0.5)
    twin.step()
    return twin, VIEWS[request.param]


def test_an_exception_restores_the_weights(view):
    twin, enter = view
    before = snapshot(twin.optimizer)
    with pytest.raises(KeyError), enter(twin.optimizer):
        assert bits(twin.params) != before[0]
        raise KeyError
    assert snapshot(twin.optimizer) == before


def test_a_step_inside_a_view_is_refused(view):
    twin, enter = view
    before = snapshot(twin.optimizer)
    with enter(twin.optimizer), pytest.raises(RuntimeError, match="inside"):
        twin.optimizer.step()
    assert snapshot(twin.optimizer) == before
    twin.step()


def test_gradients_taken_inside_a_view_are_applied_after_it(view):
    twin, enter = view
    twin.optimizer.zero_grad()
    with enter(twin.optimizer):
        sum(p.float().square().sum() for p in twin.params).backward()
        assert torch.equal(twin.params[1].grad, 2 * twin.params[1])
    twin.step([p.grad for p in twin.params])


def test_autograd_notices_a_view(view):
    twin, enter = view
    with enter(twin.optimizer):
        loss = twin.params[1].square().sum()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("through_stepper", [False, True])
def test_apply_gradients_is_a_step_that_leaves_grad_alone(through_stepper, named, backend, device):
    params = [parameter(n, device=device) for n in (5, 6, 7)]
    twin = Twin("AdamW", params, backend, **RULES["AdamW"], clip=1.0)
    params[0].grad, params[1].grad = torch.full_like(params[0], math.nan), torch.ones_like(params[1])
    before, gradients = bits([p.grad for p in params]), [*gradients_for(params[:1]), None, None]
    targets = [(f"w{i}", p) if named else p for i, p in enumerate(params)]
    caller = fs.Stepper(twin.optimizer) if through_stepper else twin.optimizer
    assert caller.apply_gradients(zip(gradients[1::-1], targets[1::-1], strict=True)).applied
    twin.oracle.step(gradients)
    twin.check()
    assert bits([p.grad for p in params]) == before


def test_apply_gradients_takes_what_autograd_and_torch_func_give():
    model = torch.nn.Linear(4, 2)
    twin, named = Twin("AdamW", model.parameters(), "auto", **RULES["AdamW"]), dict(model.named_parameters())

    def loss(weights):
        return torch.func.functional_call(model, weights, torch.ones(4)).square().sum()

    for differentiate in (
        lambda: torch.autograd.grad(loss(named), twin.params, create_graph=True),
        lambda: list(torch.func.grad(loss)(named).values()),
    ):
        gradients = differentiate()
        twin.oracle.step(gradients)
        twin.optimizer.apply_gradients(zip(gradients, named.items(), strict=True))
        twin.check()


@pytest.mark.parametrize("mistake", ["stranger", "shape", "swapped", "twice", "no pair", "integers", "no tensor"])
def test_a_bad_pair_writes_nothing(mistake):
    first, last = params = [parameter(4), parameter(4)]
    bad = {
        "stranger": (torch.ones(4), parameter(4)),
        "shape": (torch.ones(2, 2), last),
        "swapped": (last, torch.ones(4)),
        "twice": (torch.zeros(4), first),
        "no pair": torch.ones(4),
        "integers": (torch.ones(4, dtype=torch.int64), last),
        "no tensor": ([1.0] * 4, last),
    }[mistake]
    optimizer = fs.AdamW(params)
    before = snapshot(optimizer)
    with pytest.raises((ValueError, TypeError), match=r"pair 1|group0\.1"):
        optimizer.apply_gradients([(torch.ones(4), first), bad])
    assert snapshot(optimizer) == before


@skips_quietly
def test_every_field_of_the_report(backend, device):
    a, b, idle = params = [torch.nn.Parameter(torch.zeros(1, device=device)) for _ in range(3)]
    groups = [{"params": [a]}, {"params": [b, idle], "lr": 0.5}]
    optimizer = fs.SGD(groups, lr=2.0, clip=1.0, schedule=lambda step: 1 / step, stats=True, backend=backend)
    assert optimizer.report is None
    gradients = [torch.full_like(a, 3), torch.full_like(a, -4), None]
    first = step_with(optimizer, gradients)
    skipped = step_with(optimizer, [gradients[0], gradients[1] * math.inf, None])
    second = step_with(optimizer, gradients)

    assert (first.applied, first.reason, first.step, first.nonfinite) == (True, None, 1, ())
    assert (first.grad_norm, first.clip_factor, first.loss_scale) == pytest.approx((5, 0.2, 1))
    assert (first.lr, first.backends) == ((2.0, 0.5), (backend,))
    assert {name: id(p) for name, p in first.parameters.items()} == dict(
        zip(["group0.0", "group1.0", "group1.1"], map(id, params), strict=True)
    )
    stats = {name: (t.grad_norm, t.weight_norm, t.update_norm) for name, t in first.tensors.items()}
    assert stats == {"group0.0": pytest.approx((3, 1.2, 1.2)), "group1.0": pytest.approx((4, 0.4, 0.4))}
    assert (skipped.applied, skipped.reason, skipped.step, skipped.nonfinite) == (False, "nonfinite", 1, ("group1.0",))
    assert not math.isfinite(skipped.grad_norm)
    assert skipped.tensors["group0.0"].update_norm == 0
    assert (second.step, second.lr) == (2, (1.0, 0.25))
    assert [group["lr"] for group in optimizer.param_groups] == [2.0, 0.5]


def test_names_come_from_named_parameters_or_from_the_steppers_model():
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    for stepper in (
        fs.Stepper(fs.SGD(model.named_parameters(), stats=True)),
        fs.Stepper(fs.SGD(model.parameters(), stats=True), model=model),
    ):
        report = stepper.optimize(model(torch.ones(2)).sum())
        assert list(report.tensors) == list(report.parameters) == ["0.weight", "0.bias"]


@on_cpu_backends
@every_dtype
def test_statistics_and_the_average_change_no_weight(dtype, backend):
    start = [parameter(1001, dtype=dtype)]
    plain, rich = (fs.AdamW(clones(start), backend=backend, **more) for more in ({}, {"stats": True, "ema": 0.9}))
    for _ in range(3):
        gradients = gradients_for(start)
        assert not step_with(plain, gradients).tensors
        step_with(rich, gradients)
    masters = [wide(optimizer.master(optimizer.param_groups[0]["params"][0])) for optimizer in (plain, rich)]
    assert torch.equal(*masters)


def test_a_closure_runs_with_gradients_on_and_its_loss_comes_back():
    weight = torch.nn.Parameter(torch.ones(2))

    def closure():
        (loss := weight.sum()).backward()
        return loss

    with torch.no_grad():
        assert fs.SGD([weight], lr=0.25).step(closure) == 2
    assert (weight == 0.75).all()
