"""Elements pair by index, whatever the strides, size, offset or dtype, and nothing outside a view is touched."""

import numpy as np
import pytest
import torch
from oracle import wide
from twin import (
    DTYPES,
    RULES,
    Twin,
    bits,
    clones,
    every_dtype,
    every_rule,
    gradients_for,
    on_cpu_backends,
    parameter,
    step_with,
    through_a_file,
)

import fusedstep as fs

SHAPE = (2, 3, 4, 5)
# Each cuts a tensor of SHAPE out of a flat buffer.
VIEWS = {
    "contiguous": lambda flat: flat[:120].view(SHAPE),
    "odd offset": lambda flat: flat[3:123].view(SHAPE),
    "channels_last": lambda flat: flat[:120].view(2, 4, 5, 3).permute(0, 3, 1, 2),
    "reversed dimensions": lambda flat: flat[1:121].view(5, 4, 3, 2).permute(3, 2, 1, 0),
    "columns": lambda flat: flat[:216].view(2, 3, 4, 9)[..., 2:7],
    "every other": lambda flat: flat[:240:2].view(SHAPE),
}
READ_ONLY_VIEWS = {
    "negated": lambda flat: flat[:120].view(SHAPE)._neg_view(),
    "expanded": lambda flat: flat[5].expand(SHAPE),
    "broadcast rows": lambda flat: flat[:5].expand(SHAPE),
    "overlapping": lambda flat: flat.as_strided(SHAPE, (7, 2, 1, 1)),
}


def assert_steps(weight_view, gradient_views, dtype, backend, device):
    flat = torch.randn(256).to(device, dtype)
    outside = torch.ones(256, dtype=torch.bool, device=device)
    weight_view(outside).fill_(False)
    before = flat[outside]
    twin = Twin("AdamW", [torch.nn.Parameter(weight_view(flat))], backend, **RULES["AdamW"], clip=2.0)
    for view in gradient_views:
        twin.step([view(torch.randn(256).to(device, dtype))])
    assert twin.params[0].untyped_storage().data_ptr() == flat.data_ptr()
    assert torch.equal(flat[outside], before)


@on_cpu_backends
@every_dtype
@pytest.mark.parametrize("weight", VIEWS)
def test_every_weight_layout_with_every_gradient_layout(weight, dtype, backend):
    assert_steps(VIEWS[weight], [*reversed(VIEWS.values()), *READ_ONLY_VIEWS.values()], dtype, backend, "cpu")


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("weight", ["odd offset", "channels_last", "columns"])
def test_layouts_on_triton(weight, backend, device):
    gradients = [VIEWS["channels_last"], VIEWS["contiguous"], READ_ONLY_VIEWS["negated"], READ_ONLY_VIEWS["expanded"]]
    assert_steps(VIEWS[weight], gradients, torch.bfloat16, backend, device)


def test_the_report_says_which_tensors_fell_back(backend, device):
    strided = torch.nn.Parameter(torch.randn(8, 32, device=device)[:, :16])
    twin = Twin("SGD", [parameter(9, device=device), strided], backend, lr=0.1, clip=1.0)
    assert set(twin.step().backends) == {backend, "torch"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("formats", [1, -1], ids=["to channels_last", "from channels_last"])
def test_a_checkpoint_in_another_layout(formats, dtype, backend, device):
    saved, loaded = [torch.contiguous_format, torch.channels_last][::formats]
    weight = torch.nn.Parameter(torch.randn(SHAPE).to(device, dtype, memory_format=saved))
    twin = Twin("AdamW", [weight], backend, **RULES["AdamW"])
    twin.step()
    checkpoint = through_a_file(twin.optimizer.state_dict())
    twin.optimizer = twin.build([torch.nn.Parameter(weight.detach().clone(memory_format=loaded))])
    twin.optimizer.load_state_dict(checkpoint)
    twin.step()


def test_strides_of_size_one_dimensions_do_not_matter(backend, device):
    weight = torch.randn(40, device=device).as_strided((5, 1, 8, 1), (8, 999, 1, 3))
    gradient = torch.randn(40, device=device).as_strided((5, 1, 8, 1), (8, 0, 1, 77))
    twin = Twin("AdamW", [torch.nn.Parameter(weight)], backend, **RULES["AdamW"])
    assert twin.step([gradient]).backends == (backend,)


def test_a_large_expanded_gradient(backend, device):
    weight = torch.nn.Parameter(torch.zeros(2048, 2048, device=device))
    optimizer = fs.SGD([weight], lr=0.5, backend=backend)
    assert step_with(optimizer, [torch.ones(1, device=device).expand(2048, 2048)]).grad_norm == 2048
    assert (weight == -0.5).all()


def test_a_lazily_conjugated_gradient(backend, device):
    twin = Twin("AdamW", [parameter(9, dtype=torch.complex64, device=device)], backend, **RULES["AdamW"])
    twin.step([g.conj() for g in gradients_for(twin.params)])


@every_dtype
def test_every_size_is_updated_whole(dtype, backend, device):
    shapes = [(0,), (3, 0), (), (1,), (7,), (16,), (37,), (1024,)]
    params = [parameter(*shape, dtype=dtype, device=device) for shape in shapes]
    Twin("SGD", params, backend, **RULES["SGD"], clip=5.0).step()


@on_cpu_backends
@every_dtype
def test_sizes_around_the_edges_of_vectors_and_work_items(dtype, backend):
    sizes = [*range(1, 35), 63, 64, 65, 127, 129, 255, 257, 4095, 4097, 65_535, 65_536, 65_537, 131_073]
    Twin("AdamW", [parameter(size, dtype=dtype) for size in sizes], backend, **RULES["AdamW"], clip=50.0).step()


@every_rule
def test_only_empty_tensors(name, backend, device):
    twin = Twin(name, [parameter(0, 4, device=device)], backend, {"stats": True}, **RULES[name], clip=1.0)
    assert twin.step().grad_norm == 0


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numba", "torch", *["triton"] * torch.cuda.is_available()], indirect=True)
def test_more_than_2_to_the_31_elements(backend, device):
    """It takes 4.3 GB: the gradient's zero pages are never written, and weight decay is what moves every weight."""
    size, places = 2**31 + 77, [0, 2**31 - 1, 2**31, 2**31 + 76]
    weight = torch.nn.Parameter(torch.ones(size, dtype=torch.bfloat16, device=device))
    gradient = torch.from_numpy(np.zeros(size, np.int16)).view(torch.bfloat16).to(device)
    for place, value in zip(places, [1, 2, 4, 10], strict=True):
        gradient[place] = value
    # No result needs rounding, so the format with no remainder is exact.
    optimizer = fs.SGD([weight], lr=1, weight_decay=0.5, master_weights="stochastic", backend=backend)
    report = step_with(optimizer, [gradient])
    assert (report.backends, report.grad_norm) == ((backend,), 11)
    assert [weight[place].item() for place in places] == [-0.5, -1.5, -3.5, -9.5]
    assert sum(int(torch.count_nonzero(part != 0.5)) for part in weight.detach().split(2**22)) == len(places)


def mixed(device):
    dtypes = [*DTYPES.values(), torch.complex64, torch.complex128]
    return [parameter(3, 7, dtype=dtype, device=device) for dtype in dtypes]


@on_cpu_backends
@every_rule
def test_every_dtype_in_one_group(name, backend):
    params = [p for p in mixed("cpu") if not (p.is_complex() and name == "Adafactor")]  # which torch refuses too
    twin = Twin(name, params, backend, **RULES[name], clip=("tensor", 2.0))
    for _ in range(2):
        twin.step()


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_every_dtype_in_one_group_on_triton(backend, device):
    Twin("AdamW", mixed(device), backend, **RULES["AdamW"], clip=("tensor", 2.0)).step()


def test_a_gradient_of_another_dtype_than_its_weight(backend, device):
    weight = parameter(37, dtype=torch.bfloat16, device=device)
    weight.grad_dtype = None
    twin = Twin("AdamW", [weight], backend, **RULES["AdamW"], clip=1.0)
    for dtype in DTYPES.values():
        twin.step([torch.randn(37).to(device, dtype)])


@on_cpu_backends
@every_dtype
def test_gradients_of_several_dtypes_in_one_step(dtype, backend):
    params = [parameter(37, dtype=dtype) for _ in DTYPES]
    for param in params:
        param.grad_dtype = None
    twin = Twin("AdamW", params, backend, **RULES["AdamW"])
    twin.step([torch.randn(37).to(other) for other in DTYPES.values()])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int32], ids=str)
def test_a_dtype_that_cannot_be_trained_is_refused_by_name(dtype):
    good, bad = parameter(4), torch.ones(4).to(dtype)
    optimizer, before = fs.SGD([("good", good), ("bad", bad)], lr=0.1), bits(good)
    with pytest.raises(ValueError, match=rf"bad.*{dtype}"):
        optimizer.apply_gradients([(torch.ones(4), good), (torch.ones(4), bad)])
    assert bits(good) == before


def test_a_fallback_gives_the_kernels_result_to_within_rounding(backend, device):
    [dense] = params = [parameter(8, 16, device=device)]
    strided = torch.nn.Parameter(torch.zeros(8, 32, device=device)[:, :16].copy_(clones(params)[0].detach()))
    gradients = gradients_for(params)
    for weight in (dense, strided):
        step_with(fs.AdamW([weight], **RULES["AdamW"], clip=1.0, backend=backend), gradients)
    torch.testing.assert_close(wide(strided), wide(dense), rtol=3e-7, atol=1e-7)
