"""`fusedstep.rules`, as a researcher would use it."""

import ast
import dataclasses
import json
import math
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from twin import bits, clones, gradients_for, linear_loss, on_cpu_backends, parameter, skips_quietly, step_with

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
    "angles": (
        lambda w, g: rules.atan2(g, w) + rules.atan2(rules.mean(g), -2),
        lambda w, g: g.atan2(w) + g.mean().atan2(torch.tensor(-2.0)),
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
    make = optimizer_of(lambda w, g, s, step: w - ours(w, g))
    eager = rules.Eager(make._class(), params)
    eager.step(gradients)
    step_with(make(params, backend=backend), gradients)
    torch.testing.assert_close([p.detach().cpu() for p in params], expected, rtol=1e-7, atol=1e-7)
    torch.testing.assert_close(eager.weights, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_atan2_is_right_to_rounding_everywhere(dtype, backend, device):
    sizes = torch.cat([torch.tensor([0, 1e-30, 1e18]), torch.linspace(0.01, 3, 60)]).to(dtype)
    y, x = torch.cartesian_prod(*[torch.cat([sizes, -sizes[1:]])] * 2).T.contiguous()
    weight = torch.nn.Parameter(x.to(device, copy=True))
    step_with(optimizer_of(lambda w, g, s, step: rules.atan2(g, w))([weight], backend=backend), [y.to(device)])
    expected, eps = y.double().atan2(x.double()), torch.finfo(dtype).eps
    torch.testing.assert_close(weight.detach().cpu().double(), expected, rtol=3 * eps, atol=1e-37)


def noises(w, g, s, step):
    s.uniform, s.other = rules.rand_like(w), rules.randn_like(g, stream=1)
    return rules.randn_like(w)


Noisy = optimizer_of(noises, rules.Moment("uniform"), rules.Moment("other"))


@skips_quietly
def test_noise_follows_the_seed_and_the_applied_steps(backend, device):
    params, seed = [parameter(7, 50, device=device), parameter(7, 50, dtype=torch.float64, device=device)], 2**63 + 5
    optimizer, eager = Noisy(params, seed=seed, backend=backend), rules.Eager(Noisy._class(), params, seed=seed)
    for _ in range(2):
        step_with(optimizer, [torch.full_like(p, math.nan) for p in params])
        step_with(optimizer, gradients := gradients_for(params))
        eager.step(gradients)
        torch.testing.assert_close([p.detach().cpu().double() for p in params], eager.weights, rtol=0, atol=1e-5)


def test_noise_has_its_distribution_and_no_correlation():
    count, draws = 2**16, []
    for seed in range(2):
        optimizer = Noisy(params := [parameter(count), parameter(count)], seed=seed)
        for _ in range(2):
            step_with(optimizer, gradients_for(params))
            for p in params:
                draws += [torch.special.ndtr(x.detach().double()) for x in (p, optimizer.state[p]["other"])]
                draws += [optimizer.state[p]["uniform"].double()]
    for draw in draws:  # Kolmogorov's statistic exceeds 2.3 once in 20,000 draws
        assert (draw.sort().values - torch.linspace(0, 1, count)).abs().max() < 2.3 / math.sqrt(count)
    shifted = torch.stack([*draws, *(draws[2].roll(lag) for lag in (1, 2, 3, 64, 256))])
    assert (shifted.corrcoef() - torch.eye(len(shifted))).abs().max() < 4.5 / math.sqrt(count)


def test_newton_schulz_has_muons_defaults():
    params = [parameter(6, 9)]
    step_with(fs.Muon(twins := clones(params), lr=1, momentum=0, weight_decay=0), gradients := gradients_for(params))
    step_with(optimizer_of(lambda w, g, s, step: w - rules.matrix(rules.NewtonSchulz(), g))(params), gradients)
    torch.testing.assert_close(params, twins)


def test_eager_shows_real_tensors_and_writes_to_none():
    seen = []

    def update(w, g, s, step):
        seen.append(g.shape)
        s.m += g
        before = g
        g *= 2
        w -= step.lr * before * ((g > 0) + (g > 0) - (1 - (g > 0)))
        step.report("largest", g.abs().max())
        return w

    weight, gradient = torch.ones(2).double(), torch.tensor([1.0, -3.0]).double()
    eager = rules.Eager(optimizer_of(update, rules.Moment("m"))._class(), [weight, torch.ones(3)], lr=0.5)
    eager.step([gradient, None])
    assert seen == [(1, 2)] and weight.tolist() == [1, 1] and gradient.tolist() == [1, -3]
    assert eager.weights[0].tolist() == [0, -0.5] and eager.state[0]["m"].tolist() == [1, -3]
    assert (eager.reported, eager.state[1]) == ([{"largest": 6}, {}], {})
    with pytest.raises(ValueError, match="for each weight"):
        eager.step([gradient])


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_rules_numbers_reach_the_report(in_backward, backend, device, tmp_path):
    def update(w, g, s, step):
        step.report("cosine", rules.total(w * g) / rules.norm(w) / step.grad_norm)
        step.report("is_first", step.count == 1)
        return w - step.lr * g

    named = {"a": parameter(3, 4, device=device), "idle": parameter(2, device=device), "b": parameter(5, device=device)}
    optimizer = optimizer_of(update)(named.items(), stats=True, backend=backend)
    stepper, used = fs.Stepper(optimizer, in_backward=in_backward), [named["a"], named["b"]]
    gradients = gradients_for(used)
    expected = [((w * g).sum() / w.norm() / g.norm()).item() for w, g in zip(used, gradients, strict=True)]
    report = stepper.optimize(linear_loss(used, gradients))
    assert [report.metrics()[f"cosine/{name}"] for name in report.tensors] == pytest.approx(expected, abs=1e-6)
    assert pickle.loads(pickle.dumps(report.tensors))["b"]["is_first"] == 1 and "cosine=" in repr(report.tensors["a"])
    fs.loggers.JsonLines(tmp_path / "log")(report)
    assert json.loads((tmp_path / "log").read_text("utf-8"))["tensors"]["a"]["cosine"] == report.tensors["a"]["cosine"]


@skips_quietly
def test_a_trust_ratio_is_reported_where_an_update_had_one():
    params = [parameter(3, 4), parameter(4)]
    groups = [{"params": params[:1]}, {"params": params[1:], "weight_decay": 0}]
    optimizer = fs.Lars(groups, weight_decay=0.5, trust_coeff=2.0, eps=0, stats=True)
    size, gradients = params[0].norm().item(), gradients_for(params)
    adapted, plain = step_with(optimizer, gradients).tensors.values()
    assert adapted["trust_ratio"] == pytest.approx(2 * size / (gradients[0].norm().item() + size / 2))
    skipped, _ = step_with(optimizer, [g * math.inf for g in gradients]).tensors.values()
    assert "trust_ratio" not in vars(plain) | vars(skipped)


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_a_moment_can_be_fed_from_outside(state_format):
    params = [parameter(70, 70, dtype=torch.bfloat16)]
    moments = rules.Moment("m"), rules.Moment("h", exact=True)
    optimizer = optimizer_of(lambda w, g, s, step: w - step.count / s.h, *moments)(params, state_format=state_format)
    start = params[0].detach().float()
    for _ in range(4):
        optimizer.state[params[0]].setdefault("step", torch.tensor(0))
        optimizer.state[params[0]].setdefault("h", torch.zeros_like(start)).add_(2)
        step_with(optimizer, gradients_for(params))
    torch.testing.assert_close(optimizer.master(params[0]), start - 2)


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
    "takes one number for the tensor": lambda w, g, s, step: step.report("x", g),
    "'grad_norm' cannot be the name": lambda w, g, s, step: step.report("grad_norm", 1),
    "pass the weight or the gradient": lambda w, g, s, step: rules.randn_like(step.lr),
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
    """But Muon has a second form for GPUs, whose scratch is in fp16."""
    for path in set(Path(rules.__file__).parent.glob("*.py")) - {Path(rules.__file__)}:
        imports = (node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom))
        names = {alias.name for node in imports if node.module.startswith("fusedstep.compiler") for alias in node.names}
        assert names == ({"DeviceRule", "MOST_IN_HALF", "matrix_in_half"} if path.name == "muon.py" else set()), path
