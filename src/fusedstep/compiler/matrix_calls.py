"""`matrix`, which hands whole matrices to plain torch, and the values that have another shape than the weight."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias

from torch import Tensor

from fusedstep.compiler.reductions import as_elements, total
from fusedstep.compiler.values import (
    Level,
    Type,
    Value,
    clamp,
    column,
    exp,
    floor,
    from_half,
    lift,
    log,
    node,
    operation,
    sqrt,
    to_half,
)

MatrixFunction: TypeAlias = Callable[..., Any]
MatrixShape: TypeAlias = tuple[int | Literal["rows", "columns"], int | Literal["rows", "columns"]]

MOST_IN_HALF = 2**29  # elements: `matrix_in_half` leaves each below twice the root of their number


class Shaped:
    """A matrix of its own shape for each matrix of the tensor: a moment with a `shape`, or a result like one."""

    def __init__(self, value: Value) -> None:
        self.value = value

    @classmethod
    def moment(cls, key: str, shape: MatrixShape, type: Type) -> Shaped:
        return cls(node("shaped", (), type, Level.ELEMENT, (key, shape)))

    @property
    def shape(self) -> MatrixShape:
        shape: MatrixShape = self.value.detail[1]
        return shape

    def __repr__(self) -> str:
        return f"one of shape {self.shape}, which only matrix() takes"

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(f"a value of shape {self.shape} can only be given to matrix(): do its arithmetic in there")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __pow__ = __neg__ = __abs__ = __matmul__ = __rmatmul__ = __lt__ = __gt__ = __bool__ = _refuse


class Port(NamedTuple):
    """An argument or a result of a call.

    In a trace `at` is a number: that of a scratch slot for elements, and otherwise a place among the node's arguments.
    In a program it is a scratch array's name, a column's name, or a shaped value. Of a constant it is the value.
    """

    kind: Literal["elements", "scalar", "shaped", "constant"]
    at: Any

    @property
    def shape(self) -> MatrixShape | None:
        """In a program: that of a shaped value, and None for the weight's."""
        return self.at.detail[1] if self.kind == "shaped" else None


@dataclass(frozen=True)
class CallForm:
    """The detail of a "call" node, whose first `filled` arguments are what its slots hold before the call."""

    function: MatrixFunction
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]  # a shaped one is at the value that it is like
    filled: int
    slots: int
    when: int | None
    is_tuple: bool

    @property
    def is_simple(self) -> bool:
        """It turns one value of elements into another, at every step."""
        return self.arguments == self.results == (Port("elements", 0),) and self.when is None


@operation
def matrix(function: MatrixFunction, x: Any, *more: Any, like: Any = None, when: Value | None = None) -> Any:
    """`function` of whole matrices. It gets each value as a tensor [matrices, rows, columns], and returns such tensors.

    A number of the tensor's own, such as an option or `step.t`, comes as [matrices, 1, 1], and a constant as it is.
    The result has the weight's shape, or that of `like`. If `like` is a tuple, so is the result. With `when`, the
    function is called only in the steps in which that holds, and in all others the result is `like` itself.
    """
    if not callable(function):
        raise TypeError(f"matrix() takes a function of a tensor, and then a value, not {function!r:.80}")
    given: list[Any] = [x if isinstance(x, Shaped) else as_elements(x, "matrix"), *map(_argument, more)]
    type = x.value.type if isinstance(x, Shaped) else given[0].type
    if like is None and when is not None:
        raise TypeError("matrix() with when= needs like=, which is its result in the other steps")
    if when is not None and not (isinstance(when, Value) and when.type == "bool" and when.level.is_scalar):
        raise TypeError("when= takes a comparison of the tensor's own numbers, such as `step.count % 10 == 0`")
    is_tuple = isinstance(like, tuple | list)
    models = [
        each if each is None or isinstance(each, Shaped) else as_elements(each, "matrix")
        for each in (like if is_tuple else [like])
    ]
    ports = _Ports(type)
    arguments = tuple(map(ports.argument, given))
    results = tuple(ports.result(model, is_kept=when is not None) for model in models)
    others = [*ports.others, *([] if when is None else [when])]
    shift = len(ports.contents)
    arguments, results = (
        tuple(Port(kind, at + shift) if kind in ("scalar", "shaped") else Port(kind, at) for kind, at in each)
        for each in (arguments, results)
    )
    place = None if when is None else shift + len(others) - 1
    form = CallForm(function, arguments, results, shift, ports.slots, place, is_tuple)
    call = node("call", (*ports.contents, *others), type, Level.ELEMENT, form)
    values = [
        slot(call, port.at) if port.kind == "elements" else Shaped(shaped_result(call, k))
        for k, port in enumerate(results)
    ]
    return tuple(values) if is_tuple else values[0]


def results_of(
    function: MatrixFunction, returned: Any, shapes: Sequence[Sequence[int]], is_tuple: bool
) -> list[Tensor]:
    """What the function has returned, as a list of tensors of these shapes."""
    results = list(returned) if is_tuple and isinstance(returned, tuple | list) else [returned]
    found = [list(result.shape) if isinstance(result, Tensor) else f"{result!r:.80}" for result in results]
    if found != (wanted := list(map(list, shapes))):
        name = getattr(function, "__name__", type(function).__name__)
        what = f"give the shapes {wanted}" if is_tuple else f"keep the shape {wanted[0]}"
        raise ValueError(
            f"the function {name} must {what}, but gave {found if is_tuple else found[0]}. matrix() gives it tensors "
            "of three dimensions, numbers as [matrices, 1, 1], and expects results of the shapes in like="
        )
    return results


def matrix_in_half(function: MatrixFunction, x: Value, least: float) -> Value:
    """`function` of fp32 `x` over a unit, through scratch in fp16. The unit is `least`, or is at most the norm of `x`.

    Unlike the norm itself, a power of two does not depend on the last bits of a back end's sum.
    """
    below_norm = total(abs(x) * 2.0**-16) * 2.0**16 / sqrt(column("size"))  # scaled, so that no fp32 sum overflows
    unit = clamp(exp(floor(log(below_norm) / math.log(2)) * math.log(2)), max(least, 2.0**-126), 2.0**126)
    return from_half(matrix(function, to_half(x / lift(unit, x.type, x.level))))


def slot(call: Value, number: int) -> Value:
    """What a scratch slot holds after the call."""
    return node("matrix", (call,), call.type, Level.ELEMENT, number)


def shaped_result(call: Value, k: int) -> Value:
    return node("shaped", (call,), call.type, Level.ELEMENT, (k, call.args[call.detail.results[k].at].detail[1]))


def _argument(x: Any) -> Any:
    if isinstance(x, Value):
        return x if x.level.is_scalar else as_elements(x, "matrix")
    if isinstance(x, Shaped):
        return x
    if not isinstance(x, Hashable) or (isinstance(x, Sequence) and any(isinstance(y, Value | Shaped) for y in x)):
        raise TypeError(f"matrix() takes values one by one, and constants that are hashable, not {x!r:.80}")
    return x


class _Ports:
    """Gives each value of elements a slot. A result takes over an argument's, where it can."""

    def __init__(self, type: Type) -> None:
        self._type: Type = type
        self._taken: set[int] = set()  # by results
        self.contents: list[Value] = []
        self.others: list[Value] = []
        self.slots = 0

    def argument(self, x: Any) -> Port:
        if isinstance(x, Shaped) or (isinstance(x, Value) and x.level.is_scalar):
            self.others.append(x.value if isinstance(x, Shaped) else x)
            return Port("shaped" if isinstance(x, Shaped) else "scalar", len(self.others) - 1)
        if not isinstance(x, Value):
            return Port("constant", x)
        self.contents.append(lift(x, self._type, Level.ELEMENT))
        self.slots += 1
        return Port("elements", self.slots - 1)

    def result(self, model: Value | Shaped | None, is_kept: bool) -> Port:
        if isinstance(model, Shaped):
            return self.argument(model)
        free = (k for k, held in enumerate(self.contents) if k not in self._taken and (held is model or not is_kept))
        if (number := next(free, None)) is None:
            number = self.slots
            if is_kept:
                self.argument(model)
            else:
                self.slots += 1
        self._taken.add(number)
        return Port("elements", number)
