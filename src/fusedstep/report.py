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
    """One step, applied or not. On a GPU, the first read of a field waits for the step's verdict."""

    applied: bool
    reason: Reason | None
    step: int  # updates applied so far
    grad_norm: float  # of the true gradient, before clipping; the p-norm under GlobalNorm, else the L2 norm
    clip_factor: float | None  # the smallest applied; None for clipping by value
    lr: tuple[float, ...]  # of each group, after the schedule
    loss_scale: float  # that this step's gradients carried; 1.0 without one
    nonfinite: tuple[str, ...]  # the tensors at fault
    backends: tuple[str, ...]
    parameters: dict[str, torch.Tensor] = field(repr=False)
    tensors: dict[str, TensorStats] = field(repr=False)  # empty without stats=True
    # A Stepper fills in the rest.
    optimizers: dict[Hashable, StepReport] = field(repr=False)
    loss: float | None
    seconds: float | None
    extras: dict[str, Any]
    # After a skip. A plain default would be a class attribute, which a lazy report would show for its own.
    suspects: tuple[str, ...] = field(default_factory=tuple)  # tensors' names, the likeliest cause first
    cause: str = field(default_factory=str)  # the reason and the first suspects, in a few words
    dropped: tuple[int, ...] = field(default_factory=tuple)  # the micro-batches that `drop_nonfinite` left out, from 0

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
