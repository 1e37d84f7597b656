"""A rule's options and moments are what its author wrote, or the rule is refused."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn import Parameter
from twin import step_with

from fusedstep import rules


def optimizer_for(rule, params, **options):
    class Mine(rules.RuleOptimizer, rule=rule, lr=0.125):
        pass

    return Mine(params, **options)


@dataclass(frozen=True)
class ByShape(rules.Rule):
    decay: float = 0.5
    boost: float | None = None

    def __post_init__(self):
        if not 0 < self.decay < 1:
            raise ValueError("decay must lie between 0 and 1")

    def for_shape(self, shape):
        return replace(self, decay=self.decay / 2, boost=float(shape[0])) if len(shape) < 2 else self

    def update(self, w, g, s, step):
        return w - step.lr * ((g if self.boost is None else g * self.boost) + self.decay * w)


def test_floats_that_for_shape_sets_are_used_and_follow_the_group(backend, device):
    params = [Parameter(torch.ones(shape, device=device)) for shape in [(2, 2), (2,), (4,)]]
    optimizer, expected = optimizer_for(ByShape, params, backend=backend), [1.0] * 3
    for k, decay in enumerate([0.5, 0.5, 0.5, 0.5, 0.25]):
        optimizer.param_groups[0]["decay"] = decay
        for index, (boost, own) in enumerate([(1, decay), (2, decay / 2), (4, decay / 2)][: k + 1]):
            params[index].grad = torch.ones_like(params[index])
            expected[index] -= 0.125 * (boost + own * expected[index])
        optimizer.step()
    assert [param.mean().item() for param in params] == pytest.approx(expected)


def test_post_init_checks_the_true_options():
    with pytest.raises(ValueError, match="between 0 and 1"):
        optimizer_for(ByShape, [Parameter(torch.ones(2))], decay=0)


def test_what_post_init_derives_follows_the_options():
    @dataclass(frozen=True)
    class Derives(rules.Rule):
        share: float = 0.25

        def __post_init__(self):
            object.__setattr__(self, "shares", (self.share, 1 - self.share))

        def update(self, w, g, s, step):
            return w - self.shares[1] * g

    for share in (0.25, 0.5):
        weight = Parameter(torch.ones(1))
        step_with(optimizer_for(Derives, [weight], share=share), [torch.ones(1)])
        assert weight.item() == share


def test_a_new_optimizer_follows_a_constant_that_has_changed():
    scales = []

    @dataclass(frozen=True)
    class Scaled(rules.Rule):
        def update(self, w, g, s, step):
            return w - step.lr * scales[-1] * g

    for scale in (1.0, 4.0, 1.0):
        scales.append(scale)
        weight = Parameter(torch.ones(1))
        step_with(optimizer_for(Scaled, [weight]), [torch.ones(1)])
        assert weight.item() == 1 - scale / 8


@pytest.mark.parametrize("own", [lambda g, step: rules.total(g * g), lambda g, step: step.grad_norm])
def test_a_shared_moment_cannot_take_one_tensors_number(own):
    @dataclass(frozen=True)
    class Shared(rules.Rule):
        def moments(self):
            return (rules.Moment("squares", per="optimizer"),)

        def update(self, w, g, s, step):
            s.squares = s.squares + own(g, step)
            return w - g / s.squares

    with pytest.raises(ValueError, match=r"'squares'.*sum_over_tensors"):
        optimizer_for(Shared, [Parameter(torch.ones(1))])


def test_a_moment_that_starts_at_the_rate_refuses_sparse_gradients():
    @dataclass(frozen=True)
    class OwnRates(rules.Rule):
        sparse = True

        def moments(self):
            return (rules.Moment("rate", initial="lr"),)

        def update(self, w, g, s, step):
            return w - s.rate * g

    with pytest.raises(ValueError, match=r"sparse.*'rate'"):
        step_with(optimizer_for(OwnRates, [Parameter(torch.ones(2, 2))]), [torch.eye(2).to_sparse(1)])


def test_a_kind_may_be_given_by_name():
    assert rules.Moment("v", "square").kind is rules.Kind.SQUARE
    with pytest.raises(ValueError, match="`kind` of the moment 'v'"):
        rules.Moment("v", "cube")
