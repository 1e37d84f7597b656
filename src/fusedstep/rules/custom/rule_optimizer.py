"""An optimizer whose options are the fields of a rule."""

from __future__ import annotations

import dataclasses
import inspect
import math
import numbers
from typing import Any, ClassVar

from torch.optim.optimizer import ParamsT

from fusedstep.compiler import passes
from fusedstep.compiler.formats.weights import MASTER_ARRAYS, WEIGHT
from fusedstep.compiler.programs import GRADIENT
from fusedstep.compiler.rule import Rule, static
from fusedstep.optimizer import Optimizer
from fusedstep.options import SETTINGS, Group
from fusedstep.state import progress
from fusedstep.util import checks

_OUR_OPTIONS = {"params", "lr", "maximize", "master_weights", "state_format", "is_embedding", progress.KEY, *SETTINGS}
_OUR_STATE = {WEIGHT, GRADIENT, passes.COUNT, passes.ROW_COUNTS, passes.AVERAGE, *MASTER_ARRAYS}


class RuleOptimizer(Optimizer):
    """Subclass it with a rule. The rule's fields become the options, and `spec` is its name in `from_spec`.

    >>> import dataclasses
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

    __signature__: ClassVar[inspect.Signature]
    _class: ClassVar[type[Rule]]

    def __init_subclass__(cls, rule: type[Rule] | None = None, lr: float = 1e-3, spec: str | None = None) -> None:
        super().__init_subclass__()
        if rule is not None:
            _check_class(rule)
            cls._class, cls.__signature__ = rule, _signature(rule, lr)
        if spec is not None:
            from fusedstep.spec import register

            register(spec, cls)

    def __init__(self, params: ParamsT, *args: Any, **keywords: Any) -> None:
        if not hasattr(self, "_class"):
            raise TypeError("subclass RuleOptimizer with a rule: `class Mine(RuleOptimizer, rule=MyRule): pass`")
        bound = self.__signature__.bind(params, *args, **keywords)
        bound.apply_defaults()
        own = {name: value for name, value in bound.arguments.items() if name not in ("params", "keywords")}
        super().__init__(params, own, bound.arguments["keywords"])

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        rule = cls._class(**{field.name: _read(field, group[field.name]) for field in dataclasses.fields(cls._class)})
        keys = [moment.key for moment in rule.moments()]
        for key in keys:
            if key in _OUR_STATE or keys.count(key) > 1 or not key.isidentifier():
                raise ValueError(f"{key!r} cannot be the key of a moment: it is taken, or is no identifier")
        passes.needs(static(rule))  # which traces it, so that a mistake shows where the optimizer is made
        return rule


def _check_class(rule: type[Rule]) -> None:
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise TypeError(f"rule= takes a subclass of fusedstep.rules.Rule, not {rule!r}")
    if "__dataclass_fields__" not in vars(rule):
        raise TypeError(f"{rule.__name__} must be decorated with @dataclasses.dataclass(frozen=True)")
    if taken := _OUR_OPTIONS.intersection(field.name for field in dataclasses.fields(rule)):
        raise TypeError(f"{min(taken)!r} is an option of every optimizer, so it cannot be a field of {rule.__name__}")


def _signature(rule: type[Rule], lr: float) -> inspect.Signature:
    kinds, empty = inspect.Parameter, inspect.Parameter.empty
    first = [kinds("params", kinds.POSITIONAL_OR_KEYWORD), kinds("lr", kinds.POSITIONAL_OR_KEYWORD, default=lr)]
    defaults = {f.name: empty if f.default is dataclasses.MISSING else f.default for f in dataclasses.fields(rule)}
    named = [kinds(name, kinds.KEYWORD_ONLY, default=x) for name, x in (defaults | {"maximize": False}).items()]
    return inspect.Signature([*first, *named, kinds("keywords", kinds.VAR_KEYWORD)])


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
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        return float(value)
    try:
        hash(value)
    except TypeError:
        raise ValueError(f"invalid {field.name}: {value!r} (an option that is no float must be hashable)") from None
    return value
