"""What an optimizer's mathematics looks like to the compiler."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

from fusedstep.compiler.formats.moments import Kind
from fusedstep.compiler.matrix_calls import MatrixShape, Shaped
from fusedstep.compiler.values import Level, Number, Value, column, like, where
from fusedstep.util import checks

LEVELS = {"element": Level.ELEMENT, "row": Level.ROW, "column": Level.COLUMN}
LEVELS |= {"tensor": Level.TENSOR, "optimizer": Level.TENSOR}
_OUR_STATS = ("grad_norm", "weight_norm", "update_norm", "lr", "extras", "optimizers")  # sections of `metrics()`


@dataclass(frozen=True)
class Moment:
    """A number that a rule keeps from step to step: for each element, row, column or tensor, or one for all."""

    key: str
    kind: Kind = Kind.SIGNED
    initial: float | Literal["weight", "lr"] = 0.0
    exact: bool = False  # kept in full precision whatever the `state_format`, as all but an element's are
    per: Literal["element", "row", "column", "matrix", "tensor", "optimizer"] = "element"
    shape: MatrixShape | None = None  # a matrix of this shape for each of the tensor's, which makes `per` "matrix"

    def __post_init__(self) -> None:
        if self.shape is None:
            checks.choice(f"`per` of the moment {self.key!r}", self.per, LEVELS)
        else:
            self._take_shape()
        if not isinstance(self.kind, Kind):
            name = checks.choice(f"`kind` of the moment {self.key!r}", str(self.kind).upper(), Kind.__members__)
            object.__setattr__(self, "kind", Kind[name])
        if isinstance(self.initial, str):
            starts = {"element": ("weight", "lr"), "tensor": ("lr",)}.get(self.per, ())
            if self.initial not in starts:
                what = "a shape" if self.shape else f"per={self.per!r}"
                allowed = " or ".join(["a number", *map(repr, starts)])
                raise ValueError(f"the moment {self.key!r}, with {what}, can start at {allowed}, not {self.initial!r}")

    def _take_shape(self) -> None:
        what, shape = f"`shape` of the moment {self.key!r}", self.shape
        checks.choice(f"`per` of the moment {self.key!r}, which has a shape", self.per, ("element", "matrix"))
        if not isinstance(shape, tuple | list) or len(shape) != 2:
            raise ValueError(f"invalid {what}: {checks.shown(shape)} (it must have two sides, such as ('rows', 8))")
        sides = tuple(
            checks.choice(what, side, ("rows", "columns"))
            if isinstance(side, str)
            else checks.integer(what, side, low=1)
            for side in shape
        )
        vars(self).update(shape=sides, per="matrix")

    @property
    def fill(self) -> float:
        """What new state holds. A moment that starts at the weight or the rate takes that at its first update."""
        return 0.0 if isinstance(self.initial, str) else self.initial


def sides_of(shape: MatrixShape, rows: int, columns: int) -> tuple[int, int]:
    first, second = ({"rows": rows, "columns": columns}[side] if isinstance(side, str) else side for side in shape)
    return first, second


class State:
    """A rule's moments, each an attribute under its key."""

    def __init__(self, moments: dict[str, Any]) -> None:
        vars(self).update(moments)

    def __getattr__(self, key: str) -> Value:
        raise AttributeError(f"{key!r} is not among the rule's moments: {', '.join(vars(self)) or 'it has none'}")

    def __setattr__(self, key: str, value: Number) -> None:
        old = getattr(self, key)
        if isinstance(old, Shaped) or isinstance(value, Shaped):
            shapes = [x.shape if isinstance(x, Shaped) else "no shape of its own" for x in (old, value)]
            if shapes[0] != shapes[1]:
                raise TypeError(
                    f"the moment {key!r} has {shapes[0]}, but what is assigned to it has {shapes[1]}: "
                    f"make that with matrix(..., like=s.{key})"
                )
            vars(self)[key] = value
            return
        level = value.level if isinstance(value, Value) else Level.STEP
        if not (
            level.is_scalar or old.level in (level, Level.ELEMENT) or (old.level.is_line and level is Level.MATRIX)
        ):
            raise TypeError(f"the moment {key!r} has fewer numbers than what is assigned to it: reduce that first")
        vars(self)[key] = as_large_as(old, value)


def as_large_as(model: Value, x: Number) -> Value:
    """`x`, in the type of `model` and with as many numbers."""
    x = like(model, x)
    return x if x.level is model.level or model.level.is_scalar else where(model == model, x, x)


@dataclass(frozen=True, eq=False)
class Step:
    """What a rule may know of the update in hand."""

    lr: Value  # the rate after the schedule
    t: Value  # updates of this element, this one included: its row's count if rows are counted, else `count`
    count: Value  # updates of this tensor, this one included
    grad_norm: Value  # of this tensor's gradient, after clipping
    precision: float = 2.0**-23  # of the arithmetic: fp32's ε, or float64's
    size: Value = column("size")  # noqa: RUF009 (the elements of the whole tensor, on all ranks)
    rows: Value = column("rows")  # noqa: RUF009 (of each of its matrices)
    columns: Value = column("columns")  # noqa: RUF009
    reported: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    def report(self, name: str, value: Number) -> None:
        """Shows one number for this tensor, such as a trust ratio, in `report.tensors` under `stats=True`."""
        if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_") or name in _OUR_STATS:
            raise ValueError(f"{name!r} cannot be the name of a reported number: it is taken, or is no identifier")
        if isinstance(value, Value) and not value.level.is_scalar:
            raise TypeError(f"report({name!r}) takes one number for the tensor: reduce it first, as with mean()")
        self.reported[name] = value


@dataclass(frozen=True)
class Rule:
    """The update of one element. Subclass it as a frozen dataclass.

    Fields that hold a float are run-time values: they may change at every step, and `update` sees them as symbols.
    All other fields are static: `update` may branch on them, and each combination is its own kernel. Whatever is
    computed from run-time values alone is computed once a tensor, in float64, so formulas need no rearranging.
    """

    sparse: ClassVar[bool] = False  # it makes sense to update only the rows that a sparse gradient has
    four_bits: ClassVar[bool] = False  # it has been shown to learn as well with state_format="int4"
    saves_count: ClassVar[bool] = True  # so a foreign checkpoint without `step` is damaged

    def moments(self) -> tuple[Moment, ...]:
        return ()

    def update(self, w: Value, g: Value, s: State, step: Step) -> Value:
        """The new weight, from the old one and the true gradient. It puts the new moments into `s`."""
        raise NotImplementedError

    def for_shape(self, shape: tuple[int, ...]) -> Rule:
        """The rule for a tensor of this shape. It may set any field, or raise ValueError."""
        return self

    def matrices(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The tensor's shape as `(*batch, rows, columns)`, for `matrix` and for whatever is by row or by column."""
        return shape if len(shape) > 1 else (1, *(shape or (1,)))

    def direction(self, s: State, step: Step) -> Value | None:
        """What `predicted` expects one update to subtract from the weight; None for a rule that cannot tell."""
        return None

    def own_factor(self, count: int) -> float:
        """For the report: the factor that `update` itself puts on the rate, at a tensor's `count`-th update."""
        return 1.0


class DeviceRule(Rule):
    """One of our own rules, with a quicker form for some tensors. All forms have the same moments and floats."""

    def for_tensor(self, param: torch.Tensor) -> Rule:
        """It follows `for_shape`, and may go by the tensor's type, dtype and device."""
        raise NotImplementedError


def for_tensor(rule: Rule, param: torch.Tensor) -> Rule:
    rule = rule.for_shape(tuple(param.shape))
    return rule.for_tensor(param) if isinstance(rule, DeviceRule) else rule


class RunTimeTuple(tuple[Any, ...]):
    """A field whose items are run-time values, as a float is. It equals no plain tuple, whose items are static."""

    def __eq__(self, other: object) -> bool:
        return type(other) is RunTimeTuple and super().__eq__(other)

    __hash__ = tuple.__hash__


def inputs(rule: Rule) -> dict[str, float]:
    """The run-time values, by the column that `symbolic` reads each from."""
    found: dict[str, float] = {}
    _stand_ins(rule, found.setdefault)
    return found


def static(rule: Rule) -> Rule:
    """The rule without its run-time values: equal for all rules that share a kernel."""
    return with_values(rule, lambda name, value: 0.0)


def symbolic(rule: Rule) -> Rule:
    return with_values(rule, lambda name, value: column(name))


def with_values(rule: Rule, stand_in: Callable[[str, float], Any]) -> Rule:
    """The rule with a stand-in for each run-time value, made from its column's name and the value.

    A `__post_init__` that checks the options must not see stand-ins. It must if it derives more than floats from them.
    """
    stand_ins, fields = _stand_ins(rule, stand_in), rule.__dataclass_fields__
    if derived := vars(rule).keys() - fields.keys() - stand_ins.keys():
        given = {name: value for name, value in stand_ins.items() if name in fields and fields[name].init}
        try:
            return dataclasses.replace(rule, **given)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise ValueError(
                f"{type(rule).__name__}.__post_init__ derives {min(derived)!r}, which is no float, so it also runs "
                f"with zeros and with symbols for the float options. That failed: {error}"
            ) from error
    twin = copy.copy(rule)
    vars(twin).update(stand_ins)
    return twin


def _stand_ins(rule: Rule, stand_in: Callable[[str, float], Any]) -> dict[str, Any]:
    found = {}
    for name, value in vars(rule).items():
        if isinstance(value, float):
            found[name] = stand_in(f"rule.{name}", value)
        elif type(value) is RunTimeTuple:
            items = tuple(stand_in(f"rule.{name}.{k}", item) for k, item in enumerate(value))
            found[name] = RunTimeTuple(items) if isinstance(items[0], float) else items
    return found
