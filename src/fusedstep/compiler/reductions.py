"""Operations that need more than one element. The compiler cuts a rule at each, so each costs a further pass."""

from __future__ import annotations

from fusedstep.compiler.values import (
    Level,
    Number,
    Value,
    cast,
    column,
    element_index,
    lift,
    node,
    operation,
    sqrt,
    where,
)


def as_elements(x: Number, name: str) -> Value:
    if not isinstance(x, Value) or x.level <= Level.COUNTED_ROW:
        raise TypeError(f"{name}() takes a value that differs from element to element, not a tensor's one number")
    x = where(x, 1, 0) if x.type == "bool" else x
    return lift(x, x.type, Level.ELEMENT)


@operation
def total(x: Value) -> Value:
    """The sum over the whole tensor."""
    return node("total", (as_elements(x, "total"),), "f64", Level.TENSOR, "sum")


@operation
def mean(x: Value) -> Value:
    """The mean over the whole tensor."""
    return total(as_elements(x, "mean")) / column("size")


@operation
def norm(x: Value) -> Value:
    """The L2 norm over the whole tensor."""
    return sqrt(node("total", (as_elements(x, "norm"),), "f64", Level.TENSOR, "squares"))


@operation
def row_mean(x: Value) -> Value:
    """The mean of each row of each matrix."""
    return _line_mean(x, Level.ROW, "row_mean")


@operation
def column_mean(x: Value) -> Value:
    """The mean of each column of each matrix. Of a number for each row, that is one number for the matrix."""
    return _line_mean(x, Level.COLUMN, "column_mean")


@operation
def row_max(x: Value) -> Value:
    """The largest number of each row of each matrix."""
    return _line_max(x, Level.ROW, "row_max")


@operation
def column_max(x: Value) -> Value:
    """The largest number of each column of each matrix. Of a number for each row, that is one number for the matrix."""
    return _line_max(x, Level.COLUMN, "column_max")


def _is_line(x: Value) -> bool:
    return isinstance(x, Value) and x.level.is_line and x.level is not Level.OUTER


def _line_mean(x: Value, level: Level, name: str) -> Value:
    """It divides first, so that no sum can overflow."""
    length = column("columns" if level is Level.ROW else "rows")
    if _is_line(x):
        x = where(x, 1, 0) if x.type == "bool" else x
        return x if x.level in (level, Level.MATRIX) else node("line_total", (x / length,), x.type, Level.MATRIX, "sum")
    longest = where(column("rows") > column("columns"), column("rows"), column("columns"))
    share = as_elements(x, name) / longest
    return node("line_sum", (share,), share.type, level, "sum") * (longest / length)


def _line_max(x: Value, level: Level, name: str) -> Value:
    if _is_line(x):
        x = where(x, 1, 0) if x.type == "bool" else x
        return x if x.level in (level, Level.MATRIX) else node("line_total", (x,), x.type, Level.MATRIX, "max")
    x = as_elements(x, name)
    return node("line_sum", (x,), x.type, level, "max")


@operation
def sum_over_tensors(name: str, x: Number) -> Value:
    """The sum of a number that each tensor has, over all that this step updates, in all groups and on all ranks."""
    if isinstance(x, Value) and not x.level.is_scalar:
        raise TypeError("sum_over_tensors() takes one number for each tensor: reduce it first, as with total()")
    return node("over_tensors", (lift(x, "f64", Level.TENSOR),), "f64", Level.STEP, name)


@operation
def every(n: int) -> Value:
    """True at every `n`-th element of the tensor, from its first, in the order of its indices."""
    position = (element_index() & 0x7FFFFFFF) % n + column("first_element") % n
    return cast(position % n, "f32") == 0
