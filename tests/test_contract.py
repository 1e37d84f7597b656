"""What holds for every rule, in every dtype, on every back end."""

import math
import random

import numpy as np
import pytest
import torch
from twin import (
    DTYPES,
    MUON,
    RULES,
    SOAP,
    Twin,
    assert_near,
    bits,
    clones,
    every_dtype,
    every_rule,
    gradients_for,
    on_cpu_backends,
    parameter,
    skips_quietly,
    snapshot,
    step_with,
    through_a_file,
    tolerance,
)

import fusedstep as fs

# Options that choose another kernel.
VARIANTS = {
    "Adam-amsgrad": {"amsgrad": True, "betas": (0.8, 0.5), "maximize": True},
    "Adam-eps_hat": {"eps_hat": True, "eps": 0.01, "weight_decay": 0},
    "Adam-decoupled": {"decoupled_weight_decay": True},
    "AdamW-amsgrad-eps_hat": {"amsgrad": True, "eps_hat": True, "betas": (0.8, 0.5)},
    "SGD-plain": {"momentum": 0, "weight_decay": 0},
    "SGD-nesterov": {"nesterov": True, "dampening": 0, "maximize": True},
    "SGD-wd_after_momentum": {"wd_after_momentum": True},
    "SGD-nesterov-wd_after_momentum": {"nesterov": True, "dampening": 0, "wd_after_momentum": True},
    "Adadelta-maximize": {"maximize": True, "weight_decay": 0},
    "Adagrad-maximize": {"maximize": True, "weight_decay": 0},
    "Adamax-maximize": {"maximize": True, "weight_decay": 0},
    "RMSprop-centered": {"centered": True, "maximize": True},
    "RMSprop-momentum": {"momentum": 0.7, "weight_decay": 0},
    "RMSprop-centered-momentum": {"centered": True, "momentum": 0.7},
    "Lion-maximize": {"maximize": True, "weight_decay": 0},
    "NovoGrad-grad_averaging": {"grad_averaging": True, "weight_decay": 0, "maximize": True},
    "BertAdam-linear": {"schedule": "warmup_linear", "warmup": 0.3, "t_total": 5, "max_grad_norm": 1.0, "clip": None},
    "BertAdam-cosine": {"schedule": "warmup_cosine", "t_total": 4},
    "BertAdam-constant": {"schedule": "warmup_constant", "warmup": 0.3, "t_total": 5},
    "AdamW-cautious": {"caution": True, "cautious_decay": True},
    "Lion-cautious": {"caution": True, "cautious_decay": True},
    "NAdam-decoupled": {"decoupled_weight_decay": True, "maximize": True},
    "Lamb-decoupled": {"decoupled_decay": True, "corrected_weight_decay": True, "caution": True, "trust_clip": True},
    "Lars-trust_clip": {"trust_clip": True, "nesterov": True, "dampening": 0},
    "AdEMAMix-no_fast": {"betas": (0, 0.9, 0.95), "alpha_warmup": 2},
    "Prodigy-sliced": {"slice_p": 3, "decouple": False, "use_bias_correction": True, "betas": (0, 0.9)},
    "Muon-plain": {},
    "Muon-normuon": {"beta2": 0.9, "nesterov": False, "adjust_lr_fn": "match_rms_adamw", "maximize": True},
    "Muon-longer_side": {"normuon": "longer_side", "eps": 1e-30},
    "Muon-cautious": {"caution": True, "cautious_decay": True},
    "Muon-scheduled": {"schedule": {"momentum": fs.schedules.Ramp(0.5, 1, 3), "weight_decay": lambda k: 1 / k}},
    "SOAP-plain": {"precondition_frequency": 1},
    "SOAP-normalised": {"normalize_grads": True, "correct_bias": False, "shampoo_beta": 0.5, "maximize": True},
    "Sketch-shaped": {},
}
CLIPS = {
    "none": None,
    "number": 1.5,
    "p1": ("global", 9.0, 1),
    "p3": ("global", 1.5, 3),
    "pinf": ("global", 0.5, math.inf),
    "tensor": ("tensor", 1.5),
    "lagged": ("lagged", 1.5),
    "value": ("value", 0.5),
}


def schedule(step):
    return 1 / (1 + step / 4)


def matrix():
    """Compiling takes the time. So Triton gets one dtype of each rule, and its variants are slow.

    On the CPU's kernels, CI takes one dtype of each variant, and the other three are slow.
    """
    for v, variant in enumerate([*RULES, *VARIANTS]):
        for d, (label, dtype) in enumerate(DTYPES.items()):
            clip = list(CLIPS.values())[(v + 3 * d) % len(CLIPS)]
            for backend in ["numba", "torch", *["triton"] * (d == (v + v // 4) % 4)]:
                is_quick = {
                    "numba": variant in RULES or d == v % 4 or variant.endswith(("-plain", "-shaped")),
                    "triton": variant in RULES or variant in ("Muon-normuon", "SOAP-plain"),
                }.get(backend, True)
                marks = [] if is_quick else [pytest.mark.slow]
                yield pytest.param(variant, dtype, clip, backend, id=f"{variant}-{label}-{backend}", marks=marks)


def assert_clip_factor(twin, report):
    expected = twin.outcome.clip_factor
    assert report.clip_factor == (expected and pytest.approx(expected, rel=tolerance(twin.params[0].dtype)))


def assert_reports(twin, report):
    limit = tolerance(twin.params[0].dtype)
    assert_clip_factor(twin, report)
    assert list(report.tensors) == [f"group0.{i}" for i in twin.outcome.tensors]
    for stats, (grad_norm, weight_norm, update_norm) in zip(
        report.tensors.values(), twin.outcome.tensors.values(), strict=True
    ):
        assert stats.grad_norm == pytest.approx(grad_norm, rel=limit)
        rounding = limit * max(weight_norm, update_norm)  # an update may all but cancel a weight
        assert (stats.weight_norm, stats.update_norm) == pytest.approx((weight_norm, update_norm), abs=rounding)


@skips_quietly
@pytest.mark.parametrize(("variant", "dtype", "clip", "backend"), list(matrix()), indirect=["backend"])
def test_contract(variant, dtype, clip, backend, device):
    name = variant.split("-")[0]
    usual = (RULES | {"Muon": MUON, "SOAP": SOAP, "Sketch": {}})[name]
    options = {"clip": clip, "schedule": schedule, "ema": 0.7} | usual | VARIANTS.get(variant, {})
    shapes = [(5, 9), (4, 2, 3) if name in ("Muon", "SOAP") else (), (3, 131)]
    params = [parameter(*shape, dtype=dtype, device=device) for shape in shapes]
    twin = Twin(name, params, backend, {"stats": True}, **options)
    for _ in range(2):
        report = twin.step()
        assert report.backends == (backend,)
        assert_reports(twin, report)

    before, poisoned = snapshot(twin.optimizer), gradients_for(params)
    poisoned[-1][-1, -1] = math.nan
    report = twin.step(poisoned)
    assert (report.reason, report.nonfinite) == ("nonfinite", (f"group0.{len(params) - 1}",))
    assert snapshot(twin.optimizer) == before

    resumed = twin.build(clones(params))
    resumed.load_state_dict(through_a_file(twin.optimizer.state_dict()))
    gradients = gradients_for(params)
    assert_reports(twin, twin.step(gradients))
    step_with(resumed, gradients)
    assert snapshot(resumed) == snapshot(twin.optimizer)

    with twin.optimizer.averaged():
        for i, param in enumerate(params):
            assert_near(param, twin.oracle.average[i], max(tolerance(dtype), torch.finfo(dtype).eps / 2))


@on_cpu_backends
@every_rule
@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_every_clip_with_every_rule_over_two_groups(name, clip, backend):
    groups = [
        {"params": [parameter(4, 33), parameter(2)]},
        {"params": [parameter(70)], "lr": 0.02, "weight_decay": 0.2},
    ]
    twin = Twin(name, groups, backend, **RULES[name], clip=clip)
    for size in (1, 3, 0.02, 1):  # the third is within every limit
        report = twin.step([size * g for g in gradients_for(twin.params)])
        assert_clip_factor(twin, report)


@pytest.mark.parametrize("clip", CLIPS.values(), ids=CLIPS)
def test_clipping_sees_the_true_gradient_under_a_loss_scale_and_accumulation(clip, backend, device):
    twin = Twin("SGD", [parameter(40, device=device), parameter(3, device=device)], backend, lr=0.1, clip=clip)
    stepper = fs.Stepper(twin.optimizer, accumulate=2, loss_scale=1024)
    first, second = gradients_for(twin.params), gradients_for(twin.params)
    for gradients, weight in [(first, 1), (second, 3)]:
        stepper.apply_gradients([(1024 * g, p) for g, p in zip(gradients, twin.params, strict=True)], weight)
    outcome = twin.oracle.step([(a.double() + 3 * b.double()) / 4 for a, b in zip(first, second, strict=True)])
    assert stepper.report.grad_norm == pytest.approx(outcome.grad_norm, rel=1e-6)
    twin.check()


def assert_masters_equal_an_fp32_run(name, dtype, backend, device, size, steps):
    narrow = parameter(size, dtype=dtype, device=device)
    full = torch.nn.Parameter(narrow.detach().float())
    ours, reference = (getattr(fs, name)([p], **RULES[name], clip=1.0, backend=backend) for p in (narrow, full))
    for _ in range(steps):
        [gradient] = gradients_for([narrow])
        step_with(ours, [gradient])
        step_with(reference, [gradient.float()])
    assert torch.equal(ours.master(narrow), full)
    assert not torch.equal(narrow.float(), full)


@on_cpu_backends
@every_rule
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_masters_equal_an_fp32_run(name, dtype, backend):
    assert_masters_equal_an_fp32_run(name, dtype, backend, "cpu", size=3001, steps=8)


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_masters_equal_an_fp32_run_on_triton(dtype, backend, device):
    assert_masters_equal_an_fp32_run("AdamW", dtype, backend, device, size=301, steps=3)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@on_cpu_backends
@every_dtype
@pytest.mark.parametrize("name", ["AdamW", "NovoGrad"])
def test_the_same_bits_for_any_number_of_threads(name, dtype, backend, threads):
    start = [parameter(*shape, dtype=dtype) for shape in [(140_001,), (3,), (301, 257)]]
    gradients = [gradients_for(start) for _ in range(2)]

    def run(count):
        threads(count)
        optimizer = getattr(fs, name)(clones(start), **RULES[name], clip=1.0, stats=True, backend=backend)
        reports = [step_with(optimizer, step) for step in gradients]
        return snapshot(optimizer), [(report.grad_norm, report.tensors) for report in reports]

    assert run(1) == run(2) == run(5)


def keeps_subnormals():
    """In this thread's arithmetic, and in that of torch's pool, which the kernels may borrow."""
    tiny = torch.full((1 << 17,), 1, dtype=torch.int32).view(torch.float32)
    return math.ulp(0.0) * float(1) > 0, bool(((tiny * 2).view(torch.int32) == 2).all())


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("flush", [False, True])
def test_the_process_is_left_as_found(count, flush, backend, device, threads):
    param = parameter(300 if backend == "triton" else 140_000, dtype=torch.bfloat16, device=device)
    [param.grad] = gradients_for([param])

    def process():
        generators = bits(torch.get_rng_state()), random.getstate(), np.random.get_state()[1].tolist()
        modes = torch.is_grad_enabled(), torch.get_default_dtype(), np.geterr()
        return torch.get_num_threads(), keeps_subnormals(), generators, modes

    threads(count)
    keeps_subnormals()  # starts the pool's threads, which inherit the mode
    torch.set_flush_denormal(flush)
    try:
        before = process()
        fs.AdamW([param], master_weights="stochastic", state_format="bf16", clip=1.0, backend=backend).step()
        assert process() == before
    finally:
        torch.set_flush_denormal(False)
