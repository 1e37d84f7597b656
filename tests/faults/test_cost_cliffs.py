"""A step costs about the same whichever tensors have gradients. Costs are counted in Python calls."""

import random

import pytest
import torch
from test_replay import python_calls
from twin import RULES, Twin, bits, clones, gradients_for, parameter, step_with, through_a_file

import fusedstep as fs


def calls_with(optimizer, params, chosen):
    for k, param in enumerate(params):
        param.grad = torch.ones_like(param) if k in chosen else None
    return python_calls(optimizer.step)


def test_experts_that_take_turns_cost_the_same_however_many_there_are():
    def calls(count):
        params = [parameter(2) for _ in range(count)]
        optimizer, draw = fs.AdamW(params, clip=1.0), random.Random(0)
        step_with(optimizer, gradients_for(params))
        return {calls_with(optimizer, params, draw.sample(range(count), count // 3)) for _ in range(4)}

    assert calls(12) == calls(120)
    assert max(calls(12)) <= 100


def test_a_first_gradient_does_not_check_the_other_tensors_again():
    def calls(count):
        params = [parameter(2) for _ in range(count + 1)]
        optimizer = fs.AdamW(params)
        calls_with(optimizer, params, range(count))
        return calls_with(optimizer, params, [count])

    calls(1)
    assert (calls(110) - calls(10)) / 100 <= 20  # to record the launches; checking a tensor takes over 200


def test_a_sparse_table_costs_the_same_after_another_one():
    tables = [parameter(9, 2), parameter(9, 2)]
    optimizer, calls = fs.Adam(tables), []
    for turn in (0, 1, 1, 1, 0):
        for k, table in enumerate(tables):
            table.grad = torch.ones(9, 2).to_sparse(1) if k == turn else None
        calls.append(python_calls(optimizer.step))
    assert calls[-1] <= 1.25 * calls[-2]


IDLE_CHANGES = {
    "moved": lambda weight, state: setattr(weight, "data", weight.data.clone()),
    "moment replaced": lambda weight, state: state.update(exp_avg=state["exp_avg"].clone()),
    "transposed": lambda weight, state: setattr(weight, "data", weight.data.t().contiguous().t()),
}


@pytest.mark.parametrize("change", IDLE_CHANGES.values(), ids=IDLE_CHANGES)
@pytest.mark.parametrize("meanwhile", [[], [0], [2], [0, 2]], ids=str)
def test_a_tensor_that_changes_while_it_has_no_gradient_is_followed(meanwhile, change):
    twin = Twin("AdamW", [parameter(3, 3) for _ in range(3)], "auto", **RULES["AdamW"], clip=1.0)
    twin.step([*gradients_for(twin.params[:2]), None])
    change(twin.params[1], twin.optimizer.state[twin.params[1]])
    for chosen in (*([k] for k in meanwhile), [1], [0, 1, 2]):
        twin.step([g if k in chosen else None for k, g in enumerate(gradients_for(twin.params))])


def test_weights_that_overlap_may_take_turns_but_not_step_together():
    flat = torch.zeros(4)
    params = [torch.nn.Parameter(flat[:3]), torch.nn.Parameter(flat[2:])]
    optimizer = fs.SGD(params, lr=1.0)
    for chosen in ([0], [1], [0]):
        calls_with(optimizer, params, chosen)
    with pytest.raises(ValueError, match="overlap"):
        calls_with(optimizer, params, [0, 1])
    assert flat.tolist() == [-2, -2, -3, -1]


CONVOLUTIONS = {(8, 60, 3, 3): torch.channels_last, (1, 70, 4, 5, 3): torch.channels_last_3d}


def convolution(shape, memory_format, dtype=torch.float32):
    return torch.nn.Parameter(torch.randn(shape, dtype=dtype).contiguous(memory_format=memory_format))


@pytest.mark.parametrize(("shape", "memory_format"), CONVOLUTIONS.items(), ids=["2d", "3d"])
def test_int8_state_of_a_channels_last_weight_takes_the_kernels(shape, memory_format, backend, device):
    """It is the run of a row-major weight with the same memory, whatever the gradient's layout."""
    weight = torch.nn.Parameter(convolution(shape, memory_format, torch.bfloat16).to(device))
    [flat] = clones([weight.movedim(1, -1)])
    ours, control = (fs.AdamW([p], state_format="int8", ema=0.5, backend=backend) for p in (weight, flat))
    for layout in (memory_format, memory_format, torch.contiguous_format):
        gradient = gradients_for([weight])[0].contiguous(memory_format=layout)
        report = step_with(ours, [gradient])
        step_with(control, [gradient.movedim(1, -1)])
        assert report.backends == ((backend,) if layout is memory_format else ("torch",))
        assert bits(ours.master(weight).movedim(1, -1)) == bits(control.master(flat))
        ours.load_state_dict(through_a_file(ours.state_dict()))
    with ours.predicted(1), control.predicted(1):
        assert bits(weight.movedim(1, -1)) == bits(flat)


@pytest.mark.parametrize("state_format", ["int8", "fp32"])
@pytest.mark.parametrize("order", [1, -1], ids=["to channels_last", "from channels_last"])
def test_int8_state_follows_a_weight_into_another_layout(order, state_format):
    before, after = [torch.contiguous_format, torch.channels_last][::order]
    saver, loader = (convolution((8, 60, 3, 3), memory_format) for memory_format in (before, after))
    gradient = (1 + torch.rand_like(saver)) * torch.tensor([1.0, 10.0]).repeat_interleave(30).view(60, 1, 1)
    first = fs.SGD([saver], lr=1.0, momentum=1.0, state_format="int8")
    step_with(first, [gradient])
    second = fs.SGD([loader], state_format=state_format)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert step_with(second, [torch.zeros_like(loader.detach().zero_())]).backends == ("numba",)
    torch.testing.assert_close(-loader.detach(), gradient, rtol=0.2, atol=0)
