"""Gradients that a Stepper finds in `.grad` mean the same at every `accumulate`, and another loss's never slip in."""

import pytest
import torch
from torch.nn import Parameter

import fusedstep as fs

pytestmark = pytest.mark.filterwarnings("error")
every_accumulate = pytest.mark.parametrize("accumulate", [1, 2, 5])


def zeros(count):
    return [Parameter(torch.zeros(())) for _ in range(count)]


def stepper_of(*params, **keywords):
    return fs.Stepper(fs.SGD(params, lr=1), loss_scale=8, **keywords)


@every_accumulate
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["critic first", "generator first"])
@pytest.mark.parametrize("steps_later", [False, True])
def test_a_critic_never_trains_on_the_generators_loss(steps_later, order, accumulate):
    critic, spare, generator = zeros(3)
    steppers = stepper_of(critic, spare, accumulate=accumulate), stepper_of(generator, accumulate=accumulate)
    losses = (lambda: 2 * critic), (lambda: 3 * generator - 100 * (critic + spare))
    for _ in range(2):
        for k in order * accumulate:
            (steppers[k].backward if steps_later else steppers[k].optimize)(losses[k]())
        for stepper in steppers if steps_later else ():
            stepper.step()
    assert [critic.item(), spare.item(), generator.item()] == [-4, 0, -6]


@pytest.mark.parametrize("set_to_none", [False, True])
def test_zero_grad_and_updates_inside_backward_change_nothing_of_that(set_to_none):
    critic, generator = zeros(2)
    optimizer = fs.SGD([critic], lr=1)
    first, second = stepper_of(generator, in_backward=True), fs.Stepper(optimizer, in_backward=True)
    first.optimize(generator - 100 * critic)
    second.optimize(2 * critic)
    first.optimize(generator - 100 * critic)
    optimizer.zero_grad(set_to_none)
    second.optimize(2 * critic)
    assert [critic.item(), generator.item()] == [-4, -2]


def test_a_step_that_raised_keeps_its_window_from_another_steppers_backward():
    critic, generator = zeros(2)
    optimizer = fs.SGD([critic], lr=1)
    first, second = stepper_of(generator), fs.Stepper(optimizer)
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        second.optimize(2 * critic)
    first.optimize(generator - 100 * critic)
    second.step()
    assert critic == -2


@every_accumulate
def test_own_gradients_join_the_next_micro_batch_or_are_one_of_weight_one(accumulate):
    a, b = zeros(2)
    stepper = stepper_of(a, b, accumulate=accumulate)
    stepper.scale(4 * b).backward()
    stepper.backward(8 * a, weight=3)
    stepper.step()
    assert [a.item(), b.item()] == [-8, -4]
    stepper.backward(8 * a, weight=3)
    stepper.scale(4 * b).backward()  # it reaches no tensor that has a gradient yet
    stepper.step()
    assert [a.item(), b.item()] == [-8 - 6, -4 - 1]
    stepper.backward(torch.tensor(torch.nan), weight=0)
    stepper.scale(4 * b).backward()
    stepper.step()
    assert [a.item(), b.item()] == [-14, -5 - 4]


def test_own_gradients_count_inside_backward_too():
    a, b = zeros(2)
    stepper = stepper_of(a, b, in_backward=True)
    stepper.scale(a + 4 * b).backward()
    stepper.optimize(8 * a)
    assert [a.item(), b.item()] == [-9, -4]


@every_accumulate
@pytest.mark.parametrize("source", ["a plain backward", "mixed with another Stepper's", "only another Stepper's"])
def test_gradients_of_unknown_purpose_count_with_one_warning(source, accumulate):
    a, other = zeros(2)
    stepper, rival = fs.Stepper(fs.SGD([a], lr=1), accumulate=accumulate), fs.Stepper(fs.SGD([other]))

    def go():
        if source == "only another Stepper's":
            rival.optimize(3 * a + other)
        elif source == "a plain backward":
            (2 * a).backward()
            stepper.backward(a * 1)
        else:
            stepper.scale(a * 1).backward()
            rival.optimize(a + other)
            stepper.backward(a * 1)
        stepper.step()

    with pytest.warns(RuntimeWarning, match="did not make"):
        go()
    go()
    assert a == -6
