"""Other values in place of the weights, for a while."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from fusedstep.backends.torch.torch_backend import run_once
from fusedstep.compat import modes, norm_layers, surgery
from fusedstep.compiler import passes, rule
from fusedstep.compiler.formats.weights import WEIGHT
from fusedstep.engine.engine import Engine
from fusedstep.engine.guards.scan import mark_written
from fusedstep.engine.step import scheduled
from fusedstep.parallel import fsdp, shards
from fusedstep.util import checks, overlap, wrappers
from fusedstep.util.signals import Uninterrupted
from fusedstep.weights import masters
from fusedstep.weights.masters import ParamGroups


def predicted(
    engine: Engine, param_groups: ParamGroups, steps: float, owner: str
) -> contextlib.AbstractContextManager[None]:
    groups = engine.groups
    with modes.set_aside():  # a number may be a tensor
        steps = checks.number("steps", steps)
        groups.read(param_groups, engine.settings)
    if not all(passes.needs(options.rule).predicts for options in groups.statics):
        raise ValueError(f"predicted() needs SGD with momentum or the Adam family, not this {owner}")

    def write(index: int) -> None:
        param, group = groups.param_list.params[index], groups.param_list.groups[index]
        layout, entry = masters.prepared(engine, index)
        options = groups.options[group].for_param(groups.param_list.names[index], param)
        if count := int(entry[passes.COUNT]):
            lr = scheduled(groups.rates, param_groups, engine.settings, engine.store.follow(param_groups))[group]
            inputs = {"lr": lr, "count": count, "steps": steps} | rule.inputs(options.rule)
            rounds = passes.predict(options.static.rule, layout.weights, layout.moments, layout.counts_rows)
            run_once(rounds, operand := layout.operand(0, param, entry), inputs)
            wrappers.write_back(shards.local(param), operand.arrays[WEIGHT])

    view = functools.partial(_replaced, engine, param_groups, "predicted", write if steps else lambda index: None)
    return modes.UncompiledContext(view)


def averaged(
    engine: Engine, param_groups: ParamGroups, model: torch.nn.Module | None
) -> contextlib.AbstractContextManager[None]:
    masters.require_average(engine, "averaged()")
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"averaged() takes the model, not a {type(model).__name__}")

    def write(index: int) -> None:
        param = engine.groups.param_list.params[index]
        if surgery.mended(engine.store.state[param], param, True).get(passes.AVERAGE) is not None:
            shards.local(param).copy_(shards.local(masters.value_of(engine, index, averaged=True)).to(param.dtype))

    @contextlib.contextmanager
    def view() -> Iterator[None]:
        with _replaced(engine, param_groups, "averaged", write), _buffers_replaced(engine, model):
            yield

    return modes.UncompiledContext(view)


@contextlib.contextmanager
def _buffers_replaced(engine: Engine, model: torch.nn.Module | None) -> Iterator[None]:
    """Shows the buffers' averages, if they are kept. Running statistics are restored in any case."""
    covered = engine.settings.ema_buffers
    modules = [] if covered is None else list(covered.modules())
    if model is not None or covered is None:
        modules += norm_layers.around(engine.groups.param_list) if model is None else norm_layers.of(model)
    found = [
        (module, name, buffer)
        for module in modules
        for name, buffer in module.named_buffers(recurse=False)
        if not (torch.nn.parameter.is_lazy(buffer) or buffer.is_inference() or buffer.is_meta)
        and buffer.layout is torch.strided
        and not overlap.overlaps_itself(buffer)
    ]
    with modes.set_aside():
        originals = [buffer.clone() for _, _, buffer in found]
    try:
        with modes.set_aside():
            averages = engine.store.buffers.by_id(engine.settings)
            for _, _, buffer in found:
                buffer.copy_(averages.get(id(buffer), buffer))
        yield
    finally:
        with Uninterrupted(), modes.set_aside():
            for (module, name, buffer), original in zip(found, originals, strict=True):
                if getattr(module, name, None) is buffer and buffer.shape == original.shape:
                    buffer.copy_(original)
                elif getattr(getattr(module, name, None), "shape", None) == original.shape:  # else it is a cache
                    setattr(module, name, buffer.copy_(original))


@contextlib.contextmanager
def _replaced(engine: Engine, param_groups: ParamGroups, name: str, write: Callable[[int], None]) -> Iterator[None]:
    modes.refuse_fake(f"{name}()")
    with modes.set_aside():
        record = engine.store.follow(param_groups) if name == "predicted" else None  # for scheduled options
        engine.groups.read(param_groups, engine.settings, record)
    params = engine.groups.param_list.params
    originals: dict[torch.Tensor, torch.Tensor] = {}
    with engine.showing(name):
        try:
            with engine.lock, modes.set_aside():
                fsdp.drop_gathered_copies(params)
                for index, param in enumerate(params):
                    if engine.store.state.get(param) and masters.can_be_written(param):
                        originals[param] = shards.local(param).clone()
                        write(index)
                mark_written([*originals, *map(shards.local, originals)])
            yield
        finally:
            with Uninterrupted(), modes.set_aside():
                fsdp.drop_gathered_copies(params)
                for param, original in originals.items():
                    shards.local(param).copy_(original)
                mark_written([*originals, *map(shards.local, originals)])
