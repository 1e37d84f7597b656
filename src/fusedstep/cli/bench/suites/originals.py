"""The rules that torch lacks, each against its authors' or timm's class, where that is installed."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from typing import Any

import torch

import fusedstep
from fusedstep.cli.bench import ours, timing, torch_peers
from fusedstep.cli.bench.results import Case, Findings
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.workload import LIMIT, Setup, Workload, elements

TITLE = "rules from outside torch, with clipping, on GPT-2 in fp32"

# Our class, the original's module and class, and the options of both.
ORIGINALS: list[tuple[str, str, str, dict[str, Any]]] = [
    ("Lamb", "timm.optim", "Lamb", {"max_grad_norm": None}),
    ("Lars", "timm.optim", "Lars", {"momentum": 0.9, "weight_decay": 1e-4}),
    ("AdamW", "timm.optim", "AdamWLegacy", {"caution": True}),
    ("AdamWScheduleFree", "schedulefree", "AdamWScheduleFree", {}),
    ("SGDScheduleFree", "schedulefree", "SGDScheduleFree", {}),
    ("Prodigy", "prodigyopt", "Prodigy", {}),
]


def cases(setup: Setup) -> Iterator[Case]:
    n = elements(setup.model.shapes)
    for name, module, theirs, options in ORIGINALS:
        yield Case(
            name + " with caution" * ("caution" in options),
            56 * n,
            partial(_race, setup, name, module, theirs, options),
        )
    yield Case("AdEMAMix", 44 * n, partial(_ademamix, setup))


def _race(setup: Setup, name: str, module: str, theirs: str, options: dict[str, Any]) -> Findings:
    package = module.partition(".")[0]
    try:
        make = getattr(importlib.import_module(module), theirs)
    except ImportError as error:
        yield f"{package} is not installed, or cannot be imported: {error}"
        return
    load = Workload(setup.model.shapes, torch.float32, setup)
    params = load.weights()
    original = make(params, **options)
    getattr(original, "train", lambda: None)()

    def form(foreach: bool) -> Contender:
        def prepare() -> None:
            original.param_groups[0]["foreach"] = foreach
            load.feed(params)

        step = partial(torch_peers.clip_and_step, params, original)
        return Contender(f"{package} {metadata.version(package)}, its fastest form", prepare, step)

    peer = timing.fastest([form(True), form(False)], setup.clock) if "foreach" in original.defaults else form(False)
    yield from ours.against(ours.enter(load, getattr(fusedstep, name), **options), {peer: 3}, load)


def _ademamix(setup: Setup) -> Findings:
    """The original is no package, so its formulas stand in for it."""
    load = Workload(setup.model.shapes, torch.float32, setup)
    params = load.weights()
    moments = [[torch.zeros_like(param) for _ in range(3)] for param in params]

    @torch.no_grad()
    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, LIMIT)
        for w, (fast, slow, v) in zip(params, moments, strict=True):
            g = w.grad
            assert g is not None
            v.mul_(0.999).addcmul_(g, g, value=0.001)
            mix = fast.lerp_(g, 0.1).add(slow.lerp_(g, 1e-4), alpha=2)
            w.addcdiv_(mix, v.sqrt().add_(1e-8), value=-1e-3)

    peer = Contender("a loop of torch operations", lambda: load.feed(params), step)
    yield from ours.against(ours.enter(load, fusedstep.AdEMAMix), {peer: 3}, load)
