"""Symbolic numbers. Arithmetic on a `Value` records the operation instead of performing it."""

from __future__ import annotations

import enum
from typing import Literal, TypeAlias

Type: TypeAlias = Literal["f64", "f32", "i32", "bool"]
Number: TypeAlias = "Value | float"

BLOCK = 64
"""Elements in a block. Blocks start afresh in each row, so a row's last block may be short."""


class Level(enum.IntEnum):
    """How often a value is computed."""

    SCALAR = 0  # once a tensor (or row), in float64, before the kernel runs
    UNIFORM = 1  # a scalar or a constant, as the kernel sees it
    BLOCK = 2
    ELEMENT = 3


class Value:
    """One node of a computation: `op` applied to `args`. `detail` is a constant's value or an input's name."""

    __slots__ = ("args", "detail", "level", "op", "type")

    def __init__(self, op: str, args: tuple[Value, ...], type: Type, level: Level, detail: str | float = "") -> None:
        self.op = op
        self.args = args
        self.type: Type = type
        self.level = level
        self.detail = detail

    def __bool__(self) -> bool:
        raise TypeError("`if` works only on a rule's static options; use `where` on run-time values")

    def __add__(self, other: Number) -> Value:
        return _apply("add", self, other)

    def __radd__(self, other: float) -> Value:
        return _apply("add", other, self)

    def __sub__(self, other: Number) -> Value:
        return _apply("sub", self, other)

    def __rsub__(self, other: float) -> Value:
        return _apply("sub", other, self)

    def __mul__(self, other: Number) -> Value:
        return _apply("mul", self, other)

    def __rmul__(self, other: float) -> Value:
        return _apply("mul", other, self)

    def __truediv__(self, other: Number) -> Value:
        if self.level > Level.SCALAR and (not isinstance(other, Value) or other.level is Level.SCALAR):
            return self * (1 / other)  # one division for the tensor, not one for each element
        return _apply("div", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return _apply("div", other, self)

    def __pow__(self, other: Number) -> Value:
        return _apply("pow", self, other)

    def __rpow__(self, other: float) -> Value:
        return _apply("pow", other, self)

    def __neg__(self) -> Value:
        return _apply("neg", self)

    def __abs__(self) -> Value:
        return _apply("abs", self)

    def __and__(self, other: Value | int) -> Value:
        return _apply("and", self, other)

    def __or__(self, other: Value | int) -> Value:
        return _apply("or", self, other)

    def __xor__(self, other: Value | int) -> Value:
        return _apply("xor", self, other)

    def __lshift__(self, bits: int) -> Value:
        return _apply("shl", self, bits)

    def __rshift__(self, bits: int) -> Value:
        """An arithmetic shift: the sign bit fills in."""
        return _apply("shr", self, bits)

    def __lt__(self, other: Number) -> Value:
        return _apply("lt", self, other, result="bool")

    def __gt__(self, other: Number) -> Value:
        return _apply("lt", other, self, result="bool")


def _lift(x: Number, type: Type, level: Level) -> Value:
    """`x` as an operand of a `type` operation at `level`."""
    if not isinstance(x, Value):
        # Integer constants may be written as unsigned bit patterns.
        constant = (int(x) + 2**31) % 2**32 - 2**31 if type == "i32" else float(x)
        return Value("constant", (), type, min(level, Level.UNIFORM), constant)
    if x.level is Level.SCALAR and level > Level.SCALAR:
        return Value("scalar", (x,), type, Level.UNIFORM)
    if x.type != type:
        raise TypeError(f"cannot mix {x.type} and {type} without a cast")
    return x


def _leader(*operands: Number) -> tuple[Type, Level]:
    values = [x for x in operands if isinstance(x, Value)]
    if not values:
        return "f64", Level.SCALAR
    leader = max(values, key=lambda x: x.level)
    return leader.type, leader.level


def _apply(op: str, *operands: Number, result: Type | None = None) -> Value:
    type, level = _leader(*operands)
    return Value(op, tuple(_lift(x, type, level) for x in operands), result or type, level)


def like(model: Value, x: Number) -> Value:
    """The number or scalar `x`, in the type of `model`."""
    return _lift(x, model.type, model.level)


def where(condition: Value, yes: Number, no: Number) -> Value:
    """A choice. Unless all three are scalars, `yes` or `no` must be a kernel value, which sets the type."""
    type, level = _leader(yes, no)
    level = max(level, condition.level)
    return Value(
        "where", (_lift(condition, "bool", level), _lift(yes, type, level), _lift(no, type, level)), type, level
    )


def equal(a: Number, b: Number) -> Value:
    return _apply("eq", a, b, result="bool")


def maximum(a: Number, b: Number) -> Value:
    """The larger of two; `b` where either is NaN."""
    return where(_apply("lt", b, a, result="bool"), a, b)


def minimum(a: Number, b: Number) -> Value:
    """The smaller of two; `b` where either is NaN."""
    return where(_apply("lt", a, b, result="bool"), a, b)


def clamp(x: Value, low: Number, high: Number) -> Value:
    return minimum(maximum(x, low), high)


def sign(x: Value) -> Value:
    return where(x > 0, like(x, 1), where(x < 0, like(x, -1), 0))


def sqrt(x: Number) -> Value:
    return _apply("sqrt", x)


def exp(x: Value) -> Value:
    return _apply("exp", x)


def log(x: Value) -> Value:
    return _apply("log", x)


def cos(x: Number) -> Value:
    """Like `**`, this is for scalars only."""
    return _apply("cos", x)


def cast(x: Value, type: Type) -> Value:
    """A numeric conversion; a float becomes an integer by truncation."""
    return x if x.type == type else _apply("cast", x, result=type)


def to_bits(x: Value) -> Value:
    return _apply("bitcast", x, result="i32")


def from_bits(bits: Value) -> Value:
    return _apply("bitcast", bits, result="f32")


def to_half(x: Value) -> Value:
    """The bits of the fp16 number nearest to `x`, sign-extended as a load gives them."""
    return _apply("to_half", x, result="i32")


def from_half(bits: Value) -> Value:
    return _apply("from_half", bits, result="f32")


def element_index() -> Value:
    """The element's place in its tensor, modulo 2³²."""
    return Value("index", (), "i32", Level.ELEMENT)


def masked(x: Value) -> Value:
    """`x`, with 0 in the lanes past the end of a row. Those lanes load zeros, but what is computed from them is not."""
    return where(Value("valid", (), "bool", Level.ELEMENT), x, 0)


def block_max(x: Value) -> Value:
    """The largest of a block's non-negative values."""
    return Value("block_max", (masked(x),), x.type, Level.BLOCK)
