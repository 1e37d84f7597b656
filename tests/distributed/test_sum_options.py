"""`sum_format`, `shard_sums`, `in_backward` and DDP's overlap on several ranks.

The window search has their edge cases.
"""

import copy
import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from twin import through_a_file
from world import Reference, adamw, assert_same_everywhere, batch, device, loss_of, network, on_ranks, shard, whole

import fusedstep as fs
from fusedstep.parallel import fsdp
from fusedstep.util import devices

RANKS = (0, 1)


def feed(stepper, model, index, rank=None):
    x, y = batch(index, dist.get_rank() if rank is None else rank)
    return stepper.optimize(loss_of(model, x, y), weight=len(x))


def flat(model):
    return torch.cat([whole(param).flatten() for param in model.parameters()])


def narrow_sums():
    ways = {"ddp": DistributedDataParallel, "whole": shard, "shards": shard}
    for (way, wrap), (format, size, error) in itertools.product(ways.items(), [("bf16", 2, 0.01), ("int8", 1, 0.1)]):

        def build(way=way, wrap=wrap, format=format):
            model = wrap(network(width=128))
            optimizer = fs.SGD(model.parameters(), lr=1.0, seed=3)
            return model, fs.Stepper(
                optimizer, accumulate=3, model=model, sum_format=format, shard_sums=way == "shards"
            )

        (model, stepper), (resumed, other), exact = build(), build(), network(torch.float64, 128)
        before = flat(model)
        for index in range(2):
            feed(stepper, model, index)
        assert all(param.grad is None for param in model.parameters())
        saved = through_a_file(stepper.state_dict())
        largest = max(saved["window"]["sums"].values(), key=torch.numel)
        assert (largest.to_local() if way == "shards" else largest).nbytes == 128**2 * size // (1 + (way == "shards"))
        other.load_state_dict(saved)
        assert feed(stepper, model, 2).applied and feed(other, resumed, 2).applied
        assert torch.equal(flat(model), flat(resumed))
        assert_same_everywhere(flat(model))

        x, y = map(torch.cat, zip(*(batch(index, rank) for index in range(3) for rank in RANKS), strict=True))
        gradients = torch.autograd.grad(loss_of(exact, x, y), exact.parameters())
        gradient = torch.cat([g.flatten().cpu() for g in gradients])
        assert 0 < (before - flat(model) - gradient).norm() / gradient.norm() < error


def sums_of_shards():
    """It uses no private name, weights unequal micro-batches exactly, and ignores the NaN of an empty one."""
    model, reference = shard(network()), Reference()
    is_public = hasattr(FSDPModule, "reset_iter_state")
    with mock.patch.object(fsdp, "find", None if is_public else fsdp.find):
        stepper = fs.Stepper(adamw(model.parameters()), accumulate=2, model=model, shard_sums=True)
    for window in range(2):
        batches = [
            [batch(2 * window + k, rank, 0 if (k, rank) == (window, 1) else None) for rank in RANKS] for k in (0, 1)
        ]
        for x, y in (both[dist.get_rank()] for both in batches):
            report = stepper.optimize(loss_of(model, x, y) * (1 if len(x) else math.nan), weight=len(x))
        reference.step([each for both in batches for each in both])
        assert (report.loss, report.grad_norm) == pytest.approx((reference.loss, reference.grad_norm), rel=1e-5)
    reference.check(model)

    half = shard(network(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.float16))
    stepper = fs.Stepper(adamw(half.parameters()), accumulate=2, model=half, shard_sums=True)
    feed(stepper, half, 0)
    assert stepper.flush().loss_scale == fs.LossScale.init

    with mock.patch.object(devices, "memory", return_value=1000):
        fs.Stepper(adamw(model.parameters()), accumulate=2, model=model, shard_sums=True)
        fs.Stepper(adamw(model.parameters()), model=model)
        with pytest.warns(RuntimeWarning, match="shard_sums=True") as caught:
            fs.Stepper(adamw(model.parameters()), accumulate=2, model=model)
        assert len(caught) == 1


def updates_in_backward():
    def muon(params):
        return fs.Muon([param for param in params if param.dim() == 2], lr=0.02, ns_dtype=torch.float32)

    for make in (lambda params: adamw(params, clip=None), lambda params: fs.Lamb(params, max_grad_norm=None), muon):
        model, alone, freed = shard(network()), network(), []
        stepper, plain = fs.Stepper(make(model.parameters()), model=model, in_backward=True), make(alone.parameters())
        last = model[2].weight
        start = last.to_local().clone()

        def look(_, last=last, freed=freed, start=start):
            torch.get_device_module(device()).synchronize()  # the update runs on one of FSDP2's streams
            freed.append(last.grad is None and not last.to_local().equal(start))

        model[1].register_forward_pre_hook(lambda _, given, look=look: given[0].register_hook(look) and None)
        for index in range(3):
            report = feed(stepper, model, index)
            x, y = map(torch.cat, zip(*(batch(index, rank) for rank in RANKS), strict=True))
            alone.zero_grad()
            (loss := loss_of(alone, x, y)).backward()
            plain.step()
            assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), plain.report.grad_norm), rel=1e-4)
        assert freed == [True] * 3
        torch.testing.assert_close(flat(model), flat(alone), rtol=0, atol=2e-5)
        before = flat(model)
        x, y = batch(0, dist.get_rank())
        assert stepper.optimize(loss_of(model, x, y), weight=0).reason == "no gradients"
        with pytest.warns(RuntimeWarning, match="skipped"):
            assert stepper.optimize(loss_of(model, x, y) * (math.inf if dist.get_rank() else 1)).reason == "nonfinite"
            stepper.flush()  # on a GPU the warning comes a step late
        assert torch.equal(flat(model), before)


class Tower(nn.Module):
    """Its layers run in the order that it is given, and one of them never."""

    def __init__(self, order, is_reentrant=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(5, 5, bias=False) for _ in range(13))
        self.order, self.is_reentrant, self.events = order, is_reentrant, []

    def forward(self, x):
        x = x.detach().requires_grad_()
        x.register_hook(lambda _: self.events.append("end"))
        for layer in (self.layers[k] for k in self.order):
            x = x + (checkpoint(layer, x, use_reentrant=True) if self.is_reentrant else layer(x)).tanh()
        return x[:, :1]


def overlap():
    def hook(events, bucket):
        events.append("bucket")
        return default_hooks.allreduce_hook(None, bucket)

    forwards, backwards, shared = range(12), range(11, -1, -1), [0, 1, 2, 11, 3, 11]
    cases = [(forwards, False, 0, {}), (backwards, False, 1, {"sum_format": "fp32"}), (shared, True, None, {})]
    for order, is_reentrant, first_overlap, options in cases:
        tower = Tower(order, is_reentrant).to(device())
        reference, model = Reference(copy.deepcopy(tower)), DistributedDataParallel(tower, bucket_cap_mb=5e-5)
        model.register_comm_hook(tower.events, hook)
        stepper = fs.Stepper(optimizer := adamw(model.parameters()), accumulate=2, model=model, **options)
        first, kept = tower.layers[0].weight, []
        optimizer.register_step_pre_hook(lambda *_, w=first, kept=kept: kept.append((w.grad.detach(), w.grad.clone())))
        for window in range(3):
            tower.events.clear()
            feed(stepper, model, 2 * window)
            assert tower.events == ["end"]
            tower.events.clear()
            feed(stepper, model, 2 * window + 1)
            assert tower.events.count("bucket") == 13  # no round was discarded
            if first_overlap is not None and window >= first_overlap:
                assert tower.events.index("end") / 13 >= 0.7
            reference.step([batch(2 * window + k, rank) for k in (0, 1) for rank in RANKS])
        reference.check(model, atol=1e-5)
        assert len(kept) == 3 and all(torch.equal(*pair) for pair in kept)  # no later round has reused their memory
        assert tower.layers[12].weight.grad is None


def on_two():
    narrow_sums()
    sums_of_shards()
    updates_in_backward()
    overlap()


def test_sums_in_backward_and_overlap_on_two_ranks():
    on_ranks(2, on_two)


def under_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))

    def build():
        model = network(width=8)[:3]
        parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return fully_shard(model, mesh=mesh["data"])

    for options in ({"shard_sums": True, "drop_nonfinite": True}, {"shard_sums": True, "sum_format": "fp32"}):
        model, reference = build(), Reference(network(width=8)[:3])
        stepper = fs.Stepper(adamw(model.parameters()), accumulate=2, model=model, **options)
        for index in range(2):
            feed(stepper, model, index, mesh["data"].get_local_rank())
        reference.step([batch(index, rank) for index in range(2) for rank in RANKS])
        reference.check(model)
    with pytest.raises(ValueError, match=r"drop_nonfinite.*tensor parallelism.*shard_sums"):
        fs.Stepper(adamw(model.parameters()), accumulate=2, model=model, drop_nonfinite=True)


def test_sums_of_shards_under_tensor_parallelism():
    on_ranks(4, under_tensor_parallelism)
