"""`fusedstep run`: becomes the Python that runs a script, with a startup module that swaps the optimizers."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

from fusedstep.integrations import takeover
from fusedstep.integrations.startup import sitecustomize
from fusedstep.util import text

_REFUSED = 2  # as Python exits when it cannot open a script


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--optimizer SPEC] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.epilog = "A spec may have 4,096 characters."
    add = parser.add_argument
    add("--optimizer", default="", metavar="SPEC", help="such as 'muon' or 'state_format=int8' (default: the script's)")
    add("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    add("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS", help="the script, and all that it is to be given")


def run(args: argparse.Namespace) -> int:
    words = args.command[1:] if args.command[:1] == ["--"] else args.command
    try:
        if not words:
            raise ValueError("name a script, or a module with -m")
        if not args.is_module and not os.path.exists(words[0]):
            raise ValueError(f"cannot open {words[0]}: there is no such file")
        if args.is_process and (sys.flags.ignore_environment or sys.flags.no_site):
            raise ValueError("it reaches the script through PYTHONPATH, which python -E, -I and -S turn off")
        if args.optimizer:
            takeover.check(args.optimizer)
    except ValueError as error:
        print(f"fusedstep run: {text.one_line(str(error))}", file=sys.stderr)
        return _REFUSED
    command = [sys.executable, *_pythons_options(), "-m" if args.is_module else "--", *words]
    if args.is_process and os.name == "posix":  # the script then has this process's id, signals and exit status
        os.execve(sys.executable, command, _environment(args.optimizer))
    return subprocess.call(command, env=_environment(args.optimizer))


def _pythons_options() -> list[str]:
    """Those before `-m fusedstep`, such as the -u that torchrun passes."""
    _, *before = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1] or [""]
    return before[:-2] if before[-2:] == ["-m", "fusedstep"] else []


def _environment(spec: str) -> dict[str, str]:
    path = [str(Path(sitecustomize.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(path),
        sitecustomize.SPEC: spec,
        sitecustomize.MARKER: os.path.join(tempfile.gettempdir(), f"fusedstep-run-{uuid.uuid4().hex}"),
        sitecustomize.FIRST: "1",
    }
