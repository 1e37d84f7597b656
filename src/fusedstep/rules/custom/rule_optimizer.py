"""An optimizer whose options are the fields of a rule."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import numbers
import re
import typing
import warnings
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any, ClassVar

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from fusedstep.compiler import passes
from fusedstep.compiler.formats.weights import MASTER_ARRAYS, WEIGHT
from fusedstep.compiler.programs import GRADIENT
from fusedstep.compiler.rule import Rule, RunTimeTuple, static
from fusedstep.compiler.values import ordered
from fusedstep.optimizer import Optimizer, engine_of, own_arguments
from fusedstep.options import GROUP_KEYS, OPTIONS, Group, Scope, show_keywords
from fusedstep.state import progress
from fusedstep.util import checks, signatures

_OUR_STATE = {WEIGHT, GRADIENT, passes.COUNT, passes.ROW_COUNTS, passes.AVERAGE, *MASTER_ARRAYS}
_KEYWORDS = Parameter("keywords", Parameter.VAR_KEYWORD)
_MOST_VARIANTS = 8  # of a static tuple, before a warning


class RuleOptimizer(Optimizer):
    """Subclass it with a rule, as `class Mine(RuleOptimizer, rule=MyRule, lr=1e-3, spec="mine")`.

    The rule's fields become the optimizer's options. `lr` is its default learning rate, and `spec` is its name in
    `from_spec`.

    Example:
        >>> import dataclasses
        >>> import torch
        >>> import fusedstep as fs
        >>> @dataclasses.dataclass(frozen=True)
        ... class SignRule(fs.rules.Rule):
        ...     def update(self, w, g, s, step):
        ...         return w - step.lr * fs.rules.sign(g)
        >>> class SignSGD(fs.rules.RuleOptimizer, rule=SignRule, lr=0.1):
        ...     pass
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> weight.grad = torch.tensor([3.0, -4.0])
        >>> SignSGD([weight]).step()
        >>> weight.detach()
        tensor([0.9000, 1.1000])
    """

    _class: ClassVar[type[Rule]]
    _arguments: ClassVar[list[Parameter]]  # of the constructor, without the keywords of every optimizer
    _static_tuples: ClassVar[set[object]]

    def __init_subclass__(cls, rule: type[Rule] | None = None, lr: float = 1e-3, spec: str | None = None) -> None:
        if rule is not None:
            _check_class(rule)
            cls._class = rule
            cls._static_tuples = set()
            cls._arguments = _arguments(rule, lr)
            cls._rule_fields = [field.name for field in dataclasses.fields(rule)]
            cls.__doc__ = _docstring(cls.__doc__, rule)
            if "__init__" not in vars(cls):
                cls.__init__ = _constructor(cls, cls._arguments)  # type: ignore[method-assign]
        if hasattr(cls, "_class") and signatures.variable_keywords(vars(cls).get("__init__")):
            # A constructor that the user wrote takes, through its `**`, whatever it does not name.
            signatures.add_keywords(cls.__init__, cls._arguments[1:])
            show_keywords(cls.__init__, cls)
        super().__init_subclass__()
        if spec is not None:
            from fusedstep.spec import register

            register(spec, cls)

    def __init__(self, params: ParamsT, *args: Any, **keywords: Any) -> None:
        if not hasattr(self, "_class"):
            raise TypeError("subclass RuleOptimizer with a rule: `class Mine(RuleOptimizer, rule=MyRule): pass`")
        bound = inspect.Signature([*self._arguments, _KEYWORDS]).bind(params, *args, **keywords)
        bound.apply_defaults()
        super().__init__(params, own_arguments(bound.arguments), **bound.arguments["keywords"])
        for rule in {static(rule) for group in self.param_groups for rule in self._rules_of(group)}:
            passes.retrace(rule)

    def _rules_of(self, group: dict[str, Any]) -> Iterator[Rule]:
        """The group's, and that for each of its shapes. A shape that does not suit is refused at its first gradient."""
        yield (rule := self._rule(Group(group, engine_of(self).settings)))
        for shape in {tuple(param.shape) for param in group["params"] if not (is_lazy(param) or param.is_nested)}:
            with contextlib.suppress(ValueError):
                yield rule.for_shape(shape)

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        rule = cls._class(**{field.name: _read(field, group[field.name]) for field in dataclasses.fields(cls._class)})
        keys = [moment.key for moment in rule.moments()]
        for key in keys:
            if key in _OUR_STATE or keys.count(key) > 1 or not key.isidentifier():
                raise ValueError(f"{key!r} cannot be the key of a moment: it is taken, or is no identifier")
        rule = _with_run_time_tuples(rule, cls._static_tuples)
        if not _has_static_moments(rule):
            raise ValueError(
                f"{cls._class.__name__}.moments tests a float option, which may change at any step: "
                "annotate it as `float | None` and test for None, or add an option that is a bool"
            )
        passes.needs(static(rule))  # which traces it, so that a mistake shows where the optimizer is made
        return rule


def _has_static_moments(rule: Rule) -> bool:
    return [moment.key for moment in rule.moments()] == [moment.key for moment in static(rule).moments()]


def _with_run_time_tuples(rule: Rule, seen: set[object]) -> Rule:
    """Tuples of floats, such as betas, become run-time values, unless the rule needs their numbers while it is traced.

    A matrix function may hold them unseen, so a rule with one keeps them static too. `seen` has such static values.
    """
    tuples = {
        name: value for name, value in vars(rule).items() if name in rule.__dataclass_fields__ and _is_floats(value)
    }
    if not tuples:
        return rule
    with contextlib.suppress(Exception):  # if the rule fails either way, the caller will find out
        twin = dataclasses.replace(rule, **{name: RunTimeTuple(value) for name, value in tuples.items()})
        if _has_static_moments(twin) and all(x.op != "call" for x in ordered(passes.needs(static(twin)).results)):
            return twin
    if len(seen) < _MOST_VARIANTS:
        seen.add(tuple(tuples.values()))
        if len(seen) == _MOST_VARIANTS:
            warnings.warn(
                f"{type(rule).__name__} compiles new kernels for each value of {' and '.join(tuples)}, as it tests "
                "those numbers or has a matrix function: give each number that changes a float field of its own",
                stacklevel=2,
            )
    return rule


def _is_floats(value: object) -> bool:
    return type(value) is tuple and bool(value) and all(isinstance(item, float) for item in value)


def _check_class(rule: type[Rule]) -> None:
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise TypeError(f"rule= takes a subclass of fusedstep.rules.Rule, not {rule!r}")
    if "__dataclass_fields__" not in vars(rule):
        raise TypeError(f"{rule.__name__} must be decorated with @dataclasses.dataclass(frozen=True)")
    # A field may have the name of an option that groups have only if it is given. That name is then the rule's.
    in_use = [name for name, option in OPTIONS.items() if option.scope is not Scope.GROUP_IF_GIVEN]
    if taken := {*in_use, *GROUP_KEYS, progress.KEY}.intersection(field.name for field in dataclasses.fields(rule)):
        raise TypeError(f"{min(taken)!r} is an option of every optimizer, so it cannot be a field of {rule.__name__}")


def _arguments(rule: type[Rule], lr: float) -> list[Parameter]:
    try:
        types = typing.get_type_hints(rule)
    except Exception:  # an annotation is any expression, and may name what only a type checker sees
        types = {}
    arguments = [
        Parameter("params", Parameter.POSITIONAL_OR_KEYWORD, annotation=ParamsT),
        Parameter("lr", Parameter.POSITIONAL_OR_KEYWORD, default=lr, annotation=float | Tensor),
    ]
    for field in dataclasses.fields(rule):
        default = Parameter.empty if field.default is dataclasses.MISSING else field.default
        annotation = types.get(field.name, Any)
        arguments.append(Parameter(field.name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
    return [*arguments, Parameter("maximize", Parameter.KEYWORD_ONLY, default=False, annotation=bool)]


def _constructor(cls: type[Any], arguments: list[Parameter]) -> Callable[..., None]:
    """An `__init__` of the class's own, which carries its signature and leaves the work to its bases."""

    def __init__(self: Any, /, *args: Any, **keywords: Any) -> None:
        super(cls, self).__init__(*args, **keywords)

    __init__.__module__ = cls.__module__
    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    __init__.__annotations__ = {"return": None}
    signatures.declare(__init__, [Parameter("self", Parameter.POSITIONAL_OR_KEYWORD), *arguments, _KEYWORDS])
    return __init__


def _docstring(written: str | None, rule: type[Rule]) -> str:
    """What the user wrote for the optimizer, or else for the rule, with a list of the arguments if it has none."""
    is_written = rule.__doc__ and not rule.__doc__.startswith(f"{rule.__name__}(")  # or `dataclass` made it up
    text = written or (rule.__doc__ if is_written else None) or f"The optimizer of `{rule.__name__}`."
    if "Args:" in text:
        return text
    meanings = {"params": "The parameters, `(name, parameter)` pairs, or parameter groups.", "lr": "The learning rate."}
    meanings |= {field.name: f"A field of `{rule.__name__}`." for field in dataclasses.fields(rule)}
    meanings["maximize"] = "Maximizes the objective instead of minimizing it."
    return signatures.with_section(text, signatures.section("Args", meanings))


def _read(field: dataclasses.Field[Any], value: Any) -> Any:
    """The annotation decides what is a run-time number, so that `decay=0` or a NumPy number compiles nothing anew."""
    annotation = field.type.__name__ if isinstance(field.type, type) else str(field.type).replace("typing.", "")
    if annotation == "float" or (annotation in ("float | None", "Optional[float]") and value is not None):
        return checks.number(field.name, value, low=-math.inf)
    if annotation == "bool":
        return checks.flag(field.name, value)
    if annotation == "int":
        return checks.integer(field.name, value, low=-(2**63))
    value = tuple(value) if isinstance(value, list) else value
    if re.fullmatch(r"[tT]uple\[float(, (float|\.\.\.))*\]", annotation) and type(value) is tuple:
        return tuple(float(item) if isinstance(item := checks.unboxed(each), numbers.Real) else item for each in value)
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return float(value)
    try:
        hash(value)
    except TypeError:
        raise ValueError(f"invalid {field.name}: {value!r} (an option that is no float must be hashable)") from None
    return value
