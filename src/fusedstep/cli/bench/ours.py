"""fusedstep as a contender, and a race of it against peers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import fusedstep
from fusedstep.cli.bench import timing
from fusedstep.cli.bench.results import Findings, speed_up
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.workload import LIMIT, Workload
from fusedstep.optimizer import Optimizer

BEST = "the best of these"


@dataclass(frozen=True, eq=False)
class Ours(Contender):
    optimizer: Optimizer
    clips: bool = True

    def remarks(self) -> Iterator[str]:
        """Call this after a race: a step that was skipped, or did not clip, would have been timed for nothing."""
        report = self.optimizer.report
        if report is None or not report.applied or (self.clips and (report.clip_factor or 1) >= 1):
            raise RuntimeError(f"the timed step of {self.name} did not clip and update")
        if "torch" in report.backends:
            yield f"{self.name} ran on the slower torch back end"


def enter(
    load: Workload, make: Callable[..., Optimizer] = fusedstep.AdamW, *, clips: bool = True, **options: Any
) -> Ours:
    params = load.weights()
    optimizer = make(params, **{"clip": LIMIT if clips else None, **options})
    return Ours("fusedstep", lambda: load.feed(params), optimizer.step, optimizer, clips)


def against(ours: Ours, peers: Mapping[Contender, float | None], load: Workload) -> Findings:
    """The speed-up over each peer, which is given with its target."""
    medians = timing.race([ours, *peers], load.setup.repeats, load.setup.clock)
    yield from ours.remarks()
    for peer, target in peers.items():
        yield speed_up(peer.name, medians[ours], medians[peer], target)


def against_the_best(
    ours: Contender, peers: Sequence[Contender], medians: Mapping[Contender, float], target: float | None
) -> Findings:
    """The speed-up over each peer of a race, and then over the fastest of them, which is the one to quote."""
    for peer in peers:
        yield speed_up(peer.name, medians[ours], medians[peer])
    yield speed_up(BEST, medians[ours], min(medians[peer] for peer in peers), target)
