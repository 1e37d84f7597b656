"""A torch that lacks a private name of DDP, FSDP2 or DTensor gives one clear error, before anything changes."""

import contextlib
import re
from operator import attrgetter

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from world import Reference, adamw, batch, loss_of, network, on_ranks, shard

import fusedstep as fs
from fusedstep.compat import internals
from fusedstep.parallel import fsdp, reducer


@contextlib.contextmanager
def refused_without(owner, path):
    """Deletes a name, wherever it is defined, and expects the error that names it."""
    parent, _, name = path.rpartition(".")
    owner = attrgetter(parent)(owner) if parent else owner
    kinds = owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
    with pytest.MonkeyPatch.context() as patch:
        for holder in kinds:
            if name in getattr(holder, "__dict__", ()):
                patch.delattr(holder, name)
        message = rf"^torch {re.escape(torch.__version__)} lacks .*\b{name}\b.* torch 2\.11 to 2\.16"
        with pytest.raises(RuntimeError, match=message):
            yield


def assert_trains(model, optimizer):
    stepper, reference = fs.Stepper(optimizer, accumulate=2, model=model), Reference()
    for index in range(2):
        x, y = batch(index, 0)
        stepper.optimize(loss_of(model, x, y), weight=len(x))
    reference.step([batch(0, 0), batch(1, 0)])
    reference.check(model)


def names_of_ddp():
    model = DistributedDataParallel(network(), static_graph=True)
    optimizer = adamw(model.parameters())
    names = [(model, name) for name in (*reducer.WRAPPER_NAMES, *reducer.STATIC_GRAPH_NAMES)]
    names += [(model.reducer, name) for name in reducer.REDUCER_NAMES]
    for owner, name in [*names, (dist.ProcessGroup, "_device_types")]:
        with refused_without(owner, name):
            fs.Stepper(optimizer, accumulate=2, model=model)
        assert not model._forward_pre_hooks
        assert model.require_backward_grad_sync
    assert_trains(model, optimizer)


def names_of_fsdp():
    model = shard(network())
    optimizer, state = adamw(model.parameters()), model._get_fsdp_state()
    [unit] = fsdp._units(model)
    names = [(model, name) for name in fsdp.MODULE_NAMES]
    names += [(state, name) for name in fsdp.STATE_NAMES]
    names += [(unit, name) for name in fsdp.UNIT_NAMES]
    names += [(unit.fsdp_params[0], name) for name in (*fsdp.MANAGED_NAMES, *fsdp.MANAGED_CLASS_NAMES)]
    if hasattr(FSDPModule, "finalize_backward"):
        names += [(model, name) for name in fsdp._FsdpFrom215.MODULE_NAMES]
        names += [(state, name) for name in fsdp._FsdpFrom215.STATE_NAMES]
        names += [(unit, name) for name in fsdp._FsdpFrom215.UNIT_NAMES]
    else:
        names += [(state, name) for name in fsdp._FsdpUpTo214.STATE_NAMES]
    for owner, name in [*names, *((torch, name) for name in fsdp.TORCH_NAMES)]:
        with refused_without(owner, name):
            fs.Stepper(optimizer, accumulate=2, model=model)
    assert_trains(model, optimizer)


def names_of_dtensors():
    params = list(shard(network()).parameters())
    for param in params:
        param.grad = torch.ones_like(param)
    before = [param.to_local().clone() for param in params]
    names = [(params[0], "_local_tensor")]
    names += [(torch.distributed.tensor, name) for name in internals.DTENSOR_MODULE_NAMES]
    for owner, name in names:
        with refused_without(owner, name):
            adamw(params).step()
    torch.testing.assert_close([param.to_local() for param in params], before, rtol=0, atol=0)
    with refused_without(params[0], "_spec"):  # torch's own DTensor cannot take a step without it
        internals.require_dtensor(params[0])


@pytest.mark.parametrize("check", [names_of_ddp, names_of_fsdp, names_of_dtensors])
def test_a_missing_name_is_refused_before_anything_changes(check):
    on_ranks(1, check)
