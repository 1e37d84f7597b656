"""The training loop, and what it saves."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from tqdm import tqdm

import fusedstep as fs
from fusedstep.cli.demo import checkpoint
from fusedstep.cli.demo.corpus import Corpus
from fusedstep.cli.demo.model import next_byte_loss
from fusedstep.cli.demo.ranks import Ranks, gathered, load_weights
from fusedstep.cli.demo.recipe import Recipe
from fusedstep.integrations.link import set_mode
from fusedstep.util import checks

SAVE_EVERY = 20  # steps
Logger = Callable[[fs.StepReport], object]


class Training:
    def __init__(
        self, recipe: Recipe, corpus: Corpus, ranks: Ranks, loggers: Sequence[Logger] = (), stats: bool = False
    ) -> None:
        self.recipe, self.corpus, self.ranks = recipe, corpus, ranks
        self.model = recipe.model()
        self.wrapped = ranks.wrap(self.model)
        self.optimizer = recipe.build_optimizer(self.model, stats)
        self.stepper = fs.Stepper(self.optimizer, model=self.wrapped, loggers=loggers)
        self.done = 0  # batches, skipped ones included

    def run(self, steps: int, path: Path | None) -> int:
        """Trains until `steps` are done. Returns the number of the signal that stopped it before that, or 0."""
        if self.done == steps:
            return 0
        self._save(path)  # a file that cannot be written should show now
        # In a log file, a line every few seconds is enough.
        pace = 0.1 if sys.stderr.isatty() else 5
        bar = tqdm(total=steps, initial=self.done, unit="step", mininterval=pace, disable=not self.ranks.is_first)
        with bar, _noting_signals() as caught:
            stop = 0
            while self.done < steps and not stop:
                rows = self.ranks.share(self.corpus.batch(self.recipe.seed, self.done))
                report = self.stepper.optimize(next_byte_loss(self.wrapped, rows), weight=len(rows))
                assert report is not None
                self.done += 1
                bar.set_postfix_str(f"loss {report.loss:.3f}", refresh=False)
                bar.update()
                stop = self.ranks.highest(max(caught, default=0))
                if stop or self.done == steps or self.done % SAVE_EVERY == 0:
                    self._save(path)
        self.stepper.flush()
        return stop

    def whole_model(self) -> nn.Module:
        """A copy to evaluate on the CPU, which needs no other rank."""
        set_mode(self.optimizer, training=False)
        model = self.recipe.model()
        model.load_state_dict(gathered(self.model.state_dict()))
        return model

    def _save(self, path: Path | None) -> None:
        if path is not None:
            state = gathered({"model": self.model.state_dict(), "stepper": self.stepper.state_dict()})
            run = {"recipe": dataclasses.asdict(self.recipe), "text": self.corpus.digest, "done": self.done}
            if self.ranks.is_first:
                checkpoint.save(path, state | run)

    def resume(self, path: Path, steps: int) -> None:
        try:
            if (state := checkpoint.load(path)) is not None:
                self._load(state, steps)
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            reason = error if isinstance(error, ValueError) else "its contents do not fit the demo's model"
            raise ValueError(f"cannot resume from {path}: {reason}; the file was left as it is") from None

    def _load(self, state: dict[str, Any], steps: int) -> None:
        if state["text"] != self.corpus.digest:
            raise ValueError(f"it was trained on another text than {self.corpus.name}")
        for option, value in dataclasses.asdict(self.recipe).items():
            if (saved := state["recipe"][option]) != value:
                raise ValueError(f"it was trained with {_shown(option, saved)}, not with {_shown(option, value)}")
        if (done := checks.integer("count of steps", state["done"])) > steps:
            raise ValueError(f"it is at step {done}, past --steps {steps}")
        load_weights(self.model, state["model"])
        self.stepper.load_state_dict(state["stepper"])
        self.done = done


def _shown(option: str, value: object) -> str:
    return f"the default {option}" if value is None else f"--{option} {value}"


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Lets the loop stop between two steps. A third Ctrl-C does not wait for that (torchrun turns one into two)."""
    caught: list[int] = []

    def note(number: int, _: object) -> None:
        caught.append(number)
        if caught.count(signal.SIGINT) > 2:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                restore.callback(signal.signal, number, signal.signal(number, note))
        yield caught
