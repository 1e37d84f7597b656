"""A steady step is a replay: few Python calls, no new plan, and no new buffers."""

import gc
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from twin import RULES, Twin, gradients_for, linear_loss, parameter, step_with

import fusedstep as fs
from fusedstep.compat import internals
from fusedstep.engine.guards import scan
from fusedstep.engine.guards.checker import Checker
from fusedstep.engine.guards.steady import Guards
from fusedstep.engine.plan import Plan
from fusedstep.engine.step import OptimizerStep
from fusedstep.util.overlap import Ranges, span


def python_calls(work):
    calls = []
    gc.collect()  # or it might come now, and run the callbacks of other tests' weak references
    gc.disable()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        work()
    finally:
        sys.setprofile(None)
        gc.enable()
    return len(calls)


@pytest.fixture
def made(monkeypatch):
    """Counts the calls of a class's method."""

    def count(cls, method="__init__"):
        calls, original = [], getattr(cls, method)
        monkeypatch.setattr(cls, method, lambda *args, **kwargs: calls.append(None) or original(*args, **kwargs))
        return calls

    return count


@pytest.mark.parametrize(("tensors", "groups"), [(6, 1), (148, 2), (300, 300)])
def test_a_steady_step_makes_few_python_calls_however_many_tensors(tensors, groups):
    params = [parameter(3, dtype=torch.bfloat16) for _ in range(tensors)]
    optimizer = fs.AdamW([{"params": params[k::groups]} for k in range(groups)], clip=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for _ in range(2):
        step_with(optimizer, gradients_for(params))
        scheduler.step()
    assert optimizer.state[params[0]]["step"] == 2
    assert python_calls(optimizer.step) <= 50
    assert optimizer.report.step == 3


def test_a_window_makes_few_python_calls_however_many_tensors():
    def calls(tensors):
        params = [parameter(3, dtype=torch.bfloat16) for _ in range(tensors)]
        stepper = fs.Stepper(fs.AdamW(params, clip=1.0), accumulate=2)
        losses = [linear_loss(params, gradients_for(params)) for _ in range(4)]
        return [python_calls(lambda loss=loss: stepper.optimize(loss)) for loss in losses][-1]

    assert calls(148) == calls(6) <= 180


def test_buckets_inside_backward_keep_the_plan_and_its_guards(made):
    params = [parameter(3) for _ in range(48)]
    stepper = fs.Stepper(fs.AdamW(params), in_backward=True)
    for _ in range(2):
        stepper.optimize(linear_loss(params, gradients_for(params)))
    plans, guards, buckets = made(Plan), made(Guards), made(OptimizerStep, "finish")
    assert stepper.optimize(linear_loss(params, gradients_for(params))).applied
    assert (len(plans), len(guards), len(buckets)) == (0, 0, 24)


def test_gradients_that_come_and_go_keep_the_plan(made):
    tables = [parameter(7, 3) for _ in range(2)]
    twin, plans = Twin("AdamW", [*tables, parameter(4)], "auto", **RULES["AdamW"], clip=1.0), made(Plan)
    for step in range(8):
        gradients = [g.to_sparse(1) if k == step % 2 else None for k, g in enumerate(gradients_for(tables))]
        twin.step([*gradients, torch.randn(4) if step % 3 == 0 else None])
    assert len(plans) == 2


def test_a_first_gradient_checks_its_own_tensor_only(made):
    twin, checks = Twin("AdamW", [parameter(3) for _ in range(9)], "auto", **RULES["AdamW"]), made(Checker, "check")
    for count in range(1, 10):
        twin.step([g if k < count else None for k, g in enumerate(gradients_for(twin.params))])
    assert len(checks) == 9


def test_changing_numbers_keep_the_plan(made):
    twin, plans = Twin("AdamW", [parameter(9)], "auto", **RULES["AdamW"]), made(Plan)
    betas = twin.optimizer.param_groups[0]["betas"] = twin.oracle.groups[0]["betas"] = [0.9, 0.9]
    for step in range(1, 5):
        betas[0] = 0.2 * step  # in place
        for group in (twin.optimizer.param_groups[0], twin.oracle.groups[0]):
            group["lr"] = 0.1 / step
        twin.step()
    assert len(plans) == 1


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.largest = 0
        self._made = []

    def survivors(self):
        """The storages that were made for 200 elements or more, and are still alive."""
        gc.collect()
        return [memory for memory in self._made if memory() is not None]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.largest = max(self.largest, result.numel())
            if result.numel() >= 200 and not function._schema.is_mutable:
                self._made.append(weakref.ref(result.untyped_storage()))
        return result


def test_later_windows_allocate_nothing(backend, device):
    params = [parameter(200, dtype=torch.bfloat16, device=device) for _ in range(2)]
    twin = Twin("SGD", params, backend, lr=0.1)
    stepper, sums = fs.Stepper(twin.optimizer, accumulate=2), set()
    for window in range(3):
        first, second = gradients_for(params), gradients_for(params)
        with Operations() as operations:
            stepper.apply_gradients(zip(first, params, strict=True), weight=1)
            stepper.apply_gradients(zip(second, params, strict=True), weight=3)
        # The torch back end computes in temporaries, which end with the step. Kernels need none.
        assert operations.largest < 200 or not window or backend == "torch"
        sums.add(tuple(total.data_ptr() for total in stepper._accumulator.sums._buffers.values()))
        twin.oracle.step([(a.double() + 3 * b.double()) / 4 for a, b in zip(first, second, strict=True)])
        twin.check()
        assert not window or not operations.survivors()
    assert len(sums) == 1


def test_inside_backward_few_steps_hold_few_gradients(made):
    model, seen, alive = nn.Sequential(*(nn.Linear(3, 3, bias=False) for _ in range(96))), [], []

    def note(param):
        seen.append(weakref.ref(param.grad))
        alive.append(sum(gradient() is not None for gradient in seen))

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(note)
    updates = made(OptimizerStep, "finish")
    report = fs.Stepper(fs.Adam(model.parameters(), stats=True), in_backward=True).optimize(model(torch.ones(3)).sum())
    assert (len(updates), max(alive), len(report.tensors)) == (24, 4, 96)


CHANGES = {
    "address": torch.clone,
    "dtype": lambda t: t.view(torch.int32),
    "shape": lambda t: t.view(2, 8),
    "dimensions": lambda t: t[None],
    "strides": torch.t,
    "negated": torch._neg_view,
    "device": lambda t: t.to("meta"),
    "layout": lambda t: t.to_sparse(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_native_scan_sees_what_python_sees(change):
    tensors, addresses = [torch.ones(4, 4) for _ in range(20)], torch.zeros(20, dtype=torch.int64).numpy()
    before, locator = (
        scan.fingerprint(tensors),
        scan.Locator(scan.looks(tensors), addresses, range(19, -1, -1), Ranges([])),
    )
    assert scan.looks(tensors) is not None  # so the native loop has answered
    assert scan.fingerprint([t.detach() for t in tensors]) == before
    changed = [*tensors[:13], CHANGES[change](tensors[13]), *tensors[14:]]
    assert locator.locate(changed) == (change == "address")
    if change == "address":
        assert addresses.tolist() == [t.data_ptr() for t in reversed(changed)]
    if change != "layout":  # such a tensor has no address to ask for
        assert scan.fingerprint(changed) != before


def test_the_native_scan_finds_every_overlap_and_a_storage_that_is_too_short():
    flat, addresses = torch.ones(100), torch.zeros(1, dtype=torch.int64).numpy()
    taken = [(10, 20), (40, 45), (42, 60), (90, 91)]
    locator = scan.Locator(scan.looks([flat[:5]]), addresses, [0], Ranges([span(flat[a:b]) for a, b in taken]))
    for start in range(96):
        assert locator.locate([flat[start : start + 5]]) == all(start + 5 <= a or b <= start for a, b in taken)
    late = torch.ones(100)[50:55]
    late.untyped_storage().resize_(4 * 54)
    assert not locator.locate([late])


def test_without_torchs_c_interface_python_makes_the_checks(monkeypatch):
    monkeypatch.setattr(internals, "c_functions", lambda: None)
    scan.native.cache_clear()
    try:
        twin = Twin("AdamW", [parameter(6, 6)], "auto", **RULES["AdamW"], clip=1.0)
        [weight] = twin.params
        for _ in range(3):
            version = weight._version
            twin.step()
            assert weight._version > version
            weight.data = weight.data.t()
            twin.follow_edit(0)
    finally:
        scan.native.cache_clear()


def test_importing_needs_neither_numba_nor_the_compilers():
    script = "import sys, torch, fusedstep; print(*{'numba', 'triton', 'torch._dynamo', 'tqdm'} & {*sys.modules})"
    before = "import sys, torch; print(*{'numba', 'triton', 'torch._dynamo', 'tqdm'} & {*sys.modules})"
    assert len({subprocess.check_output([sys.executable, "-c", text]) for text in (script, before)}) == 1


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="there are no huge pages")
def test_large_state_asks_for_huge_pages():
    param = torch.nn.Parameter(torch.ones(2**22))
    param.grad, optimizer = torch.ones_like(param), fs.Adam([param])
    optimizer.step()
    middle = optimizer.state[param]["exp_avg"][2**21 :].data_ptr()
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text("latin-1"), re.M | re.S
    )
    [flags] = [flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16)]
    assert "hg" in flags.split()
