"""Kernels against the CPU. Each kernel holds many cases, because compiling takes longer than running."""

import os
from fractions import Fraction

import numpy as np
import pytest
import simulator
import torch
import triton
import triton.language as tl
from small_kernels import increment, ones

N = tl.constexpr(256)
INTEGERS = [torch.int8, torch.int16, torch.int32, torch.int64]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-40, 3e38, float("inf"), float("-inf"), float("nan")]


@triton.jit
def row(x, index):
    return tl.load(x + index * N + tl.arange(0, N))


@triton.jit
def put(out, values):
    for index in tl.static_range(len(values)):
        tl.store(out + index * N + tl.arange(0, N), values[index])


def run(kernel, x, rows, dtype=None, **options):
    out = torch.empty(rows, N.value, dtype=dtype or x.dtype, device="cuda")
    kernel[(1,)](x.cuda(), out, enable_fp_fusion=False, **options)
    return out.cpu()


def assert_equal(found, expected):
    if isinstance(expected, list):
        expected = torch.stack([torch.as_tensor(each).to(found.dtype) for each in expected])
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def floats(rows, dtype):
    x = torch.randn(rows, N.value, dtype=torch.float64) * 10 ** torch.randn(rows, N.value)
    x[0, : len(SPECIAL)] = torch.tensor(SPECIAL)
    return x.to(dtype)


def integers(rows, dtype):
    return torch.randint(256, (rows, N.value * dtype.itemsize), dtype=torch.uint8).view(dtype)


def test_the_architecture_is_the_chosen_one():
    architecture = int(os.environ.get("SIMULATOR_ARCHITECTURE", 90))
    assert torch.cuda.get_device_capability() == divmod(architecture, 10)
    assert increment(ones(), ones())[0] == 2
    assert f".target sm_{architecture}" in dict(simulator.loaded_kernels())["_increment"]


@triton.jit
def arithmetic(x, out):
    a, b, c = row(x, 0), row(x, 1), row(x, 2)
    if a.dtype == tl.float32:
        put(out, (tl.div_rn(a, b), tl.sqrt_rn(a)))
    else:
        put(out, (a / b, tl.sqrt(a)))
    put(out + 2 * N, (a + b, a - b, a * b + c, tl.abs(a), -a, tl.floor(a), tl.maximum(a, b)))
    put(out + 9 * N, (tl.minimum(a, b, tl.PropagateNan.ALL), a < b, a != a, ~(a >= b), tl.fma(b, c, -(b * c))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_arithmetic(dtype):
    a, b, c = x = floats(3, dtype)
    with np.errstate(invalid="ignore"):
        root = np.sqrt(a.numpy())
    # A fused multiply-add finds the rounding error of a product exactly.
    pairs = zip(b.tolist(), c.tolist(), (b * c).tolist(), strict=True)
    errors = np.array([float(Fraction(p) * Fraction(q) - Fraction(rounded)) for p, q, rounded in pairs])
    expected = [a / b, root, a + b, a - b, a * b + c, a.abs(), -a, a.floor(), a.fmax(b)]
    assert_equal(run(arithmetic, x, 14), [*expected, a.minimum(b), a < b, a != a, ~(a >= b), errors])


@triton.jit
def functions(x, out):
    a = row(x, 0)
    put(out, (tl.exp(a), tl.log(a), tl.cos(a), tl.sin(a)))


def test_functions_in_float64_and_their_slow_path():
    a = floats(1, torch.float64)[0]
    a[-8:] = torch.tensor([3e9, -1e15, 1e22, 1e100, 1.7e308, 709.5, -740, 5e-324], dtype=torch.float64)
    found, expected = run(functions, a, 4), torch.stack([a.exp(), a.log(), a.cos(), a.sin()])
    torch.testing.assert_close(found, expected, rtol=5e-16, atol=1e-323, equal_nan=True)
    text = simulator.loaded_kernels()[-1].ptx
    assert all(word in text for word in (".func", ".local", "call.uni"))


def test_functions_in_float32():
    a = floats(1, torch.float32)[0].clamp(max=1e30)
    a[6] = 1e-30
    expected = torch.stack([a.exp(), a.log(), a.cos(), a.sin()])
    torch.testing.assert_close(run(functions, a, 4), expected, rtol=1e-5, atol=1e-37, equal_nan=True)


@triton.jit
def whole_numbers(x, out):
    a, b = row(x, 0), row(x, 1)
    n, divisor = b & (a.dtype.primitive_bitwidth - 1), (b & 63) + 1
    put(out, (a * b, a + b, a - b, a << n, a >> n, a & b, a | b, a ^ ~b, a // divisor, a % divisor, tl.abs(a)))
    put(out + 11 * N, (tl.minimum(a, b), tl.where(a > b, a, 3), (a >> 2) & 15, a.to(tl.int8), a.to(tl.uint8)))
    put(out + 16 * N, (a.to(tl.int64) * b.to(tl.int64) >> 7, (a.to(tl.uint32) >> 5).to(tl.int32)))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers(dtype):
    a, b = x = integers(2, dtype)
    n, divisor = b & (8 * dtype.itemsize - 1), (b & 63) + 1
    quotient = a.div(divisor, rounding_mode="trunc")
    expected = [a * b, a + b, a - b, a << n, a >> n, a & b, a | b, a ^ ~b, quotient, a.fmod(divisor), a.abs()]
    expected += [a.minimum(b), torch.where(a > b, a, 3), (a >> 2) & 15, a.char(), a.byte()]
    expected += [a.long() * b.long() >> 7, (a.long() & 0xFFFFFFFF) >> 5]
    assert_equal(run(whole_numbers, x, 18, num_warps=1), expected)


@triton.jit
def convert(sources, targets):
    for source in tl.static_range(len(sources)):
        for target in tl.static_range(len(targets)):
            put(targets[target] + source * N, (row(sources[source], 0),))


def converted(sources, dtypes):
    targets = tuple(torch.empty(len(sources), N.value, dtype=dtype, device="cuda") for dtype in dtypes)
    convert[(1,)](tuple(source.cuda() for source in sources), targets, num_warps=1)
    return [target.cpu() for target in targets]


def test_integers_to_floats_and_to_other_widths():
    sources = [integers(1, dtype)[0] for dtype in (*INTEGERS, torch.uint8)]
    for found in converted(sources, [torch.float32, torch.float64, *INTEGERS]):
        assert_equal(found, sources)


def test_floats_to_integers_cut_towards_zero_and_saturate():
    x = floats(1, torch.float64)[0].nan_to_num(0).clamp(-127.9, 127.9)
    for found in converted([x, x.float()], INTEGERS):
        assert_equal(found, [x, x.float()])
    x[:3] = torch.tensor([1e30, -1e30, float("nan")])
    assert converted([x, x.float()], INTEGERS)[2][1, :3].tolist() == [2**31 - 1, -(2**31), 0]


def test_conversions_of_half_floats():
    x = floats(1, torch.float32)[0]
    x[-8:] = torch.tensor(
        [65519.9, 65520, 2**-25, 1.5 * 2**-24, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 2**-14 - 2**-26]
    )
    sources = [x, x.double(), integers(1, torch.float16)[0], integers(1, torch.bfloat16)[0]]
    dtypes = [torch.float16, torch.float32, torch.float64, torch.bfloat16]
    if torch.cuda.get_device_capability() < (8, 0):  # ptxas has no conversions for bfloat16 there
        del sources[-1], dtypes[-1]
    for found in converted(sources, dtypes):
        assert_equal(found, sources)


@triton.jit
def half_arithmetic(x, out):
    a, b = row(x, 0), row(x, 1)
    put(out, (a + b, a * b, tl.abs(a), -a, tl.where(a < b, a, b)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_arithmetic_on_half_floats(dtype):
    a, b = x = floats(2, dtype)
    assert_equal(run(half_arithmetic, x, 5), [a + b, a * b, a.abs(), -a, torch.where(a < b, a, b)])


@triton.jit
def bit_casts(x, out):
    a = row(x, 0)
    single, short = a.to(tl.int32).to(tl.float32, bitcast=True), a.to(tl.int16).to(tl.float16, bitcast=True)
    put(out, ((a.to(tl.float64, bitcast=True) * 2).to(tl.int64, bitcast=True), (single * 2).to(tl.int32, bitcast=True)))
    put(out + 2 * N, ((short * 2).to(tl.int16, bitcast=True), tl.umulhi(a.to(tl.uint32), (a >> 32).to(tl.uint32))))


def test_bit_casts_and_the_bits_of_nan():
    a = integers(1, torch.int64)[0]
    a[0] = 0x7FC00001
    single, short = a.int().view(torch.float32) * 2, a.short().view(torch.float16) * 2
    single_bits = torch.where(single.isnan(), 0x7FFFFFFF, single.view(torch.int32))
    short_bits = torch.where(short.isnan(), 0x7FFF, short.view(torch.int16))
    high = (a & 0xFFFFFFFF) * (a >> 32 & 0xFFFFFFFF) >> 32 & 0xFFFFFFFF
    assert_equal(run(bit_casts, a, 4), [(a.view(torch.float64) * 2).view(torch.int64), single_bits, short_bits, high])


@triton.jit
def gather_in_a_loop(table, indices, out):
    entry = table + 2 * tl.program_id(1)
    source = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.float32)), 16)
    count = tl.multiple_of(tl.load(entry + 1), 16)
    start = tl.zeros((), tl.int64)
    while start < count:
        offsets = tl.multiple_of(start, N) + tl.arange(0, N)
        inside = offsets < count
        value = tl.load(source + offsets, inside, 0) + tl.load(source + tl.load(indices + offsets, inside, 0))
        tl.store(out + 1024 * tl.program_id(1) + offsets, value, inside)
        start += N


def test_loaded_pointers_gathers_loops_and_masked_vectors():
    sources, indices = [torch.randn(count, device="cuda") for count in (592, 48)], torch.randint(48, (592,)).cuda()
    table = torch.tensor([[source.data_ptr(), len(source)] for source in sources], device="cuda")
    out, expected = torch.zeros(2, 2, 1024, device="cuda")
    gather_in_a_loop[(1, 2)](table, indices, out, num_warps=2)
    for target, source in zip(expected, sources, strict=True):
        target[: len(source)] = source + source[indices[: len(source)]]
    assert_equal(out, expected)
    text = simulator.loaded_kernels()[-1].ptx
    assert "ld.global.v4" in text
    assert "st.global.v4" in text


@triton.jit
def reduce(x, out):
    rows, columns = tl.arange(0, 32), tl.arange(0, 64)
    tile = tl.load(x + rows[:, None] * 64 + columns)
    tl.store(out + rows, tl.sum(tile, 1))
    tl.store(out + 32 + rows, tl.max(tile, 1))
    tl.store(out + 64 + columns, tl.sum(tile, 0))
    tl.store(out + 128 + columns, tl.max(tile, 0))
    tl.store(out + 192, tl.sum(tile))
    tl.store(out + 193, tl.max(tile))
    tl.store(out + 194 + rows, tl.cumsum(tl.load(x + rows), 0))
    tl.store(out + N + columns[:, None] * 32 + rows, tl.trans(tile))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.float16])
def test_reductions_and_transposition(dtype):
    x = torch.randint(-9, 9, (32, 64)).to(dtype)
    found = run(reduce, x, 9).flatten()
    parts = [x.sum(1), x.amax(1), x.sum(0), x.amax(0), x.sum()[None], x.max()[None], x[0, :32].cumsum(0)]
    assert_equal(found[:226], torch.cat(parts).to(dtype))
    assert_equal(found[N.value :], x.T.flatten())


@triton.jit
def reverse_through_memory(x, out, BARRIER: tl.constexpr):
    put(out, (row(x, 0),))
    if BARRIER:
        tl.debug_barrier()
    put(out + N, (tl.load(out + N - 1 - tl.arange(0, N), volatile=True),))


def test_a_barrier_orders_warps_and_a_missing_one_shows():
    x = torch.randn(N.value)
    assert run(reverse_through_memory, x, 2, BARRIER=True)[1].equal(x.flip(0))
    assert run(reverse_through_memory, x, 2, BARRIER=False)[1].isnan().any()


@triton.jit(noinline=True)
def doubled(x):
    return 2 * x


@triton.jit
def advance(counter, out):
    old = tl.load(counter)
    tl.store(counter, old + 1)
    put(out, (tl.zeros((N,), tl.int32) + doubled(old),))
    tl.atomic_add(counter + 1, 5)


def test_a_warp_keeps_step_and_calls_and_atomics_work():
    counter, out = torch.tensor([7, 1], dtype=torch.int32).cuda(), torch.empty(N.value, dtype=torch.int32).cuda()
    advance[(1,)](counter, out, num_warps=1)
    assert (counter.tolist(), out.tolist()) == ([8, 6], [14] * N.value)


@triton.jit
def read_the_clock(x, out):
    put(out, (tl.inline_asm_elementwise("mov.u32 $0, %clock;", "=r,r", [row(x, 0)], tl.int32, False, 1),))


def test_a_kernel_with_an_unknown_instruction_does_not_load():
    with pytest.raises(NotImplementedError, match=r"mov\.u32 %r\d+, %clock"):
        run(read_the_clock, integers(1, torch.int32), 1)
