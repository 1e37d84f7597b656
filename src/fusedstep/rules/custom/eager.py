"""Runs a rule on plain tensors. It traces nothing and has no plan, so it is also the reference of `check`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedstep.compiler.matrix_calls import results_of
from fusedstep.compiler.rule import Moment, Rule, Step, sides_of, with_values
from fusedstep.compiler.values import on_tensors
from fusedstep.util import checks

_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "rdiv", "neg", "abs", "pow", "rpow"}


class Numbers(Tensor):
    """An ordinary tensor, except that a comparison counts as 0 or 1 in arithmetic, as the language says."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "").strip("_") in _ARITHMETIC:
            args = [x.double() if isinstance(x, Tensor) and x.dtype is torch.bool else x for x in args]
        return super().__torch_function__(function, types, args, kwargs)

    # `g += x` makes a new value in a rule, and must not write to the weight or to a moment.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = lambda *_: NotImplemented
    __ifloordiv__ = __imod__ = __iand__ = __ior__ = __iadd__


def _numbers(x: Any) -> Tensor:
    return torch.as_tensor(x, dtype=torch.float64, device="cpu").as_subclass(Numbers)


def _plain(x: Any, shape: Sequence[int]) -> Tensor:
    return (
        _numbers(x).as_subclass(Tensor).expand(*shape).clone() if shape else torch.tensor(float(x), dtype=torch.float64)
    )


class Eager:
    """Runs a rule on plain float64 tensors, so that `print`, `breakpoint` and torch's functions work in its `update`.

    `update` sees each tensor in the shape that the rule's `matrices` gives. There is no clipping and no skip, and
    `step.precision` is fp32's.

    Args:
        rule: An instance of a rule. Set `rule` to another between steps to change its options.
        weights: The first weights, which are copied.
        lr: The learning rate, which may be set between steps too.
        seed: Of `rand_like` and `randn_like`, which give what they do in an optimizer with this seed.

    Attributes:
        weights: The weights after the last step.
        state: For each weight, its moments by key.
        reported: For each weight, the numbers that its last update gave to `step.report`.

    Example:
        >>> import dataclasses
        >>> import torch
        >>> import fusedstep as fs
        >>> @dataclasses.dataclass(frozen=True)
        ... class SignRule(fs.rules.Rule):
        ...     def update(self, w, g, s, step):
        ...         print(g.tolist())
        ...         return w - step.lr * fs.rules.sign(g)
        >>> eager = fs.rules.Eager(SignRule(), [torch.ones(2)], lr=0.25)
        >>> eager.step([torch.tensor([3.0, -4.0])])
        [[3.0, -4.0]]
        >>> eager.weights
        [tensor([0.7500, 1.2500], dtype=torch.float64)]
    """

    def __init__(self, rule: Rule, weights: Iterable[Tensor], lr: float = 1e-3, *, seed: int = 0) -> None:
        if not isinstance(rule, Rule):
            raise TypeError(f"Eager takes an instance of a rule, such as MyRule(), not {checks.shown(rule)}")
        if isinstance(weights, Tensor):
            raise TypeError("Eager takes a list of weights, not one tensor")
        self.rule = rule
        self.lr = lr
        self.weights = [_plain(weight.detach(), weight.shape) for weight in weights]
        self.state: list[dict[str, Tensor]] = [{} for _ in self.weights]
        self.reported: list[dict[str, float]] = [{} for _ in self.weights]
        self._seed = seed
        self._shared: dict[str, Tensor] = {}  # the moments that are one number for all tensors
        self._counts = [0] * len(self.weights)
        self._steps = 0

    def step(self, gradients: Iterable[Tensor | None]) -> None:
        """One update of each weight that has a gradient. With `sum_over_tensors`, each runs several times."""
        gradients = list(gradients)
        shapes = [weight.shape for weight in self.weights]
        given = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        if len(gradients) != len(shapes) or any(g.shape != shapes[index] for index, g in given.items()):
            raise ValueError(f"step takes a gradient or None for each weight, whose shapes are {checks.shown(shapes)}")
        sums = _Sums()
        while True:
            results = {index: self._update(index, gradient, sums) for index, gradient in given.items()}
            if sums.settle():
                break
        for index, (weight, state, reported) in results.items():
            self.weights[index], self.state[index], self.reported[index] = weight, state, reported
            self._shared |= {each.key: state[each.key] for each in self._moments(index) if each.per == "optimizer"}
            self._counts[index] += 1
        self._steps += bool(given)

    def _moments(self, index: int) -> tuple[Moment, ...]:
        return self.rule.for_shape(tuple(self.weights[index].shape)).moments()

    def _update(self, index: int, gradient: Tensor, sums: _Sums) -> tuple[Tensor, dict[str, Tensor], dict[str, float]]:
        """The new weight, moments and reported numbers. It changes nothing."""
        own_shape = tuple(self.weights[index].shape)
        rule = self.rule.for_shape(own_shape)
        *batch, rows, columns = shape = rule.matrices(own_shape)
        shapes = {"element": shape, "row": (*batch, rows, 1), "column": (*batch, 1, columns)}
        own = {each.key: (*batch, *sides_of(each.shape, rows, columns)) for each in rule.moments() if each.shape}
        sizes = {each.key: own.get(each.key, shapes.get(each.per, ())) for each in rule.moments()}
        w, g = (_numbers(x.detach().to_dense()).reshape(shape).clone() for x in (self.weights[index], gradient))
        count = self._counts[index] + 1
        facts: dict[str, Any] = {"lr": self.lr, "t": count, "count": count, "grad_norm": g.norm()}
        facts |= {"size": w.numel(), "rows": rows, "columns": columns}
        facts = {name: _numbers(x) for name, x in facts.items()}
        step = Step(**facts)

        s = SimpleNamespace()
        for moment in rule.moments():
            start = {"weight": w, "lr": self.lr}[moment.initial] if isinstance(moment.initial, str) else moment.initial
            size = sizes[moment.key]
            old = (self._shared if moment.per == "optimizer" else self.state[index]).get(moment.key)
            setattr(s, moment.key, _numbers(_plain(start, size) if old is None else old.reshape(size)).clone())

        operations = _Operations(shape, sums, (self._seed, self._steps, index))
        operations.shaped = [getattr(s, key) for key in own]
        token = on_tensors.set(operations)
        try:
            new = with_values(rule, lambda name, value: _numbers(value)).update(w, g, s, step)  # type: ignore[arg-type]
        finally:
            on_tensors.reset(token)

        if new is None:
            raise TypeError(f"{type(rule).__name__}.update must return the new weight, not None")
        state = {moment.key: _plain(vars(s).pop(moment.key), sizes[moment.key]) for moment in rule.moments()}
        for key in vars(s):
            raise AttributeError(f"{key!r} is not among the rule's moments: {', '.join(state) or 'it has none'}")
        state |= {each.key: state[each.key].view(own_shape) for each in rule.moments() if each.per == "element"}
        return _plain(new, shape).view(own_shape), state, {name: float(x) for name, x in step.reported.items()}


class _Sums:
    """Those over all tensors. Each run of the updates reads what the run before has added up."""

    def __init__(self) -> None:
        self.known: dict[str, float] = {}
        self.parts: dict[str, dict[int, float]] = {}  # by name and tensor
        self._runs = 0

    def settle(self) -> bool:
        """Ends a run, and says whether it read the true sums. Each run settles at least one more."""
        found = {name: sum(parts.values()) for name, parts in self.parts.items()}
        is_settled = found == self.known or self._runs == len(found)
        self.known = found
        self._runs += 1
        return is_settled


def _elementwise(function: Callable[..., Tensor]) -> Any:
    return staticmethod(lambda x: function(_numbers(x)))


class _Operations:
    """The functions of the language, for one tensor's update."""

    def __init__(self, shape: tuple[int, ...], sums: _Sums, place: tuple[int, int, int]) -> None:
        self._shape = shape
        self._sums = sums
        self.shaped: list[Tensor] = []  # the values that have a shape of their own
        self._seed, self._step, self._index = place

    sqrt, exp, log, cos, floor = map(_elementwise, (torch.sqrt, torch.exp, torch.log, torch.cos, torch.floor))
    sign = _elementwise(torch.sign)

    def where(self, condition: Any, yes: Any, no: Any) -> Tensor:
        chosen = torch.where(_numbers(condition) != 0, _numbers(yes), _numbers(no))
        return chosen != 0 if all(getattr(x, "dtype", None) is torch.bool for x in (yes, no)) else chosen

    def maximum(self, a: Any, b: Any) -> Tensor:
        return self.where(_numbers(a) > _numbers(b), _numbers(a), b)

    def minimum(self, a: Any, b: Any) -> Tensor:
        return self.where(_numbers(a) < _numbers(b), _numbers(a), b)

    def clamp(self, x: Any, low: Any, high: Any) -> Tensor:
        return self.minimum(self.maximum(x, low), high)

    def lerp(self, a: Any, b: Any, share: Any) -> Tensor:
        return _numbers(share * _numbers(b) + (1 - _numbers(share)) * a)

    def atan2(self, y: Any, x: Any) -> Tensor:
        return torch.atan2(_numbers(y) + 0.0, _numbers(x) + 0.0)  # which makes a zero positive

    def _elements(self, x: Any) -> Tensor:
        return _numbers(x).expand(self._shape)

    def total(self, x: Any) -> Tensor:
        return self._elements(x).sum()

    def mean(self, x: Any) -> Tensor:
        return self._elements(x).mean()

    def norm(self, x: Any) -> Tensor:
        return self._elements(x).square().sum().sqrt()

    def row_mean(self, x: Any) -> Tensor:
        return _numbers(x).mean(-1, keepdim=True)

    def column_mean(self, x: Any) -> Tensor:
        return _numbers(x).mean(-2, keepdim=True)

    def row_max(self, x: Any) -> Tensor:
        return _numbers(x).amax(-1, keepdim=True)

    def column_max(self, x: Any) -> Tensor:
        return _numbers(x).amax(-2, keepdim=True)

    def matrix(self, function: Callable[..., Any], x: Any, *more: Any, like: Any = None, when: Any = None) -> Any:
        """Each matrix goes by itself, so that no function can mix two."""
        if when is not None and not when:
            return tuple(like) if isinstance(like, list) else like
        *batch, rows, columns = self._shape

        def sides(value: Any) -> tuple[int, ...]:
            """A row's or a column's numbers stand for elements. A shaped value that looks like those is marked."""
            own = tuple(value.shape[-2:]) if isinstance(value, Tensor) and value.dim() else (rows, columns)
            is_line = own[0] in (1, rows) and own[1] in (1, columns) and not any(value is each for each in self.shaped)
            return (rows, columns) if is_line else own

        def matrices(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return [value] * math.prod(batch)
            own = sides(value) if value.dim() else (1, 1)
            return _plain(value, (*batch, *own)).view(-1, 1, *own)

        is_tuple = isinstance(like, tuple | list)
        models = like if is_tuple else [like]
        wanted = [(1, *sides(model)) for model in models]
        calls = zip(*map(matrices, (x, *more)), strict=True)
        found = [results_of(function, function(*given), wanted, is_tuple) for given in calls]
        results = [
            _numbers(torch.cat(parts)).reshape(*batch, *parts[0].shape[1:]) for parts in zip(*found, strict=True)
        ]
        self.shaped += [
            result for result, model in zip(results, models, strict=True) if any(model is each for each in self.shaped)
        ]
        return tuple(results) if is_tuple else results[0]

    def sum_over_tensors(self, name: str, x: Any) -> Tensor:
        self._sums.parts.setdefault(name, {})[self._index] = float(x)
        return _numbers(self._sums.known.get(name, math.nan))

    def every(self, n: int) -> Tensor:
        return _numbers(np.arange(math.prod(self._shape))).view(self._shape) % n == 0

    def rand_like(self, model: Any, stream: int = 0) -> Tensor:
        return self._uniform(3 * stream)

    def randn_like(self, model: Any, stream: int = 0) -> Tensor:
        return (-2 * self._uniform(3 * stream + 1).log()).sqrt() * (2 * math.pi * self._uniform(3 * stream + 2)).cos()

    def _uniform(self, part: int) -> Tensor:
        """The hash of compiler/draws.py, on unsigned integers."""
        key = self._seed % 2**64
        for word in (self._step, self._index + 2**32 * (part + 1)):
            key = _split_mix(_split_mix(key) + word)
        x = np.arange(math.prod(self._shape), dtype=np.uint32) * np.uint32(0x9E3779B1) + np.uint32(key % 2**32)
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        return _numbers(((x >> 9) + 0.5) / 2**23).view(self._shape)


def _split_mix(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31
