"""What an optimizer's mathematics looks like to the compiler."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from fusedstep.compiler.formats.moments import Kind
from fusedstep.compiler.values import Value, column


@dataclass(frozen=True)
class Moment:
    key: str
    kind: Kind = Kind.SIGNED
    initial: float = 0.0
    exact: bool = False  # kept in full precision whatever the `state_format`
    per: Literal["element", "tensor"] = "element"  # a tensor's is one float64


class State:
    """A rule's moments, each an attribute under its key."""

    def __init__(self, moments: dict[str, Value]) -> None:
        vars(self).update(moments)

    def __getattr__(self, key: str) -> Value:
        raise AttributeError(f"{key!r} is not among the rule's moments: {', '.join(vars(self)) or 'it has none'}")

    def __setattr__(self, key: str, value: Value) -> None:
        getattr(self, key)
        vars(self)[key] = value


@dataclass(frozen=True, eq=False)
class Step:
    """What a rule may know of the update in hand."""

    lr: Value  # the rate after the schedule
    t: Value  # updates of this element, this one included: its row's count if rows are counted, else `count`
    count: Value  # updates of this tensor, this one included
    grad_norm: Value  # of this tensor's gradient, after clipping


@dataclass(frozen=True)
class Rule:
    """The update of one element. Subclass it as a frozen dataclass.

    Fields that hold a float are run-time values: they may change at every step, and `update` sees them as symbols.
    All other fields are static: `update` may branch on them, and each combination is its own kernel. Whatever is
    computed from run-time values alone is computed once a tensor, in float64, so formulas need no rearranging.
    """

    sparse: ClassVar[bool] = False  # it makes sense to update only the rows that a sparse gradient has
    saves_count: ClassVar[bool] = True  # so a foreign checkpoint without `step` is damaged

    def moments(self) -> tuple[Moment, ...]:
        return ()

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        """The new weight, from the old one and the true gradient. It puts the new moments into `s`."""
        raise NotImplementedError

    def direction(self, s: State, step: Step) -> Value | None:
        """What `predicted` expects one update to subtract from the weight; None for a rule that cannot tell."""
        return None

    def own_factor(self, count: int) -> float:
        """For the report: the factor that `update` itself puts on the rate, at a tensor's `count`-th update."""
        return 1.0


def inputs(rule: Rule) -> dict[str, float]:
    """The run-time values, by the column that `symbolic` reads each from."""
    return {f"rule.{name}": value for name, value in _values(rule).items()}


def static(rule: Rule) -> Rule:
    """The rule without its run-time values: equal for all rules that share a kernel."""
    zeros: dict[str, Any] = dict.fromkeys(_values(rule), 0.0)
    return dataclasses.replace(rule, **zeros)


def symbolic(rule: Rule) -> Rule:
    symbols: dict[str, Any] = {name: column(f"rule.{name}") for name in _values(rule)}
    return dataclasses.replace(rule, **symbols)


def _values(rule: Rule) -> dict[str, float]:
    return {name: value for name, value in vars(rule).items() if type(value) is float}
