"""Runs on two ranks that a release saves halfway: distributed checkpoints, and half-filled windows.

It uses public names only. Add runs for a new release, and never change one that a release has saved.
"""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from distributed.world import network, shard, whole
from released_runs import BF16, ENDS_AT, SAVED_AT, many_kinds, muon_for, pattern, patterned
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fusedstep as fs

# Distributed checkpoints


def layer(dtype=torch.float32, shape=(5, 3)):
    return lambda: patterned(nn.Linear(*shape, dtype=dtype))


def optimizer_of(name, **options):
    return lambda model: getattr(fs, name)(model.named_parameters(), **{"lr": 0.05} | options)


def hidden_layer():
    """Any routing gives Muon the first matrix, and AdamW the rest."""
    return patterned(nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 2)))


CHECKPOINTS = {
    "AdamW": (layer(BF16), optimizer_of("AdamW", clip=1.0, ema=0.5, spike_guard=fs.SpikeGuard(warmup=2))),
    "int8": (layer(BF16, (64, 65)), optimizer_of("AdamW", master_weights="compact", state_format="int8")),
    "int8 by columns": (layer(BF16, (128, 33)), optimizer_of("AdamW", master_weights="compact", state_format="int8")),
    "int4": (layer(BF16, (64, 65)), optimizer_of("AdamW", master_weights="stochastic", state_format="int4")),
    "Adafactor": (layer(), optimizer_of("Adafactor")),
    "Prodigy": (layer(), optimizer_of("Prodigy", lr=1.0, d0=0.01)),
    "AdamWScheduleFree": (layer(), optimizer_of("AdamWScheduleFree")),
    "Muon": (hidden_layer, muon_for),
    "Muon with many groups": (many_kinds, muon_for),
}


def sharded(name):
    make_model, make_optimizer = CHECKPOINTS[name]
    model = make_model()
    if isinstance(model, nn.ModuleDict):  # FSDP2 refuses a container that has no forward
        model = nn.Sequential(model)
    placement = (lambda param: Shard(param.dim() - 1)) if name.endswith("by columns") else None
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), shard_placement_fn=placement)
    optimizer = make_optimizer(model)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return model, optimizer


def step(model, optimizer, calls):
    for k in calls:
        for param in model.parameters():
            gradient = pattern(param.shape, k).to(param.dtype)
            param.grad = distribute_tensor(gradient, param.device_mesh, param.placements, src_data_rank=None)
        optimizer.step()
        optimizer.zero_grad()
    return [whole(optimizer.master(param)) for param in model.parameters()], optimizer.report.step


def template(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def save_checkpoint(name, folder):
    model, optimizer = sharded(name)
    step(model, optimizer, range(SAVED_AT))
    dcp.save(template(model, optimizer), checkpoint_id=folder)
    return step(model, optimizer, range(SAVED_AT, ENDS_AT))


def resume_checkpoint(name, folder):
    """As the release's docs tell users to, and with today's call where routing or shapes have changed."""
    model, optimizer = sharded(name)
    saved = template(model, optimizer)
    if name in ("Muon with many groups", "int8 by columns"):
        dcp.load({"model": saved["model"]}, checkpoint_id=folder)
        model.load_state_dict(saved["model"])
        optimizer.load_distributed(model, folder)
    else:
        dcp.load(saved, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    return step(model, optimizer, range(SAVED_AT, ENDS_AT))


# Half-filled windows

WINDOWS = {"DDP": DistributedDataParallel, "FSDP2": shard}


def accumulating(name):
    """In float64, as matrix products differ between processors."""
    model = WINDOWS[name](patterned(network(torch.float64)))
    optimizer = fs.AdamW(model.named_parameters(), lr=0.05, eps=1e-3, clip=1.0)
    return model, fs.Stepper(optimizer, accumulate=3, model=model, loss_scale=fs.LossScale(init=4, interval=1))


def accumulate(model, stepper, calls):
    losses = []
    for k in calls:
        x = pattern((2 + (k + dist.get_rank()) % 3, 5), 2 * k + dist.get_rank()).double()
        if report := stepper.optimize(model(x).square().mean(), weight=len(x)):
            losses.append(report.loss)
    return [whole(param).clone() for param in model.parameters()], losses, stepper.report.step


def save_window(name):
    model, stepper = accumulating(name)
    accumulate(model, stepper, range(SAVED_AT))
    state = _mapped(_without_mesh, {"model": model.state_dict(), "stepper": stepper.state_dict()})
    assert state["stepper"]["window"]["count"] == 2
    return {"state": state, "later": accumulate(model, stepper, range(SAVED_AT, ENDS_AT))}


def resume_window(name, state):
    model, stepper = accumulating(name)
    state = _mapped(lambda value: _with_mesh(value, next(model.parameters())), state)
    model.load_state_dict(state["model"])
    stepper.load_state_dict(state["stepper"])
    return accumulate(model, stepper, range(SAVED_AT, ENDS_AT))


def _mapped(function, tree):
    return {key: _mapped(function, item) for key, item in tree.items()} if isinstance(tree, dict) else function(tree)


def _without_mesh(value):
    """A pickled DTensor opens only in the version of torch that wrote it."""
    return ("sharded", whole(value).clone()) if isinstance(value, DTensor) else copy.deepcopy(value)


def _with_mesh(value, like):
    if isinstance(value, tuple) and value[:1] == ("sharded",):
        return distribute_tensor(value[1], like.device_mesh, like.placements, src_data_rank=None)
    return value


def save_ranks(directory):
    """Writes a folder for each distributed checkpoint, the weights that follow from those, and each rank's windows."""
    later = {name: save_checkpoint(name, directory / name) for name in CHECKPOINTS}
    torch.save({name: save_window(name) for name in WINDOWS}, directory / f"windows-{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        torch.save(later, directory / "later.pt")
