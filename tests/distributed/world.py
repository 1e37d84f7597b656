"""Runs a function on several gloo ranks, and the small training problem that those tests share."""

import gc
import multiprocessing
import os
import tempfile
import time
import warnings
from datetime import timedelta

import simulator
import torch
import torch.distributed as dist
from torch import nn

import fusedstep as fs

multiprocessing.set_forkserver_preload(
    ["fusedstep", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.checkpoint.state_dict", "pytest"]
)


def device():
    """Where this test's ranks keep their tensors. test_on_gpus.py changes it."""
    return os.environ.get("RANKS_ON", "cpu")


def _take_a_gpu(rank, size, is_simulated):
    """Returns the backend. NCCL refuses two ranks on one GPU, and a mesh would add it to a plain "gloo"."""
    if is_simulated:
        simulator.install()
    os.environ["RANKS_ON"] = "cuda"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return "cpu:gloo,cuda:gloo" if is_simulated or size > torch.cuda.device_count() else "nccl"


def _main(rank, size, store, on_gpus, is_simulated, function, args):
    gc.freeze()  # or each collection would go through all that has been imported
    torch.set_num_threads(1)
    warnings.filterwarnings("error", module="fusedstep")
    backend = _take_a_gpu(rank, size, is_simulated) if on_gpus else "gloo"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=60), size, rank)
    function(*args)
    if is_simulated:
        simulator.finish()
    dist.barrier()
    dist.destroy_process_group()


def start(size, function, *args):
    """Calls `function(rank, *args)` in that many processes, which have imported torch already."""
    return torch.multiprocessing.start_processes(function, args, size, join=False, start_method="forkserver")


def wait(ranks, patience=240):
    deadline = time.monotonic() + patience
    while not ranks.join(timeout=1):
        if time.monotonic() > deadline:
            for process in ranks.processes:
                process.kill()
            raise TimeoutError("the ranks hang")


def on_ranks(size, function, *args, patience=240):
    with tempfile.TemporaryDirectory() as directory:
        where = f"{directory}/store", device() == "cuda", simulator.is_installed()
        wait(start(size, _main, size, *where, function, args), patience)


def run_all(*functions):
    """Starting ranks takes longer than most tests."""
    for function in functions:
        function()


def network(dtype=torch.float32, width=7):
    """Its shards are uneven, and the last layer's are empty on every rank but the first."""
    torch.manual_seed(0)
    layers = nn.Linear(5, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    return nn.Sequential(*layers).to(device(), dtype)


def batch(index, rank, size=None):
    generator = torch.Generator().manual_seed(100 * index + rank)
    size = 2 + (3 * index + 5 * rank) % 7 if size is None else size
    return torch.randn(size, 5, generator=generator), torch.randn(size, 1, generator=generator)


def loss_of(model, x, y):
    first = next(model.parameters())
    return (model(x.to(first.device, first.dtype)) - y.to(first.device)).square().mean()


def adamw(params, **keywords):
    return fs.AdamW(params, **{"lr": 0.01, "eps": 1e-3, "clip": 0.1} | keywords)


class Reference:
    """One process in float64, with torch's own clipping and AdamW."""

    def __init__(self, model=None):
        self.model = (model or network()).cpu().double()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01, eps=1e-3)

    def step(self, batches):
        x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
        self.optimizer.zero_grad()
        loss = loss_of(self.model, x, y)
        loss.backward()
        self.loss = loss.item()
        self.grad_norms = [p.grad.norm().item() for p in self.model.parameters() if p.grad is not None]
        self.grad_norm = nn.utils.clip_grad_norm_(self.model.parameters(), 0.1).item()
        assert self.grad_norm > 0.1
        self.optimizer.step()

    def check(self, model, atol=1e-6):
        for ours, theirs in zip(model.parameters(), self.model.parameters(), strict=True):
            torch.testing.assert_close(whole(ours).double(), theirs.detach(), rtol=0, atol=atol)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def assert_same_everywhere(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    torch.testing.assert_close(found, [found[0]] * len(found), rtol=0, atol=0)


def shard(model, mesh=None, **keywords):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = mesh or init_device_mesh(device(), (dist.get_world_size(),))
    for layer in model[:-1]:
        if isinstance(layer, nn.Linear):
            fully_shard(layer, mesh=mesh, **keywords)
    return fully_shard(model, mesh=mesh, **keywords)
