"""The `fusedstep` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from fusedstep import __version__
from fusedstep.cli import bench, demo, export, fit, plot, run

_INTERRUPTED = 130  # as shells report SIGINT


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="fusedstep", description="Train with fusedstep, measure it, and look at a run.")
    parser.add_argument("--version", action="version", version=f"fusedstep {__version__}")
    commands = parser.add_subparsers(title="commands", required=True)
    for name, module, summary in [
        ("run", run, "run an unedited training script on fusedstep's optimizers"),
        ("fit", fit, "say which formats let a model train in a given memory"),
        ("export", export, "turn a Trainer's checkpoint into a model with the fp32 masters or the EMA"),
        ("demo", demo, "train a small byte-level transformer on a text"),
        ("bench", bench, "time the step beside torch's"),
        ("plot", plot, "draw a run from its log"),
    ]:
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    parser.set_defaults(is_process=argv is None)  # or a program has called this, and must go on afterwards
    args = parser.parse_args(argv)
    try:
        status: int = args.run(args)
    except KeyboardInterrupt:
        print("fusedstep: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return status
