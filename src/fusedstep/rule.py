"""What an optimizer's mathematics looks like to the engine."""

from __future__ import annotations

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

from fusedstep.tracing.program import scalar
from fusedstep.tracing.value import Value

State: TypeAlias = dict[str, Value]


class Kind(enum.Enum):
    """What a moment holds, which tells a format how to store it."""

    SIGNED = enum.auto()  # on the gradient's scale
    MAGNITUDE = enum.auto()  # on the gradient's scale, never negative, and a divisor
    SQUARE = enum.auto()  # on the scale of the gradient's square, and a divisor
    PER_TENSOR = enum.auto()  # one float64 for the whole tensor


@dataclass(frozen=True)
class Moment:
    key: str
    kind: Kind = Kind.SIGNED
    initial: float = 0.0
    exact: bool = False  # kept in full precision whatever the `state_format`


@dataclass(frozen=True, eq=False)
class Step:
    """What a rule may know of the update in hand."""

    lr: Value  # the rate after the schedule
    t: Value  # updates of this element, this one included: its row's count if rows are counted, else `count`
    count: Value  # updates of this tensor, this one included
    grad_norm: Value  # of this tensor's gradient, after clipping

    @classmethod
    def symbolic(cls) -> Step:
        return cls(*(scalar(field.name) for field in dataclasses.fields(cls)))


@dataclass(frozen=True)
class Rule:
    """The update of one element. Subclass it as a frozen dataclass.

    Fields that hold a float are run-time values: they may change at every step, and `update` sees them as symbols.
    All other fields are static: `update` may branch on them, and each combination is its own kernel. Whatever is
    computed from run-time values alone is computed once a tensor, in float64, so formulas need no rearranging.
    """

    squares: ClassVar[bool] = True  # so a gradient too large to square must be skipped
    sparse: ClassVar[bool] = False  # takes sparse gradients
    counts_rows: ClassVar[bool] = False  # `Step.t` follows each row of an embedding or of a sparse gradient
    uses_norm: ClassVar[bool] = False  # reads `Step.grad_norm`
    saves_count: ClassVar[bool] = True  # so a foreign checkpoint without `step` is damaged

    def moments(self) -> tuple[Moment, ...]:
        raise NotImplementedError

    def update(self, w: Value, g: Value, state: State, step: Step) -> Value:
        """The new weight, from the old one and the true gradient. It puts the new moments into `state`."""
        raise NotImplementedError

    def direction(self, state: State, step: Step) -> Value | None:
        """What `predicted` expects one update to subtract from the weight; None for a rule that cannot tell."""
        return None

    def own_factor(self, count: int) -> float:
        """For the report: the factor that `update` itself puts on the rate, at a tensor's `count`-th update."""
        return 1.0

    def _values(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if type(value) is float}

    def inputs(self) -> dict[str, float]:
        """The run-time values, under the names that `symbolic` gives them."""
        return {f"rule.{name}": value for name, value in self._values().items()}

    def static(self) -> Rule:
        """This rule without its run-time values: equal for all rules that share a kernel."""
        zeros: dict[str, Any] = dict.fromkeys(self._values(), 0.0)
        return dataclasses.replace(self, **zeros)

    def symbolic(self) -> Rule:
        symbols: dict[str, Any] = {name: scalar(f"rule.{name}") for name in self._values()}
        return dataclasses.replace(self, **symbols)
