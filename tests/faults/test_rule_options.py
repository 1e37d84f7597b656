"""A rule's options and moments are what its author wrote, or the rule is refused."""

import math
from dataclasses import dataclass, replace

import pytest
import torch
from torch.nn import Parameter
from twin import parameter, step_with, through_a_file

import fusedstep as fs
from fusedstep import rules
from fusedstep.compiler import passes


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


def test_a_float_that_post_init_derives_is_a_run_time_value_too():
    @dataclass(frozen=True)
    class Derives(rules.Rule):
        share: float = 0.25

        def __post_init__(self):
            object.__setattr__(self, "size", -math.log2(self.share))

        def update(self, w, g, s, step):
            return w - self.size * g

    for share, expected in [(0.25, -1), (0.125, -2)]:
        step_with(optimizer_for(Derives, [weight := Parameter(torch.ones(1))], share=share), [torch.ones(1)])
        assert weight.item() == expected


def test_moments_cannot_test_a_float():
    @dataclass(frozen=True)
    class Tests(rules.Rule):
        beta: float = 0.9

        def moments(self):
            return (rules.Moment("m"),) if self.beta else ()

    with pytest.raises(ValueError, match="moments tests a float option"):
        optimizer_for(Tests, [parameter(1)])


def test_a_mistake_for_one_shape_is_named_when_the_optimizer_is_made():
    @dataclass(frozen=True)
    class ForVectors(rules.Rule):
        is_vector: bool = False

        def for_shape(self, shape):
            return replace(self, is_vector=len(shape) < 2)

        def update(self, w, g, s, step):
            return w - (g.sign() if self.is_vector else g)

    with pytest.raises(AttributeError, match="has no 'sign'"):
        optimizer_for(ForVectors, [parameter(2, 2), parameter(2)])


def cycled(root):
    """Whether ten steps under OneCycleLR, which changes the first beta at each, traced anything after the first."""

    @dataclass(frozen=True)
    class Paired(rules.Rule):
        betas: tuple[float, float] = (0.9, 4)

        def update(self, w, g, s, step):
            return w - self.betas[0] * root(self.betas[1]) * g

    weight, traces, expected = Parameter(torch.zeros(1)), [], 0
    optimizer = optimizer_for(Paired, [weight], backend="torch")
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=100)
    for _ in range(10):
        expected -= 2 * optimizer.param_groups[0]["betas"][0]
        step_with(optimizer, [torch.ones(1)])
        scheduler.step()
        traces.append(passes.update.cache_info().misses)
    assert weight.item() == pytest.approx(expected)
    return traces[-1] > traces[0]


def test_a_tuple_of_floats_changes_at_no_cost():
    assert not cycled(rules.sqrt)


def test_a_rule_that_needs_a_tuples_numbers_still_gets_them_and_warns_of_the_cost():
    with pytest.warns(UserWarning, match="new kernels for each value of betas"):
        assert cycled(math.sqrt)


def test_an_option_that_is_a_function_stays_out_of_checkpoints():
    @dataclass(frozen=True)
    class Applies(rules.Rule):
        function: object = torch.neg

        def update(self, w, g, s, step):
            return w + rules.matrix(self.function, g)

    weight = Parameter(torch.zeros(2, 2))
    first, second = (optimizer_for(Applies, [weight], function=lambda x: 3 * x) for _ in range(2))
    step_with(first, [torch.ones(2, 2)])
    second.load_state_dict(through_a_file(first.state_dict()))
    assert step_with(second, [torch.ones(2, 2)]).step == 2 and weight.mean() == 6


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_prodigys_slice_goes_by_index_in_any_layout(state_format, backend, device):
    start, sums = torch.randn(32, 16, 3, 3).to(device), []
    gradient = (torch.arange(start.numel()).view_as(start) % 11 == 0).float().to(device)
    for layout in (torch.contiguous_format, torch.channels_last):
        weight = Parameter(start.clone(memory_format=layout))
        optimizer = fs.Prodigy([weight], slice_p=11, d0=0.5, state_format=state_format, backend=backend)
        step_with(optimizer, [gradient.contiguous(memory_format=layout)])
        sums.append(optimizer.param_groups[0]["d_denom"])
    assert sums == [0.5 * gradient.sum().item()] * 2


@pytest.mark.parametrize("key", ["d_coef", "growth_rate"])
def test_prodigy_warns_of_a_shared_option_in_a_later_group(key):
    with pytest.warns(UserWarning, match=f"{key} has no effect in a later group"):
        fs.Prodigy([{"params": [parameter(1)]}, {"params": [parameter(1)], key: 2.0}])
