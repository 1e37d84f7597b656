"""Whatever the user replaces or edits between two steps is followed."""

import warnings

import pytest
import torch
from oracle import wide
from twin import RULES, Twin, bits, every_dtype, gradients_for, on_cpu_backends, parameter, snapshot, step_with

import fusedstep as fs

sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def stepped(backend, device, dtype=torch.float32, shape=(6, 6)):
    twin = Twin("AdamW", [parameter(*shape, dtype=dtype, device=device)], backend, **RULES["AdamW"], clip=1.0)
    twin.step()
    return twin, twin.params[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_new_data(dtype, backend, device):
    twin, weight = stepped(backend, device, dtype)
    old = weight.data
    before = bits(old)
    weight.data = torch.randn(6, 6).to(device, dtype)
    twin.follow_edit(0)
    twin.step()
    assert bits(old) == before


def test_new_strides_at_the_same_address(backend, device):
    twin, weight = stepped(backend, device)
    weight.data = weight.data.t()
    twin.follow_edit(0)
    twin.step()


def test_a_new_dtype_at_the_same_address(backend, device):
    twin, weight = stepped(backend, device, torch.float16)
    values = weight.detach().to(torch.bfloat16)
    weight.grad, weight.data = None, weight.data.view(torch.bfloat16).copy_(values)
    twin.follow_edit(0)
    twin.step()


def test_storage_that_moves_under_the_same_tensor(backend, device):
    twin, weight = stepped(backend, device)
    for tensor in (weight, twin.optimizer.state[weight]["exp_avg"]):
        tensor.untyped_storage().resize_(1 << 20)
        twin.step()


@on_cpu_backends
@every_dtype
@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_casting_the_model(first, dtype, backend):
    model = torch.nn.Linear(5, 3).to(first)
    twin = Twin("AdamW", model.parameters(), backend, **RULES["AdamW"])
    twin.step()
    model.to(dtype)
    for i, param in enumerate(twin.params):
        twin.follow_edit(i)
        twin.oracle.state[i] = {key: wide(twin.optimizer.state[param][key]) for key in twin.oracle.state[i]}
    twin.step()
    assert twin.optimizer.state[model.weight]["exp_avg"].dtype == torch.promote_types(dtype, torch.float32)


def test_a_replaced_list_of_parameters(backend, device):
    twin, old = stepped(backend, device)
    before, new = bits(old), parameter(6, 6, device=device)
    twin.optimizer.param_groups[0]["params"] = [new]
    twin.oracle.weights[0], twin.oracle.state[0], twin.oracle.counts[0] = wide(new), {}, 0
    twin.step()
    assert bits(old) == before


@on_cpu_backends
def test_parameters_that_swap_places_keep_their_state(backend):
    twin = Twin("AdamW", [parameter(9), parameter(9)], backend, **RULES["AdamW"])
    twin.step()
    twin.step([torch.randn(9), None])
    twin.optimizer.param_groups[0]["params"].reverse()
    for column in (twin.oracle.weights, twin.oracle.state, twin.oracle.counts):
        column.reverse()
    twin.step()


STATE_EDITS = {
    "a new tensor": lambda state: state.update(exp_avg=torch.ones_like(state["exp_avg"])),
    "new data": lambda state: setattr(state["exp_avg"], "data", torch.ones_like(state["exp_avg"])),
    "in place": lambda state: state["exp_avg"].zero_(),
    "transposed": lambda state: state.update(exp_avg=state["exp_avg"].t()),
    "transposed in place": lambda state: state["exp_avg"].t_(),
    "expanded": lambda state: state.update(exp_avg_sq=state["exp_avg_sq"].new_ones(()).expand_as(state["exp_avg"])),
    "negated": lambda state: state.update(exp_avg=state["exp_avg"]._neg_view()),
    "another dtype": lambda state: state.update(exp_avg=state["exp_avg"].half()),
    "a count as an int": lambda state: state.update(step=7),
    "a count as a float tensor": lambda state: state.update(step=torch.tensor(7.0)),
    "a count in place": lambda state: state["step"].fill_(7),
}


@on_cpu_backends
@pytest.mark.parametrize("edit", STATE_EDITS)
@pytest.mark.parametrize("size", [6, 300])
def test_edited_state(size, edit, backend):
    assert_follows(edit, size, backend, "cpu")


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("edit", ["a new tensor", "new data", "transposed"])
def test_edited_state_on_triton(edit, backend, device):
    assert_follows(edit, 6, backend, device)


def assert_follows(edit, size, backend, device):
    twin, weight = stepped(backend, device, shape=(size, size))
    state = twin.optimizer.state[weight]
    STATE_EDITS[edit](state)
    twin.oracle.state[0] = {key: wide(state[key]) for key in twin.oracle.state[0]}
    twin.oracle.counts[0] = int(state["step"])
    twin.step()


@on_cpu_backends
@pytest.mark.parametrize("size", [6, 300])
def test_state_edited_through_a_reference_that_was_kept(size, backend):
    twin, weight = stepped(backend, "cpu", shape=(size, size))
    state = twin.optimizer.state[weight]
    for _ in range(2):
        twin.step()
        state["exp_avg"] = -2 * state["exp_avg"]
        twin.oracle.state[0]["exp_avg"] = wide(state["exp_avg"])
    twin.step()


@on_cpu_backends
@pytest.mark.parametrize("how", ["clear", "delete", "empty", "new dict"])
def test_state_that_is_thrown_away_starts_afresh(how, backend):
    twin, weight = stepped(backend, "cpu")
    optimizer = twin.optimizer
    {
        "clear": optimizer.state.clear,
        "delete": lambda: optimizer.state.pop(weight),
        "empty": optimizer.state[weight].clear,
        "new dict": lambda: setattr(optimizer, "state", {}),
    }[how]()
    twin.oracle.state[0], twin.oracle.counts[0] = {}, 0
    twin.step()


def test_an_added_group(backend, device):
    twin, _ = stepped(backend, device)
    group = {"params": [parameter(11, dtype=torch.bfloat16, device=device)], "lr": 0.3, "amsgrad": True}
    twin.oracle.add_param_group(group)
    twin.optimizer.add_param_group(group)
    twin.step()


@on_cpu_backends
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("AdamW", {"lr": 0.5, "betas": (0.5, 0.6), "eps": 0.3, "weight_decay": 0}),
        ("AdamW", {"amsgrad": True, "maximize": True, "eps_hat": True}),
        ("Adam", {"weight_decay": 0}),
        ("SGD", {"momentum": 0.5, "nesterov": True, "dampening": 0}),
        ("RMSprop", {"momentum": 0.5, "centered": True}),
        ("BertAdam", {"max_grad_norm": 0.5}),
    ],
)
def test_options_changed_between_steps(name, change, backend):
    twin = Twin(name, [parameter(20)], backend, **RULES[name])
    twin.step()
    twin.optimizer.param_groups[0].update(change)
    twin.oracle.groups[0].update(change)
    twin.step()
    twin.step()


@pytest.mark.parametrize("what", ["weight", "weight, same size", "weight, same address", "state", "gradient"])
def test_a_changed_shape_is_an_error_that_names_the_tensor(what, backend, device):
    first, last = params = [parameter(4, device=device), parameter(4, 6, device=device)]
    optimizer = fs.AdamW([("first", first), ("last", last)], backend=backend)
    step_with(optimizer, gradients_for(params))
    if what == "state":
        optimizer.state[last]["exp_avg_sq"] = torch.zeros(3, device=device)
    elif what == "gradient":
        last.grad.data = torch.zeros(3, device=device)
    else:
        shapes = {"weight": last.new_zeros(9, 6), "weight, same size": last.data.view(6, 4)}
        last.data = shapes.get(what, last.data[:2])
        last.grad = torch.ones_like(last)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="last"):
        optimizer.step()
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("what", ["weight", "gradient", "state"])
def test_freed_storage_is_an_error_that_names_the_tensor(what, backend, device):
    twin, weight = stepped(backend, device)
    tensor = {"weight": weight, "gradient": weight.grad, "state": twin.optimizer.state[weight]["exp_avg"]}[what]
    storage = tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    try:
        with pytest.raises(ValueError, match=r"group0\.0"):
            twin.optimizer.step()
    finally:
        storage.resize_(size)


WEIGHT_EDITS = {
    "copy": lambda weight: weight.detach().copy_(torch.randn(weight.shape)),
    "mask": lambda weight: weight.data.mul_(torch.rand(weight.shape).to(weight.device) < 0.5),
    "clamp": lambda weight: weight.data.clamp_(-0.3, 0.3),
    "negate": lambda weight: weight.data.neg_(),
    "tiny": lambda weight: weight.data.fill_(torch.finfo(weight.dtype).tiny * torch.finfo(weight.dtype).eps),
}


@sixteen_bits
@pytest.mark.parametrize("edit", WEIGHT_EDITS)
def test_an_edit_to_a_weight_stands(edit, dtype, backend, device):
    twin, weight = stepped(backend, device, dtype, shape=(200,))
    before, master = weight.detach().clone(), twin.optimizer.master(weight)
    WEIGHT_EDITS[edit](weight)
    edited, untouched = weight.detach().clone(), weight == before
    assert torch.equal(twin.optimizer.master(weight)[untouched], master[untouched])
    twin.follow_edit(0)
    twin.optimizer.param_groups[0]["lr"] = twin.oracle.groups[0]["lr"] = 0.0
    twin.step()
    assert torch.equal(weight, edited)


@on_cpu_backends
@sixteen_bits
@pytest.mark.parametrize("master_weights", ["exact", "compact", "stochastic"])
def test_any_value_written_over_any_remainder_stands(master_weights, dtype, backend):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.isfinite() & ((values == 0) | (values.float().abs() >= torch.finfo(torch.float32).tiny))]
    weight = parameter(len(values), dtype=dtype)
    optimizer = fs.SGD([weight], lr=0.01, master_weights=master_weights, backend=backend)
    step_with(optimizer, gradients_for([weight]))
    weight.data.copy_(values)
    step_with(optimizer, [torch.zeros_like(weight)])
    assert torch.equal(weight, values)


@sixteen_bits
def test_loading_the_model_between_steps(dtype, backend, device):
    model, other = (torch.nn.Linear(9, 4, bias=False).to(device, dtype) for _ in range(2))
    twin = Twin("AdamW", model.parameters(), backend, **RULES["AdamW"])
    twin.step()
    model.load_state_dict(other.state_dict())
    twin.follow_edit(0)
    twin.step()


@pytest.mark.parametrize("through_stepper", [False, True])
def test_orphans_get_one_warning(through_stepper):
    model = torch.nn.Linear(3, 1)
    optimizer = fs.AdamW(model.parameters(), max_skips=2)
    stepper = fs.Stepper(optimizer)
    model.load_state_dict(torch.nn.Linear(3, 1).state_dict(), assign=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(4):
            loss = model(torch.ones(3)).sum()
            stepper.optimize(loss) if through_stepper else (loss.backward(), optimizer.step())
    assert ["no gradients" in str(warning.message) for warning in caught] == [True]
    assert (optimizer.report.applied, optimizer.report.reason, optimizer.report.step) == (False, "no gradients", 0)
