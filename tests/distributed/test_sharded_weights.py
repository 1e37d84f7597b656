"""`export`, `set_master` and the average of buffers, on sharded weights and through a distributed checkpoint."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, distribute_tensor
from world import network, on_ranks, shard, whole

import fusedstep as fs


def make(sharded):
    model = network(torch.bfloat16)
    model.register_buffer("level", torch.zeros(2))
    model = shard(model) if sharded else model
    return model, fs.AdamW(model.named_parameters(), lr=0.01, ema=0.9, ema_warmup=3, ema_buffers=model)


def start(model, optimizer):
    for param, value in zip(model.parameters(), network().parameters(), strict=True):
        optimizer.set_master(param, value)
    assert_exports(optimizer.export(model), network().state_dict() | {"level": model.level})
    return model, optimizer


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        model.level += 1
        for p in model.parameters():
            gradient = torch.randn(p.shape).to(p.dtype)
            p.grad = distribute_tensor(gradient, p.device_mesh, p.placements) if hasattr(p, "placements") else gradient
        optimizer.step()
        optimizer.zero_grad()
    return optimizer.export(model, averaged=True)


def assert_exports(found, expected):
    torch.testing.assert_close({key: whole(value) for key, value in found.items()}, dict(expected), rtol=0, atol=0)


def run(directory):
    expected, first, second = train(*start(*make(False)), range(4)), start(*make(True)), make(True)
    train(*first, range(2))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=directory)
    state = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(state, checkpoint_id=directory)
    set_state_dict(*second, model_state_dict=state["m"], optim_state_dict=state["o"])
    assert_exports(train(*second, range(2, 4)), expected)
    with second[1].averaged():
        assert_exports(second[1].export(second[0]), expected)
    export_through_a_hook(*second, expected)


def reshape(module, saved, prefix, _):
    weight = saved.pop("0.weight")
    saved["q"], saved["k"] = weight.chunk(2)
    saved["joined"] = torch.cat([weight.T, saved.pop("2.weight")])
    last = module[4].weight  # not by way of the state dict, and with an empty shard on one rank
    saved["gathered"] = whole(last)
    saved["replicated"] = 2 * (last.redistribute(placements=[Replicate()]) if hasattr(last, "placements") else last)


def export_through_a_hook(model, optimizer, average):
    reference = network()
    reference.register_buffer("level", torch.zeros(2))
    reference.load_state_dict(average)
    for each in (model, reference):
        each.register_state_dict_post_hook(reshape)
    model(torch.ones(1, 5, dtype=torch.bfloat16))  # which leaves gathered weights in the model
    assert_exports(optimizer.export(model, averaged=True), reference.state_dict())


def test_two_ranks_export_what_one_process_does_across_a_resume(tmp_path):
    on_ranks(2, run, tmp_path)
