"""Other libraries' optimizers, where they are installed."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import metadata

from fusedstep.cli.bench import ours, text, torch_peers
from fusedstep.cli.bench.results import Findings
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.workload import Workload


@dataclass(frozen=True)
class Library:
    module: str
    optimizer: str

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def enter(self, load: Workload) -> Contender:
        """Takes one step too, since that is when most of them build their kernels."""
        make = getattr(importlib.import_module(self.module), self.optimizer)
        name = f"{self.package} {metadata.version(self.package)} {self.optimizer}"
        contender = torch_peers.plain(name, load, lambda params: make(params, weight_decay=0.01))
        contender.prepare()
        contender.step()
        return contender


DEEPSPEED = Library("deepspeed.ops.adam", "DeepSpeedCPUAdam")
EIGHT_BIT = Library("bitsandbytes.optim", "AdamW8bit"), Library("torchao.optim", "AdamW8bit")


def against(enter_ours: Callable[[], ours.Ours], libraries: Sequence[Library], load: Workload) -> Findings:
    peers = []
    for library in libraries:
        if importlib.util.find_spec(library.package) is None:
            yield f"{library.package} is not installed"
            continue
        try:
            peers.append(library.enter(load))
        except Exception as error:  # whatever a missing compiler or an unsupported device raises there
            yield f"{library.package} did not run: {text.one_line(error)}"
    if peers:
        yield from ours.against(enter_ours(), dict.fromkeys(peers), load)
