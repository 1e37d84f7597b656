"""The headline figures on a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from fusedstep.cli.bench import gpt2, ours, timing
from fusedstep.cli.bench.results import Case, Figure, Findings, at_least, speed_up
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.torch_peers import Torch
from fusedstep.cli.bench.workload import DTYPES, Setup, Workload, elements

TITLE = "clipping and AdamW, timed with CUDA events"

_TARGETS = {"fp32": 1.25, "bf16": 1.8}
# Bytes moved a parameter: the gradient is read twice; the weight (or its two halves) and moments are read and written.
_TRAFFIC = {"fp32": 2 * 4 + 2 * 12, "bf16": 2 * 2 + 2 * 12}
_LARGEST_COPY = 2**28  # elements: far beyond any cache


def cases(setup: Setup) -> Iterator[Case]:
    models = {"GPT-2": setup.model} if setup.quick else {"GPT-2": setup.model, "1.5B": gpt2.XL}
    for name, model in models.items():
        n = elements(model.shapes)
        for precision in _TARGETS:
            memory = 34 * n + 8 * min(n, _LARGEST_COPY)
            yield Case(f"{name}, {precision}", memory, partial(_measure, setup, model, precision))


def _measure(setup: Setup, model: gpt2.Architecture, precision: str) -> Findings:
    load, n = Workload(model.shapes, DTYPES[precision], setup), elements(model.shapes)
    own, peer = ours.enter(load), Torch(load)
    clipped, scaled = peer.clipped(), peer.fastest_scaled()
    source = torch.ones(min(n, _LARGEST_COPY), device=setup.device)
    copy = Contender("copy", lambda: None, partial(torch.empty_like(source).copy_, source))
    medians = timing.race([own, clipped, scaled, copy], setup.repeats, setup.clock)
    yield from own.remarks()
    yield speed_up(clipped.name, medians[own], medians[clipped], _TARGETS[precision])
    yield speed_up(scaled.name, medians[own], medians[scaled])
    copying, stepping = 2 * source.nbytes / medians[copy], _TRAFFIC[precision] * n / medians[own]
    yield Figure("the device's copy bandwidth", copying / 1e9, "GB/s")
    yield Figure("the step's share of that bandwidth", 100 * stepping / copying, "%", at_least(85), medians[own])
