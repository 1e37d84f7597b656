"""`fusedstep bench`: measures speed, scaling, compile time and memory on this machine."""

from __future__ import annotations

import argparse

SUITES = {
    "cpu": (
        "core",
        "small",
        "scaling",
        "iteration",
        "rules",
        "originals",
        "muon",
        "matrices",
        "formats",
        "memory",
        "startup",
        "fsdp",
        "ranks",
    ),
    "cuda": ("gpu", "small", "iteration", "rules", "muon", "matrices", "formats"),
}
"""What runs on each device, in order. Each is a module in `suites`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    offered = "; ".join(f"{device}: {' '.join(names)}" for device, names in SUITES.items())
    add = parser.add_argument
    add("--suite", nargs="+", action="extend", metavar="NAME", help=f"what to measure (default: all; {offered})")
    add("--device", default="cpu", metavar="cpu|cuda", help="where the tensors lie (default: cpu)")
    add("--repeats", type=int, default=15, metavar="N", help="timed steps behind each median (default: 15)")
    add("--runs", type=int, default=1, metavar="N", help="give the median and range of N runs (default: 1)")
    add("--no-targets", action="store_true", help="leave out the project's targets, and the verdicts on them")
    add("--quick", action="store_true", help="tiny shapes, to see that everything runs; no target is judged")
    add("--json", nargs="?", const="-", metavar="FILE", help="write JSON to FILE, or print it in place of the tables")
    add("--chart", metavar="FILE", help="draw the speed-ups as an image (needs the extra 'plot')")


def run(args: argparse.Namespace) -> int:
    """0 when everything ran, whether or not targets were met; 1 when a case failed; 2 for bad arguments."""
    from fusedstep.cli.bench import command

    return command.run(args)
