"""What can fail in the middle of a rule fails before the first write, and numbers that all tensors share stay whole."""

import math
from dataclasses import dataclass

import pytest
import torch
from flaky import FAILURES, Flaky
from test_replay import python_calls
from torch.nn import Parameter
from twin import bits, gradients_for, parameter, skips_quietly, snapshot, step_with, through_a_file

import fusedstep as fs
from fusedstep import rules
from fusedstep.engine import buckets


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(buckets, "_CPU_BUCKET", 12)
    monkeypatch.setattr(buckets, "_DEVICE_BUCKET", 12)
    yield
    FAILURES.clear()


@pytest.mark.parametrize("call", range(6))
def test_a_matrix_function_that_raises_changes_nothing_in_any_optimizer(call, backend, device):
    def run(fails):
        torch.manual_seed(0)
        params = [parameter(*shape, device=device) for shape in [(2,), (3,), (3, 4), (3, 4), (4, 3), (5,)]]
        ours = [fs.Adam(params[:1], backend=backend), Flaky(params[1:5], backend=backend)]
        stepper = fs.Stepper([*ours, torch.optim.SGD(params[5:], lr=0.1)])
        for step in range(2):
            pairs = list(zip(gradients_for(params), params, strict=True))
            if fails:
                before, FAILURES[:] = (bits(params), list(map(snapshot, ours))), [False] * call + [True]
                with pytest.raises(torch.linalg.LinAlgError, match="singular"):
                    stepper.apply_gradients(pairs)
                assert (bits(params), list(map(snapshot, ours))) == before
            assert stepper.apply_gradients(pairs).step == step + 1
        return bits(params), list(map(snapshot, ours))

    assert run(fails=True) == run(fails=False)


@pytest.mark.parametrize("where", ["the products", "the reserve"])
def test_muon_out_of_memory_changes_nothing(where, monkeypatch):
    params = [parameter(3, 4), parameter(3, 4), parameter(4)]
    optimizer = fs.Muon([{"params": params[:2]}, {"params": params[2:], "use_muon": False}])
    empty, failing = torch.empty, []

    def fail(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(
        torch, "empty", lambda *a, **k: (fail if failing and k.get("dtype") is torch.uint8 else empty)(*a, **k)
    )
    step_with(optimizer, gradients_for(params))
    before = snapshot(optimizer)
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        failing.append(True) if where == "the reserve" else patch.setattr(torch, "baddbmm", fail)
        optimizer.step()
    failing.clear()
    assert snapshot(optimizer) == before
    assert step_with(optimizer, gradients_for(params)).step == 2


def test_a_hook_that_moves_a_matrix_keeps_its_rules_early_results():
    def run(moves):
        torch.manual_seed(0)
        params, other = [parameter(3, 4), parameter(3, 4), parameter(3)], parameter(1)
        plain = torch.optim.SGD([other])
        stepper = fs.Stepper([Flaky(params), plain])
        if moves:
            plain.register_step_post_hook(lambda *_: [setattr(p, "data", p.data.clone()) for p in params] and None)
        for _ in range(2):
            stepper.apply_gradients(zip(gradients_for([*params, other]), [*params, other], strict=True))
        return bits(params)

    assert run(moves=True) == run(moves=False)


def test_a_hook_may_move_a_gradient(backend, device):
    ours, theirs, kept = Parameter(torch.zeros(256, device=device)), Parameter(torch.zeros(256, device=device)), []

    def move(*_):
        ours.grad.data = ours.grad.data.clone()
        kept.append(torch.full((256,), 777.0, device=device))  # in the memory that was freed

    plain = torch.optim.SGD([theirs], lr=1.0)
    plain.register_step_post_hook(move)
    stepper = fs.Stepper([fs.SGD([ours], lr=1.0, backend=backend), plain])
    for _ in range(2):
        stepper.optimize((ours * 2).sum() + theirs.sum())
    assert ours.tolist() == [-4] * 256


def test_an_edit_of_prodigys_estimate_outlasts_a_hook_that_moves_a_weight():
    a, b, c = (parameter(4) for _ in range(3))
    optimizer, plain = fs.Prodigy([{"params": [a]}, {"params": [b]}]), torch.optim.SGD([c], lr=0.1)
    plain.register_step_post_hook(lambda *_: setattr(a, "data", a.data.clone()))
    stepper = fs.Stepper([optimizer, plain])
    stepper.optimize((a + b + c).sum())
    optimizer.param_groups[0].update(d=0.5, d_max=0.5)
    stepper.optimize((a + b + c).sum())
    assert [group["d"] for group in optimizer.param_groups] == [0.5, 0.5]


def trained_prodigy():
    weight = Parameter(torch.zeros(8))
    optimizer = fs.Prodigy([weight])
    for _ in range(30):
        step_with(optimizer, [weight.detach() - 1])
    assert optimizer.param_groups[0]["d"] > 0.1
    return optimizer, optimizer.param_groups[0]["d"]


@pytest.mark.parametrize("how", ["added", "inserted by hand", "added, and the old one removed", "added and saved"])
def test_prodigys_estimate_does_not_depend_on_the_groups(how):
    optimizer, d = trained_prodigy()
    new = Parameter(torch.zeros(8))
    if how == "inserted by hand":
        optimizer.param_groups.append(
            fs.Prodigy([new]).param_groups[0] | {"fusedstep": optimizer.param_groups[0]["fusedstep"]}
        )
    else:
        optimizer.add_param_group({"params": [new]})
    optimizer.param_groups.reverse()
    if "removed" in how:
        optimizer.param_groups.pop()
    if "saved" in how:
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    new.grad = torch.ones(8)
    optimizer.step()
    assert len({group["d"] for group in optimizer.param_groups}) == 1
    assert optimizer.param_groups[0]["d"] >= d


@pytest.mark.parametrize("group", [0, 1])
def test_an_estimate_that_is_set_in_any_group_counts(group):
    optimizer, _ = trained_prodigy()
    optimizer.add_param_group({"params": [parameter(2)]})
    optimizer.step()
    optimizer.param_groups[group].update(d=7.0, d_max=7.0)
    optimizer.step()
    assert [each["d"] for each in optimizer.param_groups] == [7.0, 7.0]
    optimizer.param_groups[group]["d"] = math.nan
    with pytest.raises(ValueError, match="invalid d"):
        optimizer.step()


def test_prodigy_costs_the_same_python_in_any_number_of_groups():
    def calls(count):
        params = [parameter(2) for _ in range(60)]
        optimizer = fs.Prodigy([{"params": params[k::count]} for k in range(count)])
        for _ in range(4):
            step_with(optimizer, gradients_for(params))
        return python_calls(optimizer.step)

    assert calls(60) == calls(2)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1), (torch.float32, 1e-6), (torch.float64, 1e10)])
def test_an_estimate_that_runs_away_skips_all_optimizers_and_then_raises(dtype, size, backend, device):
    weight, other = (Parameter(torch.zeros(8, dtype=dtype, device=device)) for _ in range(2))
    optimizers = [fs.Prodigy([weight], d_coef=100, max_skips=3, backend=backend), fs.SGD([other], lr=1 / size)]
    stepper, pairs = fs.Stepper(optimizers), [(torch.full_like(p, size), p) for p in (weight, other)]
    with pytest.warns(RuntimeWarning, match="has run away"), pytest.raises(fs.DivergedError, match="has run away"):
        for _ in range(1000):
            stepper.apply_gradients(pairs)
    state = optimizers[0].state[weight]
    assert weight.isfinite().all() and state["s"].isfinite().all()
    assert stepper.report.step == int(state["step"]) == pytest.approx(-other[0].item())
    optimizers[0].load_state_dict(through_a_file(optimizers[0].state_dict()))


@skips_quietly
def test_a_rule_of_the_users_whose_sum_is_nan_is_skipped():
    @dataclass(frozen=True)
    class Logs(rules.Rule):
        def update(self, w, g, s, step):
            return w - rules.sum_over_tensors("logs", rules.log(rules.total(g)))

    class Mine(rules.RuleOptimizer, rule=Logs):
        pass

    optimizer = Mine([weight := Parameter(torch.zeros(1))])
    assert step_with(optimizer, [-torch.ones(1)]).cause == "nonfinite sums over all tensors"
    assert step_with(optimizer, [torch.full((1,), math.e)]).step == 1
    assert weight.item() == pytest.approx(-1)
