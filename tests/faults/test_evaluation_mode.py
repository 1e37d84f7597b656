"""A schedule-free optimizer's `eval()` and `train()` switch all weights or none, and pass over those out of reach."""

import copy

import pytest
import torch

import fusedstep as fs


def trained(dtype=torch.float32, **options):
    params = [torch.nn.Parameter(torch.randn(4, 4, dtype=dtype)) for _ in range(3)]
    optimizer = fs.AdamWScheduleFree([{"params": [param]} for param in params], lr=0.1, **options)
    for _ in range(3):
        optimizer.apply_gradients((torch.randn_like(param), param) for param in params)
    return params, optimizer


def put_away(param, way):
    """Returns the function that brings it back."""
    values = param.detach().clone()
    param.requires_grad_(False)
    if way == "freed":
        param.untyped_storage().resize_(0)
    else:
        param.data = values.to(torch.int8) if way == "quantised" else values.new_empty(0)

    def bring_back():
        param.data = values
        param.requires_grad_(True)

    return bring_back


def masters(optimizer, params):
    return [optimizer.master(param) for param in params]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("way", ["freed", "quantised", "emptied"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_frozen_parameter_that_is_out_of_reach_is_passed_over_and_loses_nothing(way, dtype):
    params, optimizer = trained(dtype)
    training = masters(optimizer, params)
    optimizer.eval()
    average = masters(optimizer, params)

    bring_back = put_away(params[1], way)  # it misses a train()
    optimizer.train()
    assert_equal(masters(optimizer, params[::2]), training[::2])
    bring_back()
    optimizer.eval()
    assert_equal(masters(optimizer, params), average)
    optimizer.train()
    assert_equal(masters(optimizer, params), training)

    bring_back = put_away(params[1], way)  # and now an eval(), across a checkpoint
    optimizer.eval()
    assert_equal(masters(optimizer, params[::2]), average[::2])
    bring_back()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.train()
    assert_equal(masters(optimizer, params), training)


def test_a_parameter_that_is_trained_after_it_was_passed_over_is_switched_again():
    params, optimizer = trained()
    optimizer.eval()
    bring_back = put_away(params[1], "freed")
    optimizer.train()
    bring_back()
    optimizer.apply_gradients((torch.randn_like(param), param) for param in params)
    training = masters(optimizer, params)
    optimizer.eval()
    assert not torch.equal(params[1], training[1])
    optimizer.train()
    assert_equal(masters(optimizer, params), training)


@pytest.mark.parametrize("switch", ["eval", "train"])
@pytest.mark.parametrize("fault", ["z", "option", "memory"])
def test_an_error_at_the_last_parameter_changes_nothing(switch, fault):
    params, optimizer = trained(torch.bfloat16)
    if switch == "train":
        optimizer.eval()
    before = masters(optimizer, params[:2]), copy.deepcopy([optimizer.state[param] for param in params[:2]])
    if fault == "z":
        optimizer.state[params[2]]["z"] = torch.zeros(5)
    elif fault == "option":
        optimizer.param_groups[2]["betas"] = (0, 0.9)
    else:
        params[2].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"group2\.0|betas"):
        getattr(optimizer, switch)()
    assert_equal((masters(optimizer, params[:2]), [optimizer.state[param] for param in params[:2]]), before)
    assert [group["train_mode"] for group in optimizer.param_groups] == [switch == "eval"] * 3


def test_a_switch_inside_a_view_is_refused_by_its_own_name():
    params, optimizer = trained(ema=0.9)
    training = masters(optimizer, params)
    with optimizer.averaged(), pytest.raises(RuntimeError, match=r"eval\(\) cannot be used inside averaged\(\)"):
        optimizer.eval()
    optimizer.train()
    assert_equal(masters(optimizer, params), training)


def test_complex_weights_come_back_unless_they_were_changed():
    params, optimizer = trained(torch.complex64)
    training = masters(optimizer, params)
    optimizer.eval()
    params[0].data[0] += 1j
    optimizer.train()
    assert_equal(params[0][1:], training[0][1:])
    torch.testing.assert_close(params[0][0], training[0][0] + 0.9j)
