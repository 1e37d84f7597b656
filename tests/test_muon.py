"""Muon: its iteration on hard spectra, its shapes, its memory, and the routing of a model."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
from oracle_rules import orthogonalised
from torch import nn
from twin import MUON, Twin, clones, gradients_for, on_cpu_backends, parameter, snapshot, step_with, through_a_file

import fusedstep as fs
from fusedstep.engine import buckets
from fusedstep.parallel.twins import Copies
from fusedstep.rules.newton_schulz import NewtonSchulz, polar_express

JORDAN = ((3.4445, -4.775, 2.0315),) * 5
SPECTRA = {
    "flat": lambda j: torch.ones_like(j),
    "harmonic": lambda j: 1 / (1 + j),
    "exponential": lambda j: torch.exp(-j / 4),
    "rank one": lambda j: (j == 0).double(),
}


def with_spectrum(name, rows, columns):
    rank = min(rows, columns)
    left, right = (torch.linalg.qr(torch.randn(size, rank, dtype=torch.float64))[0] for size in (rows, columns))
    return (left * SPECTRA[name](torch.arange(rank, dtype=torch.float64)) @ right.T)[None]


@pytest.mark.parametrize("table", [JORDAN, polar_express(5), polar_express(8)], ids=["Jordan", "polar", "polar8"])
@pytest.mark.parametrize("shape", [(64, 256), (256, 64), (96, 96), (272, 600)], ids=str)
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_iteration_follows_the_singular_values(spectrum, shape, table):
    x = with_spectrum(spectrum, *shape).float()
    expected = orthogonalised(x.double(), table, 1e-7)
    assert (NewtonSchulz(table, 1e-7, torch.float64)(x.double()) - expected).norm() < 1e-9 * expected.norm()
    gain = math.prod(a for a, _, _ in table)  # of the smallest singular values, and so of rounding errors
    assert (NewtonSchulz(table, 1e-7, None)(x) - expected).norm() < 1e-6 * gain * expected.norm()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("table", [JORDAN, polar_express(5)], ids=["Jordan", "polar"])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_sixteen_bits_do_not_blow_up(spectrum, table, dtype):
    result = NewtonSchulz(table, 1e-7, dtype)(with_spectrum(spectrum, 48, 192).float())
    assert 0.6 < torch.linalg.matrix_norm(result[0].double(), 2) < 1.25


@pytest.mark.parametrize("passes", [0, 1, 2, 5, 6])
@pytest.mark.parametrize("shape", [(2, 8, 30), (2, 30, 8), (2, 9, 9)], ids=str)
def test_the_iteration_overwrites_its_input_only_if_it_may(shape, passes):
    table = JORDAN[:1] * passes
    for x in (torch.randn(shape), torch.randn(shape).mT):
        before, expected = x.clone(), orthogonalised(x.double(), table, 1e-7).float()
        torch.testing.assert_close(NewtonSchulz(table)(x), expected, rtol=0, atol=1e-4)
        assert torch.equal(x, before)
        assert NewtonSchulz(table, in_place=True)(x) is x
        torch.testing.assert_close(x, expected, rtol=0, atol=1e-4)


def test_polar_express_has_the_published_coefficients():
    first, *_, last = polar_express(5)
    assert first == pytest.approx(
        (8.156554524902461 / 1.02, -22.48329292557795 / 1.02**3, 15.878769915207462 / 1.02**5)
    )
    assert last == pytest.approx((2.3465413258596377, -1.7097828382687081, 0.42323551169305323))
    for passes, error in [(5, 0.15), (7, 0.01), (12, 0.001)]:
        values = torch.logspace(-3, 0, 500, dtype=torch.float64)
        for a, b, c in polar_express(passes):
            values = a * values + b * values**3 + c * values**5
        assert (values - 1).abs().max() < error + 0.01


@on_cpu_backends
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 3, 3, 3), {}),
        ((3, 10, 7), {"batched": True}),
        ((2, 3, 4, 9), {"batched": True, "beta2": 0.9}),
        ((24, 8), {"split": 3}),
        ((8, 24), {"split": 3, "split_dim": 1, "adjust_lr_fn": "match_rms_adamw"}),
        ((36, 8), {"split": (16, 4, 4), "beta2": 0.9}),
        ((48, 8), {"split": (2, 1, 1), "split_repeats": 3}),
        ((2, 8, 12), {"batched": True, "split": 2, "split_dim": 1, "split_repeats": 6}),
        ((6, 20), {"normuon": True}),
        ((6, 20), {"normuon": "longer_side", "beta2": 0.8}),
        ((20, 6), {"normuon": "longer_side"}),
        ((3, 4, 9), {"normuon": "longer_side", "batched": True}),
        ((9, 40), {"ns_steps": 3, "ns_coefficients": polar_express(3)}),
    ],
    ids=str,
)
def test_shapes_beside_an_adamw_group(shape, options, backend):
    params = [parameter(*shape), parameter(*shape), parameter(*shape)]
    if len(shape) == 4:
        params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
    groups = [{"params": params, **options}, {"params": [parameter(5)], "use_muon": False, "eps": 1e-2}]
    twin = Twin("Muon", groups, backend, **MUON, clip=1.0)
    for step in range(3):
        gradients = [torch.randn_like(p) for p in twin.params]
        gradients[step] = None
        assert twin.step(gradients).backends == (backend,)


def test_every_configuration_of_optim_db_is_within_torchs_bf16_error():
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_optimizers import optim_db
    for case in next(info for info in optim_db if info.name == "Muon").optim_inputs_func(device="cpu"):
        start = [parameter(24, 16), parameter(12, 40)]
        params, theirs = clones(start), clones(start)
        ours, reference = fs.Muon(params, **copy.deepcopy(case.kwargs)), torch.optim.Muon(theirs, **case.kwargs)
        for step in range(4):
            if step == 2:
                ours.load_state_dict(reference.state_dict())
            gradients = gradients_for(params)
            step_with(ours, gradients)
            step_with(reference, gradients)
        for param, other, first in zip(params, theirs, start, strict=True):
            assert (param - other).norm() < 0.02 * (other - first).norm(), case
            torch.testing.assert_close(ours.state[param]["momentum_buffer"], reference.state[other]["momentum_buffer"])
    assert reference.defaults.keys() <= ours.defaults.keys()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32, bias=False), nn.Linear(32, 4))


@on_cpu_backends
@pytest.mark.parametrize("scale", [2.0**-70, 2.0**-30, 2.0**90])
def test_a_routed_update_does_not_depend_on_the_scale_of_the_gradient(scale, backend):
    models = network(), network()
    gradient = torch.randn(32, 16)
    for model, factor in zip(models, (1, scale), strict=True):
        model[0].weight.grad = gradient * factor
        fs.Muon.for_model(model, lr=0.1, backend=backend).step()
    torch.testing.assert_close(models[0][0].weight, models[1][0].weight, rtol=0, atol=1e-6)
    assert not torch.equal(models[0][0].weight, network()[0].weight)


@pytest.mark.parametrize("options", [{}, {"eps": 0}, {"beta2": 0.9}, {"ns_coefficients": "polar_express"}], ids=str)
def test_a_zero_gradient_only_decays(options):
    params = [parameter(6, 20), parameter(0, 3)]
    expected = params[0].detach() * (1 - 0.1 * 0.1)
    step_with(fs.Muon(params, lr=0.1, **options), [torch.zeros(6, 20), torch.zeros(0, 3)])
    torch.testing.assert_close(params[0].detach(), expected)


@on_cpu_backends
@pytest.mark.parametrize("options", [{}, {"beta2": 0.9}, {"clip": ("value", 0.5)}], ids=str)
def test_without_eps_an_idle_matrix_rests_until_it_has_a_gradient_again(options, backend):
    experts, alone = parameter(3, 8, 12), parameter(8, 12)
    groups = [{"params": [experts], "batched": True}, {"params": [alone]}]
    twin = Twin("Muon", groups, backend, **MUON | options | {"eps": 1e-30, "weight_decay": 0})
    for is_idle in (False, True, True, False):
        gradients, before = gradients_for(twin.params), clones(twin.params)
        gradients[0][0, 1:] = 0  # one row is enough to keep a matrix going
        for gradient in (gradients[0][1], gradients[1]):
            gradient *= not is_idle
        twin.step(gradients)
        assert [torch.equal(*pair) for pair in zip(experts, before[0], strict=True)] == [False, is_idle, False]
        assert torch.equal(alone, before[1]) == is_idle


def test_options_that_a_checkpoint_leaves_out_are_at_their_defaults():
    params = [parameter(12, 8)]
    step_with(plain := fs.Muon(params, split=2), gradients_for(params))
    assert not {"normuon", "split_repeats"} & plain.state_dict()["param_groups"][0].keys()
    resumed = fs.Muon(twins := clones(params), normuon=True, split=2, split_repeats=3)
    resumed.load_state_dict(plain.state_dict())
    step_with(plain, gradients := gradients_for(params))
    step_with(resumed, gradients)
    assert torch.equal(params[0], twins[0])


@pytest.mark.parametrize(("masters", "state"), [("exact", "bf16"), ("compact", "int8"), ("stochastic", "int8")])
def test_small_formats_stay_near_fp32(masters, state):
    narrow = nn.Parameter(0.02 * parameter(64, 128, dtype=torch.bfloat16).detach())
    start, full = narrow.detach().float(), nn.Parameter(narrow.detach().float())
    ours, reference = fs.Muon([narrow], 0.02, master_weights=masters, state_format=state), fs.Muon([full], 0.02)
    for _ in range(10):
        step_with(ours, gradients := gradients_for([narrow]))
        step_with(reference, [gradients[0].float()])
    assert (ours.master(narrow) - full).norm() < 0.03 * (full - start).norm()


def test_scratch_is_bounded_and_buckets_change_nothing(monkeypatch):
    start = [parameter(16, 32) for _ in range(9)] + [parameter(64, 32)]
    gradients, results, sizes = gradients_for(start), [], []
    give = buckets._give_scratch

    def noting(made):
        give(made)
        held = {t.untyped_storage() for bucket in made for stack in bucket.stacks for t in stack.scratch.values()}
        sizes.append(sum(storage.nbytes() for storage in held))

    monkeypatch.setattr(buckets, "_give_scratch", noting)
    for limit in (2**22, 1024):
        monkeypatch.setattr(buckets, "_CPU_BUCKET", limit)
        step_with(fs.Muon(params := clones(start), lr=0.1), gradients)
        results.append(params)
    assert sizes == [4 * (9 * 512 + 2048), 4 * 2048]
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("offload", "elements"), [(False, 4096), (True, 1024)])
def test_offloading_keeps_a_bucket_small_however_many_ranks_copy_it(offload, elements, monkeypatch):
    monkeypatch.setattr(buckets, "_CPU_BUCKET", 1024)
    step_with(optimizer := fs.Muon(params := [parameter(16, 32) for _ in range(16)]), gradients_for(params))
    four_ranks = Copies(SimpleNamespace(size=lambda: 4), frozenset(map(id, params)), lambda: None)
    members = [member for work, _ in optimizer._engine.planner.recorder._buckets for member in work.bucket.members]
    made = buckets.sort(members, four_ranks, offload)
    assert {sum(stack.size for stack in bucket.stacks) for bucket in made} == {elements}


@pytest.mark.parametrize("how", [{"in_backward": True}, {"loss_scale": 1024.0}])
def test_a_stepper_gives_the_weights_of_a_plain_loop(how):
    models, x = (network(), network()), torch.randn(8, 16)
    plain, stepper = fs.Muon.for_model(models[0], 0.01), fs.Stepper(fs.Muon.for_model(models[1], 0.01), **how)
    for _ in range(3):
        plain.zero_grad()
        models[0](x).square().mean().backward()
        with torch.autocast("cpu"):  # which must not reach the iteration
            plain.step()
        stepper.optimize(models[1](x).square().mean())
    torch.testing.assert_close(*(list(model.parameters()) for model in models), rtol=0, atol=1e-6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.output = nn.MultiheadAttention(16, 2, bias=False), nn.Linear(16, 16)
        self.experts, self.router = nn.Parameter(torch.randn(4, 16, 32)), nn.Linear(16, 4, bias=False)
        self.conv, self.depthwise = nn.Conv1d(16, 16, 3, bias=False), nn.Conv1d(16, 16, 3, groups=16, bias=False)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tied, self.words = nn.Linear(16, 50, bias=False), nn.Embedding(50, 16)
        self.tied.weight = self.words.weight
        self.pos_embed, self.classifier = nn.Parameter(torch.randn(1, 20, 16)), nn.Linear(16, 30, bias=False)
        self.blocks, self.frozen = nn.ModuleList([Block()]), nn.Linear(16, 16).requires_grad_(False)


def test_for_model_routes_by_role():
    optimizer = fs.Muon.for_model(Model(), 0.01, betas=(0.8, 0.9), adamw={"lr": 0.5})
    groups = {name: group for group in optimizer.param_groups for name in group["param_names"]}
    hidden = ["experts", "attention.in_proj_weight", "attention.out_proj.weight", "output.weight", "conv.weight"]
    assert {name for name, kind in optimizer.routing.items() if kind == "muon"} == {f"blocks.0.{x}" for x in hidden}
    assert "frozen.weight" not in groups and len(groups) == 11
    assert groups["blocks.0.experts"]["batched"] and not groups["blocks.0.conv.weight"]["batched"]
    assert groups["blocks.0.attention.in_proj_weight"]["split"] == 3
    bias, head = groups["blocks.0.output.bias"], groups["classifier.weight"]
    assert (bias["weight_decay"], head["weight_decay"], head["betas"], head["eps"]) == (0, 0.1, (0.8, 0.9), 1e-8)
    assert (head["lr"], groups["blocks.0.experts"]["lr"]) == (0.5, 0.01)


def test_for_model_takes_overrides_and_resumes():
    overrides = {"blocks.*.conv.*": "adamw", "classifier.weight": "muon", "*.output.weight": {"split": 2}}
    model = Model()
    optimizer, resumed = (fs.Muon.for_model(m, overrides=overrides) for m in (model, copy.deepcopy(model)))
    assert (optimizer.routing["blocks.0.conv.weight"], optimizer.routing["classifier.weight"]) == ("adamw", "muon")
    step_with(optimizer, gradients_for([p for group in optimizer.param_groups for p in group["params"]]))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert snapshot(resumed)[1] == snapshot(optimizer)[1] == snapshot(copy.deepcopy(optimizer))[1]
    with pytest.raises(ValueError, match=r"matches no parameter; did you mean 'classifier\.weight'"):
        fs.Muon.for_model(model, overrides={"clasifier.weight": "muon"})
    with pytest.raises(ValueError, match=r"output\.bias, of shape \[16\].*use_muon=False"):
        fs.Muon.for_model(model, overrides={"*.bias": "muon"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": 4}, "cannot be split in the ratio"),
        ({"split": 2, "split_repeats": 2}, "2 times over"),
        ({"split": 2, "split_repeats": 0}, "split_repeats"),
        ({"normuon": 0.9}, "normuon.*beta2 is its decay"),
        ({"ns_coefficients": (1, 2)}, "ns_coefficients"),
        ({"ns_coefficients": "polar"}, "polar_express"),
        ({"ns_coefficients": (1, 2, math.nan)}, "ns_coefficients"),
        ({"ns_steps": 100}, "ns_steps"),
        ({"ns_dtype": torch.int8}, "ns_dtype"),
        ({"adjust_lr_fn": "rms"}, "match_rms_adamw"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fs.Muon([parameter(6, 4)], **options)
