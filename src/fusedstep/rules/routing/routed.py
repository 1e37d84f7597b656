"""What the optimizers share that give a model's hidden matrices a rule of their own, and the rest to AdamW."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import torch
from typing_extensions import Self

from fusedstep.compat import added_groups, internals
from fusedstep.optimizer import Optimizer, engine_of
from fusedstep.options import OPTIONS
from fusedstep.rules import routing

BETAS = (0.9, 0.95)
ADAMW = {"betas": BETAS, "eps": 1e-8}
OF_ANY_GROUP = ("lr", "weight_decay", "eps", "maximize", "initial_lr", "lr_scale", "name", *OPTIONS)
"""Options that have an effect in any group, on the rule or on schedulers and loggers."""


class Routed(Optimizer):
    """A subclass has a `for_model`, and its constructor ends by setting `_router` and `_model` to None.

    Defaults on the class would hide those two from Lightning's wrappers.
    """

    rule_name: ClassVar[str]  # in `routing` and in overrides; a group with `use_<name>=False` gets AdamW
    _router: routing.Router | None
    _model: weakref.ref[torch.nn.Module] | None

    @classmethod
    def for_model(cls, model: torch.nn.Module, *args: Any, **options: Any) -> Self:
        raise NotImplementedError

    @classmethod
    @internals.uncompiled
    def _routed(
        cls,
        model: torch.nn.Module,
        router: routing.Router,
        options_of: Mapping[bool, Collection[str]],
        arguments: Mapping[str, Any],
    ) -> Self:
        optimizer = cls(routing.groups(router.route_model(model, options_of), router.flag), **arguments)
        optimizer._adopt(router, model)
        return optimizer

    @internals.uncompiled
    def _adopt(self, router: routing.Router, model: torch.nn.Module | None) -> None:
        self._router = router
        if model is not None:
            self._model = weakref.ref(model)
            engine_of(self).attach(model)
        added_groups.link_rates(self)
        self.register_load_state_dict_post_hook(added_groups.link_rates)

    @property
    def _may_regroup(self) -> bool:
        return self._router is not None

    @property
    def routing(self) -> dict[str, str]:
        """Each parameter's name, with its rule's. Printed, it is a table with shapes, splits and reasons."""
        param_list = engine_of(self).groups.read_params(self.param_groups)
        groups = [self.param_groups[g] for g in param_list.groups]
        named = zip(param_list.names, param_list.params, groups, strict=True)
        return routing.table(named, self._router, self.rule_name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """After `for_model`, a group without names or with vectors is routed as the model was, unless it says how."""
        router = vars(self).get("_router")  # the constructor adds its groups before it sets this
        if router is None or not isinstance(param_group, dict):
            groups = [param_group]
        else:
            model = self._model() if self._model else None
            groups = router.route_group(param_group, model, self.param_groups, self.defaults["lr"])
        count, flag = len(self.param_groups), f"use_{self.rule_name}"
        try:
            for group in groups:
                if isinstance(group, dict) and not group.get(flag, self.defaults.get(flag, True)):
                    group.update(ADAMW | group)
                super().add_param_group(group)
        except BaseException:
            del self.param_groups[count:]
            raise
        added_groups.link_rates(self)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state if self._router is None else state | {"router": vars(self._router)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "router"})
        vars(self).setdefault("_router", None)
        vars(self).setdefault("_model", None)
        if "router" in state:
            self._adopt(routing.Router(**state["router"]), None)
