"""What all fusedstep optimizers share: the torch.optim.Optimizer interface, on top of the engine."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, TypeVar

import torch
from torch import _compile
from torch.optim.optimizer import ParamsT

from fusedstep import backends, checks, clip
from fusedstep.engine import checkpoint, interrupts, progress, ranks, step, views
from fusedstep.engine.core import Engine
from fusedstep.engine.decide import Scaling
from fusedstep.engine.entries import Entry
from fusedstep.engine.options import SETTINGS, Group, GroupOptions, Settings
from fusedstep.engine.roster import Roster, read_pairs
from fusedstep.formats import moments, weights
from fusedstep.report import StepReport
from fusedstep.rule import Rule
from fusedstep.spike_guard import SpikeGuard

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class CommonKeywords(TypedDict, total=False):
    clip: float | clip.GlobalNorm | clip.PerTensorNorm | clip.LaggedNorm | clip.Value | None
    master_weights: str
    state_format: str
    seed: int
    backend: str
    stats: bool
    spike_guard: SpikeGuard | None
    max_skips: int | None
    ema: float | None
    norm_group: ProcessGroup | None


class Keywords(CommonKeywords, total=False):
    """What every optimizer takes besides its own arguments. docs/reference.md explains each."""

    schedule: Callable[[int], float] | None


_P = ParamSpec("_P")
_R = TypeVar("_R")

_FORMATS = {"master_weights": "exact", "state_format": "fp32"}
_SEE_OPTIMIZER = "as in the optimizer"
# Keys that torch's schedulers leave in a group, and that would otherwise look like slips.
_SCHEDULERS_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


def uncompiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, without the seconds that importing the compiler would add to our own import."""
    return _compile._disable_dynamo(function)


def own_arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """A constructor's own options, from its `locals()` on entry, so that each is spelled once: in the signature."""
    return {name: value for name, value in scope.items() if name not in ("self", "params", "keywords", "__class__")}


class Optimizer(torch.optim.Optimizer):
    """A subclass passes its own options as `defaults`, and implements `_rule`."""

    _engine: Engine

    def __init__(self, params: ParamsT, defaults: dict[str, Any], keywords: Keywords) -> None:
        given: dict[str, Any] = dict(keywords)
        for key in given.keys() - {*SETTINGS, *_FORMATS}:
            hint = checks.nearest(key, [*defaults, *SETTINGS, *_FORMATS])
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword {key!r}; did you mean {hint!r}?")
        defaults = defaults | {key: given.pop(key, default) for key, default in _FORMATS.items()}
        self._engine = Engine(Settings(**given))
        self._options(defaults)
        super().__init__(params, defaults)
        backends.require(self._engine.settings.backend, set())
        self._engine.epoch = 0

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        """As in torch, and free to edit. A reader may keep a part, so from then on each step checks all of it."""
        self._engine.settle()
        self._engine.epoch = None
        return self._engine.state

    @state.setter
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        self._engine.settle()
        self._engine.epoch, self._engine.state = None, state

    def _rule(self, group: Group) -> Rule:
        raise NotImplementedError

    def _options(self, group: dict[str, Any]) -> GroupOptions:
        reader = Group(group)
        if checks.flag("differentiable", group.get("differentiable") is not None and group["differentiable"]):
            raise ValueError("differentiable=True is not supported: autograd cannot see into the kernels")
        options = GroupOptions(
            rule=self._rule(reader),
            lr=reader.number("lr"),
            maximize=checks.flag("maximize", group.get("maximize", False)),
            master_weights=checks.choice("master_weights", reader["master_weights"], weights.MODES),
            state_format=checks.choice("state_format", reader["state_format"], moments.MODES),
            is_embedding=checks.flag("is_embedding", group.get("is_embedding", False)),
        )
        if options.is_embedding and not options.rule.counts_rows:
            raise ValueError(f"is_embedding=True works in Adam, AdamW and BertAdam, not in {type(self).__name__}")
        return options

    def _migrate(self, entry: Entry, group: dict[str, Any], rows: int) -> Entry:
        """Rewrites a parameter's state as another program saved it."""
        return entry

    # Groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and progress.KEY in param_group:
            param_group = dict(param_group)  # it is another optimizer's
        groups = self.param_groups
        self.param_groups = groups[:0]  # torch would refuse a shared parameter without naming it
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        named = {"param_names" in group for group in (*groups, param_group) if group["params"]}
        if len(named) > 1:
            raise ValueError("all optimizer param groups should be with/without names")
        self._check_keys(param_group)
        self._options(param_group)
        if not {id(p) for group in groups for p in group["params"]}.isdisjoint(map(id, param_group["params"])):
            Roster.of([*groups, param_group], {})
        param_group[progress.KEY] = self._engine.current_progress(groups)
        groups.append(param_group)

    def _check_keys(self, group: dict[str, Any]) -> None:
        settings = self._engine.settings
        known = {*self.defaults, *SETTINGS, "params", "param_names", "is_embedding", "maximize", progress.KEY}
        for key, value in group.items():
            if key in SETTINGS and (key not in self.defaults or callable(value)):
                # ZeroRedundancyOptimizer puts the constructor's keywords into the groups, copies them back from
                # here, and saves them. A process group cannot be saved, so a marker takes their place.
                if value != _SEE_OPTIMIZER and getattr(Settings(**{key: value}), key) != getattr(settings, key):
                    raise ValueError(f"{key}={value!r} cannot be set for one group: pass it to the optimizer")
                if key in ("clip", "spike_guard") and settings.needs_global_norm and settings.norm_group is None:
                    self._warn_of_local_norm()
                group[key] = self.defaults.get(key, _SEE_OPTIMIZER)
            elif key not in {*known, *_SCHEDULERS_KEYS} and (hint := checks.nearest(str(key), known, cutoff=0.8)):
                warnings.warn(f"the group key {key!r} is not an option; did you mean {hint!r}?", stacklevel=4)

    def _warn_of_local_norm(self) -> None:
        if ranks.are_several():
            message = "under ZeroRedundancyOptimizer each rank takes its own norm: pass norm_group= for the true one"
            self._engine.warn_once("zero", message)
            self._engine.give_warnings()

    # Stepping

    @property
    def report(self) -> StepReport | None:
        """The last step's report; None before the first."""
        return self._engine.report

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Has GradScaler leave unscaling to the step. Lightning then refuses to clip, so only where needed."""
        has_half = any(p.dtype is torch.float16 for group in self.param_groups for p in group["params"])
        return has_half or self._engine.settings.clip is not None

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """As torch's, but hooks fire once when a subclass calls `super().step()`, and torch.compile stays outside."""
        return uncompiled(_between_hooks(func))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update from the parameters' `.grad`, which it does not change. Returns what `closure` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # GradScaler sets these two for the length of the call.
        self._step(None, Scaling(getattr(self, "grad_scale", None), overflowed=getattr(self, "found_inf", None)))
        return loss

    @uncompiled
    def apply_gradients(self, pairs: Iterable[Any]) -> StepReport:
        """One update from `(gradient, parameter)` or `(gradient, (name, parameter))` pairs. `.grad` is not touched."""
        given = read_pairs(pairs, self._engine.roster(self.param_groups).by_id)
        return as_step(self, lambda: self._step(given, Scaling()))

    def _step(self, given: dict[int, torch.Tensor] | None, scaling: Scaling) -> StepReport:
        with interrupts.uninterrupted():
            step.step([self], given, scaling)
        step.announce([self])
        assert self._engine.report is not None
        return self._engine.report

    # Other views of the weights

    def master(self, param: torch.Tensor) -> torch.Tensor:
        """A copy of the parameter's full-precision value: fp32, or the parameter's own dtype if that is wider."""
        return views.master(self, param)

    def predicted(self, steps: float) -> contextlib.AbstractContextManager[None]:
        """Shows the weights as they are expected to be `steps` updates from now, and restores them on leaving."""
        return views.predicted(self, steps)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """Shows the moving average that `ema=` keeps in place of the weights, and restores them on leaving."""
        return views.averaged(self)

    # Saving

    def state_dict(self) -> dict[str, Any]:
        self._engine.settle()
        self._drop_strays()
        has_hooks = self._optimizer_state_dict_pre_hooks or self._optimizer_state_dict_post_hooks
        epoch = None if has_hooks else self._engine.epoch  # small arrays are saved as copies, so none gets out
        # Our format is made by a hook of its own, so that the user's hooks see the finished result.
        with self.register_state_dict_post_hook(checkpoint.finish_saving, prepend=True):  # type: ignore[arg-type]
            saved = super().state_dict()
        self._engine.epoch = epoch
        return saved

    def _drop_strays(self) -> None:
        """A tensor that has left the groups has no index to be saved under."""
        listed = self._engine.roster(self.param_groups).by_id
        for param in [key for key in self._engine.state if isinstance(key, torch.Tensor) and id(key) not in listed]:
            del self._engine.state[param]
            self._engine.note_change()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of fusedstep's or of torch's. One that does not fit is refused, with nothing changed."""
        self._prepare_loading(state_dict)()

    def _prepare_loading(self, saved: dict[str, Any]) -> Callable[[], None]:
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = dict(saved)
            saved = hook(self, saved) or saved
        install = checkpoint.prepare_loading(self, saved)

        def finish() -> None:
            with interrupts.uninterrupted():
                install()
            for hook in self._optimizer_load_state_dict_post_hooks.values():
                hook(self)

        return finish

    def __getstate__(self) -> dict[str, Any]:
        self._engine.settle()
        return {"defaults": self.defaults, "param_groups": self.param_groups, "_engine": self._engine}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "state"})
        if "state" in state:  # torch's own load_state_dict was called on this object
            self.state = state["state"]


def _between_hooks(func: Callable[..., _R]) -> Callable[..., _R]:
    hooked = torch.optim.Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def once(self: Optimizer, *args: Any, **kwargs: Any) -> _R:
        if self._engine.in_hooks:
            return func(self, *args, **kwargs)
        self._engine.in_hooks = True
        try:
            return hooked(self, *args, **kwargs)
        finally:
            self._engine.in_hooks = False

    return once


def as_step(optimizer: Optimizer, work: Callable[[], _R]) -> _R:
    """Does `work` as if it were the optimizer's `step()`: between its hooks, and in its scheduler's sight."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
    return _between_hooks(lambda *_, **__: work())(optimizer)
