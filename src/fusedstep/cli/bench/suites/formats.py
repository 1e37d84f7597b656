"""The speed and the size of each way to store masters and moments."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from fusedstep.cli.bench import instructions, libraries, ours, timing
from fusedstep.cli.bench.results import Case, Figure, Findings, at_most, device_alone, speed_up
from fusedstep.cli.bench.torch_peers import Torch
from fusedstep.cli.bench.workload import Setup, Workload, elements

TITLE = "clipping and AdamW on GPT-2 in bf16, by master_weights / state_format"
OVER_BF16 = "the device alone, over exact / bf16's"


@dataclass(frozen=True)
class Format:
    master_weights: str
    state_format: str
    size: float  # the targets: bytes a parameter at most, and the speed-up on a CPU at least
    speed: float | None
    instructions: int | None = None  # at most

    @property
    def name(self) -> str:
        return f"{self.master_weights} / {self.state_format}"

    def enter(self, load: Workload) -> ours.Ours:
        return ours.enter(load, master_weights=self.master_weights, state_format=self.state_format)


FORMATS = (
    Format("exact", "fp32", 12, 2.1, 52),
    Format("exact", "bf16", 8, 2.0, 66),
    Format("compact", "int8", 5.3, None),
    Format("stochastic", "int4", 3.3, None),
    Format("stochastic", "int8", 4.3, 1.6, 85),
)


def cases(setup: Setup) -> Iterator[Case]:
    n = elements(setup.model.shapes)
    for format in FORMATS:
        yield Case(format.name, (34 if setup.device.type == "cpu" else 42) * n, partial(_measure, setup, format))
    yield Case(FORMATS[-1].name, 30 * n, partial(_eight_bit_libraries, setup))


def _measure(setup: Setup, format: Format) -> Findings:
    load = Workload(setup.model.shapes, torch.bfloat16, setup)
    own, peer = format.enter(load), Torch(load).clipped()
    wider = [FORMATS[1].enter(load)] if setup.device.type == "cuda" and format in FORMATS[2:] else []
    medians = timing.race([own, peer, *wider], setup.repeats, setup.clock)
    yield from own.remarks()
    yield speed_up(peer.name, medians[own], medians[peer], format.speed if setup.device.type == "cpu" else None)
    if wider and (alone := device_alone(medians[own])) and (other := device_alone(medians[wider[0]])):
        yield Figure(OVER_BF16, alone / other, "times", at_most(1.1), medians[own], medians[wider[0]])
    # To two places: each tensor also has a step count.
    size = round(held_bytes(own.optimizer) / elements(load.shapes), 2)
    yield Figure("weight and state, a parameter", size, "bytes", at_most(format.size))
    if setup.device.type == "cpu":
        count = sum(map(instructions.for_eight, instructions.of_adamw(format.master_weights, format.state_format)))
        target = None if format.instructions is None else at_most(format.instructions)
        yield Figure("both inner loops on AVX2, for 8 elements", count, "instructions", target)


def held_bytes(optimizer: torch.optim.Optimizer) -> int:
    """Of the weights and their state. Whole storages count, and each once."""
    held = [value for param, entry in optimizer.state.items() for value in (param, *entry.values())]
    storages = [value.untyped_storage() for value in held if isinstance(value, torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _eight_bit_libraries(setup: Setup) -> Findings:
    """They keep no masters, so they meet the format that keeps none."""
    load = Workload(setup.model.shapes, torch.bfloat16, setup)
    yield from libraries.against(lambda: FORMATS[-1].enter(load), libraries.EIGHT_BIT, load)
