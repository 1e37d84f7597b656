"""Estimates Muon's share of an iteration for Llama 3 8B under FSDP2, from counted operations and bytes.

It times nothing. The buckets and owners are the engine's own, and the operations are counted on the meta device.
"""

import math
from functools import cache

import torch
from torch.utils.flop_counter import FlopCounterMode

from fusedstep.engine import buckets
from fusedstep.parallel import owners
from fusedstep.rules.newton_schulz import NewtonSchulz

MATRICES = 32 * (2 * [(4096, 4096), (1024, 4096), (14336, 4096)] + [(4096, 14336)])
PARAMETERS, TOKENS = 8.03e9, 2**22  # of the model, and of one iteration
# What a GPU is assumed to do in a second.
PRODUCTS, TRAINING = 600e12, 400e12  # operations: of Newton-Schulz, and of forward and backward
MEMORY, WITHIN_NODE, BETWEEN_NODES = 3e12, 300e9, 40e9  # bytes
NODE = 8  # GPUs
PASSES = 40  # bytes an element in fp32: 4 for the norm, 12 to make the matrices, and 24 for the update


@cache
def operations(shape):
    with FlopCounterMode(display=False) as counter:
        NewtonSchulz(dtype=torch.float16)(torch.empty(1, *shape, device="meta"))
    return counter.get_total_flops()


def busiest(gpus):
    """The operations and the bytes that the step waits for: those of each bucket's busiest owner."""
    work = traffic = 0
    for bucket in buckets.cut(MATRICES, lambda shape: shape, buckets.limit(False, gpus), gpus):
        shapes = list(dict.fromkeys(bucket))
        hands = owners.deal([*map(bucket.count, shapes)], [math.prod(s) * min(s) for s in shapes], gpus)
        owned = [list(zip(hand, shapes, strict=True)) for hand in zip(*hands, strict=True)]
        work += max(sum(count * operations(shape) for count, shape in own) for own in owned)
        elements = max(sum(count * math.prod(shape) for count, shape in own) for own in owned)
        traffic += 2 * 4 * elements * (gpus - 1) / gpus  # there and back, in fp32
    return work, traffic


def main():
    print(f"{len(MATRICES)} matrices, {sum(map(operations, MATRICES)) / 1e12:.0f} TFLOP in all\n")
    print("| GPUs | busiest rank's products | its traffic | Muon's step | forward and backward | Muon's share |")
    print("| --- | --- | --- | --- | --- | --- |")
    for gpus in (8, 64, 512):
        work, traffic = busiest(gpus)
        products, link = work / PRODUCTS, traffic / (WITHIN_NODE if gpus <= NODE else BETWEEN_NODES)
        step = products + link + PASSES * sum(map(math.prod, MATRICES)) / gpus / MEMORY
        rest = 6 * PARAMETERS * TOKENS / gpus / TRAINING
        print(
            f"| {gpus} | {work / 1e12:.1f} TFLOP, {1e3 * products:.0f} ms | {traffic / 1e9:.2f} GB, "
            f"{1e3 * link:.0f} ms | {1e3 * step:.0f} ms | {rest:.3g} s | {step / (step + rest):.1%} |"
        )


if __name__ == "__main__":
    main()
