"""The one table of the keywords that every optimizer takes, and an optimizer's options once they are checked.

`Keywords` is that table. An editor reads its types, and everything else reads its rows through `OPTIONS`: signatures,
docstrings, specs, checks and checkpoints. To add a keyword, add a row to it, and a field to `Settings` or to
`GroupOptions` for the engine to read.
"""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Annotated, Any, TypedDict, get_args, get_type_hints

import torch
import torch.distributed as dist

from fusedstep.backends import choice
from fusedstep.clip import NONE, Clip, GlobalNorm
from fusedstep.compiler.formats import moments, weights
from fusedstep.compiler.rule import Rule, for_tensor, static
from fusedstep.spike_guard import SpikeGuard
from fusedstep.util import checks, signatures

Check = Callable[[str, Any], Any]
"""Takes an option's name and value. Returns the value as the engine reads it, or raises ValueError."""


class Scope(enum.Enum):
    """Where an option is kept. Whichever it is, a checkpoint does not replace the value that the user has passed."""

    OPTIMIZER = enum.auto()  # in `Settings`, and never in a parameter group, since groups are saved
    GROUP = enum.auto()  # in every parameter group
    # In the groups only if it is passed or the class lists it. A distributed checkpoint loads only if it has every key
    # of the groups, so any new option of a group must be of this kind.
    GROUP_IF_GIVEN = enum.auto()


@dataclass(frozen=True)
class Option:
    """A row of the table."""

    default: Any
    scope: Scope
    check: Check
    meaning: str


def _or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def _instance_of(cls: type, expected: str) -> Check:
    def check(name: str, value: object) -> object:
        if not isinstance(value, cls):
            raise ValueError(f"invalid {name}: {checks.shown(value)} (it must be {expected})")
        return value

    return check


def _clip(name: str, value: Any) -> Clip:
    return value if isinstance(value, Clip) else GlobalNorm(value)


def _schedule(name: str, value: object) -> object:
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _function(f"{name}[{key!r}]", each) for key, each in value.items()} or None
    return _function(name, value)


def _function(name: str, value: object) -> object:
    if not callable(value) or isinstance(value, type):
        raise ValueError(f"invalid {name}: {checks.shown(value)} (it must be a function from a step to a factor)")
    return value


def _group_flag(name: str, value: object) -> bool:
    """As in torch, None is False."""
    return value is not None and checks.flag(name, checks.unboxed(value))


class _KeywordsOfAll(TypedDict, total=False):
    """The rows that no constructor has among its own arguments."""

    clip: Annotated[
        float | Clip | None,
        Option(
            default=None,
            scope=Scope.OPTIMIZER,
            check=_or_none(_clip),
            meaning="A limit on the L2 norm of all gradients together, or one of the classes in `fusedstep.clip`.",
        ),
    ]
    master_weights: Annotated[
        str,
        Option(
            default="exact",
            scope=Scope.GROUP,
            check=partial(checks.choice, valid=weights.MODES),
            meaning='How a 16-bit weight keeps small updates: "exact", "compact" or "stochastic".',
        ),
    ]
    state_format: Annotated[
        str,
        Option(
            default="fp32",
            scope=Scope.GROUP,
            check=partial(checks.choice, valid=moments.MODES),
            meaning='How the optimizer state is stored: "fp32", "bf16", "int8" or "int4".',
        ),
    ]
    offload: Annotated[
        bool,
        Option(
            default=False,
            scope=Scope.GROUP_IF_GIVEN,
            check=_group_flag,
            meaning="Keeps the optimizer state of GPU weights in host memory.",
        ),
    ]
    seed: Annotated[
        int,
        Option(
            default=0,
            scope=Scope.OPTIMIZER,
            check=checks.integer,
            meaning="The seed of stochastic rounding. A resumed run goes on with its checkpoint's seed.",
        ),
    ]
    backend: Annotated[
        str,
        Option(
            default="auto",
            scope=Scope.OPTIMIZER,
            check=partial(checks.choice, valid=choice.NAMES),
            meaning='What runs the step: "numba", "triton", "torch", or "auto" to choose by device.',
        ),
    ]
    stats: Annotated[
        bool,
        Option(
            default=False,
            scope=Scope.OPTIMIZER,
            check=checks.flag,
            meaning="Puts the norms of each tensor's gradient, weight and update into the report.",
        ),
    ]
    spike_guard: Annotated[
        SpikeGuard | None,
        Option(
            default=None,
            scope=Scope.OPTIMIZER,
            check=_or_none(_instance_of(SpikeGuard, "a fusedstep.SpikeGuard")),
            meaning="A `fusedstep.SpikeGuard`, which skips a step whose gradient norm is an outlier.",
        ),
    ]
    max_skips: Annotated[
        int | None,
        Option(
            default=100,
            scope=Scope.OPTIMIZER,
            check=_or_none(partial(checks.integer, low=1)),
            meaning="This many skipped steps in a row raise `fusedstep.DivergedError`. None sets no limit.",
        ),
    ]
    ema: Annotated[
        float | None,
        Option(
            default=None,
            scope=Scope.OPTIMIZER,
            check=_or_none(partial(checks.number, high=1, below=True)),
            meaning="The decay of an exponential moving average of the weights. None keeps no average.",
        ),
    ]
    ema_warmup: Annotated[
        float,
        Option(
            default=0,
            scope=Scope.OPTIMIZER,
            check=checks.number,
            meaning="At the k-th update, the average's decay is at most k / (k + ema_warmup).",
        ),
    ]
    ema_buffers: Annotated[
        torch.nn.Module | None,
        Option(
            default=None,
            scope=Scope.OPTIMIZER,
            check=_or_none(_instance_of(torch.nn.Module, "the model")),
            meaning="A model whose floating-point buffers are averaged along with the weights.",
        ),
    ]
    norm_group: Annotated[
        dist.ProcessGroup | None,
        Option(
            default=None,
            scope=Scope.OPTIMIZER,
            check=_or_none(_instance_of(dist.ProcessGroup, "a process group with this rank")),
            meaning="A process group whose ranks hold different parameters. They share one norm, and skip together.",
        ),
    ]


class KeywordsButCapturable(_KeywordsOfAll, total=False):
    """For a constructor that lists `capturable` itself, as many of torch's do. A type checker allows no overlap."""

    schedule: Annotated[
        Callable[[int], float] | Mapping[str, Callable[[int], float]] | None,
        Option(
            default=None,
            scope=Scope.OPTIMIZER,
            check=_or_none(_schedule),
            meaning="A function from the number of an update, counted from 1, to a factor on the learning rate. "
            'A dict such as {"lr": f, "momentum": g} puts such factors on any numbers of the groups.',
        ),
    ]


class KeywordsButSchedule(_KeywordsOfAll, total=False):
    """For a constructor that lists `schedule` itself, as BertAdam's does."""

    capturable: Annotated[
        bool,
        Option(
            default=False,
            scope=Scope.GROUP_IF_GIVEN,
            check=_group_flag,
            meaning="Allows the step to be captured in a CUDA graph.",
        ),
    ]


class Keywords(KeywordsButCapturable, KeywordsButSchedule, total=False):
    """What every optimizer takes besides its own arguments."""


_ROWS = {name: get_args(row) for name, row in get_type_hints(Keywords, include_extras=True).items()}

OPTIONS: dict[str, Option] = {name: option for name, (_, option) in _ROWS.items()}
SETTINGS = tuple(name for name, option in OPTIONS.items() if option.scope is Scope.OPTIMIZER)
GROUP_OPTIONS = tuple(name for name in OPTIONS if name not in SETTINGS)

GROUP_KEYS = ("params", "param_names", "lr", "maximize", "is_embedding")
"""What a parameter group of any optimizer may have, besides `GROUP_OPTIONS`."""

CAUTIONS = ("caution", "cautious_decay")
"""Arguments of several rules. As with `Scope.GROUP_IF_GIVEN`, a group has them only where they are asked for."""

_PARAMETERS = [
    inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)
    for name, (annotation, option) in _ROWS.items()
]


def show_keywords(function: Callable[..., object], documented: object) -> None:
    """Adds the table's keywords to the signature of `function`, and explains them in the docstring of `documented`."""
    if added := signatures.add_keywords(function, _PARAMETERS):
        documented.__doc__ = signatures.with_section(documented.__doc__, _explained(tuple(added)))


@cache
def _explained(names: Iterable[str]) -> str:
    meanings = {}
    for name in names:
        option = OPTIONS[name]
        per_group = " A parameter group may have its own." if name in GROUP_OPTIONS else ""
        meanings[name] = f"{option.meaning}{per_group} The default is {option.default!r}."
    return signatures.section("Keyword Args", meanings)


@dataclass(frozen=True)
class Settings:
    """The options of `Scope.OPTIMIZER`, checked. They hold for all of an optimizer's groups."""

    clip: Clip | None = OPTIONS["clip"].default
    schedule: Callable[[int], float] | dict[str, Callable[[int], float]] | None = OPTIONS["schedule"].default
    seed: int = OPTIONS["seed"].default
    backend: str = OPTIONS["backend"].default
    stats: bool = OPTIONS["stats"].default
    spike_guard: SpikeGuard | None = OPTIONS["spike_guard"].default
    max_skips: int | None = OPTIONS["max_skips"].default
    ema: float | None = OPTIONS["ema"].default
    norm_group: dist.ProcessGroup | None = OPTIONS["norm_group"].default
    ema_warmup: float = OPTIONS["ema_warmup"].default
    ema_buffers: torch.nn.Module | None = OPTIONS["ema_buffers"].default

    def __post_init__(self) -> None:
        vars(self).update({name: OPTIONS[name].check(name, getattr(self, name)) for name in SETTINGS})
        if self.ema is None and (self.ema_warmup or self.ema_buffers is not None):
            raise ValueError("ema_warmup and ema_buffers need ema=, such as ema=0.999")

    @cached_property
    def clipping(self) -> Clip:
        return self.clip or NONE

    @property
    def needs_global_norm(self) -> bool:
        return self.clipping.uses_global_norm or self.spike_guard is not None

    def decay(self, step: int) -> float:
        """Of the moving average, at the update with this number."""
        return min(self.ema or 0.0, step / (step + self.ema_warmup))


@dataclass(frozen=True)
class GroupOptions:
    """What one parameter group asks for, but for its rate."""

    rule: Rule
    maximize: bool = False
    master_weights: str = "exact"
    state_format: str = "fp32"
    is_embedding: bool = False
    offload: bool = False
    capturable: bool = False
    tensor_limit: float | None = None  # the group's own per-tensor clipping
    refusal: str | None = None  # why it must not be stepped now

    @cached_property
    def static(self) -> "GroupOptions":
        """The part that decides which state is kept and which kernels run."""
        return dataclasses.replace(self, rule=static(self.rule), tensor_limit=None, refusal=None)

    def for_param(self, name: str, param: torch.Tensor) -> "GroupOptions":
        try:
            rule = for_tensor(self.rule, param)
        except ValueError as error:
            raise ValueError(f"{name}, of shape {list(param.shape)}, does not suit its group: {error}") from None
        return self if rule is self.rule else dataclasses.replace(self, rule=rule)


class Group:
    """Reads a parameter group, and checks each value on the way. A group is read again whenever it has changed."""

    def __init__(self, values: dict[str, Any], settings: Settings) -> None:
        self.settings = settings
        self.is_volatile = False  # a value has been read that can change while it stays the same object
        self._values = values

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise ValueError(f"the parameter group has no {key!r}")
        return self.get(key)

    def get(self, key: str, default: object = None) -> Any:
        value = self._values.get(key, default)
        parts = value if type(value) in (tuple, list) else [value]
        is_volatile = not all(isinstance(part, float | int | str | None) for part in parts)
        self.is_volatile |= is_volatile
        return checks.as_tuple(value) if is_volatile else value

    def number(self, key: str, **bounds: Any) -> float:
        return checks.number(key, self[key], **bounds)

    def nonzero(self, key: str) -> float | None:
        """None for 0, which makes the option static, so that a rule can leave a term out."""
        return self.number(key) or None

    def flag(self, key: str) -> bool:
        return _group_flag(key, self[key])

    def option(self, key: str) -> Any:
        """One of `GROUP_OPTIONS`."""
        option = OPTIONS[key]
        return option.check(key, self[key] if option.scope is Scope.GROUP else self.get(key, option.default))

    def decays(self, is_decoupled: bool) -> tuple[float | None, float]:
        """The weight decay that is added to the gradient, and the one that shrinks the weight."""
        return (None, self.number("weight_decay")) if is_decoupled else (self.nonzero("weight_decay"), 0.0)

    def cautions(self) -> tuple[bool, bool]:
        first, second = (checks.flag(key, self.get(key, False)) for key in CAUTIONS)
        return first, second

    def items(self, key: str, count: int) -> list[Any]:
        values = self[key]
        if not isinstance(values, tuple | list) or len(values) != count:
            expected = "a pair of" if count == 2 else count
            raise ValueError(f"invalid {key}: {checks.shown(values)} (it must be {expected} numbers)")
        return list(values)

    def fractions(self, key: str, count: int) -> list[float]:
        return [checks.number(f"{key}[{k}]", x, high=1, below=True) for k, x in enumerate(self.items(key, count))]

    def betas(self) -> tuple[float, float]:
        first, second = self.fractions("betas", 2)
        return first, second
