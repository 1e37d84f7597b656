"""Moments with a shape of their own, and matrix functions of several values. The contract test runs such a rule too."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from oracle import Oracle
from shaped_rules import Sketch
from twin import gradients_for, parameter, snapshot, step_with

from fusedstep import rules


def made(update, moments=(rules.Moment("a", shape=("rows", 2)), rules.Moment("m"))):  # noqa: B008
    members = {"moments": lambda self: moments, "update": lambda self, *given: update(*given)}
    rule = dataclass(frozen=True)(type("Mine", (rules.Rule,), members))
    return type("Optimizer", (rules.RuleOptimizer,), {}, rule=rule)([parameter(3, 4), parameter(3, 4)])


def test_check_takes_such_a_rule():
    assert max(rules.check(Sketch, shapes=[(6, 9), (2, 5, 4), (7,)], two_ranks=False).values()) < 1e-3


@pytest.fixture
def galore():
    """The manual's class."""
    page, names = (Path(__file__).parent.parent / "docs/rules.md").read_text(encoding="utf-8"), {"torch": torch}
    [block] = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class GaLore(" in block]
    exec(block.partition("\nweight = ")[0], names)
    return names["GaLore"]


def test_the_manuals_galore_is_adam_on_the_projected_gradient(galore):
    weight = parameter(6, 9, dtype=torch.float64)
    optimizer, expected = galore([weight], lr=0.1, rank=2, period=3, scale=1, eps=0), weight.detach().clone()
    adam = Oracle("Adam", [torch.zeros(2, 9)], lr=0.1, eps=0)
    for step in range(7):
        [g] = gradients_for([weight])
        if step % 3 == 0:
            basis = torch.linalg.eigh(g @ g.T).eigenvectors.flip(1)[:, :2]
            basis = basis * basis.sum(0).sign()
        adam.weights[0] = torch.zeros(2, 9, dtype=torch.float64)
        adam.step([basis.T @ g])
        expected += basis @ adam.weights[0]
        step_with(optimizer, [g])
    torch.testing.assert_close(weight.detach(), expected, rtol=0, atol=1e-10)


@pytest.mark.slow
def test_the_manuals_galore_passes_the_check(galore):
    assert max(rules.check(galore, rank=4, period=2).values()) < 1e-3


def test_results_may_be_each_others_arguments():
    def update(w, g, s, step):
        first, second, third = rules.matrix(lambda a, b: (b, a, a + b), w, g, like=(w, w, w))
        return first + 2 * second + 4 * third

    optimizer = made(update, ())
    params = optimizer.param_groups[0]["params"]
    gradients = gradients_for(params)
    expected = [6 * w.detach() + 5 * g for w, g in zip(params, gradients, strict=True)]
    step_with(optimizer, gradients)
    torch.testing.assert_close(params, expected)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda w, g, s, step: s.a * 2, r"only be given to matrix\(\)"),
        (lambda w, g, s, step: g * s.a, r"only matrix\(\) takes"),
        (lambda w, g, s, step: setattr(s, "a", g), r"like=s\.a"),
        (lambda w, g, s, step: setattr(s, "m", s.a), "no shape of its own"),
        (lambda w, g, s, step: rules.matrix(abs, g, when=step.t > 1), "needs like="),
        (lambda w, g, s, step: rules.matrix(abs, g, like=g, when=g > 1), "the tensor's own numbers"),
        (lambda w, g, s, step: rules.matrix(abs, g, [s.a]), "one by one"),
    ],
)
def test_a_mistake_raises_when_the_optimizer_is_made(update, message):
    with pytest.raises(TypeError, match=message):
        made(update)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda g, a: (g, g), r"shapes \[\[2, 3, 4\], \[2, 3, 2\]\]"), (lambda g, a: (g, a.add_(1)), "in place")],
)
def test_a_mistake_in_a_function_changes_nothing(function, message):
    def update(w, g, s, step):
        u, s.a = rules.matrix(function, g, s.a, like=(g, s.a))
        return w - u

    optimizer = made(update)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        step_with(optimizer, gradients_for(optimizer.param_groups[0]["params"]))
    assert snapshot(optimizer) == before


@pytest.mark.parametrize("shape", [(3,), ("row", 2), (0, 2), 4])
def test_a_bad_shape_is_refused(shape):
    with pytest.raises(ValueError, match="`shape` of the moment 'a'"):
        rules.Moment("a", shape=shape)
