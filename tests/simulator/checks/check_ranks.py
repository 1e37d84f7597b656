"""DDP and FSDP2 on two ranks, each with its own device, against one process on the CPU."""

from datetime import timedelta

import simulator
import torch
import torch.distributed as dist
from torch import nn

RANKS = 2


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 1))


def train(model, device, rows):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(3, RANKS, 4, 5, generator=torch.Generator().manual_seed(1)).to(device):
        optimizer.zero_grad()
        model(batch[rows]).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    for layer in model[::2]:
        fully_shard(layer)
    return fully_shard(model)


def main(rank, store):
    simulator.install()
    torch.cuda.set_device(rank)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), RANKS, rank)
    expected = train(network(), "cpu", slice(None))

    total = torch.full((2,), rank + 1.0, device="cuda")
    with simulator.count() as counts:
        dist.all_reduce(total)
    assert total.tolist() == [3, 3]
    assert counts == simulator.Counts(collectives=1)
    gathered = [torch.empty(2, device="cuda") for _ in range(RANKS)]
    dist.all_gather(gathered, total * rank, async_op=True).wait()
    assert torch.cat(gathered).tolist() == [0, 0, 3, 3]

    found = train(nn.parallel.DistributedDataParallel(network().cuda(), [rank]), "cuda", rank)
    torch.testing.assert_close(found, expected, check_device=False)
    found = [shard.full_tensor() for shard in train(sharded(network()), "cuda", rank)]
    assert all(weight.device == torch.device("cuda", rank) for weight in found)
    torch.testing.assert_close(found, expected, check_device=False)

    simulator.finish()
    dist.barrier()
    dist.destroy_process_group()


def test_collectives_ddp_and_fsdp(tmp_path):
    ranks = torch.multiprocessing.spawn(main, (tmp_path / "store",), RANKS, join=False)
    while not ranks.join():
        pass
    assert [process.exitcode for process in ranks.processes] == [0] * RANKS
