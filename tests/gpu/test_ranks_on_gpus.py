"""DDP and FSDP2 on GPUs: one rank on NCCL, and on the simulator, which has gloo in its place, also two."""

import math
from datetime import timedelta

import pytest
import simulator
import torch
import torch.distributed as dist
from torch import nn
from twin import bits

import fusedstep as fs
from fusedstep.parallel import ranks

pytestmark = pytest.mark.gpu


def network():
    """Its shards are uneven, and one is empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))


def wrapped(kind, model):
    from torch.distributed.fsdp import fully_shard

    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model, [torch.cuda.current_device()])
    fully_shard(model[0])
    return fully_shard(model)


def train(kind, accumulate, **keywords):
    """Against one process in float64, with torch's clipping and AdamW. One rank overflows in the second window."""
    rank, size = dist.get_rank(), dist.get_world_size()
    model, reference = wrapped(kind, network().cuda()), network().double()
    ours = fs.AdamW(model.parameters(), lr=0.01, eps=1e-3, clip=0.1, **keywords)
    theirs = torch.optim.AdamW(reference.parameters(), lr=0.01, eps=1e-3)
    stepper = fs.Stepper(ours, accumulate=accumulate, model=model, loss_scale=fs.LossScale(init=4))
    for step, window in enumerate(torch.randn(4, accumulate, size, 3, 5)):
        for x in window[:, rank].cuda():
            report = stepper.optimize(model(x).square().mean() * (math.inf if (step, rank) == (1, 0) else 1))
        assert (report.applied, report.backends) == (step != 1, ("triton",))
        if report.applied:
            theirs.zero_grad()
            reference(window.double()).square().mean().backward()
            norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.1).item()
            assert report.grad_norm == pytest.approx(norm, rel=1e-5)
            theirs.step()
    for param, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = param.full_tensor() if kind == "fsdp" else param
        torch.testing.assert_close(whole.double().cpu(), expected, rtol=0, atol=1e-5)
    return ours


def join(store, rank, size):
    torch.cuda.set_device(rank)
    backend = "gloo" if simulator.is_installed() else "nccl"
    dist.init_process_group(backend, f"file://{store}", timedelta(seconds=60), size, rank)


@pytest.fixture(scope="module")
def one_rank(tmp_path_factory):
    join(tmp_path_factory.mktemp("ranks") / "store", 0, 1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_one_rank(kind, accumulate, one_rank):
    train(kind, accumulate)


def test_one_rank_sends_its_norm_through_the_group(one_rank):
    train("ddp", 1, norm_group=dist.group.WORLD)


def offload_under_fsdp():
    optimizer = train("fsdp", 2, offload=True)
    for _ in range(2):
        assert all(entry["exp_avg"].to_local().is_cpu for entry in optimizer.state.values())
        before, saved = (
            bits([entry["exp_avg"].to_local() for entry in optimizer.state.values()]),
            optimizer.state_dict(),
        )
        optimizer.load_state_dict(saved)
        assert bits([entry["exp_avg"].to_local() for entry in optimizer.state.values()]) == before


def test_one_rank_offloads(one_rank):
    offload_under_fsdp()


def choose_one_device():
    """As under "cpu:gloo,cuda:nccl", where a CPU tensor on one rank would never meet a CUDA tensor on another."""
    dist.get_backend_config = lambda group: "cpu:gloo,cuda:nccl"
    cpu, gpu = torch.device("cpu"), torch.device("cuda", dist.get_rank())
    for first, agreed in [([gpu, cpu], cpu), ([gpu, gpu], gpu)]:
        group = dist.new_group()
        for preferred in (first[dist.get_rank()], cpu, gpu):
            assert ranks.device_for(group, preferred) == agreed


def train_in_every_way():
    for kind in ("ddp", "fsdp"):
        for accumulate in (1, 2):
            train(kind, accumulate)
    offload_under_fsdp()


def main(rank, store):
    simulator.install()
    join(store, rank, 2)
    train_in_every_way()
    choose_one_device()
    simulator.finish()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.simulated
def test_two_simulated_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMULATOR_DEVICES", "2")
    torch.multiprocessing.spawn(main, (tmp_path / "store",), 2)
