"""`fusedstep.rules`, as a researcher would use it."""

import ast
import dataclasses
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from twin import bits, clones, gradients_for, on_cpu_backends, parameter, step_with

import fusedstep as fs
from fusedstep import rules
from fusedstep.compiler import passes


@dataclasses.dataclass(frozen=True)
class TigerRule(rules.Rule):
    beta: float = 0.9
    weight_decay: float = 0

    def moments(self):
        return (rules.Moment("m"),)

    def update(self, w, g, s, step):
        s.m = rules.lerp(g, s.m, self.beta)
        return w - step.lr * (rules.sign(s.m) + self.weight_decay * w)


class Tiger(rules.RuleOptimizer, rule=TigerRule, lr=0.01, spec="tiger"):
    pass


def optimizer_of(update, *moments):
    members = {"update": lambda self, w, g, s, step: update(w, g, s, step), "moments": lambda self: moments}
    rule = dataclasses.make_dataclass("MyRule", [], bases=(rules.Rule,), namespace=members, frozen=True)
    return type("Mine", (rules.RuleOptimizer,), {}, rule=rule, lr=0.1)


def test_a_rule_gets_options_a_spec_formats_and_pickles():
    params = [parameter(70, 70, dtype=torch.bfloat16)]
    optimizer = fs.from_spec(params, "tiger,beta=0.5,state_format=int8,clip=1")
    start, [gradient] = params[0].detach().float(), gradients_for(params)
    assert step_with(optimizer, [gradient]).clip_factor < 1
    torch.testing.assert_close(optimizer.master(params[0]), start - 0.01 * gradient.sign().float())
    assert optimizer.state[params[0]]["m_codes"].dtype is torch.int8
    assert bits(pickle.loads(pickle.dumps(optimizer)).state_dict()) == bits(optimizer.state_dict())
    with pytest.raises(TypeError, match="did you mean 'beta'"):
        Tiger(params, betta=0.5)


def test_numbers_of_any_type_compile_nothing_anew():
    params = [parameter(3)]
    optimizer = Tiger(params)
    step_with(optimizer, gradients_for(params))
    compiled = passes.update.cache_info().misses
    for value in (np.float64(0.25), np.float32(0.5), 1, torch.tensor(0.75)):
        optimizer.param_groups[0]["weight_decay"] = value
        step_with(optimizer, gradients_for(params))
    assert passes.update.cache_info().misses == compiled


def rms(x, dim):
    return x.square().mean(dim, keepdim=True).sqrt()


# Each as a rule writes it, and as torch does where that differs.
EXPRESSIONS = {
    "powers": (lambda w, g: g**2 + abs(w) ** 1.7 - 2**g + g**-2 * 1e-4 + abs(g) ** abs(w), None),
    "comparisons": (lambda w, g: (g >= w) * g + (g != 0) * w - ((g < 0) & ~(w <= 0)) * 2.0, None),
    "floors": (lambda w, g: g // 0.75 + w % 0.75 + (+g) * np.float64(0.5), None),
    "functions": (
        lambda w, g: rules.exp(g) + rules.log(abs(w)) + rules.cos(g) + rules.clamp(g, -1, w * w),
        lambda w, g: g.exp() + w.abs().log() + g.cos() + g.clamp(min=-1).minimum(w * w),
    ),
    "constant": (lambda w, g: 3, None),
    "totals": (
        lambda w, g: (centred := g - rules.mean(g)) / rules.norm(centred) + rules.total(w * g) * rules.mean(g > 0),
        lambda w, g: (g - g.mean()) / (g - g.mean()).norm() + (w * g).sum() * (g > 0).double().mean(),
    ),
    "lines": (
        lambda w, g: (x := g / rules.sqrt(rules.row_mean(g * g))) / rules.sqrt(rules.column_mean(x * x)),
        lambda w, g: (x := g / rms(g, -1)) / rms(x, -2),
    ),
    "line against line": (
        lambda w, g: rules.where(rules.row_mean(g) > rules.column_mean(w), g, rules.row_mean(rules.column_mean(g))),
        lambda w, g: g.where(g.mean(-1, keepdim=True) > w.mean(-2, keepdim=True), g.mean((-2, -1), keepdim=True)),
    ),
    "two matrices": (
        lambda w, g: rules.matrix(flipped, g + rules.matrix(flipped, w)) * rules.matrix(flipped, w) / rules.norm(g),
        lambda w, g: flipped(g + flipped(w)) * flipped(w) / g.norm(),
    ),
}


def flipped(x):
    return x.flip(-1)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_gives_what_torch_gives(name, backend, device):
    ours, theirs = EXPRESSIONS[name]
    params = [parameter(*shape, dtype=torch.float64, device=device) for shape in [(5, 70), (2, 3, 4), (5, 70)]]
    gradients = gradients_for(params)
    expected = [
        p.detach().cpu() - (theirs or ours)(p.detach().cpu(), g.cpu()) for p, g in zip(params, gradients, strict=True)
    ]
    step_with(optimizer_of(lambda w, g, s, step: w - ours(w, g))(params, backend=backend), gradients)
    torch.testing.assert_close([p.detach().cpu() for p in params], expected, rtol=1e-7, atol=1e-7)


@on_cpu_backends
def test_moments_of_every_extent(backend):
    def update(w, g, s, step):
        s.flag, s.steps, s.by_column = step.count >= 2, s.steps + 1, 2.0
        s.mass = s.mass + rules.total(g)
        return s.start + s.flag + s.steps * s.by_column + s.mass

    moments = [rules.Moment("start", initial="weight"), rules.Moment("flag"), rules.Moment("steps", per="tensor")]
    moments += [rules.Moment("by_column", per="column"), rules.Moment("mass", per="tensor")]
    make, start = optimizer_of(update, *moments), [parameter(3, 4)]
    optimizer = make(params := clones(start), backend=backend)
    for _ in range(2):
        step_with(optimizer, [-torch.ones(3, 4)])
        optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(params[0], start[0] + 1 + 4 - 24)


MISTAKES = {
    "use `where`": lambda w, g, s, step: w - g if step.count == 1 else w,
    "`maximum`": lambda w, g, s, step: max(w, g),
    "`math` cannot take it": lambda w, g, s, step: w - math.sqrt(step.t) * g,
    "torch's sign cannot take it": lambda w, g, s, step: w - torch.sign(g),
    "it has no 'abs'": lambda w, g, s, step: w - g.abs(),
    "cannot be indexed": lambda w, g, s, step: w - g[0],
    "numbers and other traced values": lambda w, g, s, step: w - g * torch.ones(1),
    "must return the new weight": lambda w, g, s, step: None,
    "'v' is not among the rule's moments: size": lambda w, g, s, step: w - s.v,
    "'size' has fewer numbers": lambda w, g, s, step: setattr(s, "size", g),
    "differs from element to element": lambda w, g, s, step: w * rules.norm(step.lr),
    "reduce it first": lambda w, g, s, step: w * rules.sum_over_tensors("x", g),
    "cannot have both": lambda w, g, s, step: rules.row_mean(w) * rules.sum_over_tensors("x", step.grad_norm),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_when_the_optimizer_is_made(message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        optimizer_of(MISTAKES[message], rules.Moment("size", per="tensor"))([parameter(2, 2)])


def test_a_matrix_function_that_fails_does_so_before_any_write():
    params = [parameter(4, 4), parameter(2, 3)]
    before = bits(params)
    optimizer = optimizer_of(lambda w, g, s, step: w - rules.matrix(torch.Tensor.mT.__get__, g))(params)
    with pytest.raises(ValueError, match=r"must keep the shape \[1, 2, 3\]"):
        step_with(optimizer, gradients_for(params))
    assert bits(params) == before and not optimizer.state


def test_classes_that_cannot_work_are_refused():
    with pytest.raises(TypeError, match="dataclass"):
        type("Mine", (rules.RuleOptimizer,), {}, rule=type("Bare", (rules.Rule,), {"__annotations__": {"a": float}}))
    with pytest.raises(ValueError, match="'adamw' is taken"):
        type("Mine", (rules.RuleOptimizer,), {}, rule=TigerRule, spec="adamw")
    with pytest.raises(ValueError, match="'step' cannot be the key"):
        optimizer_of(lambda w, g, s, step: w, rules.Moment("step"))([parameter(2)])


def test_check_passes_a_sound_rule_and_catches_one_that_needs_float64():
    errors = rules.check(Tiger, weight_decay=0.1)
    assert {"numba on cpu, float32", "torch on cpu, bfloat16"} <= errors.keys() and 0 < max(errors.values()) < 1e-5
    with pytest.raises(AssertionError, match="numba on cpu, float32"):
        rules.check(optimizer_of(lambda w, g, s, step: w - ((g + 1e9) - 1e9)))


def test_our_own_rules_import_nothing_of_the_compiler():
    for path in set(Path(rules.__file__).parent.glob("*.py")) - {Path(rules.__file__)}:
        modules = [
            node.module for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        assert not any(module.startswith("fusedstep.compiler") for module in modules), path
