"""Norms and verdicts over DTensors, and over ranks that hold different parameters."""

import io
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from world import Reference, adamw, assert_same_everywhere, batch, loss_of, network, on_ranks, shard, whole

import fusedstep as fs


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += "c10d" in function.namespace
        return function(*args, **(kwargs or {}))


def mixed_placements(shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
    if mesh.ndim == 1:
        placings = [None, *((mesh, [p]) for p in (Shard(0), Shard(1), Replicate()))]
    else:
        pairs = [(Shard(0), Shard(1)), (Shard(0), Shard(0)), (Replicate(), Shard(0)), (Replicate(), Replicate())]
        placings = [None, *((mesh, pair) for pair in pairs), (mesh["a"], [Shard(0)]), (mesh["b"], [Shard(1)])]
    cases = [(size, placing) for size in [(5, 7), (1, 3)] for placing in placings]

    def place(tensor, placing):
        return tensor.clone() if placing is None else distribute_tensor(tensor.clone(), *placing, src_data_rank=None)

    for make in [
        lambda params: adamw(params, stats=True),
        lambda params: adamw(params, clip=fs.clip.GlobalNorm(0.1, p=math.inf), stats=True),
        lambda params: adamw(params, clip=fs.clip.GlobalNorm(0.1, p=3), ema=0.9),
        lambda params: adamw(params, clip=fs.clip.PerTensorNorm(0.1)),
        lambda params: fs.NovoGrad(params, lr=0.1),
    ]:
        torch.manual_seed(0)
        alone = [Parameter(torch.randn(size)) for size, _ in cases]
        spread = [Parameter(place(p.detach(), placing)) for p, (_, placing) in zip(alone, cases, strict=True)]
        one, many = make(alone), make(spread)
        for _ in range(3):
            for p, q, (size, placing) in zip(alone, spread, cases, strict=True):
                p.grad = torch.randn(size)
                q.grad = place(p.grad, placing)
            one.step()
            versions = [q._version for q in spread]
            with Collectives() as collectives:
                many.step()
            assert collectives.count == mesh.ndim * (2 if many.report.tensors else 1)
            assert all(q._version > version for q, version in zip(spread, versions, strict=True))
            assert many.report.backends == ("numba",)
            assert many.report.grad_norm == pytest.approx(one.report.grad_norm, rel=1e-12)
            for name, stats in one.report.tensors.items():
                assert vars(many.report.tensors[name]) == pytest.approx(vars(stats), rel=1e-6)
        torch.testing.assert_close(
            [whole(many.master(q)) for q in spread], [p.detach() for p in alone], rtol=0, atol=1e-6
        )

    if dist.get_rank() == dist.get_world_size() - 1:
        spread[0].grad[0, 0] = math.nan  # in a plain tensor, on one rank
    with pytest.warns(RuntimeWarning, match="group0.0"):
        many.step()
    assert many.report.nonfinite == ("group0.0",)

    spread[1].grad = DTensor.from_local(torch.ones(5, 7), mesh, [Partial()] * mesh.ndim)
    with pytest.raises(ValueError, match=r"group0\.1.*Partial"):
        many.step()
    with pytest.raises(ValueError, match=r"group0\.0.*Partial"):
        fs.SGD([Parameter(spread[1].grad)]).step()


@pytest.mark.parametrize("shape", [(2,), (2, 2)])
def test_every_placement_counts_each_element_once_in_one_collective_a_dimension(shape):
    on_ranks(math.prod(shape), mixed_placements, shape)


def idle_rank_and_spike():
    model = shard(network())
    optimizer = adamw(model.parameters(), spike_guard=fs.SpikeGuard(warmup=3))
    for index, reason in enumerate([None, None, None, "spike", None]):
        loss_of(model, *batch(0, dist.get_rank())).backward()
        if reason and dist.get_rank() == 1:
            model[0].weight.grad.to_local().mul_(1e6)
        if index == 4 and dist.get_rank() == 1:
            optimizer.zero_grad()
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.report.reason == reason
        assert_same_everywhere([optimizer.report.grad_norm, optimizer.report.step])
    with optimizer.predicted(2):
        ahead = whole(model[0].weight)
    assert not torch.equal(ahead, whole(model[0].weight))


def test_ranks_agree_on_a_spike_and_go_on_when_one_has_no_gradients():
    on_ranks(2, idle_rank_and_spike)


def zero_redundancy():
    def make(model):
        groups = [{"params": list(model.parameters())[:-1]}, {"params": list(model.parameters())[-1:]}]
        keywords = {"lr": 0.01, "eps": 1e-3, "clip": 0.1, "schedule": lambda step: 1.0, "norm_group": dist.group.WORLD}
        return ZeroRedundancyOptimizer(groups, fs.AdamW, **keywords)

    model, reference = network(), Reference()
    optimizer = make(model)
    for index in range(5):
        if index == 3:
            file = io.BytesIO()
            for rank in range(2):
                optimizer.consolidate_state_dict(to=rank)
                if rank == dist.get_rank():
                    torch.save(optimizer.state_dict(), file)
            file.seek(0)
            optimizer = make(model)
            optimizer.load_state_dict(torch.load(file, weights_only=True))
        model.zero_grad()
        loss_of(model, *batch(index, 0)).backward()
        with Collectives() as collectives:
            optimizer.step()
        reference.step([batch(index, 0)])
        reference.check(model)
        assert optimizer.optim.report.grad_norm == pytest.approx(reference.grad_norm, rel=1e-5)
        assert optimizer.optim.report.step == index + 1
        assert collectives.count == 1 + len(list(model.parameters()))  # ours, and ZeRO's broadcasts


def test_norm_group_gives_zero_redundancy_the_true_norm_across_a_resume():
    on_ranks(2, zero_redundancy)


def stages():
    """Each rank updates its own layers only, as a pipeline's stages do."""
    model, reference = network(), Reference()
    own = list((model[:2] if dist.get_rank() == 0 else model[2:]).parameters())
    stepper = fs.Stepper(adamw(own, norm_group=dist.group.WORLD), loss_scale=fs.LossScale(init=8))
    for index in range(4):
        model.zero_grad()
        stepper.backward(loss_of(model, *batch(index, 0)))
        if index == 1 and dist.get_rank() == 1:
            own[0].grad[0, 0] = math.inf
        report = stepper.step()
        assert (report.applied, report.loss_scale) == (index != 1, 8 if index < 2 else 4)
        if report.applied:
            reference.step([batch(index, 0)])
        for k, param in enumerate(model.parameters()):
            dist.broadcast(param.detach(), src=int(k >= 2))
        reference.check(model)


def test_norm_group_gives_stages_one_norm_and_one_verdict():
    on_ranks(2, stages)
