"""Rules with several passes, over ranks."""

import contextlib
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from flaky import FAILURES, Flaky
from test_sharded_norms import Collectives
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn import Parameter
from torch.nn.parallel import DistributedDataParallel
from twin import RULES
from world import assert_same_everywhere, batch, loss_of, network, on_ranks, run_all, shard, whole

import fusedstep as fs
from fusedstep.engine import buckets
from fusedstep.optimizer import engine_of
from fusedstep.parallel import owners
from fusedstep.rules.newton_schulz import NewtonSchulz

SHAPES = [(7, 12), (7, 12), (1, 5), (9, 4), (3, 4, 6), (4, 3, 5)]
CASES = [
    *((name, RULES[name]) for name in ("Adafactor", "Lamb", "Lars", "AdamWScheduleFree")),
    ("Prodigy", RULES["Prodigy"] | {"slice_p": 5}),
    ("AdamW", {"lr": 0.1, "caution": True}),
    ("Muon", {"lr": 0.05}),
    ("Muon", {"lr": 0.05, "batched": True, "beta2": 0.9, "caution": True}),
    ("Muon", {"lr": 0.05, "batched": True, "normuon": "longer_side", "eps": 1e-30}),
]


def counting_matrices():
    seen, call = [], NewtonSchulz.__call__
    NewtonSchulz.__call__ = lambda self, x: (seen.append(len(x)), call(self, x))[1]
    return seen


def over_ranks(number):
    dist.all_reduce(total := torch.tensor(number))
    return total.item()


def uneven_shards():
    mesh, seen = init_device_mesh("cpu", (dist.get_world_size(),)), counting_matrices()

    def place(tensor, dim=0):
        return distribute_tensor(tensor.detach().clone(), mesh, [Shard(dim)], src_data_rank=None)

    for name, options in CASES:
        torch.manual_seed(0)
        alone = [Parameter(torch.randn(shape)) for shape in SHAPES]
        spread = [Parameter(place(p)) for p in alone]
        one, many = (getattr(fs, name)(params, **options, clip=1.0, stats=True) for params in (alone, spread))
        for step in range(3):
            for k, (p, q) in enumerate(zip(alone, spread, strict=True)):
                p.grad = None if (k, step) == (1, 1) else torch.randn_like(p)
                q.grad = None if p.grad is None else place(p.grad)
            one.step()
            seen.clear()
            with Collectives() as collectives, mock.patch.object(owners, "deal", wraps=owners.deal) as deal:
                many.step()
        assert not deal.called  # a steady step does not deal the matrices again
        if options == {"lr": 0.05}:  # the norm, there and back, and the statistics
            assert (collectives.count, over_ranks(sum(seen))) == (4, len(SHAPES))
        if name == "AdamWScheduleFree":
            one.eval(), many.eval()
        torch.testing.assert_close(list(map(whole, spread)), list(map(whole, alone)), rtol=0, atol=3e-6, msg=name)


def train(model, stepper, steps, ranks):
    for index in steps:
        batches = [batch(index, rank, size=4) for rank in ranks]
        stepper.optimize(sum(loss_of(model, *each) for each in batches) / len(batches))


def whole_models():
    seen, rank, everyone = counting_matrices(), [dist.get_rank()], range(dist.get_world_size())
    overrides = {"0.weight": "muon"}
    for make in (
        lambda model: fs.Muon.for_model(model, 0.02, overrides=overrides, beta2=0.9, adamw={"eps": 1e-3}, clip=0.1),
        lambda model: fs.Adafactor(model.named_parameters(), lr=0.05),
        lambda model: fs.Prodigy(model.named_parameters(), d0=1e-2, eps=1e-3),
    ):
        alone = network(width=9)
        train(alone, fs.Stepper(make(alone)), range(4), everyone)
        expected = list(map(whole, alone.parameters()))

        replicated = DistributedDataParallel(network(width=9))
        stepper = fs.Stepper(make(replicated), model=replicated)
        seen.clear()
        train(replicated, stepper, range(4), rank)
        assert over_ranks(sum(seen)) in (0, 4 * 2)
        assert_same_everywhere(found := list(map(whole, replicated.parameters())))
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)

        sharded = shard(network(width=9))
        train(sharded, fs.Stepper(optimizer := make(sharded), model=sharded), range(2), rank)
        full, file = StateDictOptions(full_state_dict=True), io.BytesIO()
        torch.save(get_optimizer_state_dict(sharded, optimizer, options=full), file)
        file.seek(0)
        sharded.zero_grad()
        set_optimizer_state_dict(sharded, resumed := make(sharded), torch.load(file), options=full)
        train(sharded, fs.Stepper(resumed, model=sharded), range(2, 4), rank)
        torch.testing.assert_close(list(map(whole, sharded.parameters())), expected, rtol=0, atol=2e-5)


def experts_that_ddp_ignores():
    model = network(width=9)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["2.weight"])
    replicated, own = DistributedDataParallel(model), Parameter(model[2].weight.detach().clone())
    loss_of(replicated, *batch(0, dist.get_rank())).backward()
    own.grad = model[2].weight.grad
    fs.Muon.for_model(replicated, 0.02, overrides={"0.weight": "muon"}).step()
    fs.Muon([own], 0.02, adjust_lr_fn="match_rms_adamw").step()
    torch.testing.assert_close(model[2].weight, own)
    assert_same_everywhere(whole(model[0].weight))


def test_only_what_ddp_keeps_equal_is_shared():
    on_ranks(2, experts_that_ddp_ignores)


def test_uneven_shards_equal_one_process():
    on_ranks(2, uneven_shards)


def test_ddp_and_a_resumed_fsdp2_run_equal_one_process():
    on_ranks(2, whole_models)


def ranks_that_differ():
    """Each rank has gradients for other matrices. What a rank lacks counts as zeros, and is not updated."""
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    for name, options in [("Muon", {"lr": 0.05, "weight_decay": 0}), ("Adafactor", {"lr": 0.05})]:
        torch.manual_seed(0)
        alone = [Parameter(torch.randn(6, 4)) for _ in range(3)]
        spread = [Parameter(distribute_tensor(p.detach().clone(), mesh, [Shard(0)])) for p in alone]
        start, own = [p.detach().clone() for p in alone], slice(3 * rank, 3 * rank + 3)
        for k, (p, q) in enumerate(zip(alone[:2], spread, strict=False)):
            p.grad = torch.randn(6, 4) * (torch.arange(6) // 3 == k)[:, None]
            q.grad = distribute_tensor(p.grad, mesh, [Shard(0)], src_data_rank=None) if k == rank else None
        one, many = (getattr(fs, name)(params, **options) for params in (alone, spread))
        one.step(), many.step()
        for k, q in enumerate(spread):
            assert torch.equal(q.to_local(), start[k][own]) == (k != rank)
        if name == "Muon":
            torch.testing.assert_close(spread[rank].to_local(), alone[rank][own])
        many.zero_grad()
        if rank == 0:
            spread[2].grad = torch.ones_like(spread[2])
        assert many.step() is None and many.report.step == 2


def a_matrix_function_raises_on_its_owner():
    mesh = init_device_mesh("cpu", (2,))
    params = [Parameter(distribute_tensor(torch.ones(shape), mesh, [Shard(0)])) for shape in [(6, 4), (6,)]]
    optimizer = Flaky(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    before, FAILURES[:] = list(map(whole, params)), [True]
    with pytest.raises(RuntimeError, match="singular" if dist.get_rank() == 0 else "raised on another rank"):
        optimizer.step()
    torch.testing.assert_close(list(map(whole, params)), before, rtol=0, atol=0)
    FAILURES.clear()
    optimizer.step()
    assert optimizer.report.step == optimizer.state[params[1]]["step"] == 2


def one_rank_records_anew():
    def model():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(4)))

    shared, alone = model(), model()
    wrapped = torch.nn.parallel.DistributedDataParallel(shared, find_unused_parameters=True)
    many = fs.Stepper(fs.Muon(shared.parameters(), lr=0.1, ns_dtype="float64"), model=wrapped)
    one = fs.Stepper(fs.Muon(alone.parameters(), lr=0.1, ns_dtype="float64"))
    for k in range(6):
        shared[0].requires_grad_(k < 2), alone[0].requires_grad_(k < 2)
        for param in shared.parameters() if k == 4 and dist.get_rank() == 0 else ():
            param.data = param.data.clone()
        x = torch.randn(16, 8)
        many.optimize(wrapped(x).square().mean()), one.optimize(alone(x).square().mean())
    torch.testing.assert_close(list(shared.parameters()), list(alone.parameters()))


def local_steps():
    """Replicas share the work only while they have the same matrices, whatever the wrapper has done."""
    seen, rank = counting_matrices(), dist.get_rank()
    models = [torch.nn.Sequential(*(torch.nn.Linear(8, 8, bias=False) for _ in range(2))) for _ in range(2)]
    wrapped = DistributedDataParallel(models[0])
    models[1].load_state_dict(models[0].state_dict())
    shared, alone = (fs.Muon.for_model(model, 0.1, overrides={"*": "muon"}) for model in (wrapped, models[1]))
    torch.manual_seed(rank)

    def step(context=contextlib.nullcontext, edit=lambda gradient: None):
        shared.zero_grad()
        with context():
            wrapped(torch.randn(4, 8)).square().mean().backward()
        for ours, theirs in zip(*(model.parameters() for model in models), strict=True):
            edit(ours.grad)
            theirs.grad = ours.grad.clone()
        alone.step()
        seen.clear()
        with Collectives() as collectives:
            shared.step()
        torch.testing.assert_close(*(list(model.parameters()) for model in models))
        return sum(seen), collectives.count

    assert step() == (1, 2)
    for optimizer in (shared, alone):
        optimizer.state.clear()
    assert step(edit=lambda gradient: gradient.mul_(1 - 2 * rank)) == (2, 1)
    for _ in range(1 + rank):
        assert step(wrapped.no_sync) == (2, 0)
    assert step() == (2, 1)  # their momenta differ now


def experts_and_overlap():
    mesh = init_device_mesh("cpu", (2,))

    def stepped(shapes, **options):
        params = [Parameter(distribute_tensor(torch.randn(shape), mesh, [Shard(0)])) for shape in shapes]
        optimizer = fs.Muon(params, **options)
        for param in params:
            param.grad = torch.ones_like(param)
        with Collectives() as collectives:
            optimizer.step()
        return collectives.count, [item.name.split()[0] for item in engine_of(optimizer).plan.items]

    assert stepped([(4, 6, 8), (3, 8, 8)], batched=True, eps=1e-30)[0] == 1  # the norm
    with mock.patch.object(buckets, "_CPU_BUCKET", 64):
        words = [word for word in stepped([(8, 8)] * 6)[1] if word in ("send", "NewtonSchulz", "receive")]
    assert "".join(word[0] for word in words) == "ssNsNrNrr"


def prodigy_with_an_idle_rank():
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    both = [Parameter(torch.randn(6, dtype=torch.float64)) for _ in range(2)]
    own, split = Parameter(both[rank].detach().clone()), Parameter(distribute_tensor(torch.randn(6), mesh, [Shard(0)]))
    one, many = fs.Prodigy(both, d0=1e-3), fs.Prodigy([own], d0=1e-3, norm_group=dist.group.WORLD)
    sharded = fs.Prodigy([split], d0=1e-3)
    for step in range(12):
        for owner, param in [*enumerate(both), (rank, own), (rank, split)]:
            param.grad = None if owner and step % 2 else param.detach() - 3
        one.step(), many.step(), sharded.step()
        assert_same_everywhere(sharded.param_groups[0]["d"])
    assert many.param_groups[0]["d"] == pytest.approx(one.param_groups[0]["d"], rel=1e-12)
    assert min(many.param_groups[0]["d"], sharded.param_groups[0]["d"]) > 2e-3
    torch.testing.assert_close(own, both[rank], rtol=0, atol=1e-12)

    sideways = Parameter(distribute_tensor(torch.randn(4, 4), mesh, [Shard(1)]))
    sideways.grad = torch.ones_like(sideways)
    with pytest.raises(ValueError, match=r"slice_p.*ranges of rows only"):
        fs.Prodigy([sideways], slice_p=3).step()


def test_ranks_that_differ_freeze_fail_or_step_alone():
    on_ranks(
        2,
        run_all,
        ranks_that_differ,
        prodigy_with_an_idle_rank,
        one_rank_records_anew,
        a_matrix_function_raises_on_its_owner,
        local_steps,
    )


def test_whole_experts_do_not_travel_and_buckets_overlap():
    on_ranks(2, experts_and_overlap)
