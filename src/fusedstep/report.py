"""What a step tells its caller."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch

from fusedstep.diagnose.metrics import portable_scalars, scalars

Reason: TypeAlias = Literal["nonfinite", "spike", "no gradients", "failed backward"]


class DivergedError(RuntimeError):
    """`max_skips` steps in a row were skipped. `tensors` has the last one's suspects, the likeliest cause first."""

    def __init__(self, message: str, tensors: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.tensors = tensors


@dataclass(frozen=True)
class TensorStats:
    """L2 norms of one tensor: of its true gradient before clipping, of its master after the step, of the change.

    The numbers that its rule reports, such as Lamb's "trust_ratio", are read by name: `stats["trust_ratio"]`.
    """

    grad_norm: float
    weight_norm: float
    update_norm: float

    def __getitem__(self, name: str) -> float:
        value: float = vars(self)[name]
        return value

    def __repr__(self) -> str:
        return f"TensorStats({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


@dataclass(frozen=True, eq=False)
class StepReport:
    """What happened in one step. On a GPU, the first read of a field waits until the gradients have been measured.

    Attributes:
        applied: Whether the weights were updated.
        reason: Why they were not, or None.
        step: The number of updates applied so far.
        grad_norm: The norm of the true gradient, before clipping. It is the p-norm under `GlobalNorm`, and else L2.
        clip_factor: The smallest factor by which a gradient was scaled. It is None for clipping by value.
        lr: Each group's learning rate, after the schedule.
        loss_scale: The scale that this step's gradients carried, or 1.0.
        nonfinite: The names of the tensors whose gradient was not finite.
        backends: The back ends that ran.
        parameters: The live tensors, by name.
        tensors: Each tensor's norms, by name. It is empty without `stats=True`.
        optimizers: From a Stepper, each optimizer's own report.
        loss: From a Stepper, the mean loss of the window.
        seconds: From a Stepper, the time since the last report.
        extras: From a Stepper, the values that the caller passed.
        suspects: After a skip, the names of the tensors to look at, with the likeliest cause first.
        cause: After a skip, the reason and the first suspects in a few words.
        dropped: The micro-batches that `drop_nonfinite` left out, counted from 0.
    """

    applied: bool
    reason: Reason | None
    step: int
    grad_norm: float
    clip_factor: float | None
    lr: tuple[float, ...]
    loss_scale: float
    nonfinite: tuple[str, ...]
    backends: tuple[str, ...]
    parameters: dict[str, torch.Tensor] = field(repr=False)
    tensors: dict[str, TensorStats] = field(repr=False)
    optimizers: dict[Hashable, StepReport] = field(repr=False)
    loss: float | None
    seconds: float | None
    extras: dict[str, Any]
    # A plain default would be a class attribute, which a lazy report would show for its own.
    suspects: tuple[str, ...] = field(default_factory=tuple)
    cause: str = field(default_factory=str)
    dropped: tuple[int, ...] = field(default_factory=tuple)

    def metrics(self, *, portable: bool = False) -> dict[str, float]:
        """The report's numbers as trackers take them: a flat dict of floats, in which an infinity is NaN.

        With `portable`, MLflow accepts every key, and a skip has keys of its own, so that it overwrites no update.
        """
        figures = portable_scalars(self) if portable else scalars(self)
        return {key: value if math.isfinite(value) else math.nan for key, value in figures.items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"suspects": (), "cause": "", "dropped": ()} | state)  # earlier releases lack them


class LazyReport(StepReport):
    """A report whose step may still be running on a device. It takes its fields from `finish()` when one is read."""

    def __init__(self, finish: Callable[[], StepReport]) -> None:
        vars(self)["_finish"] = finish

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(name)
        if (finish := vars(self).get("_finish")) is not None:  # another thread may be reading too
            vars(self).update(vars(finish()))
            vars(self).pop("_finish", None)
        return vars(self)[name]

    def __repr__(self) -> str:
        return repr(StepReport(*self.__reduce__()[1]))

    def __reduce__(self) -> tuple[Any, ...]:
        return StepReport, tuple(getattr(self, name) for name in _FIELDS)


_FIELDS = tuple(field.name for field in dataclasses.fields(StepReport))
