"""Tensors that share memory, and what autograd and autocast must be told of a kernel's writes."""

import pytest
import torch
from oracle import Oracle
from twin import RULES, Twin, assert_near, bits, gradients_for, on_cpu_backends, parameter, snapshot, step_with

import fusedstep as fs


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_repeat_in_one_group_steps_once(backend, device):
    weight, other = parameter(9, device=device), parameter(2, device=device)
    twin = Twin("AdamW", [weight, other], backend, **RULES["AdamW"], clip=1.0)
    twin.optimizer = twin.build([weight, other, weight])
    twin.step()
    checkpoint = twin.optimizer.state_dict()
    twin.optimizer = twin.build([weight, other, weight])
    twin.optimizer.load_state_dict(checkpoint)
    twin.step()


def test_a_repeat_across_groups_is_refused_by_name():
    weight = parameter(3)
    with pytest.raises(ValueError, match=r"embed.*head"):
        fs.SGD([{"params": [("embed", weight)]}, {"params": [("head", weight)]}])


def test_a_repeat_across_optimizers_is_refused_by_name():
    weight = parameter(3)
    with pytest.raises(ValueError, match=r"embed.*head"):
        fs.Stepper([fs.SGD([("embed", weight)]), fs.Adam([("head", weight)])])


OVERLAPS = {
    "the same memory": lambda flat: (flat[:8], flat[:8]),
    "one element": lambda flat: (flat[:8], flat[7:15]),
    "inside": lambda flat: (flat[:16], flat[4:6]),
    "row and column": lambda flat: (flat.view(4, 4)[1], flat.view(4, 4)[:, 2]),
    "another dtype": lambda flat: (flat[:8], flat.view(torch.bfloat16)[15:19]),
}


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_overlapping_parameters_are_refused_by_name(overlap, backend, device):
    flat = torch.ones(16, device=device)
    before, (a, b) = bits(flat), map(torch.nn.Parameter, OVERLAPS[overlap](flat))
    with pytest.raises(ValueError, match=r"left.*right|right.*left"):
        step_with(fs.SGD([("left", a), ("right", b)], lr=0.1, backend=backend), gradients_for([a, b]))
    assert bits(flat) == before


@on_cpu_backends
@pytest.mark.parametrize("what", ["weights", "state", "state and weight"])
def test_an_overlap_that_appears_later_is_refused(what, backend):
    a, b = params = [parameter(8), parameter(8)]
    optimizer = fs.Adam([("left", a), ("right", b)], backend=backend)
    step_with(optimizer, gradients_for(params))
    if what == "weights":
        b.data = a.data
    else:
        optimizer.state[b]["exp_avg"] = optimizer.state[a]["exp_avg"] if what == "state" else a.data
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"left.*right|right.*left"):
        optimizer.step()
    assert snapshot(optimizer) == before


def test_a_parameter_that_overlaps_itself_is_refused_by_name():
    weight = torch.nn.Parameter(torch.ones(1).expand(4))
    with pytest.raises(ValueError, match="shared"):
        step_with(fs.SGD([("shared", weight)], lr=0.1), [torch.ones(4)])
    assert (weight == 1).all()


@pytest.mark.parametrize("cut", [lambda t: t.chunk(2), lambda t: t.chunk(2, dim=1)], ids=["adjacent", "interleaved"])
def test_disjoint_views_of_one_buffer_are_fine(cut, backend, device):
    params = map(torch.nn.Parameter, cut(torch.randn(6, 10, device=device)))
    Twin("AdamW", params, backend, **RULES["AdamW"]).step()


def test_a_gradient_buffer_that_two_parameters_share(backend, device):
    a, b = params = [parameter(2, 2, device=device), parameter(2, 2, device=device)]
    twin = Twin("SGD", params, backend, lr=0.1, clip=1.0)
    shared = torch.randn(2, 2, device=device)
    twin.step([shared, shared])
    assert a.grad.data_ptr() == b.grad.data_ptr()


@pytest.mark.parametrize("accumulate", [1, 2, 3])
@pytest.mark.parametrize("optimizer_class", [fs.SGD, torch.optim.SGD], ids=["ours", "torch's"])
def test_a_shared_buffer_is_accumulated_and_unscaled_once(optimizer_class, accumulate):
    a, b = params = [torch.nn.Parameter(torch.zeros(2, 2)) for _ in range(2)]
    stepper = fs.Stepper(optimizer_class(params, lr=1.0), accumulate=accumulate, loss_scale=8)
    for _ in range(accumulate):
        stepper.optimize((a.view(4) + b.view(4)).mul(torch.ones(4)).sum())
    assert (a == -1).all() and (b == -1).all()


def test_gradients_that_are_the_weights_themselves(backend, device):
    a, b = params = [parameter(20, device=device), parameter(20, device=device)]
    oracle = Oracle("SGD", params, lr=0.5)
    oracle.step([b, a])
    fs.SGD(params, lr=0.5, backend=backend).apply_gradients([(b.detach(), a), (a.detach(), b)])
    for param, expected in zip(params, oracle.weights, strict=True):
        assert_near(param, expected, 1e-6)


@pytest.mark.parametrize("what", ["weight", "strided weight", "state"])
def test_backward_on_a_graph_from_before_the_step_is_an_error(what, backend, device):
    data = torch.randn(8, device=device)
    weight = torch.nn.Parameter(data[::2] if what == "strided weight" else data)
    optimizer = fs.Adam([weight], backend=backend)
    step_with(optimizer, gradients_for([weight]))
    loss = (weight * (optimizer.state[weight]["exp_avg"] if what == "state" else weight)).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_graph_outlives_a_step_that_did_not_write_its_weights():
    stepped, idle = parameter(3), parameter(3)
    optimizer = fs.Adam([stepped, idle])
    step_with(optimizer, gradients_for([stepped, idle]))
    loss = idle.square().sum()
    step_with(optimizer, [torch.ones(3), None])
    loss.backward()
    assert torch.equal(idle.grad, 2 * idle.detach())


@pytest.mark.parametrize("through_stepper", [False, True])
def test_a_loop_inside_one_autocast_trains(through_stepper, backend, device):
    model = torch.nn.Linear(4, 1, bias=False, device=device)
    optimizer = fs.SGD(model.parameters(), lr=0.05, backend=backend)
    stepper, losses = fs.Stepper(optimizer), []
    with torch.autocast(device.type, torch.bfloat16):
        for _ in range(3):
            loss = (model(torch.ones(4, device=device)).float() - 3).square().sum()
            losses.append(loss.item())
            stepper.optimize(loss) if through_stepper else (loss.backward(), optimizer.step(), optimizer.zero_grad())
    assert losses[2] < losses[1] / 2 < losses[0] / 4


@on_cpu_backends
@pytest.mark.parametrize("mode", ["autocast", "inference", "default dtype", "default device"])
def test_the_callers_modes_do_not_reach_the_arithmetic(mode, backend):
    twin = Twin("AdamW", [parameter(5, 7), parameter(3, dtype=torch.bfloat16)], backend, **RULES["AdamW"], clip=1.0)
    gradients = gradients_for(twin.params)
    twin.oracle.step(gradients)
    if mode == "default dtype":
        torch.set_default_dtype(torch.float16)
    try:
        contexts = {"autocast": torch.autocast("cpu"), "inference": torch.inference_mode()}
        with (contexts | {"default device": torch.device("meta")}).get(mode, torch.no_grad()):
            step_with(twin.optimizer, gradients)
    finally:
        torch.set_default_dtype(torch.float32)
    twin.step()
