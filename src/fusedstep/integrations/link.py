"""What both adapters do with an optimizer: give it the trainer's clipping, and learn what became of each step."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from fusedstep import clip
from fusedstep.integrations.trainer_sums import TrainerSums
from fusedstep.optimizer import Optimizer, engine_of
from fusedstep.rules.prodigy import Prodigy

NAMES_FILE = "optimizer_names.json"  # in a checkpoint of Trainer: the names of each group's parameters


def unwrap(optimizer: object) -> Optimizer | None:
    """The fusedstep optimizer inside Accelerate's and Lightning's wrappers, or None if it is another library's."""
    while isinstance(optimizer, torch.optim.Optimizer) and hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    return optimizer if isinstance(optimizer, Optimizer) else None


def set_mode(optimizer: object, training: bool) -> None:
    """A schedule-free optimizer keeps other weights in the model for training than for evaluating and saving."""
    if (switch := getattr(unwrap(optimizer), "train" if training else "eval", None)) is not None:
        switch()


def offloads(optimizer: object) -> bool:
    """Whether it keeps state in host memory, which a trainer must then not move to the GPU."""
    ours = unwrap(optimizer)
    return ours is not None and any(group.get("offload") for group in ours.param_groups)


class Link:
    """A trainer's hold on one optimizer, for the length of a run."""

    def __init__(self, optimizer: Optimizer, model: torch.nn.Module) -> None:
        self.optimizer = optimizer
        self.applied = True  # of the last step, as are the next two
        self.grad_norm = math.nan
        self.lr: float | None = None
        self.sums: TrainerSums | None = None
        self._own = self._handed = engine_of(optimizer).settings
        self._seen = optimizer.report
        self._expected = False
        engine_of(optimizer).attach(model)

    def own_clipping(self) -> str | None:
        """The clipping that the optimizer was built with, in words."""
        if self._own.clip is not None:
            return f"clip={self._own.clip}"
        groups = engine_of(self.optimizer).groups
        groups.read(self.optimizer.param_groups, engine_of(self.optimizer).settings)
        limits = (options.tensor_limit for options in groups.options)
        return next((f"max_grad_norm={limit}" for limit in limits if limit is not None), None)

    def hand_over(self, wanted: clip.GlobalNorm | clip.Value | None, source: str = "") -> None:
        """Has the step clip as `source` asks. None leaves the optimizer as it was built."""
        if wanted not in (None, self._own.clip) and (own := self.own_clipping()):
            raise ValueError(
                f"{source} asks for {wanted}, but {type(self.optimizer).__name__} has {own}: "
                "set the clipping in one of the two places"
            )
        if wanted not in (None, self._handed.clip):  # the engine plans anew for each new object
            self._handed = dataclasses.replace(self._own, clip=wanted)
        engine_of(self.optimizer).configure(self._own if wanted is None else self._handed)

    def keep_sums(self, options: dict[str, Any]) -> None:
        self.sums = TrainerSums(self.optimizer, **options) if options else None

    def release(self) -> None:
        """Leaves the optimizer as it was built."""
        self.hand_over(None)
        if self.sums is not None:
            self.sums.release()

    def estimates(self) -> dict[str, float]:
        """Prodigy's `d`, which is its real learning rate. Other rules have nothing to add to the logs."""
        return {"d": float(self.optimizer.param_groups[0]["d"])} if isinstance(self.optimizer, Prodigy) else {}

    def expect_step(self) -> None:
        self._expected = True

    def read_step(self) -> bool:
        """Takes in the step made since the last call. False if there was none."""
        report, expected, self._expected = self.optimizer.report, self._expected, False
        if report is not None and report is not self._seen:
            self._seen = report
            self.applied, self.grad_norm, self.lr = report.applied, report.grad_norm, report.lr[0]
            return True
        if expected:  # a GradScaler that does its own unscaling skips by not calling the step
            self.applied, self.grad_norm, self.lr = False, math.nan, None
        return expected
