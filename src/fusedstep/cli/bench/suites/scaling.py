"""Whether the step's time grows in proportion to its work."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from fusedstep.cli.bench import ours, timing
from fusedstep.cli.bench.gpt2 import Shapes
from fusedstep.cli.bench.results import Case, Figure, Findings, at_most
from fusedstep.cli.bench.workload import Setup, Workload, elements

TITLE = "time for each parameter or tensor, as a share of that at the smallest size"

_LINEAR = at_most(125)  # caches favour the smallest size; quadratic growth would give 1,000%


def cases(setup: Setup) -> Iterator[Case]:
    models = [[(max(rows * tenths // 10, 1), *rest) for rows, *rest in setup.model.shapes] for tenths in (1, 3, 10)]
    by_size = {f"{elements(shapes) / 1e6:.3g}M parameters": shapes for shapes in models}
    by_count = {f"{len(shapes):,} tensors": shapes for shapes in map(setup.small_tensors, (1000, 3000, 10000))}
    for name, sizes in (("GPT-2, with fewer rows", by_size), ("tensors of 32x32", by_count)):
        yield Case(name, 18 * sum(map(elements, sizes.values())), partial(_measure, setup, sizes))


def _measure(setup: Setup, sizes: dict[str, Shapes]) -> Findings:
    entered = {name: ours.enter(Workload(shapes, torch.float32, setup)) for name, shapes in sizes.items()}
    medians = timing.race(list(entered.values()), setup.repeats, setup.clock)
    costs = {name: medians[own] / elements(sizes[name]) for name, own in entered.items()}
    smallest, *_, largest = sizes
    for name, own in entered.items():
        yield from own.remarks()
        yield Figure(name, 100 * costs[name] / costs[smallest], "%", _LINEAR if name == largest else None, medians[own])
