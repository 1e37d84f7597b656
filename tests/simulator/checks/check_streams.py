"""Work runs late and in order. Each planted fault is caught, and the same program passes once it is mended."""

import pytest
import simulator
import torch
from small_kernels import increment, ones


def pinned(value, count=8):
    return torch.full((count,), float(value)).pin_memory()


@pytest.fixture
def side():
    return torch.cuda.Stream()


@pytest.mark.parametrize("wait", ["event", "stream", "device", "item", "download", "upload", "polling"])
def test_nothing_runs_until_something_waits(wait):
    host = pinned(0)
    host.copy_(increment(ones() * 2, ones()), non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert not event.query()
    assert host[0] == 0
    waits = {
        "event": event.synchronize,
        "stream": torch.cuda.current_stream().synchronize,
        "device": torch.cuda.synchronize,
        "item": ones(1).item,
        "download": ones().cpu,
        "upload": torch.ones(1).cuda,
        "polling": lambda: any(event.query() for _ in range(10)),
    }
    waits[wait]()
    assert host.tolist() == [3] * 8
    assert event.query()


def test_a_wait_runs_no_more_than_it_must(side):
    before, after, elsewhere = pinned(0), pinned(0), pinned(0)
    with torch.cuda.stream(side):
        elsewhere.copy_(ones(), non_blocking=True)
    before.copy_(ones(), non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    after.copy_(ones(), non_blocking=True)
    event.synchronize()
    assert (before[0], after[0], elsewhere[0]) == (1, 0, 0)


def produce_and_consume(side, wait):
    x = ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        increment(x, x)
    if wait:
        torch.cuda.current_stream().wait_event(side.record_event())
    return x, x * 10


def test_a_missing_wait_is_caught(side):
    assert produce_and_consume(side, wait=True)[1].tolist() == [20] * 8
    _, result = produce_and_consume(side, wait=False)
    assert result.tolist() == [10] * 8
    with pytest.raises(RuntimeError, match="a race with aten::mul"):
        torch.cuda.synchronize()


def test_a_missing_wait_is_caught_even_if_the_order_is_lucky(side):
    _, result = produce_and_consume(side, wait=False)
    side.synchronize()
    with pytest.raises(RuntimeError, match="a race with the kernel _increment"):
        result.tolist()


def test_streams_may_share_a_tensor_if_they_write_different_elements(side):
    x = torch.zeros(4, 4, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x[:, :2].fill_(1)
        increment(x[3, :2], x[3, :2])
    x[:, 2:].fill_(5)
    torch.cuda.synchronize()
    assert x.tolist() == [[1, 1, 5, 5]] * 3 + [[2, 2, 5, 5]]


@pytest.mark.parametrize(("wait", "expected"), [(True, [1, 2]), (False, [2, 2])])
def test_a_staging_buffer_that_is_rewritten_too_early_is_caught(wait, expected):
    staging, uploads = pinned(0, 1), []
    for value in (1, 2):
        staging.fill_(value)
        uploads.append(staging.cuda(non_blocking=True))
        if wait:
            torch.cuda.current_stream().record_event().synchronize()
    assert torch.cat(uploads).tolist() == expected


def test_pageable_memory_and_host_numbers_are_read_at_once():
    host, number = torch.ones(8), torch.tensor(3.0)
    result = host.cuda(non_blocking=True) * number
    host.zero_()
    number.zero_()
    assert result.tolist() == [3] * 8


def free_under_a_kernel(side, remedy):
    x, result = ones(), ones()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        increment(x, result)
    if remedy == "record_stream":
        x.record_stream(side)
    del x
    if remedy == "wait":
        torch.cuda.current_stream().wait_stream(side)
    torch.zeros(8, device="cuda")
    torch.cuda.synchronize()
    return result


def test_a_tensor_freed_under_a_kernel_is_caught(side):
    for remedy in ("record_stream", "wait"):
        assert free_under_a_kernel(side, remedy).tolist() == [2] * 8
    with pytest.raises(RuntimeError, match="freed under this work"):
        free_under_a_kernel(side, remedy=None)


def test_pinned_memory_freed_under_a_kernel_is_caught():
    result = increment(pinned(1), ones())
    with pytest.raises(RuntimeError, match="freed under this work"):
        result.cpu()


def test_a_copy_between_devices_is_ordered_with_both():
    there = (ones() + 1).to("cuda:1", non_blocking=True)
    assert (there + 1).tolist() == [3] * 8


def test_backward_runs_on_the_stream_of_its_forward(side):
    with torch.cuda.stream(side):
        x = ones().requires_grad_()
        loss = (x * x).sum()
    torch.cuda.current_stream().wait_stream(side)
    loss.backward()
    assert x.grad.tolist() == [2] * 8


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: x.equal(x),
        lambda x: torch.tensor([1.0], device="cuda"),
        lambda x: torch.cuda.synchronize(),
        lambda x: torch.cuda.current_stream().synchronize(),
    ],
)
def test_the_sync_debug_mode_rejects_waits_but_not_those_for_events(wait):
    x = ones()
    torch.cuda.set_sync_debug_mode("error")
    try:
        x[x > 5] = 0.0
        x.to("cpu", non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
        with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
            wait(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_events_can_be_timed():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    ones()
    end.record()
    end.synchronize()
    assert start.elapsed_time(end) > 0


def test_counts():
    x, host = ones(100), pinned(0, 100)
    with simulator.count() as counts:
        y = torch.empty_like(x).view(10, 10).t()
        increment(x, x)
        torch._foreach_mul_([x, y], 2)
        x.add_(host.cuda(non_blocking=True))
        copy = x[:10].to("cpu", non_blocking=True)
        torch.cuda.current_stream().record_event().synchronize()
        assert x[0].item() == copy[0] == 4
    assert counts == simulator.Counts(
        launches=1,
        operations=2,
        uploads=1,
        downloads=2,
        waits=1,
        event_waits=1,
        bytes_to_device=400,
        bytes_to_host=44,
        pins=1,
        allocated_bytes=512,
        peak_bytes=1024,
        pinned_bytes=64,
        peak_pinned_bytes=64,
    )
