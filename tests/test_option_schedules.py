"""`schedule=` as a dict: factors on any number of any group."""

import math
import pickle

import pytest
import torch
from oracle import Oracle
from twin import assert_near, bits, clones, gradients_for, parameter, skips_quietly, snapshot, step_with, through_a_file

import fusedstep as fs
from fusedstep.compiler import passes
from fusedstep.schedules import Ramp, WarmupConstant

SCHEDULE = {
    "lr": WarmupConstant(3),
    "head.lr": Ramp(2, 1, 4),
    "betas[0]": Ramp(0.5, 1, 5),
    "weight_decay": Ramp(1, 0, 6),
    "0.eps": Ramp(1, 5, 4),
}
OPTIONS = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.5}


def adamw(params, **keywords):
    groups = [{"params": params[:1]}, {"params": params[1:], "name": "head"}]
    return fs.AdamW(groups, **OPTIONS, **{"schedule": SCHEDULE} | keywords)


@skips_quietly
def test_schedules_follow_applied_updates_across_skips_and_resumes(backend, device):
    params = [parameter(5, 3, device=device), parameter(4, device=device)]
    twins = [torch.nn.Parameter(p.detach().cpu().double()) for p in params]
    optimizer, theirs = adamw(params, backend=backend), torch.optim.AdamW([{"params": [p]} for p in twins])
    for k in range(1, 9):
        if k in (2, 5):
            assert not step_with(optimizer, [torch.full_like(p, math.nan) for p in params]).applied
        if k == 4:
            saved, optimizer = through_a_file(optimizer.state_dict()), adamw(params, backend=backend)
            optimizer.load_state_dict(saved)
        rates = [0.1 * min(k / 3, 1), 0.1 * min(k / 3, 1) * max(2 - k / 4, 1)]
        for group, rate, eps in zip(theirs.param_groups, rates, (1e-2 * min(1 + k, 5), 1e-2), strict=True):
            group.update(lr=rate, eps=eps, betas=(min(0.4 + 0.08 * k, 0.8), 0.9), weight_decay=max(0.5 - k / 12, 0))
        gradients = gradients_for(params)
        assert step_with(optimizer, gradients).lr == pytest.approx(rates)
        step_with(theirs, [g.cpu().double() for g in gradients])
        for param, twin in zip(params, twins, strict=True):
            assert_near(param, twin.detach(), 3e-6)
    assert all(group.items() >= OPTIONS.items() for group in optimizer.param_groups)


@pytest.mark.parametrize("keywords", [{}, {"accumulate": 2}, {"in_backward": True}], ids=str)
def test_a_stepper_and_a_pickle_follow_them_too(keywords):
    params = [parameter(5, 3), parameter(4)]
    alone, others = adamw(params), clones(params)
    optimizer = pickle.loads(pickle.dumps(adamw(others)))
    others = [group["params"][0] for group in optimizer.param_groups]
    stepper = fs.Stepper(optimizer, **keywords)
    for _ in range(4):
        step_with(alone, gradients := gradients_for(params))
        for _ in range(keywords.get("accumulate", 1)):
            stepper.optimize(sum((p * g).sum() for p, g in zip(others, gradients, strict=True)))
    torch.testing.assert_close(others, params)


def test_a_number_that_a_schedule_takes_to_zero_and_back_compiles_once():
    params = [parameter(3)]
    oracle, factors = Oracle("SGD", params, lr=0.1, momentum=0.5, weight_decay=0.3), [0, 0, 1, 0.5, 0, 0, 0.25, 1]
    schedule = {"weight_decay": lambda k: factors[k - 1]}
    optimizer = fs.SGD(params, lr=0.1, momentum=0.5, weight_decay=0.3, schedule=schedule)
    for k, factor in enumerate(factors):
        compiled, oracle.groups[0]["weight_decay"] = passes.update.cache_info().misses, 0.3 * factor
        oracle.step(gradients := gradients_for(params))
        step_with(optimizer, gradients)
        assert_near(params[0], oracle.weights[0], 3e-6)
        assert k < 3 or passes.update.cache_info().misses == compiled


def test_a_spec_sets_them():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
    spec = "muon,adamw.name=rest,schedule=warmup_constant,schedule.warmup=2"
    for key in ("momentum", "rest.betas[0]"):
        spec += f",schedule[{key}]=ramp,schedule[{key}].start=0.5,schedule[{key}].end=1,schedule[{key}].steps=3"
    schedule = {"lr": WarmupConstant(2), "momentum": Ramp(0.5, 1, 3), "rest.betas[0]": Ramp(0.5, 1, 3)}
    twin = pickle.loads(pickle.dumps(model))
    optimizers = fs.from_spec(model, spec), fs.Muon.for_model(twin, adamw={"name": "rest"}, schedule=schedule)
    for _ in range(3):
        gradients = gradients_for([p for group in optimizers[0].param_groups for p in group["params"]])
        for optimizer in optimizers:
            step_with(optimizer, gradients)
    assert bits(model.state_dict()) == bits(twin.state_dict())


def test_a_schedule_need_not_reach_past_the_last_step():
    model = torch.nn.Linear(2, 2).bfloat16()
    optimizer = fs.AdamW(model.parameters(), schedule={"weight_decay": lambda k: 1 - k})
    step_with(optimizer, gradients_for(model.parameters()))
    assert torch.equal(optimizer.export(model)["bias"], optimizer.master(model.bias))


def test_a_value_out_of_range_raises_before_any_write():
    params = [parameter(2), parameter(2)]
    optimizer = adamw(params, schedule={"betas[0]": lambda k: k})
    step_with(optimizer, gradients_for(params))
    before = bits(params)
    with pytest.raises(ValueError, match=r"at step 2 of the schedule of betas\[0\]: invalid betas\[0\]: 1.6"):
        step_with(optimizer, gradients_for(params))
    assert snapshot(optimizer)[0] == before and optimizer.report.step == 1


@pytest.mark.parametrize(
    ("spec", "schedule", "message"),
    [
        ("adamw", {"weight_decy": abs}, "did you mean 'weight_decay'"),
        ("adamw", {"betas": abs}, r"did you mean 'betas\[[01]\]'"),
        ("adamw", {"amsgrad": abs}, "names no number"),
        ("adamw", {"a b": abs}, "invalid key"),
        ("adamw", {"lr": 0.5}, r"invalid schedule\['lr'\]"),
        ("prodigy", {"d": abs}, "cannot have a schedule"),
        ("adamwschedulefree", {"betas[0]": abs}, "cannot have a schedule"),
        ("bertadam,lr=1,t_total=9", {"b1": abs}, "needs the key 'lr'"),
        ("adamw,schedule[eps].start=1", None, r"invalid schedule\[eps\]: None"),
        ("adamw,schedule[eps]=ramp", None, r"add 'schedule\[eps\].start=...'"),
        ("adamw,schedule[lr]=warmup_constant,schedule[lr].warmup=1", abs, "given twice"),
    ],
)
def test_a_key_that_cannot_work_is_named(spec, schedule, message):
    with pytest.raises(ValueError, match=message):
        fs.from_spec([parameter(2)], spec, schedule=schedule)


@pytest.mark.parametrize("key", ["haed.lr", "1.lr", "momentum"])
def test_a_schedule_without_effect_warns(key):
    with pytest.warns(UserWarning, match="no effect"):
        fs.SGD([parameter(2)], schedule={key: abs})
