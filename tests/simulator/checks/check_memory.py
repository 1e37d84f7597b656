"""The allocators, and what memory a kernel may reach."""

import pytest
import simulator
import torch
from small_kernels import fetch, increment, ones


def test_a_freed_block_is_reused_on_its_stream_alone_and_comes_poisoned():
    x = ones(1000)
    address, total = x.data_ptr(), x.sum()
    del x
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.empty(1000, device="cuda").data_ptr() != address
    again = torch.empty(1000, device="cuda")
    assert again.data_ptr() == address
    assert again.isnan().all()
    assert total == 1000


def test_record_stream_holds_a_block_back_until_that_stream_is_done():
    x, side = ones(1000), torch.cuda.Stream()
    address = x.data_ptr()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.add_(1)
    x.record_stream(side)
    del x
    other = ones(1000)
    assert other.data_ptr() != address
    side.synchronize()
    assert ones(1000).data_ptr() == address


def test_a_pinned_block_is_held_back_for_its_copy_and_rounds_up():
    host = torch.ones(600).pin_memory()
    address, upload = host.data_ptr(), host.cuda(non_blocking=True)
    del host
    other = torch.zeros(600).pin_memory()
    assert other.data_ptr() != address
    assert upload.sum() == 600
    with simulator.count() as counts:
        again = torch.empty(1000, pin_memory=True)
    assert (again.data_ptr(), counts.pinned_bytes) == (address, 4096)


def test_torch_reports_allocated_and_peak_bytes():
    start = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    kept = torch.empty(1, device="cuda")
    torch.empty(1024, device="cuda")
    with simulator.count():
        assert torch.cuda.memory_allocated() == start + 512
    assert torch.cuda.max_memory_allocated() == start + 512 + 4096
    del kept
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == start
    reserved, free = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]
    torch.cuda.empty_cache()
    assert reserved - torch.cuda.memory_reserved() == torch.cuda.mem_get_info()[0] - free == 512 + 4096


def test_kernels_reach_pinned_memory_across_the_bus():
    source, target = torch.ones(1000).pin_memory(), torch.zeros(300).pin_memory()
    with simulator.count() as counts:
        increment(increment(source, ones(1000)), target)
    assert target.tolist() == [3] * 300
    assert (counts.bytes_to_device, counts.bytes_to_host) == (4000, 1200)


def test_kernels_and_copies_reach_registered_memory_until_it_is_unregistered():
    host, runtime = torch.ones(1000), torch.cuda.cudart()
    with pytest.raises(ValueError, match="cpu tensor"):
        increment(host, ones())
    with simulator.count() as counts:
        torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0))
        host[500:].copy_(increment(host, ones(500)), non_blocking=True)
        assert host[500] == 1
    assert (host[500], host.is_pinned(), counts.pinned_bytes) == (2, True, 4000)
    with pytest.raises(torch.cuda.CudaError, match="already registered"):
        torch.cuda.check_error(runtime.cudaHostRegister(host.data_ptr() + 4, 4, 0))

    late = increment(host, ones())
    assert runtime.cudaHostUnregister(host.data_ptr()) == runtime.cudaError.success
    assert runtime.cudaHostUnregister(host.data_ptr()) != runtime.cudaError.success
    with pytest.raises(RuntimeError, match="neither device memory nor pinned"):
        late.cpu()


def test_a_kernel_reaches_its_own_device_and_no_other():
    there = torch.ones(8, device="cuda:1")
    with torch.cuda.device(1):
        assert increment(there, there).tolist() == [2] * 8
    with pytest.raises(RuntimeError, match="another device"):
        increment(there, ones()).cpu()


def test_bad_addresses_fail():
    x = ones(1000)
    assert fetch(x.data_ptr() + 3996) == 1
    for offset, message in ((4000, "past the end"), (2, "misaligned")):
        with pytest.raises(RuntimeError, match=message):
            fetch(x.data_ptr() + offset).cpu()
    address = x.data_ptr()
    del x
    with pytest.raises(RuntimeError, match="freed before"):
        fetch(address).cpu()
