"""With offload=True the state of GPU weights lives in host memory, and nothing else changes."""

import copy
import gc
import math

import pytest
import simulator
import torch
from torch import nn
from twin import RULES, bits, clones, gradients_for, linear_loss, parameter, skips_quietly, step_with, through_a_file

import fusedstep as fs
from fusedstep.state import pinned

on_a_gpu = pytest.mark.gpu
BF16 = torch.bfloat16
# With the bytes of state that a parameter has.
FORMATS = {
    "fp32": (torch.float32, {}, 8),
    "exact-fp32": (BF16, {}, 10),
    "compact-bf16-ema": (torch.float16, {"master_weights": "compact", "state_format": "bf16", "ema": 0.5}, 9),
    "stochastic-int8": (BF16, {"master_weights": "stochastic", "state_format": "int8"}, 2.125),
}


def arrays(optimizer):
    """Counts stay on the GPU."""
    entries = [optimizer.state.get(param, {}) for group in optimizer.param_groups for param in group["params"]]
    return [entry[key] for entry in entries for key in sorted(entry) if not key.endswith("step")]


def everything(optimizer):
    """The state comes first, so that nothing else has waited for the device before it is read."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return (
        bits(arrays(optimizer)),
        bits(optimizer.state_dict()["state"]),
        bits(params),
        bits(list(map(optimizer.master, params))),
    )


def pair(params, name="AdamW", **options):
    options = RULES[name] | {"clip": 1.0} | options
    return [getattr(fs, name)(clones(params), **options, offload=offload) for offload in (True, False)]


def step_both(optimizers, factor=1, change=lambda gradient: gradient):
    gradients = [change(factor * gradient) for gradient in gradients_for(optimizers[0].param_groups[0]["params"])]
    for optimizer in reversed(optimizers):
        step_with(optimizer, gradients)
    assert everything(optimizers[0]) == everything(optimizers[1])
    assert all(array.is_cpu for array in arrays(optimizers[0]))


@on_a_gpu
@skips_quietly
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("format", FORMATS)
def test_the_same_bits_through_clips_skips_and_checkpoints(format, backend):
    dtype, options, _ = FORMATS[format]
    params = [parameter(*shape, dtype=dtype, device="cuda") for shape in [(130, 129), (5,), (0, 3)]]
    optimizers = pair(params, **options, backend=backend)
    for factor in (math.nan, 1, math.inf, 1e-3):
        step_both(optimizers, factor)
    assert optimizers[0].report.backends == ("triton" if backend == "auto" else "torch",)
    saved = [through_a_file(optimizer.state_dict()) for optimizer in optimizers]
    for optimizer, others in zip(optimizers, reversed(saved), strict=True):
        optimizer.load_state_dict(others)
    assert {array.device.type for array in arrays(optimizers[1])} == {"cuda"}
    assert all(map(pinned.holds, arrays(optimizers[0])))
    step_both(optimizers)
    step_both([copy.deepcopy(optimizers[0]), optimizers[1]])


@on_a_gpu
@pytest.mark.parametrize("kind", ["sparse", "embedding", "channels_last", "gaps", "complex"])
def test_other_gradients_and_layouts(kind):
    dtype = torch.complex64 if kind == "complex" else BF16
    weight = torch.randn(6, 4, 3, 6, dtype=dtype).cuda()
    layouts = {
        "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
        "gaps": lambda t: t[..., ::2],
    }
    groups = [{"params": [nn.Parameter(layouts.get(kind, torch.clone)(weight.clone()))]} for _ in range(2)]
    groups[0]["offload"] = True
    optimizers = [fs.AdamW([group | {"is_embedding": kind == "embedding"}], clip=1.0) for group in groups]
    changes = {"sparse": lambda t: t.to_sparse(1), "channels_last": layouts["channels_last"]}
    for _ in range(2):
        step_both(optimizers, change=changes.get(kind, torch.clone))


@on_a_gpu
def test_one_group_offloads_and_may_change_its_mind():
    params = [parameter(70, device="cuda") for _ in range(2)]
    ours = fs.AdamW([{"params": params[:1], "offload": True}, {"params": params[1:]}], clip=1.0)
    plain = fs.AdamW(clones(params), clip=1.0)
    for places in (["cpu", "cuda"], ["cuda", "cpu"]):
        gradients = gradients_for(params)
        step_with(plain, gradients)
        step_with(ours, gradients)
        assert [ours.state[param]["exp_avg"].device.type for param in params] == places
        assert everything(ours) == everything(plain)
        for group, place in zip(ours.param_groups, places, strict=True):
            group["offload"] = place == "cuda"


@on_a_gpu
@skips_quietly
@pytest.mark.parametrize("mode", [{"accumulate": 2}, {"in_backward": True}], ids=["accumulate", "in_backward"])
def test_a_stepper_with_a_loss_scale(mode):
    params = [parameter(70, dtype=BF16, device="cuda") for _ in range(3)]
    optimizers = pair(params, clip=fs.clip.LaggedNorm(1.0))
    steppers = [fs.Stepper(optimizer, loss_scale=fs.LossScale(init=4), **mode) for optimizer in optimizers]
    for factor in (1, 1, math.inf, 1, 1, 1):
        gradients = [factor * gradient for gradient in gradients_for(params)]
        for optimizer, stepper in zip(optimizers[::-1], steppers[::-1], strict=True):
            stepper.optimize(linear_loss(optimizer.param_groups[0]["params"], gradients))
    assert everything(optimizers[0]) == everything(optimizers[1])
    assert steppers[0].report.loss_scale == 2


@on_a_gpu
def test_masters_averages_and_edits():
    models = [model := nn.Linear(9, 9).to("cuda", BF16), copy.deepcopy(model)]
    optimizers = [fs.AdamW(model.parameters(), ema=0.5, offload=model is models[0]) for model in models]
    value, seen = torch.randn(9, 9), []
    for _ in range(2):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.set_master(model.weight, value)
        step_both(optimizers)
    for model, optimizer in zip(models, optimizers, strict=True):
        optimizer.state[model.bias]["exp_avg"].zero_()
        optimizer.state[model.bias]["exp_avg_sq"] = torch.ones(9, device="cuda")
        with optimizer.averaged():
            averaged = bits(model.weight)
        with optimizer.predicted(2):
            seen.append([averaged, bits(model.weight), bits(optimizer.export(model))])
    assert seen[0] == seen[1]
    assert optimizers[0].export(models[0])["weight"].is_cpu
    step_both(optimizers)


@on_a_gpu
def test_a_captured_step():
    optimizers = pair([parameter(70, device="cuda")], capturable=True)
    step_both(optimizers)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizers[0].step()
    optimizers[1].step()
    graph.replay()
    assert everything(optimizers[0]) == everything(optimizers[1])


@on_a_gpu
@pytest.mark.parametrize("keeps_addresses", [True, False])
def test_state_that_is_dropped_under_a_running_update_waits_for_it(keeps_addresses, monkeypatch):
    monkeypatch.setattr(pinned, "keeps_addresses", lambda: keeps_addresses and torch.version.hip is None)
    params = [parameter(20_000, device="cuda")]
    optimizers, gradients = pair(params), gradients_for(params)
    weights = [optimizer.param_groups[0]["params"][0] for optimizer in optimizers]
    for optimizer in optimizers * 2:
        step_with(optimizer, gradients)
    del optimizers, optimizer
    assert torch.equal(*weights)


@on_a_gpu
@pytest.mark.parametrize("format", FORMATS)
def test_the_gpu_holds_no_state_even_while_it_is_made_or_loaded(format):
    """Real GPUs get a model whose state would be well over the limit. The simulator is too slow for that."""
    dtype, options, size = FORMATS[format]
    count, shape = (24, (64, 128)) if simulator.is_installed() else (12, (4096, 4096))
    params = [nn.Parameter(torch.ones(shape, dtype=dtype, device="cuda")) for _ in range(count)]
    gradients = [torch.ones_like(param) for param in params]
    step_with(fs.AdamW(clones(params[:1]), **options, clip=1.0), gradients[:1])  # the probe
    optimizer = fs.AdamW(params, **options, clip=1.0, offload=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step_with(optimizer, gradients)
    optimizer.load_state_dict(optimizer.state_dict())
    step_with(optimizer, gradients)
    state = sum(array.nbytes for array in arrays(optimizer))
    assert state == size * count * math.prod(shape)
    assert torch.cuda.memory_allocated() - before < state / 8
    assert torch.cuda.max_memory_allocated() - before <= min(state * 0.9, 256 * 2**20)


@on_a_gpu
@pytest.mark.simulated
@pytest.mark.parametrize("format", FORMATS)
def test_the_bytes_that_cross_the_bus_and_those_that_are_pinned(format):
    dtype, options, size = FORMATS[format]
    shapes = [(1025, 128), (513, 64), *[(65, 64)] * 8]  # just over powers of two
    params = [parameter(*shape, dtype=dtype, device="cuda") for shape in shapes]
    gradients, state = gradients_for(params), size * sum(param.numel() for param in params)
    step_with(fs.AdamW(clones(params[-1:]), **options, clip=1.0), gradients[-1:])
    gc.collect()
    with simulator.count() as whole:
        optimizer = fs.AdamW(params, **options, clip=1.0, offload=True)
        with simulator.count() as first:
            step_with(optimizer, gradients)
        assert state <= first.pinned_bytes <= 1.1 * state + 2**17  # the last shared region is partly empty
        with simulator.count() as counts:
            optimizer.step()
        assert (counts.launches, counts.waits, counts.operations) == (5, 0, 0)
        assert [counts.bytes_to_device, counts.bytes_to_host] == [pytest.approx(state, abs=2000)] * 2
        gradients[0][0, 0] = math.nan
        with simulator.count() as skipped:
            optimizer.step()
        assert skipped.bytes_to_device + skipped.bytes_to_host < 2000
        del optimizer
    assert whole.pinned_bytes < 2000


@on_a_gpu
def test_memory_that_cannot_be_pinned_is_an_error_that_loses_nothing(monkeypatch):
    def refuse(size):
        raise OSError("Cannot allocate memory")

    optimizers = pair([parameter(20_000, device="cuda")])
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="offload=True could not pin"):
        patch.setattr(pinned, "_registered", refuse)
        patch.setattr(pinned, "_from_torch", refuse)
        step_both(optimizers[:1])
    step_both(optimizers)


def test_on_cpu_weights_it_changes_nothing():
    optimizers = pair([parameter(70, dtype=BF16)])
    step_both(optimizers)
    assert not any(map(pinned.holds, arrays(optimizers[0])))
    with pytest.raises(ValueError, match="invalid offload"):
        fs.SGD([parameter(1)], offload="cpu")
