"""The codecs on their own: error, bias, and what a load gives for any bits at all."""

import collections
import functools
import itertools
import math

import numpy as np
import pytest
import torch

from fusedstep.backends import choice
from fusedstep.backends.base import Operand, run_now
from fusedstep.compiler.formats import floats, noise, weights
from fusedstep.compiler.formats.moments import Float, Int4, Int8, Kind
from fusedstep.compiler.programs import GRADIENT, Array
from fusedstep.compiler.trace import Trace
from fusedstep.compiler.values import BLOCK, cast, single

KEY = noise.key((single("seed_high"), single("seed_low")), single("step"), single("place"), single("first_element"))
BF16, FP16 = torch.bfloat16, torch.float16
HALVES = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])


@functools.cache
def traced(build):
    trace = Trace("go")
    build(trace, floats.load(trace, GRADIENT, torch.float32), noise.draw(KEY))
    [only] = trace.finish()
    return only


@functools.cache
def writer(format):
    return format.store


@functools.cache
def reader(format):
    return lambda trace, *_: trace.store("out", Array(torch.float32), format.load(trace))


def launch(build, x, arrays=(), step=0, backend=choice.CPU):
    """Runs `build(trace, x, noise)` over the matrix `x`, and returns all arrays; those not given start as zeros."""
    each, (rows, columns) = traced(build), x.shape
    arrays = {
        name: torch.zeros(array.shape(rows, columns), dtype=array.dtype)
        for name, array in each.program.arrays.items()
        if name != GRADIENT
    } | dict(arrays)
    fields = collections.defaultdict(lambda: torch.zeros(1, dtype=torch.float64))
    fields["go"] += 1
    fields["step"] += step
    fields[GRADIENT].view(torch.int64).fill_(x.data_ptr())
    if each.scalars:
        run_now(backend, each.scalars, [Operand.of(0, 0, 0, {})], fields.__getitem__, x.device)
    operand = Operand.of(0, rows, columns, arrays | {GRADIENT: x}).fitted_to(each.program)
    run_now(backend, each.program, [operand], fields.__getitem__, x.device)
    return arrays


def decode(format, arrays, like):
    return launch(reader(format), like, arrays)["out"]


def round_trip(format, x, step=0):
    arrays = launch(writer(format), x, step=step)
    return decode(format, arrays, x), arrays


def every(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[None]


def bits(x):
    return x.view(torch.int16 if x.itemsize == 2 else torch.int32)


def spacing(x, dtype):
    info = torch.finfo(dtype)
    return info.eps * 2.0 ** x.double().abs().clamp(min=info.tiny).log2().floor()


def spread(dtype, count=2**16):
    """Finite numbers over the type's whole range, fp16's subnormals included."""
    low, high = (-120, 126) if dtype is BF16 else (-27, 15)
    return (torch.randn(1, count).sign() * 2 ** torch.empty(1, count).uniform_(low, high)).float()


@pytest.mark.parametrize("exponent", [1, 100, 127, 253])
def test_a_split_master_holds_every_mantissa(exponent):
    x = (torch.arange(2**23, dtype=torch.int32) + (exponent << 23)).view(torch.float32)[None] * (-1) ** exponent
    back, arrays = round_trip(weights.choose(BF16, "exact"), x)
    assert torch.equal(back, x)
    is_tie = bits(x) & 0xFFFF == 0x8000
    assert torch.equal(arrays["weight"][~is_tie], x.to(BF16)[~is_tie])


@HALVES
@pytest.mark.parametrize("mode", weights.MODES)
def test_a_number_that_the_weight_can_hold_is_stored_as_it_is(dtype, mode):
    x = every(dtype)
    for step in range(8):
        back, arrays = round_trip(weights.choose(dtype, mode), x.float(), step)
        torch.testing.assert_close(arrays["weight"], x, rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(back, x.float(), rtol=0, atol=0, equal_nan=True)


@HALVES
@pytest.mark.parametrize("mode", weights.MODES)
def test_a_gpus_nan_stays_a_nan(dtype, mode):
    x = torch.tensor([[0x7FFFFFFF, -1]], dtype=torch.int32).view(torch.float32)
    assert round_trip(weights.choose(dtype, mode), x)[1]["weight"].isnan().all()


@pytest.mark.parametrize(("dtype", "mode"), [(BF16, "exact"), (BF16, "compact"), (FP16, "compact"), (FP16, "exact")])
def test_any_stale_master_rounds_to_any_weight(dtype, mode):
    format, visible = weights.choose(dtype, mode), every(dtype)
    [(key, array)] = format.arrays().items()
    stale = {torch.int8: range(-128, 128, 5), torch.int16: (-32767, -1, 1, 32767), torch.float32: (1e-9, -3.1, np.nan)}
    for value in stale[array.dtype]:
        arrays = {"weight": visible, key: torch.full(visible.shape, value, dtype=array.dtype)}
        master = decode(format, arrays, visible.float())
        torch.testing.assert_close(master.to(dtype), visible, rtol=0, atol=0, equal_nan=True)


@HALVES
@pytest.mark.parametrize(("mode", "steps"), [("compact", 256), ("stochastic", 1)])
def test_stochastic_weights_err_by_less_than_a_step_and_not_on_average(dtype, mode, steps):
    format, x = weights.choose(dtype, mode), spread(dtype, 2**14)
    errors = torch.cat([(round_trip(format, x, step)[0].double() - x) / spacing(x, dtype) for step in range(64)])
    errors = errors * steps * x.sign()
    assert errors.abs().max() < 1.04  # the lowest fp16 remainder is 1/32 of a step off
    assert abs(errors.mean()) < 0.003
    assert errors.mean(0).abs().max() < 0.35  # 5.5 deviations of 64 draws


@HALVES
def test_a_compact_master_that_does_not_change_stays(dtype):
    format = weights.choose(dtype, "compact")
    x, _ = round_trip(format, spread(dtype))
    for step in range(1, 5):
        assert torch.equal(round_trip(format, x, step)[0], x)


FORMATS = (
    [Float("x", kind, BF16) for kind in (Kind.SIGNED, Kind.SQUARE)]
    + [coded("x", kind) for coded in (Int8, Int4) for kind in Kind]
    + [coded("x", Kind.SIGNED, is_divided=False) for coded in (Int8, Int4)]
)


def moment(kind, *shape, scale=1.0):
    x = torch.randn(*shape) * scale
    return x if kind is Kind.SIGNED else x.abs() + 0.01 * scale if kind is Kind.MAGNITUDE else x * x + 1e-4 * scale**2


@pytest.mark.parametrize("format", FORMATS, ids=str)
@pytest.mark.parametrize("scale", [1e-14, 1.0, 1e17])
def test_moments_are_close_and_unbiased(format, scale):
    x = moment(format.kind, 40, 100, scale=scale)
    draws = torch.stack([round_trip(format, x, step)[0] for step in range(128)]).double()
    largest = torch.cat([b.abs().amax(1, keepdim=True).expand_as(b) for b in x.double().split(BLOCK, 1)], 1)
    # The spacing of the numbers that the format has there. Below its reach a divisor is raised, and so left out here.
    mantissa = 7 if isinstance(format, Float) else format.mantissa
    binades = (
        math.inf if isinstance(format, Float) else 2 ** (format.bits - mantissa - (format.kind is Kind.SIGNED)) - 1
    )
    offset = 0
    if isinstance(format, Int8) and format.kind is Kind.SIGNED:  # below this size, the spacing is even
        offset = largest * (1 + 2.0**-format.scale_mantissa) / (2**binades * (2 - 2.0**-mantissa) - 1)
    spacing = (x.abs() + offset) * 2.0**-mantissa
    errors = ((draws - x) / spacing * x.sign())[:, (x > largest * 2.0**-binades) | (format.kind is Kind.SIGNED)]
    assert errors.shape[1] > 400 and errors.abs().max() <= 1
    assert errors.mean(0).abs().max() < 0.2  # 4.5 deviations of a mean of 128
    assert abs(errors.mean()) < 2 / errors.numel() ** 0.5


@pytest.mark.parametrize("format", [f for f in FORMATS if f.kind is Kind.SQUARE and type(f) is not Int4], ids=str)
def test_a_second_moment_decays_at_its_rate_beside_one_that_does_not(format):
    start = moment(Kind.SQUARE, 64, BLOCK).clamp(0.1, 4)
    start[:, 0] = 5
    x = start.clone()
    for step in range(500):
        x[:, 1:] *= 0.999
        x, _ = round_trip(format, x, step)
    assert (x / start)[:, 1:].mean() == pytest.approx(0.999**500, rel=0.02)


@pytest.mark.parametrize("format", [f for f in FORMATS if f.kind is not Kind.SIGNED], ids=str)
def test_a_divisor_is_zero_only_where_it_was(format):
    x = torch.tensor([1e-44, 1e-38, 1e-30, 1e-12, 1.0, 1e30, 0.0])[:, None].repeat(1, BLOCK)
    x[:-1, 0] = (x[:-1, 0] * 1e12).clamp(max=3e38)
    back, _ = round_trip(format, x)
    assert back.isfinite().all()
    assert (back[:-1] >= torch.finfo(torch.float32).tiny).all()
    assert (back[-1] == 0).all()


@pytest.mark.parametrize(
    "format", [*FORMATS, *itertools.starmap(weights.choose, itertools.product([BF16, FP16], weights.MODES))], ids=str
)
def test_back_ends_store_the_same(format):
    x = moment(getattr(format, "kind", Kind.SIGNED), 9, 131)
    ours, theirs = (launch(writer(format), x, backend=backend) for backend in (choice.CPU, choice.TORCH))
    for name in ours:  # torch's square root is not always correctly rounded
        torch.testing.assert_close(ours[name], theirs[name], rtol=2e-7, atol=0)


def test_noise_is_uniform_and_unrelated_across_steps_and_elements():
    def draw(trace, x, word):
        trace.store("out", Array(torch.float32), cast(noise.top(word, 16), "f32"))

    first, second = (launch(draw, torch.zeros(1, 2**18), step=step)["out"] for step in (0, 1))
    rows = torch.cat([first, second, *(first.roll(shift) for shift in (1, 2, BLOCK, 768))]).double()
    assert (torch.corrcoef(rows) - torch.eye(6)).abs().max() < 0.01
    assert (rows.min(), rows.max()) == (0, 65535)
    assert (rows[0].histc(16, 0, 65536) / 2**14 - 1).abs().max() < 0.04
