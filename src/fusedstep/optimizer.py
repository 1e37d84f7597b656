"""What all fusedstep optimizers share: the torch.optim.Optimizer interface, on top of the engine."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch.optim.optimizer import ParamsT
from typing_extensions import Unpack

from fusedstep.backends import choice
from fusedstep.compat import inherit, internals, modes, old_pickles, set_state_dict, splitters
from fusedstep.compiler import passes
from fusedstep.compiler.rule import Rule
from fusedstep.engine import scheduling
from fusedstep.engine.engine import Engine
from fusedstep.engine.gradients import read_pairs
from fusedstep.engine.params import Groups, ParamList, shared_keys
from fusedstep.options import (
    GROUP_KEYS,
    GROUP_OPTIONS,
    OPTIONS,
    SETTINGS,
    Group,
    GroupOptions,
    Keywords,
    Scope,
    Settings,
    show_keywords,
)
from fusedstep.parallel import ranks
from fusedstep.report import StepReport
from fusedstep.state import by_name, checkpoint, copies, folders, progress
from fusedstep.util import checks, devices, signatures
from fusedstep.util.signals import Uninterrupted
from fusedstep.weights import export, masters, views

_R = TypeVar("_R")

_SEE_OPTIMIZER = "as in the optimizer"
# Keys that torch's schedulers leave in a group, and that would otherwise look like slips.
_SCHEDULERS_KEYS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


def own_arguments(scope: dict[str, Any]) -> dict[str, Any]:
    """A constructor's own options, from its `locals()` on entry, so that each is spelled once: in the signature."""
    return {name: value for name, value in scope.items() if name not in ("self", "params", "keywords", "__class__")}


class Optimizer(torch.optim.Optimizer):
    """The base class of every fusedstep optimizer, for `isinstance` and for annotations.

    It adds clipping, skipped steps, master weights, an EMA and a report to `torch.optim.Optimizer`. It has no update
    rule of its own: to write one, subclass `fusedstep.rules.RuleOptimizer`.

    Args:
        params: The parameters, `(name, parameter)` pairs, or parameter groups.
        defaults: A subclass's own options, which each parameter group gets unless it has its own.

    Example:
        >>> import torch
        >>> import fusedstep as fs
        >>> isinstance(fs.AdamW(torch.nn.Linear(2, 1).parameters()), fs.Optimizer)
        True
    """

    _engine: Engine
    _fixed: ClassVar[Mapping[str, Any]] = {}  # options that no checkpoint or pickle may change
    _implied: ClassVar[Mapping[str, Any]] = {}  # options that groups and checkpoints leave out at these values
    _more_options: ClassVar[Collection[str]] = ()  # that a group may have, though the constructor does not
    _unscheduled: ClassVar[Collection[str]] = ()  # numbers of a group that give its state its meaning
    _rule_fields: ClassVar[Collection[str]] = ()  # keys of a group that only the rule reads, whatever their names

    def __init_subclass__(cls, **arguments: Any) -> None:
        """A constructor that ends in `**keywords` passes them on to this class's, so it shows them as its own."""
        super().__init_subclass__(**arguments)
        if signatures.variable_keywords(vars(cls).get("__init__")) == "keywords":
            show_keywords(cls.__init__, cls)

    @internals.uncompiled
    def __init__(self, params: ParamsT, defaults: dict[str, Any], **keywords: Unpack[Keywords]) -> None:
        given: dict[str, Any] = dict(keywords)
        for key in given.keys() - OPTIONS.keys():
            hint = checks.nearest(key, [*defaults, *OPTIONS])
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword {key!r}; did you mean {hint!r}?")
        defaults = dict(defaults)
        for key in GROUP_OPTIONS:
            if key in given or OPTIONS[key].scope is Scope.GROUP:
                defaults[key] = given.pop(key, OPTIONS[key].default)
        defaults = {key: _unwrapped(value) for key, value in defaults.items()}
        if isinstance(params, Iterable) and not isinstance(params, torch.Tensor | set):
            params = list(params)  # type: ignore[assignment]
        inherited, steps = inherit.keywords(params if isinstance(params, list) else (), _family(self))
        if given.get("norm_group") is None and ranks.are_several() and (group := splitters.group_of_calling_zero()):
            given["norm_group"] = group
        self._start(Settings(**inherited | given))
        if "schedule" in inherited.keys() - given.keys():
            self._engine.store.progress["step"] = steps
        if not inherited:  # or they must suit the groups' own options, which are checked next
            self._check_options(defaults)
        self._chosen: Collection[str] = given.keys()
        super().__init__(params, defaults)
        del self._chosen
        if isinstance(schedules := self._engine.settings.schedule, dict):
            shared = shared_keys(map(self._check_options, self.param_groups))
            scheduling.check(schedules, self.param_groups, [*shared, *self._unscheduled])
        choice.require(self._engine.settings.backend, set())

    def _start(self, settings: Settings) -> None:
        self._engine = Engine(settings, Groups(type(self)._options, _read_rate))
        inherit.offer(self._engine, _family(self))

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        """As in torch, and free to edit."""
        return self._engine.store.state

    @state.setter
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        self._engine.store.replace(state=state)

    # What a subclass says

    @classmethod
    def _rule(cls, group: Group) -> Rule:
        """The rule that a parameter group asks for."""
        raise TypeError(
            f"{cls.__name__} has no update rule: use a class such as fusedstep.AdamW, "
            "or subclass fusedstep.rules.RuleOptimizer to write your own"
        )

    @classmethod
    def _options(cls, group: Group) -> GroupOptions:
        differentiable = None if "differentiable" in cls._rule_fields else group.get("differentiable")
        if differentiable is not None and checks.flag("differentiable", differentiable):
            raise ValueError("differentiable=True is not supported: autograd cannot see into the kernels")
        options = GroupOptions(
            rule=cls._rule(group),
            maximize=group.get("maximize") is not None and group.flag("maximize"),
            is_embedding=checks.flag("is_embedding", group.get("is_embedding", False)),
            **{key: group.option(key) for key in cls._group_options()},
        )
        if options.state_format == "int4" and not options.rule.four_bits:
            raise ValueError(
                f"state_format='int4' is refused for {cls.__name__}: 4 bits are coarse enough to change how a rule "
                "learns, and only Adam's has been shown to bear them (Muon's loss was 2% higher); use 'int8'"
            )
        if options.is_embedding and not passes.needs(options.static.rule).counts_rows:
            raise ValueError(f"is_embedding=True works in Adam, AdamW and BertAdam, not in {cls.__name__}")
        return options

    @classmethod
    def _group_options(cls) -> list[str]:
        """Those of the table's options that the groups hold for the engine. A user's rule may have taken a name."""
        return [key for key in GROUP_OPTIONS if key not in cls._rule_fields]

    @classmethod
    def _migrate(cls, entry: dict[str, Any], group: dict[str, Any], param: torch.Tensor) -> dict[str, Any]:
        """Rewrites a parameter's state as another program saved it."""
        return entry

    @property
    def _may_regroup(self) -> bool:
        """Whether a checkpoint's groups replace its own, as they do where the user has not chosen those."""
        return False

    # Groups

    @internals.uncompiled
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        is_anothers = isinstance(param_group, dict) and progress.KEY in param_group
        if is_anothers:
            param_group = dict(param_group)
            inherit.warn_of_lost(param_group, self._engine.settings, getattr(self, "_chosen", ()))
        groups = self.param_groups
        self.param_groups = groups[:0]  # torch would refuse a shared parameter without naming it
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        named = {"param_names" in group for group in (*groups, param_group) if group["params"]}
        if len(named) > 1:
            raise ValueError("all optimizer param groups should be with/without names")
        param_group.update({key: _unwrapped(param_group[key]) for key in self.defaults})
        self._check_keys(param_group, hints=not is_anothers)
        options = self._check_options(param_group)
        self._check_shapes(param_group, options)
        if not {id(p) for group in groups for p in group["params"]}.isdisjoint(map(id, param_group["params"])):
            ParamList.of([*groups, param_group])
        param_group[progress.KEY] = self._engine.store.follow(groups)
        if groups:
            param_group.update({key: groups[0][key] for key in shared_keys([options]) if key in groups[0]})
        groups.append(param_group)
        self._engine.history.add(param_group)

    def _check_options(self, group: dict[str, Any]) -> GroupOptions:
        reader = Group(group, self._engine.settings)
        _read_rate(reader)
        return self._options(reader)

    def _check_shapes(self, group: dict[str, Any], options: GroupOptions) -> None:
        """Unless a subclass does it here, a tensor that does not suit its rule is refused at its first gradient."""

    def _check_keys(self, group: dict[str, Any], hints: bool) -> None:
        settings = self._engine.settings
        known = {*self.defaults, *self._more_options, *OPTIONS, *GROUP_KEYS, progress.KEY}
        usual = {*known, *_SCHEDULERS_KEYS}
        for key, value in group.items():
            if key in SETTINGS and (key not in self.defaults or callable(value) or isinstance(value, Mapping)):
                # ZeroRedundancyOptimizer puts the constructor's keywords into the groups, copies them back from
                # here, and saves them. A process group cannot be saved, so a marker takes their place.
                is_marker = isinstance(value, str) and value == _SEE_OPTIMIZER
                is_marker |= key == "norm_group" and value is None
                if not is_marker and dataclasses.replace(settings, **{key: value}) != settings:
                    raise ValueError(f"{key}={value!r} cannot be set for one group: pass it to the optimizer")
                if key in ("clip", "spike_guard") and settings.needs_global_norm and settings.norm_group is None:
                    self._warn_of_local_norm()
                group[key] = self.defaults.get(key, _SEE_OPTIMIZER)
            elif hints and key not in usual and (hint := checks.nearest(str(key), known, cutoff=0.8)):
                warnings.warn(f"the group key {key!r} is not an option; did you mean {hint!r}?", stacklevel=4)

    def _warn_of_local_norm(self) -> None:
        if ranks.are_several():
            message = "if a wrapper gives each rank other parameters, each takes its own norm: pass norm_group="
            self._engine.warn_once("zero", message)

    # Stepping

    @property
    def report(self) -> StepReport | None:
        """The last step's report; None before the first."""
        return self._engine.report

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Has GradScaler leave unscaling to the step. Lightning then refuses to clip, so only where needed."""
        has_half = any(p.dtype is torch.float16 for group in self.param_groups for p in group["params"])
        return has_half or self._engine.settings.clip is not None or devices.is_capturing()

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """As torch's, but hooks fire once when a subclass calls `super().step()`, and torch.compile stays outside."""
        return internals.uncompiled(_between_hooks(func))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update from the parameters' `.grad`, which it does not change. Returns what `closure` returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # GradScaler sets these two for the length of the call.
        known = {}
        if (scale := getattr(self, "grad_scale", None)) is not None:
            known["loss_scale"] = scale
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            known["overflowed"] = found_inf
        self._engine.step(self.param_groups, None, known)
        return loss

    @internals.uncompiled
    def apply_gradients(self, pairs: Iterable[Any]) -> StepReport:
        """One update from `(gradient, parameter)` or `(gradient, (name, parameter))` pairs. `.grad` is not touched."""
        engine = self._engine
        with engine.lock:
            given = read_pairs(pairs, engine.groups.read_params(self.param_groups).by_id)
            as_step([self], lambda: engine.step(self.param_groups, given, {}))
            assert engine.report is not None
            return engine.report

    # Other views of the weights

    @internals.uncompiled
    def master(self, param: torch.Tensor) -> torch.Tensor:
        """A copy of the parameter's full-precision value: fp32, or the parameter's own dtype if that is wider."""
        return masters.read(self._engine, self.param_groups, param)

    @internals.uncompiled
    def set_master(self, param: torch.Tensor, value: torch.Tensor) -> None:
        """Sets a weight and its master from a full-precision value. The moments and the average stay as they are."""
        masters.write(self._engine, self.param_groups, param, value)

    @internals.uncompiled
    def export(self, model: torch.nn.Module, averaged: bool = False) -> dict[str, Any]:
        """A copy of `model.state_dict()` with the masters, or the moving average, in place of the weights."""
        can_offload = "offload" in self._group_options()
        offloaded = [g for g, group in enumerate(self.param_groups) if can_offload and group.get("offload")]
        return export.export(self._engine, self.param_groups, model, checks.flag("averaged", averaged), offloaded)

    @internals.uncompiled
    def predicted(self, steps: float) -> contextlib.AbstractContextManager[None]:
        """Shows the weights as they are expected to be `steps` updates from now, and restores them on leaving."""
        return views.predicted(self._engine, self.param_groups, steps, type(self).__name__)

    @internals.uncompiled
    def averaged(self, model: torch.nn.Module | None = None) -> contextlib.AbstractContextManager[None]:
        """Shows the moving average that `ema=` keeps in place of the weights, and restores them on leaving.

        It also restores the running statistics of the model's norm layers. Without `model`, it looks for them.
        """
        return views.averaged(self._engine, self.param_groups, model)

    # Saving

    @internals.uncompiled
    def state_dict(self) -> dict[str, Any]:
        before, after = internals.save_hooks(self)
        for hook in before:
            hook(self)
        with self._engine.lock, modes.set_aside():
            saved = checkpoint.save(_as_owner(self))
        set_state_dict.trim_template(saved, self.param_groups)
        for hook in after:
            saved = result if (result := hook(self, saved)) is not None else saved
        return saved

    @internals.uncompiled
    def share_memory(self) -> None:
        """Makes all state now and moves it to shared memory, so that several processes can update it together."""
        modes.refuse_fake("share_memory()")
        engine = self._engine
        with engine.lock, modes.set_aside():
            engine.groups.read(self.param_groups, engine.settings)
            for index, param in enumerate(engine.groups.param_list.params):
                layout, entry = masters.prepared(engine, index)
                for key in layout.keys:
                    entry[key].share_memory_()
                engine.store.put(param, entry)

    @internals.uncompiled
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of fusedstep's or of torch's. One that does not fit is refused, with nothing changed."""
        prepare_loading(self, state_dict)()

    @internals.uncompiled
    def load_distributed(self, model: torch.nn.Module, folder: str | os.PathLike[str], key: str | None = None) -> None:
        """Loads its state from a folder that `torch.distributed.checkpoint.save` wrote. Every rank calls it.

        Unlike `dcp.load`, it needs no template, so formats, placements and Muon's routing may differ from the saved
        run's. It does not load the model. `key` says which optimizer is meant if the folder has several.
        """
        saved = folders.read(folder, key, by_name.parameters(model, self.param_groups))
        self.load_state_dict(by_name.numbered(saved, model, self.param_groups, self._may_regroup))

    @internals.uncompiled
    def __getstate__(self) -> dict[str, Any]:
        """It names no internal class, so that any later release can open it."""
        engine = self._engine
        with modes.set_aside():
            state, users_keys = copies.pack(self.state, engine.settings.ema is not None)
        settings = {key: getattr(engine.settings, key) for key in SETTINGS}
        own = {"settings": settings, "progress": engine.store.progress, "users_keys": users_keys}
        own["buffers"] = engine.store.buffers.averages
        return {"defaults": self.defaults, "param_groups": self.param_groups, "state": state, "fusedstep": own}

    @internals.uncompiled
    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(old_pickles.optimizer(state))
        own = state.pop("fusedstep", None)
        if own is not None:  # or torch's own load_state_dict was called on this object
            self._start(Settings(**own["settings"]))
            self._engine.store.replace(record=own["progress"])
            self._engine.store.buffers.averages = own.get("buffers", {})
        if "state" in state:
            self.state = state.pop("state")
        super().__setstate__(state)
        for group in self.param_groups:
            group.update(self._fixed)
        if own is not None:
            inherit.offer(self._engine, _family(self))
            copies.unpack(self.state, own.get("users_keys", ()))


show_keywords(Optimizer.__init__, Optimizer)


def engine_of(optimizer: Optimizer) -> Engine:
    """For the rest of fusedstep. It is no attribute, as that would be public."""
    return optimizer._engine


def _family(optimizer: Optimizer) -> type:
    """The class that gives it its rule. Some wrappers are subclasses that are made on the spot."""
    return next(cls for cls in type(optimizer).__mro__ if "_rule" in vars(cls))


def _unwrapped(option: Any) -> Any:
    """A tensor stays, as a scheduler may fill it in place."""
    return option if isinstance(option, torch.Tensor) else checks.as_tuple(option)


def _read_rate(group: Group) -> float:
    return group.number("lr")


def _as_owner(optimizer: Optimizer) -> checkpoint.Owner:
    engine, groups = engine_of(optimizer), optimizer.param_groups
    distinct = list({id(group): group for group in groups}.values())  # torch saves a group that is listed twice
    param_list = engine.groups.read_params(distinct)
    names = dict(zip(param_list.by_id, param_list.names, strict=True))
    return checkpoint.Owner(
        lineage=[cls.__name__ for cls in type(optimizer).__mro__],
        defaults=optimizer.defaults,
        fixed=optimizer._fixed,
        implied=optimizer._implied,
        may_regroup=optimizer._may_regroup,
        kept=optimizer._group_options(),
        settings=engine.settings,
        param_groups=groups,
        store=engine.store,
        names=names,
        options=optimizer._check_options,
        migrate=optimizer._migrate,
    )


def prepare_loading(optimizer: Optimizer, saved: dict[str, Any]) -> Callable[[], None]:
    """Checks and copies a checkpoint, and returns the function that installs it."""
    modes.refuse_fake("load_state_dict()")
    engine = engine_of(optimizer)
    before, after = internals.load_hooks(optimizer)
    saved = set_state_dict.original(saved, optimizer.param_groups, optimizer._may_regroup)
    for hook in before:
        saved = dict(saved)
        saved = hook(optimizer, saved) or saved
    with modes.set_aside():
        install = checkpoint.prepare_loading(_as_owner(optimizer), saved)

    def finish() -> None:
        with engine.lock, Uninterrupted(), modes.set_aside():
            install()
            engine.forget_the_last_step()
            inherit.offer(engine, _family(optimizer))
        for hook in after:
            hook(optimizer)

    return finish


class _InHooks(threading.local):
    """The engines whose step hooks this thread is between."""

    def __init__(self) -> None:
        self.engines: list[Engine] = []


_in_hooks = _InHooks()


def _between_hooks(func: Callable[..., _R]) -> Callable[..., _R]:
    hooked = torch.optim.Optimizer.profile_hook_step(func)

    @functools.wraps(func)
    def once(self: Optimizer, *args: Any, **kwargs: Any) -> _R:
        if not internals.is_watched(self) or engine_of(self) in _in_hooks.engines:
            return func(self, *args, **kwargs)
        outer = _in_hooks.engines
        try:
            _in_hooks.engines = [*outer, engine_of(self)]
            return hooked(self, *args, **kwargs)
        finally:
            _in_hooks.engines = outer

    return once


def as_step(optimizers: Sequence[Optimizer], work: Callable[[], _R]) -> _R:
    """Does `work` as if it were these optimizers' `step()`: between their hooks, and in their schedulers' sight."""
    watched = []
    for optimizer in optimizers:
        internals.tell_schedulers(optimizer)
        if internals.is_watched(optimizer) and engine_of(optimizer) not in _in_hooks.engines:
            watched.append(optimizer)
    if not watched:
        return work()
    with torch.autograd.profiler.record_function(f"Optimizer.step#{type(watched[0]).__name__}.step"):
        for optimizer in watched:
            for hook in internals.step_hooks(optimizer)[0]:
                hook(optimizer, (optimizer,), {})
        result = work()
        for optimizer in reversed(watched):
            for hook in internals.step_hooks(optimizer)[1]:
                hook(optimizer, (optimizer,), {})
    return result
