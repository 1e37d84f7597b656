"""What the search in test_window_search.py does not reach: DDP's other modes, shared wrappers and refusals."""

import copy
import gc
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from world import Reference, adamw, assert_same_everywhere, batch, loss_of, network, on_ranks, shard, whole

import fusedstep as fs
from fusedstep.util import devices

FINALIZES_BY_CALL = hasattr(FSDPModule, "finalize_backward")  # from torch 2.15 on


def fail(*_):
    raise torch.OutOfMemoryError


def train(model, stepper, reference, windows, accumulate, atol=1e-6, first=0):
    """Windows of unequal weights, each compared with one process."""
    for start in range(first, first + windows * accumulate, accumulate):
        for index in range(start, start + accumulate):
            x, y = batch(index, dist.get_rank())
            report = stepper.optimize(loss_of(model, x, y), weight=len(x))
        assert report.applied
        reference.step([batch(index, rank) for index in range(start, start + accumulate) for rank in range(2)])
        reference.check(model, atol)


def compression():
    """Each hook sees what it would in torch's own loop with `no_sync`, and as often."""

    def power(model):
        """It compresses one tensor here, as its random start follows the order in the buckets."""
        state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2, min_compression_rate=3)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    def halving(model):
        def hook(state, bucket):
            bucket.buffer().div_(2)
            return default_hooks.allreduce_hook(state, bucket)

        model.register_comm_hook(None, hook)

    def builtin(model):
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)

    for register, atol in [(power, 1e-5), (halving, 1e-6), (builtin, 1e-4)]:
        for accumulate, is_static in [(1, False), (2, False), (2, True)]:
            ours, theirs = DDP(network(), static_graph=is_static), DDP(network())
            stepper = fs.Stepper(fs.SGD(ours.parameters(), lr=0.1), accumulate=accumulate, model=ours)
            optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1)
            register(ours), register(theirs)
            for index in range(1, 4 * accumulate + 1):
                data = batch(index, dist.get_rank())
                stepper.optimize(loss_of(ours, *data))
                theirs.require_backward_grad_sync = index % accumulate == 0
                (loss_of(theirs, *data) / accumulate).backward()
                if index % accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
            torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), rtol=0, atol=atol)
            assert_same_everywhere(list(ours.parameters()))


class Reused(nn.Module):
    """What `static_graph` is for: a layer that gets two gradients in one backward, and one that gets none."""

    def __init__(self):
        super().__init__()
        self.layers, self.spare = network(), nn.Linear(2, 2)

    def forward(self, x):
        x = self.layers[0](x)
        for _ in range(2):
            x = checkpoint(self.layers[2], x.tanh(), use_reentrant=True)
        return self.layers[4](x)


class SparseReference(Reference):
    def step(self, batches):
        x, y = (torch.cat(parts) for parts in zip(*batches, strict=True))
        self.optimizer.zero_grad()
        loss_of(self.model, x, y).backward()
        self.optimizer.step()


def static_graphs():
    warnings.filterwarnings("ignore", "You passed find_unused_parameters")
    for finds_unused in (False, True):
        for accumulates in [(3,), (1, 3)]:  # the graph is new to the Stepper that accumulates, or known already
            model = DDP(Reused(), find_unused_parameters=finds_unused, static_graph=True)
            optimizer, reference = adamw(model.parameters()), Reference(Reused())
            for accumulate in accumulates:
                train(model, fs.Stepper(optimizer, accumulate=accumulate, model=model), reference, 3, accumulate)

        model, reference = DDP(network(), find_unused_parameters=finds_unused, static_graph=True), Reference()
        optimizer = adamw(model.parameters())
        for accumulate in (2, 1):
            train(model, fs.Stepper(optimizer, accumulate=accumulate, model=model), reference, 3, accumulate)


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale, self.rows = nn.Parameter(torch.ones(1)), nn.Embedding(4, 1, sparse=True)

    def forward(self, x):
        return self.rows((x > 0).sum(1) % 4) * self.scale


def sparse_tables():
    for options in [{}, {"find_unused_parameters": True}, {"static_graph": True}]:
        model, reference = DDP(Table(), **options), SparseReference(Table())
        reference.optimizer = torch.optim.SGD(reference.model.parameters(), lr=0.1)
        train(model, fs.Stepper(fs.SGD(model.parameters(), lr=0.1), accumulate=2, model=model), reference, 3, 2)


def python_reducer():
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        model, reference = DDP(network()), Reference()
        train(model, fs.Stepper(adamw(model.parameters()), accumulate=2, model=model), reference, 2, 2)


def compiled():
    for accumulate in (1, 2):
        model, reference = torch.compile(DDP(network()), backend="eager", dynamic=True), Reference()
        stepper = fs.Stepper(adamw(model.parameters()), accumulate=accumulate, model=model)
        train(model, stepper, reference, 3, accumulate)
        del stepper
        gc.collect()
        plain_backward_is_reduced(model)


def test_ddps_hooks_and_other_modes():
    on_ranks(2, each, compression, static_graphs, sparse_tables, python_reducer, compiled)


def each(*checks):
    for check in checks:
        check()


def plain_backward_is_reduced(model):
    model.zero_grad()
    loss_of(model, *batch(0, dist.get_rank())).backward()
    assert_same_everywhere([param.grad for param in model.parameters()])
    model.zero_grad()


def the_wrapper_is_held_only_while_a_stepper_needs_it():
    model, reference = DDP(network()), Reference()
    optimizer, (x, y) = adamw(model.parameters()), batch(0, dist.get_rank())
    early = loss_of(model, x, y)
    steppers = {accumulate: fs.Stepper(optimizer, accumulate=accumulate, model=model) for accumulate in (1, 2, 3)}
    steppers[2].backward(early, len(x))
    steppers[2].step()
    reference.step([batch(0, 0), batch(0, 1)])
    plain_backward_is_reduced(copy.deepcopy(model))
    for accumulate in (1, 3, 2):
        train(model, steppers.pop(accumulate), reference, 2, accumulate)
    gc.collect()
    assert not model._forward_pre_hooks
    plain_backward_is_reduced(model)


def two_steppers_share_a_wrapper():
    """Each loss reaches all of the parameters, and only its own Stepper's follow it."""
    for wrap in (DDP, shard):
        for accumulate in (1, 2):
            model, twin = wrap(network()), network().double()
            halves = [[params[:3], params[3:]] for params in (list(each.parameters()) for each in (model, twin))]
            steppers = [fs.Stepper(adamw(half), accumulate=accumulate, model=model) for half in halves[0]]
            references = [torch.optim.AdamW(half, lr=0.01, eps=1e-3) for half in halves[1]]
            for index in range(4):
                for _ in range(accumulate):
                    steppers[index % 2].optimize(loss_of(model, *batch(index, dist.get_rank(), 3)))
                twin.zero_grad()
                sum(loss_of(twin, *batch(index, rank, 3)) / 2 for rank in range(2)).backward()
                nn.utils.clip_grad_norm_(halves[1][index % 2], 0.1)
                references[index % 2].step()
            Reference(twin).check(model)


def a_failed_send_leaves_the_window():
    model, reference, failures = DDP(network()), Reference(), [fail]
    model.register_comm_hook(
        None, lambda state, bucket: (failures.pop() if failures else default_hooks.allreduce_hook)(state, bucket)
    )
    stepper = fs.Stepper(adamw(model.parameters()), accumulate=2, model=model)
    for index in range(2):
        x, y = batch(index, dist.get_rank())
        stepper.backward(loss_of(model, x, y), len(x))
    with pytest.raises(torch.OutOfMemoryError):
        stepper.step()
    stepper.step()
    reference.step([batch(index, rank) for index in range(2) for rank in range(2)])
    train(model, stepper, reference, 2, 2)


def a_step_that_raises_on_one_rank_can_be_tried_again():
    model, reference = DDP(network()), Reference()
    optimizer = adamw(model.parameters())
    stepper = fs.Stepper(optimizer, accumulate=2, model=model)
    x, y = batch(0, dist.get_rank())
    stepper.optimize(loss_of(model, x, y), len(x))
    if dist.get_rank():
        with optimizer.register_step_pre_hook(fail), pytest.raises(torch.OutOfMemoryError):
            stepper.step()
        optimizer.zero_grad()
    assert stepper.step().applied
    reference.step([batch(0, 0), batch(0, 1)])
    train(model, stepper, reference, 1, 2)


def a_late_error_on_one_rank_is_mended_without_waiting_for_the_device():
    """It comes after all gradients were sent. On a GPU, the other ranks learn of it one step later."""
    late = types.SimpleNamespace(Readback=devices.Readback, is_host=lambda device: False)
    model, reference = DDP(network(), bucket_cap_mb=1e-4), Reference()
    stepper = fs.Stepper(adamw(model.parameters()), model=model)
    with mock.patch("fusedstep.parallel.ddp.devices", late):
        for who, healthy in [(0, 3), (1, 0), (1, 0), (0, 1), (0, 3)]:
            x, y = batch(0, dist.get_rank())
            x = x.requires_grad_() * 1
            if dist.get_rank() == who:
                x.register_hook(fail)
                with pytest.raises(torch.OutOfMemoryError):
                    stepper.optimize(loss_of(model, x, y))
            else:
                assert stepper.optimize(loss_of(model, x, y)).reason == "no gradients"
            train(model, stepper, reference, healthy, 1)


def fsdp_recovers_from_errors():
    # torch 2.11 lacks the reset. Every torch that finalizes by a call has it.
    for lacks_reset in (False,) if FINALIZES_BY_CALL else (False, True):
        model, reference = shard(network()), Reference()
        stepper = fs.Stepper(adamw(model.parameters()), model=model)
        with pytest.MonkeyPatch.context() as patch:
            if lacks_reset:
                patch.delattr(FSDPModule, "reset_iter_state", raising=False)
            with model[1].register_full_backward_hook(fail), pytest.raises(torch.OutOfMemoryError):
                loss_of(model, *batch(0, 0)).backward()
            with pytest.raises(RuntimeError, match="an earlier backward raised"):
                stepper.optimize(loss_of(model, *batch(0, 0)))
            model.zero_grad()
            train(model, stepper, reference, 2, 1)


def test_wrappers_are_shared_released_and_mended():
    checks = [the_wrapper_is_held_only_while_a_stepper_needs_it, two_steppers_share_a_wrapper]
    checks += [a_failed_send_leaves_the_window, a_late_error_on_one_rank_is_mended_without_waiting_for_the_device]
    on_ranks(2, each, *checks, a_step_that_raises_on_one_rank_can_be_tried_again, fsdp_recovers_from_errors)


def fsdps_own_ways_to_end_a_backward_change_nothing():
    for accumulate in (1, 2):
        model, reference = shard(network()), Reference()
        stepper = fs.Stepper(adamw(model.parameters()), accumulate=accumulate, model=model)
        for _ in range(2):
            model.set_is_last_backward(False)
            train(model, stepper, reference, 1, accumulate)
        if FINALIZES_BY_CALL:
            model, reference = shard(network()), Reference()
            model.set_manual_backward_finalization(True)
            stepper = fs.Stepper(adamw(model.parameters()), accumulate=accumulate, model=model)
            train(model, stepper, reference, 2, accumulate)
            loss_of(model, *batch(0, 0)).backward()
            model.finalize_backward()  # it raises unless the mode is still the user's


def another_optimizers_gradients_outlast_a_window_and_an_error():
    """They are of a layer that the Stepper's backwards do not reach."""
    model = shard(network())
    loss_of(model, *batch(0, 0)).backward()
    model[0].requires_grad_(False)
    before = whole(model[0].weight.grad)
    for layer in model[1:]:
        layer.zero_grad()
    stepper = fs.Stepper(adamw(model[1:].parameters()), accumulate=2, model=model)
    with model[3].register_full_backward_hook(fail), pytest.raises(torch.OutOfMemoryError):
        stepper.optimize(loss_of(model, *batch(0, 0)))
    stepper.optimize(loss_of(model, *batch(0, 0)))
    assert stepper.flush().applied
    assert torch.equal(whole(model[0].weight.grad), before)


def a_window_is_sent_in_the_dtype_that_torch_would_use():
    """The mean of 1 and 2⁻¹⁰ needs more bits than bf16 has. From 2.15 on, torch reduces in the weights' own dtype."""

    def make(reduce_dtype):
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=reduce_dtype)
        model = shard(nn.Sequential(nn.Linear(1, 2, bias=False)), mp_policy=policy)
        model[0].weight.detach().zero_()
        return model

    x = torch.tensor([[2.0 ** (-10 * dist.get_rank())]])
    for reduce_dtype in (None, torch.bfloat16, torch.float32):
        theirs = make(reduce_dtype)
        theirs(x).sum().backward()
        expected = whole(theirs[0].weight.grad)
        is_narrow = reduce_dtype is torch.bfloat16 or (reduce_dtype is None and not FINALIZES_BY_CALL)
        assert expected[0].item() == (0.5 if is_narrow else 0.5 + 2**-11)
        for is_loaded in (False, True):
            ours = make(reduce_dtype)
            stepper = fs.Stepper(fs.SGD(ours.parameters(), lr=1), accumulate=2, model=ours)
            stepper.optimize(ours(x).sum())
            if is_loaded:  # into a model that has never run
                saved, ours = stepper.state_dict(), make(reduce_dtype)
                stepper = fs.Stepper(fs.SGD(ours.parameters(), lr=1), accumulate=2, model=ours)
                stepper.load_state_dict(saved)
            stepper.flush()
            assert torch.equal(whole(ours[0].weight), -expected)


def test_fsdps_modes_dtypes_and_other_gradients():
    checks = [fsdps_own_ways_to_end_a_backward_change_nothing, a_window_is_sent_in_the_dtype_that_torch_would_use]
    on_ranks(2, each, *checks, another_optimizers_gradients_outlast_a_window_and_an_error)


def unfinishable_windows():
    def make(wrap, accumulate=2, knows_model=True, lr=0.5):
        model = wrap(network())
        optimizer = fs.SGD(model.parameters(), lr=lr)
        return model, optimizer, fs.Stepper(optimizer, accumulate=accumulate, model=model if knows_model else None)

    def saved(*arguments, **keywords):
        model, _, stepper = make(*arguments, **keywords)
        stepper.optimize(loss_of(model, *batch(0, dist.get_rank())))
        return stepper.state_dict()

    def refused(state, reason, *arguments, **keywords):
        _, optimizer, stepper = make(*arguments, **keywords, lr=7)
        with pytest.raises(ValueError, match=f"cannot finish.*{reason}"):
            stepper.load_state_dict(state)
        assert optimizer.param_groups[0]["lr"] == 7

    parts = [None, None]
    dist.all_gather_object(parts, saved(DDP))
    refused(parts[1 - dist.get_rank()], "part of rank", DDP)
    refused(parts[0], "rank 0 of 2, and this is rank 0 of 1", lambda model: model)
    refused(saved(DDP), "accumulate=1", DDP, 1)
    refused(saved(shard), "accumulate=1", shard, 1)
    refused(saved(shard, knows_model=False), "sharded", shard)
    refused(saved(lambda model: model), "sharded", shard, knows_model=False)
    make(DDP, 1)[2].load_state_dict(saved(DDP, 1))


def unused_parameters_are_refused_before_the_step():
    model = network()
    model.spare = nn.Parameter(torch.ones(1))
    model = DDP(model)
    stepper, before = fs.Stepper(adamw(model.parameters()), model=model), copy.deepcopy(model.state_dict())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="find_unused_parameters"):
            stepper.optimize(loss_of(model, *batch(0, dist.get_rank())))
    assert stepper.flush() is None
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def delayed_all_reduce_is_refused():
    model = network()
    delayed = list(model.named_parameters())[:1]
    model = DDP(model, delay_all_reduce_named_params=delayed, param_to_hook_all_reduce=delayed[0][1])
    with pytest.raises(ValueError, match="delay_all_reduce"):
        fs.Stepper(adamw(model.parameters()), accumulate=2, model=model)


def test_what_would_spoil_a_window_is_refused_by_name():
    on_ranks(
        2, each, unfinishable_windows, unused_parameters_are_refused_before_the_step, delayed_all_reduce_is_refused
    )
