"""`sum_format` and `offload_sums`: gradients are folded into their sums during backward, and the step reads those."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
from test_sizing import peak, stack
from torch import nn
from torch.utils.checkpoint import checkpoint
from twin import MUON, RULES, bits, clones, gradients_for, linear_loss, parameter, skips_quietly, through_a_file

import fusedstep as fs

BF16 = torch.bfloat16
formats = pytest.mark.parametrize("format", ["fp32", "bf16", "int8"])
narrow_formats = pytest.mark.parametrize("format", ["bf16", "int8"])


def some_parameters(device="cpu", dtype=torch.float32):
    """Under int8: codes with a short last block, bf16 for a long vector, and fp32 for a small tensor."""
    return [parameter(*shape, dtype=dtype, device=device) for shape in [(60, 70), (4100,), (3, 4)]]


def sums_of(stepper):
    """In float64, from the state dict, as docs/checkpoint-format.md describes it."""
    window, found = stepper.state_dict()["window"], []
    for name, values in window["sums"].items():
        values = values.cpu()
        if values.dtype is torch.int8:
            scales = window["scales"][name].cpu().double().abs().repeat_interleave(64, 1)[:, : values.shape[1]]
            exponent, mantissa = (values & 127) // 8, values & 7
            values = (2 ** (1 + exponent.double()) * (1 + mantissa / 8) - 2) * scales * torch.where(values < 0, -1, 1)
        found.append(values.double())
    return found


def fill(stepper, params, micro_batches):
    for gradients in micro_batches:
        stepper.backward(linear_loss(params, gradients))


@formats
def test_the_sums_follow_float64(format, backend, device):
    params = some_parameters(device)
    stepper = fs.Stepper(fs.SGD(params, backend=backend), sum_format=format)
    weights, micro_batches = [3, 0, 0.5], [gradients_for(params) for _ in range(3)]
    for weight, gradients in zip(weights, micro_batches, strict=True):
        stepper.backward(linear_loss(params, gradients), weight)
        assert all(param.grad is None for param in params)
    dtypes = [total.dtype for total in stepper.state_dict()["window"]["sums"].values()]
    assert (
        dtypes == {"fp32": [torch.float32] * 3, "bf16": [BF16] * 3, "int8": [torch.int8, BF16, torch.float32]}[format]
    )
    for total, dtype, (first, _, last) in zip(sums_of(stepper), dtypes, zip(*micro_batches, strict=True), strict=True):
        first, last = 3 * first.cpu().double(), 0.5 * last.cpu().double()
        spacing = {torch.float32: 2**-23, BF16: 2**-7, torch.int8: 2**-3}[dtype]
        floor = 2**-16 * first.abs().max() if dtype is torch.int8 else 0
        assert ((total - first - last).abs() <= 2.2 * (spacing * (first.abs() + last.abs()) + floor)).all()


def assert_steps_on_its_sums(make, format, params, change=lambda gradient: gradient):
    """A twin is given the decoded sums as its gradients."""
    twins = clones(params)
    ours, twin = make(params), make(twins)
    for optimizer in (ours, twin):
        getattr(optimizer, "train", lambda: None)()
    stepper = fs.Stepper(ours, sum_format=format)
    for _ in range(2):
        fill(stepper, params, [list(map(change, gradients_for(params))) for _ in range(2)])
        sums = [(total / 2).to(params[0].device, torch.float32) for total in sums_of(stepper)]
        report, expected = stepper.step(), fs.Stepper(twin).apply_gradients(zip(sums, twins, strict=True))
        assert report.applied and report.grad_norm == pytest.approx(expected.grad_norm, rel=1e-6)
        torch.testing.assert_close(params, twins, rtol=1e-4, atol=1e-5)


@narrow_formats
@pytest.mark.parametrize("name", [*RULES, "Muon"])
def test_every_rule_steps_on_the_sums(name, format):
    params = some_parameters()[:: 2 if name == "Muon" else 1]
    assert_steps_on_its_sums(lambda p: getattr(fs, name)(p, **RULES.get(name, MUON), clip=1.0), format, params)


MAKERS = {
    "clipped": lambda params, **k: fs.AdamW(params, 0.1, eps=0.01, clip=1.0, stats=True, ema=0.5, **k),
    "3-norm": lambda params, **k: fs.SGD(params, 0.1, clip=fs.clip.GlobalNorm(1.0, 3), **k),
    "by value": lambda params, **k: fs.SGD(params, 0.1, clip=fs.clip.Value(0.1), **k),
    "embedding": lambda params, **k: fs.Adam([{"params": params, "is_embedding": True}], 0.1, eps=0.01, **k),
    "torch's": lambda params, **_: torch.optim.SGD(params, 0.1),
}


@pytest.mark.parametrize("how", MAKERS)
def test_every_back_end_steps_on_the_codes(how, backend, device):
    def with_idle_rows(gradient):
        return gradient.index_fill(0, torch.tensor([1], device=device), -0.0)

    params = some_parameters(device)
    before = params[0][1].clone()
    assert_steps_on_its_sums(lambda p: MAKERS[how](p, backend=backend), "int8", params, with_idle_rows)
    assert how == "clipped" or torch.equal(params[0][1], before)


@narrow_formats
def test_rounding_is_unbiased_though_each_term_is_below_the_spacing(format):
    param = parameter(512, 64)
    stepper = fs.Stepper(fs.SGD([param]), sum_format=format)
    fill(stepper, [param], [[torch.full_like(param, value)] for value in [1.0] + [2**-10] * 64])
    errors = sums_of(stepper)[0] - (1 + 2**-4)
    assert errors.mean().abs() < 4 * errors.std() / errors.numel() ** 0.5 < 2**-8


@skips_quietly
@formats
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 3e38])
def test_what_is_not_finite_is_never_lost(value, format, backend, device):
    params = some_parameters(device)
    stepper = fs.Stepper(fs.SGD(params, backend=backend), sum_format=format)
    for k in range(2):
        before, bad = bits(params), gradients_for(params)
        bad[k].view(-1)[-1] = value
        fill(stepper, params, [bad, bad if value == 3e38 else gradients_for(params), gradients_for(params)])
        report = stepper.step()
        assert (report.reason, report.nonfinite, bits(params)) == ("nonfinite", (list(report.parameters)[k],), before)
    fill(stepper, params, [gradients_for(params)])
    assert stepper.step().applied


class Tied(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.table, self.rare = nn.Embedding(64, 64), nn.Embedding(64, 64, sparse=True)
        self.layer, self.reentrant = nn.Linear(64, 64), reentrant

    def forward(self, tokens):
        x = self.table(tokens) + self.rare(tokens)
        for _ in range(2):
            x = checkpoint(self.layer, x, use_reentrant=self.reentrant).tanh()
        return nn.functional.cross_entropy(x @ self.table.weight.T, tokens)


@formats
@pytest.mark.parametrize("reentrant", [False, True])
def test_tied_weights_checkpoints_sparse_gradients_and_a_loss_scale(reentrant, format):
    model, tokens = Tied(reentrant), torch.randint(64, (3, 20))
    oracle = copy.deepcopy(model).double()
    stepper = fs.Stepper(fs.SGD(model.parameters(), lr=1), accumulate=3, loss_scale=1024, sum_format=format)
    for batch in tokens:
        stepper.optimize(model(batch))
    oracle(tokens.flatten()).backward()
    for param, start in zip(model.parameters(), oracle.parameters(), strict=True):
        gradient = start.grad.to_dense()
        error = (start - param - gradient).norm() / gradient.norm()
        assert error < {"fp32": 1e-4, "bf16": 0.01, "int8": 0.12}[format]


def saved_and_loaded(stepper, params, **options):
    twins = clones(params)
    twin = fs.Stepper(fs.AdamW(twins, clip=1.0), **options)
    twin.load_state_dict(through_a_file(stepper.state_dict()))
    return twin, twins


@formats
@pytest.mark.parametrize("how", ["state dict", "pickle"])
def test_a_half_filled_window_resumes_exactly(how, format):
    params = some_parameters(dtype=BF16)
    stepper = fs.Stepper(fs.AdamW(params, clip=1.0), accumulate=3, sum_format=format)
    for _ in range(4):
        stepper.optimize(linear_loss(params, gradients_for(params)))
    if how == "pickle":
        pickled = pickle.dumps((stepper, params))
        assert b"fusedstep.engine" not in pickled
        twin, twins = pickle.loads(pickled)
    else:
        twin, twins = saved_and_loaded(stepper, params, accumulate=3, sum_format=format)
    for _ in range(6):
        gradients = gradients_for(params)
        stepper.optimize(linear_loss(params, gradients)), twin.optimize(linear_loss(twins, gradients))
    assert bits([stepper.state_dict(), params]) == bits([twin.state_dict(), twins])


@formats
@pytest.mark.parametrize("other", [None, "bf16", "int8"])
def test_a_window_loads_whole_into_another_format_and_loss_scale(other, format):
    params = some_parameters()
    stepper = fs.Stepper(fs.AdamW(params, clip=1.0), sum_format=format)
    fill(stepper, params, [gradients_for(params)])
    twin, twins = saved_and_loaded(stepper, params, sum_format=other, loss_scale=4)
    assert bits(sums_of(twin)) == bits([4 * total for total in sums_of(stepper)])
    stepper.step(), twin.step()
    torch.testing.assert_close(params, twins)
    fill(twin, twins, [gradients_for(params)])
    assert ("scales" in twin.state_dict()["window"]) == (other == "int8")


@pytest.mark.parametrize("damage", [lambda x: None, torch.Tensor.flatten, torch.Tensor.double, "missing"])
def test_damaged_scales_are_refused(damage):
    params = some_parameters()
    stepper = fs.Stepper(fs.SGD(params), sum_format="int8")
    fill(stepper, params, [gradients_for(params)])
    saved, before = stepper.state_dict(), bits(stepper.state_dict())
    scales = saved["window"]["scales"]
    saved["window"]["scales"] = {} if damage == "missing" else {name: damage(x) for name, x in scales.items()}
    with pytest.raises(ValueError, match="the window's gradient for"):
        stepper.load_state_dict(saved)
    assert bits(stepper.state_dict()) == before


def test_two_steppers_on_one_optimizer_each_step_on_their_own_codes():
    param = nn.Parameter(torch.zeros(64, 64))
    optimizer = fs.SGD([param], lr=1)
    steppers = {value: fs.Stepper(optimizer, sum_format="int8") for value in (1.0, 64.0)}
    for value, stepper in 2 * list(steppers.items()):
        stepper.optimize(value * param.sum())
    assert param.mean().item() == pytest.approx(-130, rel=1e-3)


@formats
def test_a_backward_that_raises_costs_the_window_and_the_report_says_so(format):
    params, logged = some_parameters(), []
    twins = clones(params)
    stepper = fs.Stepper(fs.AdamW(params), accumulate=2, sum_format=format, loggers=logged.append)
    twin = fs.Stepper(fs.AdamW(twins), accumulate=2, sum_format=format)
    stepper.optimize(linear_loss(params, gradients_for(params)))
    broken = params[2] * 1
    broken.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        stepper.optimize(broken.sum() + params[0].sum())
    assert [(report.applied, report.reason, report.step) for report in logged] == [(False, "failed backward", 0)]
    assert all(param.grad is None for param in params)
    for _ in range(2):
        gradients = gradients_for(params)
        stepper.optimize(linear_loss(params, gradients)), twin.optimize(linear_loss(twins, gradients))
    assert stepper.report.applied and bits(params) == bits(twins)


def test_the_sums_go_with_the_stepper():
    params = some_parameters()
    stepper = fs.Stepper(fs.SGD(params), sum_format="int8")
    fill(stepper, params, [gradients_for(params)])
    codes = weakref.ref(stepper._accumulator.sums.totals[id(params[0])].values)
    stepper.step()
    del stepper
    gc.collect()
    assert codes() is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sum_format": "int4"}, "invalid sum_format"),
        ({"offload_sums": "yes"}, "offload_sums"),
        ({"sum_format": "bf16", "in_backward": True}, "keeps no sums"),
        ({"sum_format": "bf16", "drop_nonfinite": True}, "drop_nonfinite=True does not work with"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        fs.Stepper(fs.SGD(some_parameters()), **options)


SMALLEST = "adamw,clip=1,master_weights=stochastic,state_format=int4"


@formats
def test_the_peak_and_its_estimate(format):
    def deep():
        return nn.Sequential(*stack(), *stack(), *stack())

    def train():
        with torch.device("meta"):
            model = deep().bfloat16()
        model.to_empty(device="cpu")
        for param in model.parameters():
            nn.init.constant_(param, 1e-3)
        stepper = fs.Stepper(fs.from_spec(model, SMALLEST), accumulate=2, sum_format=format)
        for _ in range(4):
            stepper.optimize(model(torch.ones(1, 256, dtype=BF16)).sum())
        assert stepper.report.step == 2

    model, found = deep(), peak(train)
    count = sum(param.numel() for param in model.parameters())
    assert found / count < {"fp32": 7.6, "bf16": 5.6, "int8": 4.6}[format]
    estimate = fs.estimate(model, SMALLEST, dtype=BF16, accumulate=2, sum_format=format)
    assert estimate.total == pytest.approx(found, rel=0.03)


@pytest.mark.gpu
@skips_quietly
@pytest.mark.parametrize("format", [None, "bf16", "int8"])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_offloading_changes_no_bit(format, kernels):
    def begin(params, offloads):
        optimizer = fs.AdamW([{"params": params[:1], "is_embedding": True}, {"params": params[1:]}], backend=kernels)
        sum_format = format if offloads else format or "fp32"
        return fs.Stepper(optimizer, accumulate=2, clip=1.0, sum_format=sum_format, offload_sums=offloads)

    params = some_parameters("cuda", BF16)
    twins = clones(params)
    stepper, twin = begin(params, True), begin(twins, False)
    for k, factor in enumerate([1, 1, math.inf, 1, 1, 1]):
        gradients = [factor * gradient for gradient in gradients_for(params)]
        twin.optimize(linear_loss(twins, gradients)), stepper.optimize(linear_loss(params, gradients))
        if k == 4:
            saved, stepper = stepper.state_dict(), begin(params, True)
            assert all(total.is_cpu for total in saved["window"]["sums"].values())
            assert bits(saved["window"]) == bits(twin.state_dict()["window"])
            stepper.load_state_dict(saved)
    assert stepper.report.step == 2 and bits(params) == bits(twins)


@pytest.mark.gpu
def test_with_all_offloaded_the_gpu_has_the_weights_and_one_bucket():
    """Counts and tables take some kilobytes a tensor, which would outweigh the gradients of small ones."""
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(48))).to("cuda", BF16)
    optimizer = fs.from_spec(model, SMALLEST + ",offload=1")
    stepper = fs.Stepper(optimizer, accumulate=2, sum_format="int8", offload_sums=True)
    gc.collect()  # or what earlier tests have left would be freed on the way, and hide a part of the peak
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        stepper.optimize(sum(param.sum() for param in model.parameters()))
    assert stepper.report.applied
    assert (torch.cuda.max_memory_allocated() - before) / (48 * 256 * 256) < 0.4
