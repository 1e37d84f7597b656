"""Triton kernels that several of the checks launch."""

import torch
import triton
import triton.language as tl

BLOCK = 256


@triton.jit(do_not_specialize=["count"])
def _increment(source, target, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + offsets, tl.load(source + offsets, offsets < count) + 1, offsets < count)


def increment(source, target, count=None):
    """Writes `source + 1` to `target`, and returns that."""
    count = target.numel() if count is None else count
    _increment[(triton.cdiv(count, BLOCK),)](source, target, count, BLOCK)
    return target


@triton.jit
def _fetch(table, target):
    tl.store(target, tl.load(tl.load(table).to(tl.pointer_type(tl.float32))))


def fetch(address):
    """The float at an address that Triton's launcher never sees."""
    table = torch.tensor([address]).pin_memory().cuda(non_blocking=True)
    target = torch.empty(1, device="cuda")
    _fetch[(1,)](table, target)
    return target


def ones(count=8):
    return torch.ones(count, device="cuda")
