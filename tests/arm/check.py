"""The CPU kernels on aarch64. `make arm-check` runs this under qemu-user, as pytest does not collect it by itself."""

import platform

import pytest
import torch
from twin import RULES, Twin, bits, every_dtype, parameter

import fusedstep as fs


@pytest.fixture(autouse=True)
def on_arm():
    assert platform.machine() in ("aarch64", "arm64")
    threads = torch.get_num_threads()
    yield
    torch.set_flush_denormal(False)
    torch.set_num_threads(threads)


@every_dtype
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_kernels_follow_the_oracle(name, dtype):
    twin = Twin(name, [parameter(1001, dtype=dtype), parameter(3, 5, dtype=dtype)], "numba", **RULES[name], clip=1.0)
    for _ in range(3):
        assert twin.step().backends == ("numba",)


def test_low_bit_formats_give_the_same_bits_on_any_number_of_threads():
    start, gradient, results = torch.randn(600, 512).bfloat16(), torch.randn(600, 512).bfloat16(), []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        weight = torch.nn.Parameter(start.clone())
        weight.grad = gradient
        optimizer = fs.Adam([weight], lr=0.5, master_weights="compact", state_format="int8", backend="numba")
        optimizer.step()
        torch.testing.assert_close(weight.detach().float(), start.float() - gradient.sign() / 2, atol=0.04, rtol=0)
        results.append(bits([weight, optimizer.state[weight]]))
    assert results[0] == results[1]


@pytest.mark.parametrize("threads", [1, 4])
def test_subnormals_survive_flush_denormal_and_the_mode_is_left_as_found(threads):
    """The mode belongs to a thread, so a kernel that obeyed it would depend on which thread took which item."""
    torch.set_num_threads(threads)
    units = torch.randint(1, 2**20, (1_000_000,), dtype=torch.int32)  # of the smallest subnormal
    weight = torch.nn.Parameter((4 * units).view(torch.float32))
    weight.grad = (2 * units).view(torch.float32)
    optimizer = fs.SGD([weight], lr=0.5, backend="numba")
    assert torch.set_flush_denormal(True)
    optimizer.step()
    assert torch.equal(weight.detach().view(torch.int32), 3 * units)
    assert (weight.grad[:1] * 1.5).view(torch.int32) == 0
