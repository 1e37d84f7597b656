"""Wrappers that split an optimizer's parameters: torch's ZeRO is right, and DeepSpeed's way is refused by name."""

import contextlib
import functools
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from twin import RULES, SOAP, gradients_for, parameter, step_with
from world import Reference, assert_same_everywhere, batch, loss_of, network, on_ranks, run_all, whole

import fusedstep as fs


def plain_loops():
    """The third rank gets only a vector in one case, and nothing in the other."""
    cases = [(name, RULES[name]) for name in ("AdamW", "Lamb", "Prodigy")] + [("SOAP", SOAP)]
    for (name, options), shapes in zip(cases * 2, [[(4, 9), (4, 8), (5,)]] * 4 + [[(4, 9), (7,)]] * 4, strict=True):
        torch.manual_seed(0)
        alone = [parameter(*shape, dtype=torch.float64) for shape in shapes]
        shared = [torch.nn.Parameter(param.detach().clone()) for param in alone]
        one = getattr(fs, name)(alone, **options, clip=1.0)
        zero = ZeroRedundancyOptimizer(shared, functools.partial(getattr(fs, name), clip=1.0), **options)
        for step in range(4):
            gradients = gradients_for(alone)
            if step == 2:
                gradients[0][0, 0] = math.inf
            with pytest.warns(RuntimeWarning) if step == 2 else contextlib.nullcontext():
                warnings.filterwarnings("ignore", "the step found no gradients")
                step_with(one, gradients), step_with(zero, gradients)
            assert (zero.optim.report.reason, zero.optim.report.step) == (one.report.reason, one.report.step)
        torch.testing.assert_close(shared, alone, rtol=0, atol=1e-12)


def under_a_stepper():
    def build(**options):
        model = DistributedDataParallel(network())
        zero = ZeroRedundancyOptimizer(model.parameters(), fs.AdamW, lr=0.02, eps=1e-3, clip=0.1)
        schedule = torch.optim.lr_scheduler.ConstantLR(zero, 0.5, 100)
        return model, zero, schedule, fs.Stepper(zero, accumulate=2, model=model, **options)

    (model, zero, schedule, stepper), reference = build(), Reference()
    for window in range(3):
        if window == 2:
            zero.consolidate_state_dict()
            saved = [(model.state_dict(), stepper.state_dict()) if dist.get_rank() == 0 else None]
            dist.broadcast_object_list(saved)
            model, zero, schedule, stepper = build(sum_format="fp32")
            model.load_state_dict(saved[0][0])
            stepper.load_state_dict(saved[0][1])
        for k in (2 * window, 2 * window + 1):
            x, y = batch(k, dist.get_rank())
            report = stepper.optimize(loss_of(model, x, y), weight=len(x))
        schedule.step()
        reference.step([batch(k, rank) for k in (2 * window, 2 * window + 1) for rank in range(3)])
        assert (report.step, report.lr) == (window + 1, (0.01,))
        assert (report.grad_norm, report.clip_factor) == pytest.approx(
            (reference.grad_norm, 0.1 / reference.grad_norm), rel=1e-4
        )
        assert all(param.grad is None for param in model.parameters())
    reference.check(model)
    assert_same_everywhere(list(map(whole, model.parameters())))


def test_zero_equals_one_process():
    on_ranks(3, run_all, plain_loops, under_a_stepper)


def flatten(group):
    group["params"] = [torch.nn.Parameter(torch.cat([p.detach().flatten() for p in group["params"]]).chunk(2)[0])]
    group["params"][0].grad = torch.ones_like(group["params"][0])


@pytest.mark.parametrize(
    "make", [functools.partial(fs.AdamW, clip=1.0), fs.Lamb, fs.Adafactor, fs.NovoGrad, fs.Prodigy]
)
def test_a_flat_shard_is_refused_where_whole_tensors_matter(make):
    optimizer = make(network().parameters())
    flatten(optimizer.param_groups[0])
    with pytest.raises(ValueError, match=r"DeepSpeed.*flat shard"):
        optimizer.step()


def test_one_flat_group_of_plain_adamw_is_right():
    optimizer = fs.AdamW(network().parameters())
    flatten(optimizer.param_groups[0])
    optimizer.step()
    assert optimizer.report.applied


@pytest.mark.parametrize("is_flat", [True, False])
def test_stepping_a_group_at_a_time_is_refused(is_flat):
    model = network()
    loss_of(model, *batch(0, 0)).backward()
    optimizer = fs.AdamW([{"params": model[k].parameters()} for k in (0, 2)], clip=None if is_flat else 1.0)
    groups = optimizer.param_groups
    for group in groups if is_flat else ():
        flatten(group)
    with pytest.raises(ValueError, match="DeepSpeed"):
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
    assert is_flat == (not optimizer.state)
