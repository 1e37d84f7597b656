"""A load uses all of a checkpoint, or refuses it by name with nothing changed."""

import copy

import pytest
import torch
from twin import RULES, clones, gradients_for, parameter, parameters_of, snapshot, step_with, through_a_file

import fusedstep as fs

TORCHS = ["Adam", "AdamW", "SGD", "Adadelta", "Adagrad", "Adamax", "RMSprop", "NAdam", "RAdam", "ASGD", "Rprop"]
TORCHS += ["Adafactor", "Muon"]


def train(optimizer, steps=1):
    for _ in range(steps):
        step_with(optimizer, gradients_for(parameters_of(optimizer)))
    return optimizer


def assert_refused(optimizer, saved, cause):
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(saved)
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("theirs", TORCHS)
def test_a_checkpoint_of_torchs_goes_into_its_counterpart_only(theirs, steps):
    saved = train(getattr(torch.optim, theirs)([parameter(2, 3)]), steps).state_dict()
    family = theirs.removesuffix("W")
    for name in RULES:
        optimizer = getattr(fs, name)([parameter(2, 3)], **RULES[name])
        if name in (family, family + "W"):
            optimizer.load_state_dict(saved)
        else:
            assert_refused(optimizer, saved, f"of torch's {family}, not of {name}")


@pytest.mark.parametrize("rule", [fs.Lion, fs.SGD])
def test_another_librarys_adam_is_known_by_its_moments(rule):
    saved = train(torch.optim.Adam([parameter(3)])).state_dict()
    saved["param_groups"] = [{"params": [0], "lr": 0.1, "betas": (0.9, 0.99), "eps": 1e-6}]
    assert_refused(rule([parameter(3)]), saved, "has .*exp_avg_sq")
    fs.AdamW([parameter(3)]).load_state_dict(saved)
    saved["param_groups"][0]["correct_bias"] = False
    assert_refused(fs.AdamW([parameter(3)]), saved, "correct_bias=False")


def test_an_older_torchs_groups_and_sparse_adams_load():
    saved = train(torch.optim.AdamW([parameter(3)])).state_dict()
    for key in ("decoupled_weight_decay", "fused", "differentiable", "capturable"):
        del saved["param_groups"][0][key]
        fs.AdamW([parameter(3)]).load_state_dict(saved)
    sparse = torch.optim.SparseAdam([parameter(3)])
    step_with(sparse, [torch.ones(3).to_sparse()])
    optimizer = fs.Adam([parameter(3)])
    optimizer.load_state_dict(sparse.state_dict())
    assert train(optimizer).report.step == 2


@pytest.mark.parametrize(("saver", "loader"), [("Adam", "AdamW"), ("AdamW", "Adam")])
def test_saved_options_say_what_the_class_does(saver, loader):
    params = [parameter(3)]
    saved = train(getattr(torch.optim, saver)(params, weight_decay=0.5, lr=0.1)).state_dict()
    ours, theirs = (getattr(module, loader)(clones(params)) for module in (fs, torch.optim))
    again = torch.optim.Adam(clones(params))
    for optimizer in (ours, theirs):
        optimizer.load_state_dict(copy.deepcopy(saved))
    again.load_state_dict(through_a_file(ours.state_dict()))
    for optimizer in (ours, theirs, again):
        step_with(optimizer, [torch.ones(3)])
        torch.testing.assert_close(parameters_of(optimizer), parameters_of(ours))


@pytest.mark.parametrize("module", [fs, torch.optim], ids=["ours", "torch's"])
def test_names_survive_a_load_into_unnamed_parameters(module):
    optimizer = fs.AdamW([parameter(3)])
    optimizer.load_state_dict(train(module.AdamW([("head", parameter(3))])).state_dict())
    assert (
        optimizer.state_dict()["param_groups"][0]["param_names"] == list(train(optimizer).report.parameters) == ["head"]
    )


def test_an_average_that_nobody_advances_is_dropped_at_the_first_step():
    weight = parameter(3)
    saved, plain = train(fs.SGD([weight], lr=1.0, ema=0.9)).state_dict(), fs.SGD([weight])
    plain.load_state_dict(saved)
    assert torch.equal(plain.state_dict()["state"][0]["ema"], saved["state"][0]["ema"])
    with pytest.warns(RuntimeWarning, match="without ema="):
        train(plain)
    later = fs.SGD([weight], ema=0.9)
    later.load_state_dict(plain.state_dict())
    assert torch.equal(later.export(torch.nn.ParameterList([weight]), averaged=True)["0"], weight)


def test_an_average_that_the_user_has_carried_along_is_not_trusted():
    weight = parameter(3)
    plain, later = train(fs.SGD([weight])), fs.SGD([weight], ema=0.9)
    plain.state[weight]["ema"] = torch.zeros(3)
    with pytest.warns(UserWarning, match="starts afresh"):
        later.load_state_dict(plain.state_dict())
    assert "ema" not in later.state[weight]


def test_a_schedule_that_is_a_function_stays_in_charge_and_is_saved_so():
    optimizer = fs.BertAdam([parameter(3)], lr=0.1, schedule=lambda step: 0.5)
    optimizer.load_state_dict(train(fs.BertAdam([parameter(3)], lr=0.1, t_total=9)).state_dict())
    assert (train(optimizer).report.lr, optimizer.state_dict()["param_groups"][0]["schedule"]) == ((0.05,), None)


def test_a_run_without_a_spike_guard_does_not_hand_on_its_history():
    plain = fs.SGD([parameter(3)])
    saved = train(fs.SGD([parameter(3)], spike_guard=fs.SpikeGuard())).state_dict()
    plain.load_state_dict(saved)
    assert saved["param_groups"][0]["fusedstep"]["accepted"]
    assert not plain.state_dict()["param_groups"][0]["fusedstep"]["accepted"]


@pytest.mark.parametrize("added", ["our group", "our group first", "torch's group", "a parameter"])
def test_a_resume_with_more_parameters(added):
    old, new = parameter(3), parameter(2)
    unbroken = train(fs.AdamW([old], schedule=lambda step: 1 / step), 2)
    saved, groups = unbroken.state_dict(), [{"params": clones([old])}, {"params": [new]}]
    if added == "a parameter":
        groups = [{"params": [*groups[0]["params"], new]}]
        saved["param_groups"][0]["params"].append(1)
    else:
        module, order = torch.optim if "torch" in added else fs, -1 if "first" in added else 1
        saved["param_groups"].append(module.AdamW(copy.deepcopy(groups)).state_dict()["param_groups"][1])
        saved["param_groups"], groups = saved["param_groups"][::order], groups[::order]
    resumed = fs.AdamW(groups, schedule=lambda step: 1 / step)
    resumed.load_state_dict(saved)
    for optimizer in (unbroken, resumed):
        assert step_with(optimizer, [torch.ones_like(p) for p in parameters_of(optimizer)]).step == 3
    assert any(torch.equal(param, old) for param in parameters_of(resumed))
    assert resumed.state[new]["step"] == 1


def test_state_that_no_group_lists_is_refused():
    optimizer = train(fs.Adam([parameter(3)]))
    saved = optimizer.state_dict()
    saved["state"][1] = saved["state"][0]
    assert_refused(optimizer, saved, "state for 1")


@pytest.mark.parametrize("name", [*RULES, "Muon"])
def test_a_tensor_in_place_of_an_option_is_refused_by_name_or_is_never_read(name):
    optimizer = getattr(fs, name)([{"params": [parameter(2, 2)], "is_embedding": False}], **RULES.get(name, {}))
    sound = optimizer.state_dict()
    for key in sound["param_groups"][0].keys() - {"params", "fusedstep"}:
        saved = copy.deepcopy(sound)
        saved["param_groups"][0][key] = torch.ones(11, 2)
        try:
            optimizer.load_state_dict(saved)
        except ValueError as error:
            assert key in str(error)
        else:
            assert train(optimizer).report.applied
            optimizer.load_state_dict(sound)


def test_a_number_of_the_whole_optimizer_is_the_trained_groups():
    saved = train(fs.Prodigy([{"params": [parameter(3)]}, {"params": [parameter(3)]}]), 2).state_dict()
    optimizer = fs.Prodigy([{"params": [parameter(3)]} for _ in range(3)])
    saved["param_groups"].insert(0, optimizer.state_dict()["param_groups"][2])
    optimizer.load_state_dict(saved)
    assert [group["k"] for group in optimizer.param_groups] == [2, 2, 2]
    saved["param_groups"][1]["d"] = 3.0
    assert_refused(optimizer, saved, "differ in 'd'")
