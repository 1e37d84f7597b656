"""Rules from outside torch: the originals' checkpoints continue here, and so do their habits."""

import copy

import prodigyopt
import pytest
import schedulefree
import torch
from twin import RULES, bits, clones, every_dtype, gradients_for, parameter, step_with, through_a_file

import fusedstep as fs

CASES = [
    ("AdamWScheduleFree", {"lr": 0.05, "warmup_steps": 5, "weight_decay": 0.1}),
    ("SGDScheduleFree", {"lr": 0.05, "r": 1.0}),
    ("Prodigy", {"d0": 1e-2, "use_bias_correction": True, "d_coef": 10}),
    ("Prodigy", {"d0": 1e-2, "slice_p": 4, "weight_decay": 0.1}),
    ("Lamb", {"lr": 0.05}),
    ("Lamb", {"lr": 0.05, "caution": True, "decoupled_decay": True, "corrected_weight_decay": True}),
    ("Lars", {"lr": 0.5, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_checkpoint_of_the_original_continues(name, options, timm):
    theirs = [parameter(5, 9), parameter(7), torch.nn.Parameter(torch.zeros(2, 3))]
    original = (getattr(schedulefree, name, None) or getattr(prodigyopt, name, None) or getattr(timm.optim, name))(
        theirs, **options
    )
    switches, drift = hasattr(original, "train"), gradients_for(theirs)

    def advance(*optimizers):
        for _ in range(3):
            gradients = [mean + noise for mean, noise in zip(drift, gradients_for(theirs), strict=True)]
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] *= 0.9
                switches and optimizer.train()
                step_with(optimizer, [g.clone() for g in gradients])
                switches and optimizer.eval()

    advance(original)
    ours = getattr(fs, name)(params := clones(theirs), **options)
    ours.load_state_dict(through_a_file(original.state_dict()))
    advance(original, ours)
    torch.testing.assert_close(params, theirs, rtol=0, atol=3e-6)
    if name == "Prodigy":
        assert ours.param_groups[0]["d"] == pytest.approx(original.param_groups[0]["d"], rel=1e-5)
        assert ours.param_groups[0]["d"] > 2 * options["d0"]


def test_prodigy_has_one_estimate_over_groups_dtypes_and_missing_gradients():
    theirs = [parameter(5, 9, dtype=torch.float64), parameter(7), parameter(4)]
    params, drift = clones(theirs), gradients_for(theirs)
    ours, original = (
        make([{"params": each[:1], "weight_decay": 0.1}, {"params": each[1:]}], d0=1e-2)
        for make, each in [(fs.Prodigy, params), (prodigyopt.Prodigy, theirs)]
    )
    for step in range(8):
        gradients = [None if k == step % 4 else g for k, g in enumerate(drift)]
        for optimizer in (ours, original):
            for group in optimizer.param_groups:
                group["lr"] = min(step, 2) / 2  # a warm-up from 0
            step_with(optimizer, gradients)
    torch.testing.assert_close(params, theirs, rtol=1e-5, atol=1e-6)
    assert [group["k"] for group in ours.param_groups] == [7, 7]


def test_a_sum_over_all_tensors_is_refused_inside_backward():
    param = parameter(3)
    before, stepper = bits(param), fs.Stepper(fs.Lamb([param]), in_backward=True)
    with pytest.raises(ValueError, match=r"in_backward=True .* sums over all tensors"):
        stepper.optimize(param.sum())
    assert bits(param) == before


@every_dtype
@pytest.mark.parametrize("masters", ["exact", "compact", "stochastic"])
def test_a_round_trip_through_evaluation_and_a_file_is_exact(dtype, masters):
    params = [parameter(40, 50, dtype=dtype)]
    options = RULES["AdamWScheduleFree"] | {"master_weights": masters}
    optimizer = fs.AdamWScheduleFree(params, **options)
    for _ in range(4):
        step_with(optimizer, gradients_for(params))
    untouched, point = copy.deepcopy(optimizer), optimizer.master(params[0])
    optimizer.eval()
    optimizer.eval()
    average = (point.double() - 0.2 * optimizer.state[params[0]]["z"]) / 0.8
    torch.testing.assert_close(params[0].detach(), average.to(dtype))
    with pytest.raises(RuntimeError, match=r"evaluation mode: call optimizer\.train\(\)"):
        optimizer.step()

    resumed = fs.AdamWScheduleFree(others := clones(params), **options)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    gradients = gradients_for(params)
    for each in (optimizer, resumed, untouched):
        each.train()
        step_with(each, gradients)
    expected = untouched.master(untouched.param_groups[0]["params"][0])
    assert bits(optimizer.master(params[0])) == bits(resumed.master(others[0])) == bits(expected)


def test_a_weight_that_is_set_in_evaluation_is_kept():
    params = [parameter(6)]
    optimizer = fs.SGDScheduleFree(params, lr=0.1)
    for _ in range(3):
        step_with(optimizer, gradients_for(params))
    optimizer.eval()
    params[0].data[:2] = 5
    expected = params[0].detach().clone()
    optimizer.train()
    optimizer.eval()
    torch.testing.assert_close(params[0].detach(), expected)
