"""Other values in place of the weights, for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedstep import checks, devices
from fusedstep.backends.eager.backend import run_once
from fusedstep.compiler import passes, rule
from fusedstep.interrupts import Uninterrupted
from fusedstep.parallel import fsdp, shards
from fusedstep.scan import mark_written
from fusedstep.state.convert import Adopter
from fusedstep.state.layout import Layout, check_weight
from fusedstep.step.replay import Engine

ParamGroups = list[dict[str, Any]]


def master(engine: Engine, param_groups: ParamGroups, param: torch.Tensor) -> torch.Tensor:
    roster = engine.groups.read_roster(param_groups)
    if id(param) not in roster.by_id:
        raise ValueError("master() was given a tensor that is not among this optimizer's parameters")
    name = roster.names[roster.by_id[id(param)]]
    check_weight(name, param)
    with torch.no_grad():
        return Adopter(name, param, engine.store.state.get(param, {})).master()


def predicted(
    engine: Engine, param_groups: ParamGroups, steps: float, owner: str
) -> contextlib.AbstractContextManager[None]:
    steps, groups = checks.number("steps", steps), engine.groups
    groups.read(param_groups, engine.settings)
    if not all(passes.needs(options.rule).predicts for options in groups.statics):
        raise ValueError(f"predicted() needs SGD with momentum or the Adam family, not this {owner}")

    def write(place: int) -> None:
        param, group = groups.roster.params[place], groups.roster.groups[place]
        options, source = groups.options[group], engine.store.state[param]
        layout = Layout.of(param, options, False, False, source)
        entry = Adopter(groups.roster.names[place], param, source).bind(options.rule, layout)
        if count := int(entry[passes.COUNT]):
            lr = groups.rates[group] * engine.settings.factor(engine.store.follow(param_groups)["step"] + 1)
            inputs = {"lr": lr, "count": count, "steps": steps} | rule.inputs(options.rule)
            rounds = passes.predict(options.static.rule, layout.weights, layout.moments, layout.counts_rows)
            run_once(rounds, layout.operand(0, param, entry), inputs)

    return _replaced(engine, param_groups, "predicted", write if steps else lambda place: None)


def averaged(engine: Engine, param_groups: ParamGroups) -> contextlib.AbstractContextManager[None]:
    if engine.settings.ema is None:
        raise ValueError("averaged() needs an optimizer that was made with ema=, such as ema=0.999")

    def write(place: int) -> None:
        param = engine.groups.roster.params[place]
        if (average := engine.store.state[param].get(passes.AVERAGE)) is not None:
            shards.local(param).copy_(shards.unwrap(average, param))

    return _replaced(engine, param_groups, "averaged", write)


@contextlib.contextmanager
def _replaced(engine: Engine, param_groups: ParamGroups, name: str, write: Callable[[int], None]) -> Iterator[None]:
    engine.groups.read(param_groups, engine.settings)
    params = engine.groups.roster.params
    originals: dict[torch.Tensor, torch.Tensor] = {}
    with engine.showing(name):
        fsdp.drop_gathered_copies(params)
        try:
            with engine.lock, devices.outside_autograd():
                for place, param in enumerate(params):
                    if engine.store.state.get(param):
                        originals[param] = shards.local(param).clone()
                        write(place)
            mark_written([*originals, *map(shards.local, originals)])
            yield
        finally:
            with Uninterrupted(), devices.outside_autograd():
                fsdp.drop_gathered_copies(params)
                for param, original in originals.items():
                    shards.local(param).copy_(original)
                mark_written([*originals, *map(shards.local, originals)])
