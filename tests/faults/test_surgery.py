"""Rows are grown, pruned and reordered through torch's keys, as in Gaussian splatting. Our own arrays keep up."""

import copy

import pytest
import torch
from twin import bits, gradients_for, parameter, snapshot, step_with, through_a_file

import fusedstep as fs

ROWS = {"grown": [0, 1, 2, 3, 0, 1], "pruned": [3, 1], "reordered": [2, 3, 1, 0], "all pruned": []}
KINDS = {
    "bf16": (torch.bfloat16, {}),
    "fp16": (torch.float16, {}),
    "compact": (torch.bfloat16, {"master_weights": "compact"}),
    "embedding": (torch.float32, {"is_embedding": True}),
}
TORCHS = ("exp_avg", "exp_avg_sq")
every_change = pytest.mark.parametrize("rows", ROWS.values(), ids=ROWS)


def trained(kind="bf16", rule=fs.Adam):
    dtype, options = KINDS[kind]
    weight = parameter(4, 3, dtype=dtype)
    optimizer = rule([{"params": [weight], **options}], lr=0.1, ema=0.5)
    for _ in range(2):
        step_with(optimizer, [torch.randn_like(weight) * torch.tensor([[1], [0], [1], [1]])])
    return optimizer, weight


def operate(optimizer, weight, rows, keys=TORCHS, as_data=False):
    entry = optimizer.state.pop(weight)
    if as_data:
        weight.data, weight.grad = weight.data[rows], None
    else:
        weight = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(weight.detach()[rows])
    optimizer.state[weight] = entry | {key: entry[key][rows] for key in keys}
    return weight


def afresh(optimizer, weight):
    """An optimizer that has been given torch's keys alone."""
    other = copy.deepcopy(optimizer)
    other.state[other.param_groups[0]["params"][0]] = {k: optimizer.state[weight][k].clone() for k in ("step", *TORCHS)}
    return other


@every_change
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("as_data", [False, True], ids=["a new parameter", "new data"])
def test_arrays_that_were_left_behind_start_afresh(as_data, kind, rows):
    optimizer, weight = trained(kind)
    weight = operate(optimizer, weight, rows, as_data=as_data)
    expected, before = afresh(optimizer, weight), bits(weight.float())
    with optimizer.averaged(torch.nn.Identity()):
        assert bits(weight.float()) == before
    assert bits(optimizer.master(weight)) == before
    copied, loaded = copy.deepcopy(optimizer), copy.deepcopy(expected)
    loaded.load_state_dict(through_a_file(optimizer.state_dict()))
    gradients = gradients_for([weight])
    for each in (expected, optimizer, copied, loaded):
        step_with(each, gradients)
        assert snapshot(each) == snapshot(expected)


def test_surgery_straight_after_a_load_or_without_moments():
    for rule, keys in (fs.Adam, TORCHS), (fs.SGD, ()):
        optimizer, weight = trained(rule=rule)
        optimizer.load_state_dict(optimizer.state_dict())
        weight = operate(optimizer, weight, ROWS["reordered"], keys)
        with optimizer.averaged(torch.nn.Identity()):
            assert torch.equal(optimizer.master(weight), weight.float())


@every_change
@pytest.mark.parametrize("kind", KINDS)
def test_arrays_that_the_user_has_cut_too_follow(kind, rows):
    optimizer, weight = trained(kind)
    master, average = optimizer.master(weight), optimizer.state[weight]["ema"].clone()
    weight = operate(optimizer, weight, rows, optimizer.state[weight].keys() - {"step"})
    assert torch.equal(optimizer.master(weight), master[rows])
    step_with(optimizer, gradients_for([weight]))
    torch.testing.assert_close(optimizer.state[weight]["ema"], (average[rows] + optimizer.master(weight)) / 2)


@pytest.mark.parametrize("kind", KINDS)
def test_zeros_that_pad_every_key_are_no_average(kind):
    optimizer, weight = trained(kind)
    near = {"rtol": 0, "atol": 2**-14} if kind == "compact" else {}  # that master has 16 bits
    entry, added = optimizer.state.pop(weight), torch.full_like(weight[:2], 3)
    average = torch.cat([entry["ema"], added])
    weight = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(torch.cat([weight.detach(), added]))
    optimizer.state[weight] = {
        k: torch.cat([v, torch.zeros(2, *v.shape[1:])]) if v.dim() else v for k, v in entry.items()
    }
    step_with(optimizer, gradients_for([weight]))
    torch.testing.assert_close(optimizer.state[weight]["ema"], (average + optimizer.master(weight)) / 2, **near)


@pytest.mark.parametrize("what", ["the weight", "the moments", "the parameter"])
def test_a_move_or_a_reset_alone_keeps_the_average(what):
    optimizer, weight = trained()
    entry = optimizer.state[weight]
    average = entry["ema"].clone()
    if what == "the moments":
        entry.update({key: torch.zeros_like(entry[key]) for key in TORCHS})
    elif what == "the weight":
        weight.data = weight.data.clone()
    else:
        weight = operate(optimizer, weight, [0, 1, 2, 3], keys=())
    with optimizer.averaged(torch.nn.Identity()):
        assert torch.equal(optimizer.master(weight), average)


def test_a_moment_under_torchs_key_takes_the_place_of_its_codes():
    weight = parameter(64, 64)
    optimizer = fs.SGD([weight], lr=1.0, momentum=0.5, state_format="int8")
    step_with(optimizer, gradients_for([weight]))
    optimizer.state[weight]["momentum_buffer"], before = torch.zeros_like(weight), bits(weight)
    step_with(optimizer, [torch.zeros_like(weight)])
    assert bits(weight) == before
