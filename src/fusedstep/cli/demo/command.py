"""The demo's options, and what it prints."""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path

import fusedstep as fs
from fusedstep.cli.demo import text, timing
from fusedstep.cli.demo.corpus import Corpus
from fusedstep.cli.demo.model import BYTES, continue_text, mean_loss
from fusedstep.cli.demo.ranks import MODES, Ranks, joined
from fusedstep.cli.demo.recipe import PRECISIONS, STEPS, Recipe
from fusedstep.cli.demo.training import SAVE_EVERY, Logger, Training
from fusedstep.util import checks

_SAMPLE = 240  # bytes
_CLEAR_LEAD = 1.1  # a smaller ratio of two times may be noise
_ROUNDS = 15  # of timing, at most


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("text", nargs="?", type=Path, metavar="TEXT", help="a text file (default: Python's own reference manual)")
    add("--steps", type=int, default=STEPS, metavar="N", help="batches in all, resumed ones included (%(default)s)")
    add("--precision", type=str.lower, choices=PRECISIONS, default="fp32", help="of weights and gradients (fp32)")
    add("--device", type=str.lower, default="cpu", metavar="NAME", help="such as cuda, cuda:1 or mps (%(default)s)")
    add("--resume", type=Path, metavar="FILE", help=f"continue from FILE if it exists; save every {SAVE_EVERY} steps")
    add("--optimizer", metavar="SPEC", help="such as 'muon,lr=0.01' (default: AdamW with warm-up and cosine decay)")
    add("--logdir", type=Path, metavar="DIR", help="write log.jsonl and TensorBoard's events there")
    add("--parallel", type=str.lower, choices=MODES, help="how the processes that torchrun started share the model")
    add("--seed", type=int, default=0, metavar="N", help="of the first weights and the batches (%(default)s)")


def run(args: argparse.Namespace) -> int:
    try:
        with joined(args.parallel, args.device) as ranks:
            return _run(args, ranks)
    except (ValueError, OSError, fs.DivergedError) as error:
        print(f"fusedstep demo: {error}", file=sys.stderr)
        return 1


def _run(args: argparse.Namespace, ranks: Ranks) -> int:
    say = _say if ranks.is_first else lambda _: None
    steps = checks.integer("--steps", args.steps, low=1)
    checks.number("--seed", args.seed, high=2**32, below=True)
    spec = None if args.optimizer is None else "".join(args.optimizer.lower().split())
    recipe = Recipe(args.precision, spec, args.seed)
    corpus, source = _corpus(args.text)
    loggers = _loggers(args.logdir) if args.logdir is not None and ranks.is_first else []
    training = Training(recipe, corpus, ranks, loggers, stats=args.logdir is not None)
    if args.resume is not None:
        training.resume(args.resume, steps)

    say(f"text: {source}, {corpus.size:,} bytes")
    size = sum(param.numel() for param in training.model.parameters())
    spread = f", {ranks.size} processes under {ranks.mode.upper()}" if ranks.mode else ""
    place = "" if ranks.device.type == "cpu" else f" on {ranks.device}"
    say(f"model: {size:,} parameters in {recipe.precision}{place}, trained by {spec or 'AdamW'}{spread}")
    if training.done:
        say(f"resumed from {args.resume} at step {training.done}")
    if stop := training.run(steps, args.resume):
        hint = "--resume FILE would have kept it" if args.resume is None else "run the same command to go on"
        say(f"stopped at step {training.done} of {steps}: {hint}")
        return 128 + stop

    model = training.whole_model()
    if not math.isfinite(loss := mean_loss(model, corpus.held_out)):
        raise ValueError(f"training diverged: the held-out loss is {loss}")
    say(f"held-out loss: {loss:.4f} nats a byte (a blind guess has {math.log(BYTES):.2f})")
    sample = continue_text(model, corpus.held_out[0].tolist(), _SAMPLE, recipe.seed).decode(errors="replace")
    shown = "".join(c if c.isprintable() or c == "\n" else " " for c in sample)
    say("\n    ".join(["sample:", *shown.strip("\n").split("\n")]))
    say(_speed(timing.measure(recipe, corpus, ranks, min(steps, _ROUNDS))))
    return 0


def _say(line: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # which need not have all of the sample's or a path's characters
    print(line.encode(encoding, errors="replace").decode(encoding), flush=True)


def _corpus(path: Path | None) -> tuple[Corpus, str]:
    if path is None:
        corpus = Corpus.python_manual()
        return corpus, corpus.name
    content, note = text.read(path)
    return Corpus(content, str(path)), f"{path} ({note})"


def _loggers(directory: Path) -> list[Logger]:
    loggers: list[Logger] = []
    try:
        loggers.append(fs.loggers.JsonLines(directory / "log.jsonl"))
        loggers.append(fs.loggers.TensorBoard(directory))
    except ImportError as error:
        print(f"fusedstep demo: writing only log.jsonl, as {error}", file=sys.stderr)
    except OSError as error:
        raise ValueError(f"cannot write logs in {directory}: {error.strerror}") from None
    return loggers


def _speed(times: timing.Timing) -> str:
    ours, theirs = times.ours, times.theirs
    ratio = max(ours, theirs) / min(ours, theirs)
    verdict = f"{'fusedstep' if ours < theirs else 'torch'}'s step was {ratio:.1f} times as fast"
    return (
        f"back end: {', '.join(times.backends)}\n"
        f"fusedstep's step: {1e3 * ours:.2f} ms, {ours / (ours + times.gradients):.1%} of an iteration\n"
        f"torch's step: {1e3 * theirs:.2f} ms, {theirs / (theirs + times.gradients):.1%} of an iteration "
        f"({times.peer})\n"
        f"On this tiny model, {verdict if ratio >= _CLEAR_LEAD else 'neither step was clearly faster'}.\n"
        "For models of a real size, run: fusedstep bench"
    )
