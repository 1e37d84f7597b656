"""Symbolic numbers. Arithmetic on a `Value` records the operation instead of performing it."""

from __future__ import annotations

import enum
import functools
import math
import numbers
import operator
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Literal, NoReturn, ParamSpec, TypeAlias, TypeVar

Type: TypeAlias = Literal["f64", "f32", "i64", "i32", "bool"]
Number: TypeAlias = "Value | float"

BLOCK = 64
"""Elements in a block. Blocks start afresh in each row, so a row's last block may be short."""

_WIDTHS = {"i32": 32, "i64": 64}
_USE_OURS = "use operators, and the functions of fusedstep.rules"
_P = ParamSpec("_P")
_R = TypeVar("_R")

on_tensors: ContextVar[object] = ContextVar("on_tensors", default=None)
"""While a rule runs on plain tensors: an object with a method for each `operation`."""


class Level(enum.IntEnum):
    """How often a value is computed. Those below UNIFORM are computed before the pass that reads them."""

    STEP = 0
    TENSOR = 1
    COUNTED_ROW = 2  # of an embedding, whose rows each have a count
    MATRIX = 3  # this and the next three are the *lines* of a tensor that is seen as a batch of matrices
    ROW = 4
    COLUMN = 5
    OUTER = 6  # one operation on a row's and a column's number; what is computed from it is computed in a pass
    UNIFORM = 7  # a tensor's scalar or a constant, as a pass sees it
    BLOCK = 8
    ELEMENT = 9

    @property
    def is_line(self) -> bool:
        return Level.MATRIX <= self <= Level.OUTER

    @property
    def is_scalar(self) -> bool:
        return self <= Level.TENSOR

    @property
    def is_in_pass(self) -> bool:
        return self >= Level.UNIFORM


class Value:
    """One node of a computation: `op` applied to `args`. `detail` is a constant's value or an input's name.

    Make them with `node`. `==` is traced like any other operation, so compare them with `is`.
    """

    __slots__ = ("__weakref__", "args", "detail", "level", "op", "type")
    __array_ufunc__ = None  # NumPy's numbers then leave their operators to ours
    __hash__ = object.__hash__

    def __init__(self, op: str, args: tuple[Value, ...], type: Type, level: Level, detail: Any) -> None:
        self.op = op
        self.args = args
        self.type: Type = type
        self.level = level
        self.detail = detail

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "this value is known only at run time, so `if`, `and`, `or`, `not`, `min` and `max` cannot test it: "
            "use `where`, `&`, `|`, `~`, `minimum` or `maximum`"
        )

    def __float__(self) -> NoReturn:
        raise TypeError(f"this value is known only at run time, so Python's `math` cannot take it: {_USE_OURS}")

    def __index__(self) -> NoReturn:
        raise TypeError("this value is known only at run time, so it cannot be an index, a count or an `int`")

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError("a rule is written for one element, so its values cannot be indexed")

    def __array__(self, *args: object, **keywords: object) -> NoReturn:
        raise TypeError(f"a traced value is no array, so NumPy cannot take it: {_USE_OURS}")

    @classmethod
    def __torch_function__(cls, function: Any, *args: object, **keywords: object) -> NoReturn:
        raise TypeError(f"a traced value is no tensor, so torch's {function.__name__} cannot take it: {_USE_OURS}")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"a traced value is no tensor, so it has no {name!r}: {_USE_OURS}")

    def __add__(self, other: Number) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Number) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Number) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: Number) -> Value:
        if self.level.is_in_pass and not (isinstance(other, Value) and other.level.is_in_pass):
            return self * (1 / other)  # one division for the tensor, not one for each element
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return apply("div", other, self)

    def __floordiv__(self, other: Number) -> Value:
        return floor(apply("div", self, other))

    def __rfloordiv__(self, other: float) -> Value:
        return floor(other / self)

    def __mod__(self, other: Number) -> Value:
        return apply("rem", self, other) if self.type in _WIDTHS else self - self // other * other

    def __rmod__(self, other: float) -> Value:
        return other - other // self * self

    def __pow__(self, other: Number) -> Value:
        return power(self, other)

    def __rpow__(self, other: float) -> Value:
        return power(other, self)

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __and__(self, other: Value | int) -> Value:
        return _bitwise("and", self, other)

    def __or__(self, other: Value | int) -> Value:
        return _bitwise("or", self, other)

    def __xor__(self, other: Value | int) -> Value:
        return _bitwise("xor", self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Value:
        return self ^ (True if self.type == "bool" else -1)

    def __lshift__(self, bits: int) -> Value:
        return _bitwise("shl", self, bits)

    def __rshift__(self, bits: int) -> Value:
        """An arithmetic shift: the sign bit fills in."""
        return _bitwise("shr", self, bits)

    def __lt__(self, other: Number) -> Value:
        return apply("lt", self, other, result="bool")

    def __gt__(self, other: Number) -> Value:
        return apply("lt", other, self, result="bool")

    def __le__(self, other: Number) -> Value:
        return apply("le", self, other, result="bool")

    def __ge__(self, other: Number) -> Value:
        return apply("le", other, self, result="bool")

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return apply("eq", self, other, result="bool")

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return ~(self == other)


_nodes: weakref.WeakValueDictionary[tuple[object, ...], Value] = weakref.WeakValueDictionary()


def node(op: str, args: tuple[Value, ...], type: Type, level: Level, detail: Any = "") -> Value:
    """Equal expressions are one object, so each is computed once."""
    key = (op, *map(id, args), type, level, detail.hex() if isinstance(detail, float) else detail)
    return _nodes.setdefault(key, Value(op, args, type, level, detail))


def ordered(roots: Iterable[Value], is_given: Callable[[Value], bool] = lambda value: False) -> list[Value]:
    """All that `roots` are computed from, operands before their uses. What `is_given` is listed, but not opened."""
    done: dict[Value, None] = {}
    waiting = list(roots)[::-1]
    while waiting:
        missing = [] if is_given(waiting[-1]) else [arg for arg in waiting[-1].args if arg not in done]
        if missing:
            waiting += missing[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)


def column(name: str) -> Value:
    """A run-time number, one for each tensor."""
    return node("field", (), "f64", Level.TENSOR, name)


def single(name: str) -> Value:
    """A run-time number, one for the whole step."""
    return node("field", (), "f64", Level.STEP, name)


def _constant(x: object, type: Type, level: Level) -> Value:
    if not isinstance(x, numbers.Real):
        raise TypeError(f"a traced value can be combined with numbers and other traced values, not with {x!r:.100}")
    number: float = bool(x) if type == "bool" else float(x)
    if width := _WIDTHS.get(type):  # an integer may be written as an unsigned bit pattern
        number = (math.trunc(x) + 2 ** (width - 1)) % 2**width - 2 ** (width - 1)
    return node("constant", (), type, Level.UNIFORM if level.is_in_pass else Level.STEP, number)


def lift(x: Number, type: Type, level: Level) -> Value:
    """`x` as an operand of a `type` operation at `level`. What was computed earlier is read through a "given" node."""
    if not isinstance(x, Value):
        return _constant(x, type, level)
    if x.type == "bool" and type != "bool":  # as in Python, a comparison counts as 0 or 1
        x = where(x, 1, 0)
    if x.op == "constant":
        return _constant(x.detail, type, level)
    if x.level.is_scalar and not level.is_scalar:
        return node("given", (x,), type, min(level, Level.UNIFORM))
    if level.is_in_pass and not x.level.is_in_pass:
        return node("given", (x,), type, Level.ELEMENT if x.level.is_line else Level.BLOCK)
    if {x.type, type} == {"f32", "f64"}:  # a comparison of integers, say, has counted as fp32
        return node("cast", (x,), type, x.level)
    if x.type != type:
        raise TypeError(f"cannot mix {x.type} and {type} without a cast")
    return x


def _level(*operands: Number) -> Level:
    levels = {x.level for x in operands if isinstance(x, Value)}
    level = max(levels, default=Level.STEP)
    if Level.OUTER in levels or (level.is_in_pass and any(each.is_line for each in levels)):
        return Level.ELEMENT
    if level is Level.COLUMN and Level.ROW in levels:
        return Level.OUTER
    return Level.BLOCK if level is Level.UNIFORM and Level.COUNTED_ROW in levels else level


def _type(*operands: Number) -> Type:
    """That of the most often computed operand. A comparison stands for the type that it compares."""
    values = [x for x in operands if isinstance(x, Value)]
    leader = max(values, key=lambda x: (x.level, x.type == "f64"), default=None)
    if leader is None:
        return "f64"
    return _type(*leader.args) if leader.type == "bool" else leader.type


def apply(op: str, *operands: Number, result: Type | None = None) -> Value:
    type, level = _type(*operands), _level(*operands)
    return node(op, tuple(lift(x, type, level) for x in operands), result or type, level)


def _bitwise(op: str, a: Value, b: Value | int) -> Value:
    if a.type != "bool" and a.type not in _WIDTHS:
        raise TypeError("`&`, `|`, `^` and `~` combine comparisons: put each comparison in parentheses")
    if a.type != "bool":
        return apply(op, a, b)
    level = _level(a, b)
    return node(op, (lift(a, "bool", level), _condition(b, level)), "bool", level)


def _condition(x: Value | int, level: Level) -> Value:
    if isinstance(x, Value) and x.type != "bool":
        raise TypeError("a condition must be a comparison, such as `x != 0`")
    return lift(x, "bool", level)


def like(model: Value, x: Number) -> Value:
    """The number or scalar `x`, in the type of `model`."""
    return lift(x, _type(model), model.level)


def operation(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Marks a function of the public language. rules/custom/eager.py has its twin for plain tensors."""

    @functools.wraps(function)
    def either(*args: _P.args, **keywords: _P.kwargs) -> _R:
        return getattr(on_tensors.get(), function.__name__, function)(*args, **keywords)

    return either


@operation
def where(condition: Value | bool, yes: Number, no: Number) -> Value:
    """`yes` where `condition` holds, and `no` elsewhere. Both are computed."""
    level = _level(condition, yes, no)
    # Where only the condition is computed in a pass, it decides the type.
    sets_type = _level(yes, no).is_scalar and not level.is_scalar
    type = _type(condition) if sets_type else _type(yes, no)
    if all(isinstance(x, Value) and x.type == "bool" for x in (yes, no)):
        type = "bool"
    return node("where", (_condition(condition, level), lift(yes, type, level), lift(no, type, level)), type, level)


@operation
def maximum(a: Number, b: Number) -> Value:
    """The larger of two; `b` where either is NaN."""
    return where(apply("lt", b, a, result="bool"), a, b)


@operation
def minimum(a: Number, b: Number) -> Value:
    """The smaller of two; `b` where either is NaN."""
    return where(apply("lt", a, b, result="bool"), a, b)


@operation
def clamp(x: Number, low: Number, high: Number) -> Value:
    return minimum(maximum(x, low), high)


@operation
def lerp(a: Number, b: Number, share: Number) -> Value:
    """`a` at a share of 0, and `b` at 1."""
    return apply("mul", share, b) + (1 - share) * a


@operation
def sign(x: Value) -> Value:
    return where(x > 0, 1, where(x < 0, -1, 0))


@operation
def sqrt(x: Number) -> Value:
    return apply("sqrt", x)


@operation
def exp(x: Number) -> Value:
    return apply("exp", x)


@operation
def log(x: Number) -> Value:
    return apply("log", x)


@operation
def cos(x: Number) -> Value:
    return apply("cos", x)


@operation
def floor(x: Number) -> Value:
    return apply("floor", x)


@operation
def atan2(y: Number, x: Number) -> Value:
    """The angle of the point (x, y), from −π to π. It is 0 at the origin, and a zero counts as positive."""
    height, width = apply("abs", y), apply("abs", x)
    is_steep = height > width
    slope = apply("div", where(is_steep, width, height), where(is_steep, height, width))
    slope = where(height == width, where(width == 0, 0, 1), slope)
    # Turning by an eighth brings the slope within tan(π/8) of 0, where Taylor's series soon reaches full precision.
    is_turned = slope > math.tan(math.pi / 8)
    slope = where(is_turned, (slope - 1) / (slope + 1), slope)
    series: Number = 0.0
    for k in reversed(range(9 if slope.type == "f32" else 20)):
        series = (-1) ** k / (2 * k + 1) + slope * slope * series
    angle = slope * series + where(is_turned, math.pi / 4, 0)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(apply("lt", x, 0, result="bool"), math.pi - angle, angle)
    return where(apply("lt", y, 0, result="bool"), -angle, angle)


def power(x: Number, y: Number) -> Value:
    """Small whole and half powers are products and roots. The rest go by way of the logarithm."""
    if isinstance(x, Value) and isinstance(y, int | float) and 0 < abs(y) <= 8 and (2 * y) % 1 == 0:
        product = functools.reduce(operator.mul, [x] * int(abs(y)) + ([sqrt(x)] if y % 1 else []))
        return product if y > 0 else 1 / product
    x, y = (z if isinstance(z, Value) else _constant(z, "f64", Level.STEP) for z in (x, y))
    odd = y - 2 * floor(y / 2)
    size = exp(y * log(abs(x)))
    special = where(y == 0, 1, where(x == 0, size, size * where(odd == 0, 1, where(odd == 1, -1, math.nan))))
    return where(x > 0, size, special)


def cast(x: Value, type: Type) -> Value:
    """A numeric conversion; a float becomes an integer by truncation."""
    return x if x.type == type else apply("cast", x, result=type)


def to_bits(x: Value) -> Value:
    return apply("bitcast", x, result="i32")


def from_bits(bits: Value) -> Value:
    return apply("bitcast", bits, result="f32")


def to_half(x: Value) -> Value:
    """The bits of the fp16 number nearest to `x`, sign-extended as a load gives them."""
    return apply("to_half", x, result="i32")


def from_half(bits: Value) -> Value:
    return apply("from_half", bits, result="f32")


def element_index() -> Value:
    """The element's place in its tensor, modulo 2³²."""
    return node("index", (), "i32", Level.ELEMENT)


def ramp(start: Value, stride: int) -> Value:
    """`start` + `element_index()` · `stride`, modulo 2³²."""
    return node(
        "ramp",
        (lift(start, "i32", Level.ELEMENT),),
        "i32",
        Level.ELEMENT,
        _constant(stride, "i32", Level.ELEMENT).detail,
    )


def masked(x: Value) -> Value:
    """`x`, with 0 in the lanes past the end of a row. Those lanes load zeros, but what is computed from them is not."""
    return where(node("valid", (), "bool", Level.ELEMENT), x, 0)


def block_max(x: Value) -> Value:
    """The largest of a block's non-negative values."""
    return node("block_max", (masked(x),), x.type, Level.BLOCK)


def across(kind: Literal["sum", "max"], x: Value) -> Value:
    """The sum of a scalar, or the largest of a non-negative one, over the tensors of one launch."""
    return node("across", (lift(x, "f64", Level.TENSOR),), "f64", Level.STEP, kind)
