"""`rules.check` passes sound rules, and names the cause of each mistake that is planted in one."""

import dataclasses
import enum
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from oracle import Oracle
from twin import MUON, RULES, assert_near, gradients_for, parameter

import fusedstep as fs
from fusedstep import rules
from fusedstep.engine.planner import Planner
from fusedstep.rules import Kind, Moment, lerp, matrix, norm, row_mean, sqrt, where
from fusedstep.rules.custom.trials import Trial

SHAPES = [(64, 64), (5,)]


def optimizer_of(direction, *moments, fields=()):
    members = {"update": lambda self, w, g, s, step: w - step.lr * direction(w, g, s), "moments": lambda self: moments}
    rule = dataclasses.make_dataclass("MyRule", fields, bases=(rules.Rule,), namespace=members, frozen=True)
    return type("Mine", (rules.RuleOptimizer,), {}, rule=rule, lr=0.01)


def adam(w, g, s):
    s.m, s.v = lerp(g, s.m, 0.9), lerp(g * g, s.v, 0.99)
    return s.m / (sqrt(s.v) + 1e-8)


def heavy_ball(w, g, s):
    s.m = lerp(g, s.m, 0.9)
    return s.m


def running_sum(w, g, s):
    s.m = s.m + g
    return s.m - 1000


def each_normalised(x):
    return x / (x.norm(dim=(1, 2), keepdim=True) + 1e-30)


def all_normalised(x):
    return x / (x.norm() + 1e-30)


def sketched(x):
    return x + torch.randn_like(x)


def whitened(w, g, s):
    def root(g):
        values, vectors = torch.linalg.eigh(g.mT @ g)
        return vectors * (values.clamp(min=0)[:, None] + 1e-4) ** -0.25 @ vectors.mT

    old, s.root = s.root, matrix(root, g, like=s.root)
    return matrix(torch.matmul, g, old)


def ratio(a, b):
    return where(b > 0, a / b, 0)


class Mode(enum.Enum):
    PLAIN = 1


class Forgetful(optimizer_of(heavy_ball, Moment("m"))):
    def state_dict(self):
        saved = super().state_dict()
        for entry in saved["state"].values():
            entry["m"] = torch.zeros_like(entry["m"])
        return saved


PLANTED = {
    "beside another of its shape": optimizer_of(lambda w, g, s: matrix(all_normalised, g)),
    "other weights at each run": optimizer_of(lambda w, g, s: matrix(sketched, g)),
    "more precision than fp32": optimizer_of(lambda w, g, s: (g + 1e9) - 1e9),
    "leaves the weights as they were": optimizer_of(lambda w, g, s: 0 * g),
    r"shape \[5\] non-finite": optimizer_of(
        lambda w, g, s: g / sqrt(rules.column_mean((g - rules.column_mean(g)) ** 2))
    ),
    "when a gradient is all zeros": optimizer_of(lambda w, g, s: g / norm(g)),
    "when a row and a column": optimizer_of(lambda w, g, s: where(norm(g) > 0, g / sqrt(row_mean(g * g)), 0)),
    "when a weight starts as zeros": optimizer_of(lambda w, g, s: g + w / norm(w)),
    "of about 1e-10": optimizer_of(lambda w, g, s: ratio(g, rules.mean(g**6) ** (1 / 6))),
    r"of about 1e\+10": optimizer_of(lambda w, g, s: g / (rules.mean(g**4) ** 0.25 + 1e-3)),
    "eigenvalues to 1e-6 of the largest": optimizer_of(whitened, Moment("root", shape=("columns", "columns"))),
    "option mode a number": optimizer_of(lambda w, g, s: g, fields=[("mode", Mode, Mode.PLAIN)]),
    "right until it is saved and loaded": Forgetful,
    "'m' negative, which a SQUARE": optimizer_of(heavy_ball, Moment("m", Kind.SQUARE)),
    "'int8'.*must have the kind SQUARE": optimizer_of(adam, Moment("m"), Moment("v")),
    "'bf16'.*needs exact=True": optimizer_of(running_sum, Moment("m", initial=1000.0)),
}


@pytest.mark.parametrize("cause", PLANTED)
def test_a_planted_mistake_is_named(cause):
    with pytest.raises(AssertionError, match=cause):
        rules.check(PLANTED[cause], shapes=SHAPES, steps=4, two_ranks=False)


def test_a_rule_that_averages_over_ranks_again_is_named():
    averaging = optimizer_of(lambda w, g, s: g / (dist.get_world_size() if dist.is_initialized() else 1))
    with pytest.raises(AssertionError, match=r"on two ranks.*the number of ranks"):
        rules.check(averaging, shapes=[(3, 4)], steps=2)


def test_a_rank_that_raises_is_shown():
    def refuses(x):
        if dist.is_initialized():
            raise NotImplementedError("no ranks yet")
        return x

    with pytest.raises(AssertionError, match=r"(?s)fails on two ranks.*(no ranks yet|raised on another rank)"):
        rules.check(optimizer_of(lambda w, g, s: matrix(refuses, g)), shapes=[(3, 4)], steps=2)


def test_the_reference_shares_no_planner(monkeypatch):
    write = Planner.write_rates
    monkeypatch.setattr(Planner, "write_rates", lambda self, rates: write(self, [rate * 1.1 for rate in rates]))
    with pytest.raises(AssertionError, match=r"off by 0\.1 in numba"):
        rules.check(optimizer_of(lambda w, g, s: g), shapes=[(3, 4)])


def test_a_sound_rule_passes_with_the_keywords_of_every_optimizer():
    sound = optimizer_of(adam, Moment("m"), Moment("v", Kind.SQUARE))
    errors = rules.check(
        sound, shapes=SHAPES, steps=4, state_format="int8", clip=1.0, maximize=True, schedule=math.sqrt
    )
    assert {"numba on cpu, float32", "torch on cpu, bfloat16", "two ranks, float32"} <= errors.keys()
    assert 0 < max(errors.values()) < 1e-5


@pytest.mark.slow
def test_a_sound_rule_with_matrices_lines_and_noise_passes():
    def direction(w, g, s):
        u = matrix(each_normalised, heavy_ball(w, g, s))
        return ratio(u, sqrt(row_mean(u * u))) + rules.randn_like(w)

    assert max(rules.check(optimizer_of(direction, Moment("m")), seed=3).values()) < 1e-5


OURS = RULES | {"Muon": MUON}


@pytest.mark.parametrize("name", OURS)
def test_eager_agrees_with_the_oracle_on_our_rules(name):
    params = [parameter(*shape, dtype=torch.float64) for shape in [(5, 7), (4, 3, 2)]]
    oracle, gradients = Oracle(name, params, **OURS[name]), [gradients_for(params) for _ in range(4)]
    eager = Trial(getattr(fs, name), OURS[name], [p.detach() for p in params], gradients).reference()
    for each in gradients:
        oracle.step(each)
    for found, expected in itertools.zip_longest(eager.weights, oracle.weights):
        assert_near(found, expected, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", OURS)
def test_our_rules_pass(name):
    assert max(rules.check(getattr(fs, name), **OURS[name]).values()) < 1e-5
