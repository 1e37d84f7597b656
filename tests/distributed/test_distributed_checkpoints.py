"""torch.distributed.checkpoint, in every format and onto other numbers of ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from world import on_ranks, whole

import fusedstep as fs

BF16, FP16 = torch.bfloat16, torch.float16
CASES = [
    (torch.float32, "AdamW", {"ema": 0.9, "spike_guard": fs.SpikeGuard()}),
    (torch.float32, "SGD", {"momentum": 0.9, "dampening": 0.5}),
    (torch.float32, "NovoGrad", {}),
    (BF16, "AdamW", {}),
    (FP16, "AdamW", {}),
    (BF16, "AdamW", {"state_format": "bf16"}),
    (BF16, "AdamW", {"master_weights": "compact", "state_format": "int8"}),
    (FP16, "AdamW", {"master_weights": "stochastic", "state_format": "int8"}),
]


def make(case, sharded=True):
    dtype, name, keywords = CASES[case]
    torch.manual_seed(0)
    model = nn.Module()
    for k, shape in enumerate([(71, 100), (4999,), (1, 3), (5,)]):
        model.register_parameter(f"p{k}", nn.Parameter(torch.randn(shape).to(dtype)))
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    schedule = fs.schedules.WarmupConstant(10)
    return model, getattr(fs, name)(model.named_parameters(), lr=0.01, schedule=schedule, seed=3, **keywords)


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for p in model.parameters():
            gradient = torch.randn(p.shape).to(p.dtype)
            p.grad = distribute_tensor(gradient, p.device_mesh, p.placements) if hasattr(p, "placements") else gradient
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.report.step == step + 1
    return [whole(optimizer.master(p)) for p in model.parameters()]


def save(directory):
    for case in range(len(CASES)):
        unbroken = train(*make(case), range(5))
        model, optimizer = make(case)
        get_state_dict(model, optimizer)  # its template step must change nothing
        train(model, optimizer, range(3))
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=directory / str(case))
        full = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
        if dist.get_rank() == 0:
            torch.save((full, unbroken), directory / f"{case}.pt")
        torch.testing.assert_close(train(model, optimizer, range(3, 5)), unbroken, rtol=0, atol=0)


def resume(directory, sharded):
    for case, (_, name, keywords) in enumerate(CASES):
        full, unbroken = torch.load(directory / f"{case}.pt", weights_only=True)
        for use_full in (False, True):
            model, optimizer = make(case, sharded)
            state = dict(zip("mo", full if use_full else get_state_dict(model, optimizer), strict=True))
            if not use_full:
                dcp.load(state, checkpoint_id=directory / str(case))
            options = StateDictOptions(full_state_dict=use_full)
            set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"], options=options)
            found = train(model, optimizer, range(3, 5))
            if keywords.get("state_format") == "int8" and dist.get_world_size() != 2:
                # A vector's blocks depend on its shards, so its moments are rounded once more.
                torch.testing.assert_close(found.pop(1), unbroken[1], rtol=2**-10, atol=3e-4)
                torch.testing.assert_close(found, unbroken[:1] + unbroken[2:], rtol=0, atol=0)
            else:  # NovoGrad's norm is summed in another order
                torch.testing.assert_close(found, unbroken, rtol=0, atol=1e-7 if name == "NovoGrad" else 0)


@pytest.fixture(scope="module")
def saved_on_two_ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkpoints")
    on_ranks(2, save, directory)
    return directory


@pytest.mark.parametrize(("ranks", "sharded"), [(1, False), (1, True), (2, True), (3, True)])
def test_a_save_on_two_ranks_resumes_on_any_number(saved_on_two_ranks, ranks, sharded):
    on_ranks(ranks, resume, saved_on_two_ranks, sharded)


def change_format(directory):
    for saved, wanted in [(3, 6), (6, 3)]:
        (weights, state), unbroken = torch.load(directory / f"{saved}.pt", weights_only=True)
        model, optimizer = make(wanted)
        options = StateDictOptions(full_state_dict=True)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state, options=options)
        torch.testing.assert_close(train(model, optimizer, range(3, 5)), unbroken, rtol=2e-4, atol=2e-3)


def test_a_full_state_dict_loads_into_another_format(saved_on_two_ranks):
    on_ranks(2, change_format, saved_on_two_ranks)
