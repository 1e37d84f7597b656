"""What is particular to the Triton kernels."""

import pytest
import torch
from torch.nn import Parameter
from twin import Twin, clones, gradients_for, parameter, snapshot, step_with, weights_and_state

import fusedstep as fs
from fusedstep.backends.items import Kernel
from fusedstep.backends.triton import driver, pass_source, source
from fusedstep.engine import record

pytestmark = pytest.mark.gpu


def test_five_kernels_serve_any_rate_and_shape():
    from build_kernels import fp64_in_loops

    seen = []
    for count in (2, 9):
        params = [parameter(10 * count, device="cuda") for _ in range(count)]
        optimizer = fs.AdamW(params, clip=1.0)
        step_with(optimizer, gradients_for(params))
        optimizer.param_groups[0].update(lr=0.1 * count, betas=(0.1 * count, 0.9), weight_decay=count - 2)
        optimizer.step()
        kernels = [item for item in optimizer._engine.plan.items if isinstance(item, Kernel)]
        seen.append([launch.kernel for item in kernels for launch in item.launches])
    assert seen[0] == seen[1]
    measure, _fold, _decide, _scalars, update = seen[0]
    assert torch.version.hip or [fp64_in_loops(kernel.asm["ptx"]) for kernel in (measure, update)] == [0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("offset", [0, 1])
def test_chunks_tails_and_odd_addresses(dtype, offset):
    def tensors():
        sizes = pass_source.CHUNK_BLOCKS * 64 + 1037, 1040, 0
        return [torch.randn(size + offset).to("cuda", dtype)[offset:] for size in sizes]

    twin = Twin("AdamW", map(Parameter, tensors()), "auto", clip=1.0)
    assert twin.step(tensors()).backends == ("triton",)


@pytest.mark.parametrize(
    ("master", "state"), [("compact", "int8"), pytest.param("stochastic", "int4", marks=pytest.mark.slow)]
)
def test_blocks_have_the_torch_back_ends_bits_in_rows_of_any_length(master, state):
    """Rows of whole blocks, rows that end in mid-block, odd rows, and one ragged row. Most are of two chunks."""
    shapes = [(3, 6144), (130, 144), (90, 48), (70, 75), (1, 17_500), (17_500,)]
    params = [parameter(*shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
    formats = {"master_weights": master, "state_format": state}
    optimizers = [fs.AdamW(clones(params), backend=backend, **formats) for backend in ("triton", "torch")]
    for _ in range(2):
        gradients = gradients_for(params)
        for optimizer in optimizers:
            step_with(optimizer, gradients)
    assert weights_and_state(optimizers[0]) == weights_and_state(optimizers[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_norms_are_within_a_millionth_of_float64s(dtype):
    """Equal elements make rounding errors add up, and the odd address makes each thread's sum longest."""
    size, limits = 3 * pass_source.CHUNK_BLOCKS * 64 + 77, torch.finfo(dtype)
    shapes = [torch.randn(size), torch.full((size,), 0.7), torch.randn(size).exp() ** 3, torch.randn(size) / 1e4]
    shapes[-1][0] = 1
    optimizer = fs.SGD([param := parameter(size - 1, dtype=dtype, device="cuda")], lr=0.0, clip=1.0)
    for k, shape in enumerate(shapes):
        for scale in (1, limits.max / 2, limits.tiny * 64, limits.tiny**0.5):
            gradient = (shape / shape.abs().max() * 0.7 * scale).to("cuda", dtype)[k % 2 :][: len(param)]
            expected = gradient.cpu().double().norm().item()
            assert step_with(optimizer, [gradient]).grad_norm == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("way", ["no driver", "the driver refuses the third launch", "a long update"])
def test_other_ways_to_launch_give_the_same_bits(way, monkeypatch):
    start = [parameter(70, dtype=torch.bfloat16, device="cuda"), parameter(3, device="cuda")]
    gradients, loop = gradients_for(start), driver._loop()

    def run():
        optimizer = fs.AdamW(clones(start), clip=1.0)
        return [step_with(optimizer, gradients).grad_norm for _ in range(3)], snapshot(optimizer)

    expected = run()
    if way == "no driver":
        monkeypatch.setattr(driver, "_launch_function", lambda: 0)
    elif way == "a long update":  # the result is then downloaded before it
        monkeypatch.setattr(record, "_QUICK_UPDATE", 0)
    else:
        monkeypatch.setattr(driver, "_loop", lambda: lambda f, records, n, stream: loop(f, records, min(n, 2), stream))
    assert run() == expected


def test_all_devices_share_one_norm_on_a_side_stream():
    places = ["cpu", *(f"cuda:{k}" for k in range(torch.cuda.device_count()))]
    for used, names in [(places, ("numba", "triton")), (places[1:], ("triton",))]:
        with torch.cuda.stream(torch.cuda.Stream()):
            params = [parameter(size, device=place) for place in used for size in (20_000, 7)]
            twin = Twin("AdamW", params, "auto", clip=1.0)
            assert [twin.step().backends for _ in range(3)] == [names] * 3


@pytest.mark.parametrize("root", ["as it is", "NaN for subnormals"])
def test_a_gradient_whose_square_is_subnormal(root, monkeypatch, uncompiled):
    """The second root is that of Triton 3.6 on ROCm, within the way round it that kernels take there."""
    if root != "as it is":
        form = source.SCALED_ROOT
        argument = form[len("tl.sqrt_rn(") : form.rindex(") * tl.where")]
        faulty = f"tl.where(({argument} > 0) & ({argument} < {2.0**-126}), float('nan'), {form})"
        monkeypatch.setitem(source.EXACT_F32, "sqrt", faulty)
    twin = Twin("AdamW", [parameter(50, device="cuda")], "triton", clip=1.0)
    twin.step([torch.logspace(-22, -17, 50).cuda()])
