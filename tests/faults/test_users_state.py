"""The state is the user's too, as in torch: to fill, share, free and add to."""

import copy
import inspect
import pickle

import pytest
import torch
from twin import bits, clones, gradients_for, on_cpu_backends, parameter, snapshot, step_with, through_a_file

import fusedstep as fs

TORCHS = [name for name in fs.__all__ if inspect.isclass(getattr(torch.optim, name, None)) and name != "Optimizer"]


def stepped(*params, **options):
    optimizer = fs.Adam(params, lr=0.1, **options)
    step_with(optimizer, gradients_for(params))
    return optimizer


def torchs_state(weight, make=torch.zeros_like):
    return {"step": torch.zeros(()), "exp_avg": make(weight), "exp_avg_sq": make(weight)}


MAKERS = {
    "alike": torch.zeros_like,
    "shared": lambda weight: torch.zeros_like(weight).share_memory_(),
    "transposed": lambda weight: torch.zeros_like(weight).t().contiguous().t(),
    "part of a buffer": lambda weight: weight.new_zeros(4, 12)[:, 1::2],
    "a Parameter": lambda weight: torch.nn.Parameter(torch.zeros_like(weight)),
}


@on_cpu_backends
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)], ids=["fp32", "bf16"])
def test_tensors_that_the_user_put_there_are_updated_in_place(dtype, limit, make, backend):
    weight = parameter(4, 6, dtype=dtype)
    wide = torch.nn.Parameter(weight.detach().double())
    ours, theirs = fs.Adam([weight], backend=backend), torch.optim.Adam([wide])
    mine = torchs_state(weight, make)
    ours.state[weight].update(mine)
    for _ in range(2):
        step_with(ours, [gradient := torch.rand_like(weight)])
        step_with(theirs, [gradient.double()])
    for key, expected in theirs.state[wide].items():
        torch.testing.assert_close(mine[key].detach(), expected, rtol=limit, atol=0, check_dtype=False)


def test_two_optimizers_on_one_state_are_one_run():
    weight = parameter(70, 70)
    alone, mine = fs.Adam(clones([weight])), torchs_state(weight, MAKERS["shared"])
    workers = [fs.Adam([weight]), fs.Adam([weight], state_format="int8")]
    for worker in workers:
        worker.state[weight].update(mine)
    for worker in workers * 2:
        step_with(worker, gradients := gradients_for([weight]))
        step_with(alone, gradients)
    assert mine["step"] == 4
    assert bits([weight]) == bits(alone.param_groups[0]["params"])


def test_shared_state_that_must_be_copied_gets_a_warning():
    weight = parameter(3, dtype=torch.float16)
    optimizer = fs.Adam([weight])
    optimizer.state[weight].update(torchs_state(weight, MAKERS["shared"]))
    with pytest.warns(RuntimeWarning, match="in shared memory.*float16"):
        step_with(optimizer, gradients_for([weight]))


@pytest.mark.parametrize("duplicate", [lambda optimizer: optimizer, copy.deepcopy], ids=["itself", "a copy"])
def test_only_our_own_arrays_follow_the_format_and_the_weights_layout(duplicate):
    optimizer = stepped(parameter(2, 3, 2, 2, dtype=torch.bfloat16), state_format="bf16")
    [entry] = optimizer.state.values()
    entry["exp_avg"] = entry["exp_avg"].clone()
    optimizer = duplicate(optimizer)
    [(weight, entry)] = optimizer.state.items()
    weight.data, optimizer.param_groups[0]["state_format"] = weight.to(memory_format=torch.channels_last), "fp32"
    step_with(optimizer, gradients_for([weight]))
    looks = [(entry[key].dtype, entry[key].is_contiguous()) for key in ("exp_avg", "exp_avg_sq")]
    assert looks == [(torch.bfloat16, True), (torch.float32, False)]


def test_each_array_can_be_freed_and_refilled_alone():
    params = [parameter(50, dtype=torch.bfloat16), parameter(50)]
    optimizer = stepped(*params, ema=0.5)
    untouched = copy.deepcopy(optimizer)
    for array in [array for entry in optimizer.state.values() for array in entry.values()]:
        host, size = array.clone(), array.untyped_storage().nbytes()
        array.untyped_storage().resize_(0)
        assert optimizer.state_dict()["state"].keys() == {0, 1}
        array.untyped_storage().resize_(size)
        array.copy_(host)
    for each in (optimizer, untouched):
        step_with(each, [torch.ones_like(param) for param in params])
    assert snapshot(optimizer) == snapshot(untouched)


def reloaded(optimizer):
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    return optimizer


@pytest.mark.parametrize("trip", [reloaded, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_foreign_keys_survive(trip):
    optimizer = stepped(weight := parameter(5, dtype=torch.bfloat16))
    inner = {"ema": torch.ones(2), "my_scales": torch.rand(3), "unset": None, 7: "seven", None: [1]}
    outer = {"wrapper": {"k": 3}, "count": 1, "slow": torch.rand(4), ("a", 1): None}
    optimizer.state[weight].update(copy.deepcopy(inner))
    optimizer.state.update(copy.deepcopy(outer))
    for rate in (0.1, 0.0):
        optimizer = trip(optimizer)
        [weight], optimizer.param_groups[0]["lr"] = optimizer.param_groups[0]["params"], rate
        step_with(optimizer, gradients_for([weight]))
    assert bits({key: optimizer.state[weight][key] for key in inner}) == bits(inner)
    assert bits({key: optimizer.state[key] for key in outer}) == bits(outer)


def test_an_empty_strided_weight_saves_and_loads():
    weight = torch.nn.Parameter(torch.ones(0, 4, dtype=torch.bfloat16)[:, ::2])
    assert reloaded(stepped(weight)).state[weight]["bf16_remainder"].shape == (0, 2)


def test_saving_changes_nothing():
    kept, resting = parameter(3), parameter(3)
    optimizer = stepped(kept, resting)
    optimizer.param_groups[0]["params"].pop()
    entries = {param: dict(entry) for param, entry in optimizer.state.items()}
    groups = copy.deepcopy(optimizer.param_groups[0]["fusedstep"])
    assert optimizer.state_dict()["state"].keys() == {0}
    assert optimizer.param_groups[0]["fusedstep"] == groups
    assert all(optimizer.state[param][key] is value for param in entries for key, value in entries[param].items())


def test_the_hooks_of_saving_fire_as_torchs_do():
    optimizer = stepped(parameter(3))
    optimizer.register_state_dict_pre_hook(lambda own: own.state.update(note=1))
    optimizer.register_state_dict_post_hook(lambda own, saved: {"inner": saved})
    assert optimizer.state_dict()["inner"]["state"]["note"] == 1


def take_a_step(optimizers):
    for optimizer in optimizers:
        step_with(optimizer, [torch.ones(3)])


def test_a_spawned_process_updates_the_same_weights_and_state():
    def pair(module):
        adam, adagrad = module.Adam([torch.nn.Parameter(torch.ones(3))]), module.Adagrad([torch.ones(3)])
        take_a_step([adam])
        adagrad.share_memory()
        return adam, adagrad

    ours, theirs = pair(fs), pair(torch.optim)
    assert all(array.is_shared() for entry in ours[1].state.values() for array in entry.values())
    worker = torch.multiprocessing.get_context("spawn").Process(target=take_a_step, args=(ours,))
    worker.start()
    worker.join()
    for optimizers in (ours, theirs, theirs):
        take_a_step(optimizers)
    for own, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(own.param_groups[0]["params"], other.param_groups[0]["params"])
        torch.testing.assert_close(own.state_dict()["state"], other.state_dict()["state"], check_dtype=False)


@pytest.mark.parametrize("name", TORCHS)
def test_every_public_method_of_torchs_class_exists(name):
    assert not {member for member in dir(getattr(torch.optim, name)) if member[0] != "_"} - {*dir(getattr(fs, name))}
