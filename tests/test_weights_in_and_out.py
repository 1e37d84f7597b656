"""`export`, `set_master`, and the moving average with its warm-up and its buffers."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import swa_utils
from twin import assert_rounds_to, bits, gradients_for, parameter, skips_quietly, snapshot, step_with, through_a_file

import fusedstep as fs


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.BatchNorm1d(4, affine=False)), nn.Linear(4, 1))


def train(model, optimizer, steps=3):
    for step in range(steps):
        torch.manual_seed(step)
        optimizer.zero_grad()
        model(torch.randn(8, 3).add(step).to(model[0].weight.dtype)).square().mean().backward()
        optimizer.step()
    return optimizer


def test_inside_a_view_the_master_is_what_is_shown():
    weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16))
    optimizer = fs.SGD([weight], lr=0.3, momentum=0.5, ema=0.999)
    step_with(optimizer, [torch.ones_like(weight)])
    with optimizer.averaged():
        assert (weight.item(), optimizer.master(weight).item()) == (1, pytest.approx(1 - 0.3e-3, abs=1e-7))
    with optimizer.predicted(1):
        assert optimizer.master(weight).item() == weight.item() == pytest.approx(0.4, abs=2e-3)
    assert optimizer.master(weight).item() == pytest.approx(0.7)


@pytest.mark.parametrize("averaged", [False, True])
def test_export_is_a_copy_at_full_precision_that_loads(averaged):
    model = network().bfloat16()
    model[2].tied, model[2].bias.requires_grad = model[0].weight, False
    optimizer = train(model, fs.AdamW([model[0].weight, model[0].bias, model[2].weight], lr=0.01, ema=0.5))
    before, exported = bits(model.state_dict()), optimizer.export(model, averaged=averaged)
    wide = network()
    wide[2].tied = wide[0].weight
    wide.load_state_dict(through_a_file(exported))
    expected = optimizer.state[model[0].weight]["ema"] if averaged else optimizer.master(model[0].weight)
    assert torch.equal(wide[0].weight, expected) and not torch.equal(expected, expected.bfloat16().float())
    assert exported["2.tied"] is exported["0.weight"]
    assert all(bits(exported[key]) == before[key] for key in ("2.bias", "1.0.running_mean", "1.0.num_batches_tracked"))
    state = snapshot(optimizer)
    for value in exported.values():
        value.zero_()
    assert (bits(model.state_dict()), snapshot(optimizer)) == (before, state)


def test_export_refuses_what_it_cannot_give():
    optimizer = fs.SGD((model := network()).parameters())
    with pytest.raises(ValueError, match="ema="):
        optimizer.export(model, averaged=True)
    with pytest.raises(ValueError, match="none of this optimizer's"):
        optimizer.export(network())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_after_set_master_the_run_is_an_fp32_runs(dtype, steps):
    weight, wide, value = parameter(5, 7, dtype=dtype), parameter(5, 7), torch.randn(7, 5, dtype=torch.float64).t()
    ours, theirs = fs.AdamW([weight], ema=0.5), torch.optim.AdamW([wide])
    for step in range(steps + 1):
        if step == steps:
            ours.set_master(weight, value)
            assert torch.equal(ours.master(weight), wide.detach().copy_(value))
            assert_rounds_to(value.float(), weight)
            ours.load_state_dict(through_a_file(ours.state_dict()))
        step_with(ours, gradients := gradients_for([weight]))
        step_with(theirs, [gradients[0].float()])
    torch.testing.assert_close(ours.master(weight), wide.detach(), rtol=0, atol=5e-7)
    if not steps:
        torch.testing.assert_close(ours.state[weight]["ema"], (value.float() + wide.detach()) / 2)


@pytest.mark.parametrize(("mode", "error"), [("compact", 2**-16), ("stochastic", 2**-8)])
def test_set_master_rounds_to_nearest_in_a_smaller_format(mode, error):
    weight, value = parameter(500, dtype=torch.bfloat16), 1 + torch.rand(500)
    optimizer = fs.SGD([weight], master_weights=mode)
    optimizer.set_master(weight, value)
    assert (optimizer.master(weight) - value).abs().max() <= error


def test_a_bad_set_master_changes_nothing():
    weight = parameter(3, dtype=torch.bfloat16)
    optimizer = fs.SGD([("w", weight)], ema=0.5)
    before = snapshot(optimizer)
    for value, cause in (torch.ones(1), "w has shape"), (1.0, "dense tensor"), (torch.ones(3) * 1j, "complex"):
        with pytest.raises((ValueError, TypeError), match=cause):
            optimizer.set_master(weight, value)
    with pytest.raises(ValueError, match="not among"):
        optimizer.set_master(parameter(3), torch.ones(3))
    with optimizer.averaged(nn.Identity()), pytest.raises(RuntimeError, match="inside averaged"):
        optimizer.set_master(weight, torch.ones(3))
    assert snapshot(optimizer) == before


@skips_quietly
def test_the_warm_up_counts_applied_updates():
    weight, expected = nn.Parameter(torch.zeros(1, dtype=torch.float64)), 0.0
    optimizer = fs.from_spec([weight], "sgd,lr=1,ema=0.5,ema_warmup=3")
    for step, decay in enumerate([1 / 4, 2 / 5, 1 / 2, 1 / 2, 1 / 2], 1):
        for gradient in (torch.nan, -1):
            step_with(optimizer, [torch.full_like(weight, gradient)])
        expected = decay * expected + (1 - decay) * step
        assert optimizer.state[weight]["ema"].item() == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize("options", [{"ema_warmup": 5}, {"ema_buffers": network()}, {"ema": 0.5, "ema_buffers": True}])
def test_the_averages_options_are_checked(options):
    with pytest.raises(ValueError, match=r"need ema=|must be the model"):
        fs.SGD([parameter(1)], **options)


@skips_quietly
def test_buffers_are_averaged_as_torch_averages_them():
    model = network()
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    optimizer = fs.SGD(model.parameters(), lr=0.01, ema=0.6, ema_buffers=model)
    theirs = swa_utils.AveragedModel(model[1], avg_fn=lambda old, new, _: old * 0.6 + new * 0.4, use_buffers=True)
    with optimizer.register_step_post_hook(lambda *_: theirs.update_parameters(model[1])):
        train(model, optimizer, 4)
    model(torch.full((2, 3), torch.nan)).sum().backward()
    optimizer.step()
    before, exported = bits(model.state_dict()), optimizer.export(model, averaged=True)
    with optimizer.averaged():
        assert bits(model.state_dict()) == bits(exported)
        for name in ("running_mean", "running_var"):
            torch.testing.assert_close(getattr(model[1][0], name), getattr(theirs.module[0], name))
        assert bits(model.mask) == before["mask"]
    assert bits(model.state_dict()) == before


@pytest.mark.parametrize("steps", [0, 2])
def test_the_buffers_average_is_saved_and_copied(steps):
    def build(model):
        return model, fs.SGD(model.parameters(), lr=0.01, ema=0.6, ema_buffers=model)

    unbroken, resumed = build(network()), build(network())
    train(*unbroken, steps)
    for target, source in zip(resumed, unbroken, strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    runs = [unbroken, resumed, copy.deepcopy(unbroken)]
    first, *others = (bits(train(model, optimizer).export(model, averaged=True)) for model, optimizer in runs)
    assert others == [first, first]
    for keywords, cause in ({}, "pass ema_buffers"), ({"ema_buffers": nn.Identity()}, "1.0.running_mean"):
        with pytest.raises(ValueError, match=cause):
            fs.SGD(network().parameters(), ema=0.6, **keywords).load_state_dict(unbroken[1].state_dict())


@pytest.mark.parametrize("told", ["nothing", "averaged", "ema_buffers"])
def test_update_bn_inside_averaged_leaves_the_live_model_alone(told):
    model, stranger, batches = network(), network(), [torch.randn(8, 3) + 5]
    keywords = {"ema_buffers": model} if told == "ema_buffers" else {}
    optimizer = train(model, fs.SGD(model.parameters(), lr=0.01, ema=0.5, **keywords))
    before, expected = bits(model.state_dict()), network()
    expected.load_state_dict(optimizer.export(model, averaged=True))
    with optimizer.averaged(model if told == "averaged" else None):
        for each in (model, expected, stranger):
            swa_utils.update_bn(batches, each)
        exported = optimizer.export(model, averaged=True)
    assert bits(exported) == bits(expected.state_dict())
    assert bits(model.state_dict()) == before
    assert stranger[1][0].num_batches_tracked == 1
