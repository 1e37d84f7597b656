"""The headline figures on a GPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from fusedstep.cli.bench import gpt2, machine, ours, timing, torch_peers
from fusedstep.cli.bench.results import Case, Figure, Findings, at_least, at_most, device_alone, speed_up
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.torch_peers import Torch
from fusedstep.cli.bench.workload import DTYPES, Setup, Workload, elements

TITLE = "clipping and AdamW, timed with CUDA events"
SHARE = "the device alone, as a share of that bandwidth"

_TARGETS = {"fp32": 1.15, "bf16": 1.8}
# Bytes moved a parameter: the gradient is read twice; the weight (or its two halves) and moments are read and written.
_TRAFFIC = {"fp32": 2 * 4 + 2 * 12, "bf16": 2 * 2 + 2 * 12}
_LARGEST_COPY = 2**28  # elements: far beyond any cache
_COPIES = 16  # in a row, so that the time to launch the first is lost in them
_OFFLOADED = {"exact": "fp32", "stochastic": "int8"}


def cases(setup: Setup) -> Iterator[Case]:
    models = {"GPT-2": setup.model} if setup.quick else {"GPT-2": setup.model} | _largest(setup)
    for name, model in models.items():
        for precision in _TARGETS:
            yield Case(f"{name}, {precision}", _memory(model), partial(_measure, setup, model, precision))
        yield Case(f"{name}, fp32, unclipped", _memory(model), partial(_unclipped, setup, model))
    yield Case("GPT-2, fp32, against a compiler", 40 * elements(setup.model.shapes), partial(against_compiled, setup))
    for master, state in _OFFLOADED.items() if setup.device.type == "cuda" else ():
        measure = partial(_offloaded, setup, master_weights=master, state_format=state)
        yield Case(f"GPT-2, bf16, {master} / {state}, offloaded", 20 * elements(setup.model.shapes), measure)


def _memory(model: gpt2.Architecture) -> int:
    n = elements(model.shapes)
    return 34 * n + 8 * min(n, _LARGEST_COPY)


def _largest(setup: Setup) -> dict[str, gpt2.Architecture]:
    """GPT-2 XL, which has 1.5B parameters, or as many of its layers as fit."""
    free = machine.free_memory(setup.device)
    for layers in range(gpt2.XL.layers, 0, -1):
        model = dataclasses.replace(gpt2.XL, layers=layers)
        if free is None or _memory(model) < 0.9 * free:
            return {"1.5B" if model == gpt2.XL else f"{elements(model.shapes) / 1e9:.2f}B": model}
    return {}


def _measure(setup: Setup, model: gpt2.Architecture, precision: str) -> Findings:
    load, n = Workload(model.shapes, DTYPES[precision], setup), elements(model.shapes)
    own, peer = ours.enter(load), Torch(load)
    clipped, scaled = peer.clipped(), peer.fastest_scaled()
    source = torch.ones(min(n, _LARGEST_COPY), device=setup.device)
    target = torch.empty_like(source)
    copy = Contender("copy", lambda: None, lambda: [target.copy_(source) for _ in range(_COPIES)])
    medians = timing.race([own, clipped, scaled, copy], setup.repeats, setup.clock)
    yield from own.remarks()
    yield speed_up(clipped.name, medians[own], medians[clipped], _TARGETS[precision])
    yield speed_up(scaled.name, medians[own], medians[scaled])
    copying, stepping = 2 * _COPIES * source.nbytes / medians[copy], _TRAFFIC[precision] * n / medians[own]
    yield Figure("the device's copy bandwidth", copying / 1e9, "GB/s")
    yield Figure("the step's share of that bandwidth", 100 * stepping / copying, "%", None, medians[own])
    if alone := device_alone(medians[own]):
        share = 100 * stepping / copying * medians[own] / alone
        yield Figure(SHARE, share, "%", at_least(92 if model == gpt2.XL else None))


def _unclipped(setup: Setup, model: gpt2.Architecture) -> Findings:
    """torch moves 28 bytes a parameter. We move 32, as we still look at all gradients before the first write."""
    load = Workload(model.shapes, torch.float32, setup)
    yield from ours.against(ours.enter(load, clips=False), {Torch(load).unclipped(): None}, load)


def against_compiled(setup: Setup) -> Findings:
    load = Workload(setup.model.shapes, torch.float32, setup)
    for peer in (yield from torch_peers.compiled_if_possible(load)):
        yield from ours.against(ours.enter(load), {peer: 1}, load)


def _offloaded(setup: Setup, **formats: Any) -> Findings:
    load = Workload(setup.model.shapes, torch.bfloat16, setup)
    own = ours.enter(load, offload=True, **formats)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    timing.race([own], 1, setup.clock)
    held = torch.cuda.max_memory_allocated() - before
    state = sum(x.nbytes for entry in own.optimizer.state.values() for x in entry.values() if x.is_cpu)

    resident = dataclasses.replace(ours.enter(load, **formats), name="the same step, with its state on the GPU")
    source = torch.empty(min(state, _LARGEST_COPY), dtype=torch.uint8, pin_memory=True)
    upload = partial(torch.empty_like(source, device=setup.device).copy_, source, non_blocking=True)
    copy = Contender("copy", lambda: None, upload)
    medians = timing.race([own, resident, copy], setup.repeats, setup.clock)
    yield from own.remarks()
    yield speed_up(resident.name, medians[own], medians[resident])
    yield Figure("GPU memory besides weights and gradients", held / 2**20, "MiB", at_most(256))
    yield Figure("across the bus each way, a parameter", state / elements(load.shapes), "bytes")
    yield Figure("the step's bandwidth each way", state / medians[own] / 1e9, "GB/s", None, medians[own])
    yield Figure("an upload's bandwidth", source.nbytes / medians[copy] / 1e9, "GB/s")
