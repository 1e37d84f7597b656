"""Hooks, threads and signal handlers run in the midst of steps. None may cost an update, or be lost itself."""

import faulthandler
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import Parameter
from twin import on_cpu_backends

import fusedstep as fs

needs_posix = pytest.mark.skipif(os.name != "posix", reason="these signals are POSIX's")


def rebind(weight, optimizer):
    weight.data = weight.data.clone()


def transpose_in_memory(weight, optimizer):
    weight.data = weight.data.T.contiguous().T


def replace_the_state(weight, optimizer):
    optimizer.state[weight] = {key: value.clone() for key, value in optimizer.state[weight].items()}


def copy_the_gradient(weight, optimizer):
    if weight.grad is not None:
        weight.grad.data = weight.grad.data.clone()


EDITS = [rebind, transpose_in_memory, replace_the_state, copy_the_gradient]


@on_cpu_backends
@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("moment", ["own pre", "plain pre", "plain post"])
def test_a_hook_may_move_any_tensor(moment, accumulate, backend):
    weight, other, expected = (Parameter(torch.ones(3, 4)) for _ in range(3))
    optimizer, plain = fs.Adam([weight], lr=0.1, backend=backend), torch.optim.SGD([other], lr=0.1)
    stepper, theirs = fs.Stepper([optimizer, plain], accumulate=accumulate), torch.optim.Adam([expected], lr=0.1)
    register = {"own pre": optimizer.register_step_pre_hook, "plain pre": plain.register_step_pre_hook}
    register["plain post"] = plain.register_step_post_hook
    for step, edit in enumerate([rebind, *EDITS], 1):
        expected.grad = torch.randn(3, 4)
        with register[moment](lambda *_, edit=edit: edit(weight, optimizer)):
            for _ in range(accumulate):
                report = stepper.optimize((weight * expected.grad).sum() + other.sum())
        theirs.step()
        torch.testing.assert_close(weight, expected)
        assert report.step == optimizer.state[weight]["step"] == step


def test_a_plain_optimizers_hook_may_clear_the_gradients():
    a, b = (Parameter(torch.zeros(())) for _ in range(2))
    optimizer, plain = fs.SGD([a], lr=1), torch.optim.SGD([b], lr=1)
    plain.register_step_post_hook(lambda *_: optimizer.zero_grad())
    fs.Stepper([optimizer, plain]).optimize(2 * a + 3 * b)
    assert [a.item(), b.item()] == [-2, -3]


def test_a_hook_may_save_the_stepper_unless_the_step_is_under_way():
    a, b = (Parameter(torch.zeros(())) for _ in range(2))
    optimizer, plain, saved = fs.SGD([a], lr=1), torch.optim.SGD([b], lr=1), []
    stepper = fs.Stepper([optimizer, plain])
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        register(lambda *_: saved.append(stepper.state_dict()["window"]["count"]))
    stepper.optimize(2 * a + 3 * b, weight=5)
    assert (saved, a.item(), b.item()) == ([1, 0], -2, -3)
    for call in (stepper.state_dict, stepper.step, stepper.flush, lambda: stepper.optimize(a * 1)):
        with plain.register_step_pre_hook(lambda *_, call=call: call()), pytest.raises(RuntimeError, match="middle"):
            stepper.optimize(2 * a + 3 * b)
    assert stepper.step().applied
    assert (a.item(), b.item()) == (-4, -6)
    plain.register_step_pre_hook(lambda *_: optimizer.load_state_dict(optimizer.state_dict()))
    with pytest.raises(RuntimeError, match="loaded a checkpoint"):
        stepper.optimize(a + b)
    assert a == -4


@pytest.mark.parametrize("way", ["step", "apply_gradients", "optimize", "accumulate"])
def test_a_second_thread_waits_its_turn(way):
    weight, gradient, barrier = Parameter(torch.zeros(300_000)), torch.ones(300_000), threading.Barrier(2)
    optimizer = fs.Adagrad([weight], lr=0.1)
    stepper = fs.Stepper(optimizer, accumulate=2 if way == "accumulate" else 1)

    def train():
        barrier.wait(60)
        for _ in range(10):
            if way == "step":
                weight.grad = gradient.clone()
                optimizer.step()
            elif way == "apply_gradients":
                optimizer.apply_gradients([(gradient, weight)])
            else:
                stepper.optimize(weight.sum())

    with ThreadPoolExecutor(2) as pool:
        for job in [pool.submit(train) for _ in range(2)]:
            job.result()
    steps = 10 if way == "accumulate" else 20
    assert (optimizer.state[weight]["sum"] == steps).all()
    torch.testing.assert_close(weight.detach(), gradient * -0.1 * sum(k**-0.5 for k in range(1, steps + 1)))


@pytest.fixture
def handlers():
    numbers = signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU
    before = [signal.getsignal(number) for number in numbers]
    yield
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


def step_with_hook(hook):
    """The hook runs after the verdict, and before the update of the weight that is returned."""
    a, b = (Parameter(torch.zeros(())) for _ in range(2))
    plain = torch.optim.SGD([b])
    plain.register_step_post_hook(lambda *_: hook())
    stepper = fs.Stepper([fs.SGD([a], lr=1), plain])
    return a, lambda: stepper.optimize(a + b)


@needs_posix
@pytest.mark.usefixtures("handlers")
def test_a_natively_chained_handler_stays(tmp_path):
    seen, (_, step) = [], step_with_hook(lambda: signal.raise_signal(signal.SIGUSR1))
    signal.signal(signal.SIGUSR1, lambda *_: seen.append(None))
    with open(tmp_path / "dump", "w", encoding="utf-8") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            step()
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert (tmp_path / "dump").read_text(encoding="utf-8").count("most recent call first") == len(seen) == 2


@needs_posix
@pytest.mark.usefixtures("handlers")
def test_every_signal_waits_for_the_step_though_one_handler_raises():
    seen = []
    weight, step = step_with_hook(lambda: [signal.raise_signal(n) for n in (signal.SIGUSR1, signal.SIGXCPU)])
    signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    signal.signal(signal.SIGXCPU, lambda *_: seen.append(weight.item()))
    with pytest.raises(ZeroDivisionError):
        step()
    assert seen == [-1]


@needs_posix
@pytest.mark.usefixtures("handlers")
def test_a_handler_that_a_hook_sets_stays():
    seen, before = [], []
    signal.signal(signal.SIGUSR2, lambda *_: seen.append("first"))
    step_with_hook(lambda: before.append(signal.signal(signal.SIGUSR2, lambda *_: seen.append("hook's"))))[1]()
    signal.raise_signal(signal.SIGUSR2)
    signal.signal(signal.SIGUSR2, *before)
    signal.raise_signal(signal.SIGUSR2)
    assert seen == ["hook's", "first"]
