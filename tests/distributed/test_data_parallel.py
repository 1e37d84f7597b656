"""A Stepper on DDP and on FSDP2, against one process on the joined batch."""

import io
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, _fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from world import Reference, adamw, assert_same_everywhere, batch, loss_of, network, on_ranks, shard, whole

import fusedstep as fs


def wrap(kind, model):
    """The wrapped model, and a list that grows by one whenever the first layer's gradients are sent."""
    sends = []
    if kind.startswith("ddp"):
        options = {"ddp-unused": {"find_unused_parameters": True}, "ddp-views": {"gradient_as_bucket_view": True}}
        options["ddp-static"] = {"static_graph": True}
        model = DistributedDataParallel(model, **options.get(kind, {}))
        hook = default_hooks.fp16_compress_hook if kind == "ddp-fp16" else default_hooks.allreduce_hook

        def counting(state, bucket):
            sends.append(bucket.index())
            return hook(state, bucket)

        model.register_comm_hook(None, counting)
        return model, sends
    group, original = _fully_shard._fsdp_param_group, _fully_shard._fsdp_collectives.foreach_reduce

    def reduce(params, *args, **keywords):
        sends.extend(0 for param in params if param._orig_size == (7, 5))
        return original(params, *args, **keywords)

    group.foreach_reduce = reduce
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")) if kind == "hsdp" else None
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float64 if kind == "fsdp-wide" else None)
    return shard(model, mesh, mp_policy=policy), sends


def train(kind, accumulate):
    rank, ranks = dist.get_rank(), range(dist.get_world_size())
    model, sends = wrap(kind, network())
    scale = fs.LossScale(init=256)
    stepper = fs.Stepper(adamw(model.parameters()), accumulate=accumulate, model=model, loss_scale=scale)
    reference, index = Reference(), 0
    # Full windows, one with an overflow on one rank, one with an empty micro-batch there, and a short one.
    for event in [None, "overflow", "empty", "short", None]:
        batches, report = [], None
        sends.clear()
        for k in range(max(accumulate - 1, 1) if event == "short" else accumulate):
            index += 1
            sizes = [0 if event == "empty" and r == 1 and k != 1 else None for r in ranks]
            batches += [batch(index, r, sizes[r]) for r in ranks]
            x, y = batch(index, rank, sizes[rank])
            loss = loss_of(model, x, y) * (math.inf if (event, rank, k) == ("overflow", 1, 0) else 1)
            assert report is None
            report = stepper.optimize(loss, weight=len(x))
        report = report or stepper.flush()
        assert sends == [0]
        assert report.applied == (event != "overflow")
        if report.applied:
            reference.step(batches)
            assert report.loss == pytest.approx(reference.loss, rel=1e-3 if kind == "ddp-fp16" else 1e-5)
            assert report.grad_norm == pytest.approx(reference.grad_norm, rel=2e-3 if kind == "ddp-fp16" else 1e-5)
        reference.check(model, atol=1e-4 if kind == "ddp-fp16" else 1e-6)
        assert_same_everywhere([whole(p) for p in model.parameters()] + [report.step, report.loss_scale])
    assert (report.step, report.loss_scale) == (4, 128)
    assert stepper.flush() is None


@pytest.mark.parametrize(
    ("kind", "accumulate"),
    [
        ("ddp", 1),
        ("ddp-static", 1),
        ("fsdp", 1),
        *((kind, 3) for kind in ("ddp", "ddp-unused", "ddp-static", "ddp-fp16", "fsdp", "fsdp-wide")),
    ],
)
def test_ranks_match_one_process_and_send_once_a_window(kind, accumulate):
    on_ranks(2, train, kind, accumulate)


def test_a_two_dimensional_mesh_matches_one_process():
    on_ranks(4, train, "hsdp", 3)


def resume_mid_window(kind):
    def make():
        model, _ = wrap(kind, network())
        return model, fs.Stepper(adamw(model.parameters()), accumulate=4, model=model)

    def feed(model, stepper, indices):
        for index in indices:
            x, y = batch(index, dist.get_rank())
            stepper.optimize(loss_of(model, x, y), weight=len(x))
        stepper.flush()
        return [whole(p) for p in model.parameters()]

    for last in (6, 9):  # the loaded window is flushed at once, or filled up
        model, stepper = make()
        for index in range(6):
            x, y = batch(index, dist.get_rank())
            stepper.optimize(loss_of(model, x, y), weight=len(x))
        file = io.BytesIO()
        torch.save((model.state_dict(), stepper.state_dict()), file)
        expected = feed(model, stepper, range(6, last))
        model, stepper = make()
        file.seek(0)
        weights, state = torch.load(file, weights_only=True)
        model.load_state_dict(weights)
        stepper.load_state_dict(state)
        torch.testing.assert_close(feed(model, stepper, range(6, last)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_half_filled_window_resumes(kind):
    on_ranks(2, resume_mid_window, kind)


def uneven_ends():
    rank, model, reference = dist.get_rank(), network(), Reference()
    model.register_buffer("shared", torch.zeros(1))
    model = DistributedDataParallel(model)
    stepper, index = fs.Stepper(adamw(model.parameters()), accumulate=3, model=model), 0
    for counts in [(3, 3), (2, 0), (3, 2), (1, 2)]:
        index += 3
        report = None
        for k in range(counts[rank]):
            x, y = batch(index + k, rank)
            report = stepper.optimize(loss_of(model, x, y), weight=len(x))
        assert (report or stepper.flush()).applied
        reference.step([batch(index + k, r) for r in range(2) for k in range(counts[r])])
        reference.check(model)

    stepper.backward(loss_of(model, *batch(0, rank, size=0)), weight=0)
    assert stepper.flush().reason == "no gradients"
    reference.check(model)

    x, y = batch(50, rank)
    gradients = torch.autograd.grad(stepper.scale(loss_of(model, x, y)), list(model.parameters()))
    stepper.apply_gradients(zip(gradients, model.parameters(), strict=True), weight=len(x))
    assert stepper.flush().loss is None
    reference.step([batch(50, r) for r in range(2)])
    reference.check(model)


def test_ddp_ranks_may_end_unevenly_or_bring_their_own_gradients():
    on_ranks(2, uneven_ends)


def stochastic_replicas():
    model = DistributedDataParallel(network(torch.bfloat16, width=80))
    before = [p.detach().clone() for p in model.parameters()]
    torch.manual_seed(dist.get_rank())
    optimizer = adamw(model.parameters(), lr=1e-4, eps=1e-8, master_weights="stochastic", state_format="int8")
    stepper = fs.Stepper(optimizer, accumulate=2, model=model)
    for index in range(7):
        x, y = batch(index, dist.get_rank())
        stepper.optimize(loss_of(model, x, y), weight=len(x))
    stepper.flush()
    assert not torch.equal(before[2], list(model.parameters())[2])
    assert_same_everywhere([list(model.parameters()), optimizer.state_dict()["state"]])


def test_replicas_stay_equal_with_stochastic_rounding():
    on_ranks(2, stochastic_replicas)


def mixed_precision():
    """The gradients 256, 1, 1.5 and -256 sum to 2.5 in fp32, and to 2 in bf16."""
    for dtype, scale in [(torch.bfloat16, 1), (torch.float16, 2**16)]:
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        model = shard(nn.Sequential(nn.Linear(1, 2, bias=False)), mp_policy=policy)
        stepper = fs.Stepper(fs.SGD(model.parameters()), accumulate=4, model=model)
        for x in (256, 1, 1.5, -256):
            report = stepper.optimize(model(torch.tensor([[x / 1024]])).float().mean())
        assert (report.loss_scale, report.grad_norm) == (scale, pytest.approx(2.5 / 1024 / 8 * 2**0.5, rel=1e-6))


def test_fsdp_mixed_precision_sums_in_its_reduce_dtype_and_scales_fp16():
    on_ranks(2, mixed_precision)


def averages_and_mixed_tensors():
    x, y = batch(0, 0)
    losses = []
    for model in (network(), shard(network())):
        optimizer = adamw(model.parameters(), ema=0.9)
        stepper, seen = fs.Stepper(optimizer), []
        for _ in range(2):
            seen.append(stepper.optimize(loss_of(model, x, y)).loss)
            with torch.no_grad():
                seen.append(loss_of(model, x, y).item())
                with optimizer.averaged():
                    seen.append(loss_of(model, x, y).item())
        losses.append(seen)
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)

    plain = nn.Parameter(torch.zeros(3))
    split = nn.Parameter(distribute_tensor(torch.ones(3), init_device_mesh("cpu", (2,)), [Shard(0)]))
    stepper = fs.Stepper(fs.SGD([plain, split], lr=1), accumulate=3)
    for k in (1, 2, 3):
        report = stepper.optimize(k * (plain.sum() + split.sum().full_tensor()))
    assert (report.loss, plain.tolist(), whole(split).tolist()) == (6, [-2] * 3, [-1] * 3)


def test_fsdp_follows_averaged_weights_and_dtensors_accumulate_beside_plain_tensors():
    on_ranks(2, averages_and_mixed_tensors)


def refusals():
    from torch.distributed.fsdp import FullyShardedDataParallel

    ddp, sharded = DistributedDataParallel(network()), shard(network())
    for option, value in {
        "in_backward": True,
        "sum_format": "bf16",
        "offload_sums": True,
        "drop_nonfinite": True,
    }.items():
        for model in (ddp, sharded):
            with pytest.raises(ValueError, match=f"{option}.* does not work with several ranks and no model="):
                fs.Stepper(fs.SGD(model.parameters()), **{option: value})
    with pytest.raises(ValueError, match="in_backward=True does not work with DDP"):
        fs.Stepper(fs.SGD(ddp.parameters()), model=ddp, in_backward=True)
    for model in (ddp, None):
        with pytest.raises(ValueError, match=r"shard_sums=True needs model=.*fully_shard"):
            fs.Stepper(fs.SGD(ddp.parameters()), model=model, accumulate=2, shard_sums=True)
    with pytest.raises(ValueError, match="drop_nonfinite=True does not work with norm_group"):
        fs.Stepper(
            fs.SGD((stage := network()).parameters(), norm_group=dist.group.WORLD), model=stage, drop_nonfinite=True
        )
    with pytest.warns(RuntimeWarning, match="model="):
        fs.Stepper(fs.SGD(ddp.parameters())).optimize(loss_of(ddp, *batch(0, 0)), weight=3)

    with pytest.raises(ValueError, match="DDP"):
        fs.Stepper(fs.SGD(ddp.parameters()), model=ddp.module, in_backward=True)
    composed = replicate(network())
    with pytest.raises(ValueError, match="replicate"):
        fs.Stepper(fs.SGD(composed.parameters()), model=composed, accumulate=2)

    for use_orig_params in (False, True):
        old = FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
        with pytest.raises(ValueError, match="FSDP1"):
            fs.SGD(old.parameters()).step()
        with pytest.raises(ValueError, match="FSDP1"):
            fs.Stepper(fs.SGD(old.parameters()), model=old)


def test_what_is_not_supported_is_refused_by_name():
    on_ranks(2, refusals)
