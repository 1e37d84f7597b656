"""A Stepper's state dict. docs/checkpoint-format.md describes the format."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from fusedstep.compiler.formats import floats
from fusedstep.engine.gradients import StoredSum, Total
from fusedstep.engine.params import ParamList
from fusedstep.loss_scale import ScaleState
from fusedstep.optimizer import Optimizer, prepare_loading
from fusedstep.parallel import shards
from fusedstep.parallel.replicas import Replicas
from fusedstep.state import checkpoint, progress
from fusedstep.stepper.optimizer_set import ManagedOptimizer, OptimizerSet
from fusedstep.stepper.scaler import Scaler
from fusedstep.stepper.sums import Sums
from fusedstep.stepper.window import Window
from fusedstep.util import checks

Totals = dict[int, Total]


def _named(optimizer_set: OptimizerSet) -> dict[str, torch.Tensor]:
    param_lists = {key: ParamList.of(managed.given.param_groups) for key, managed in optimizer_set.by_key.items()}
    return {
        f"{key}/{name}": param for key, param_list in param_lists.items() for name, param in param_list.by_name.items()
    }


def save(
    optimizer_set: OptimizerSet, scaler: Scaler, window: Window, totals: Totals, replicas: Replicas | None
) -> dict[str, Any]:
    def one(managed: ManagedOptimizer) -> dict[str, Any]:
        if managed.is_fused and managed.zero is None:
            return managed.optimizer.state_dict()
        return {"torch": managed.given.state_dict(), "progress": copy.deepcopy(managed.engine.store.progress)}

    carried = scaler.value() or 1.0
    parts = {name: StoredSum.parts_of(totals[id(p)]) for name, p in _named(optimizer_set).items() if id(p) in totals}
    sums = {name: values.clone() for name, (values, _) in parts.items()}
    scales = {name: own.clone() for name, (_, own) in parts.items() if own is not None}
    return {
        "version": progress.VERSION,
        "optimizers": {str(key): one(managed) for key, managed in optimizer_set.by_key.items()},
        "loss_scale": None if scaler.state is None else dataclasses.asdict(scaler.state),
        "window": {
            "count": window.count,
            "weight": window.weight,
            "loss_sum": float(window.loss_sum),
            "loss_weight": window.loss_weight,
            "scale": carried,
            "names": list(sums),
            "sums": sums,
            **({"scales": scales} if scales else {}),
            **({"dropped": list(window.dropped)} if window.dropped else {}),
            **({"is_lost": True} if window.phase == "lost" else {}),
            **({"rank": replicas.rank_and_size} if replicas and window.count else {}),
        },
    }


def _fields(saved: Any, what: str, keys: set[str], optional: Collection[str] = ()) -> Mapping[str, Any]:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{what} is a {type(saved).__name__}, not a dict")
    if saved.keys() - optional != keys:
        raise ValueError(f"{what} has the keys {sorted(map(str, saved))}, not {sorted(keys)}")
    return saved


def load(
    optimizer_set: OptimizerSet, scaler: Scaler, sums: Sums, saved: Any, replicas: Replicas | None, obstacle: str | None
) -> tuple[Window, Totals]:
    """Loads the optimizers and the scale, all or none, and returns the window. An `obstacle` rules out a begun one."""
    if isinstance(saved, Mapping) and "version" in saved:
        progress.check_version(saved["version"], "the Stepper's checkpoint")
    saved = _fields(saved, "the Stepper's checkpoint", {"version", "optimizers", "loss_scale", "window"})
    scale = saved["loss_scale"]
    if scale is not None:
        scale = ScaleState(**_fields(scale, "the loss scale", {f.name for f in dataclasses.fields(ScaleState)}))
    window, totals = _window(optimizer_set, sums, saved["window"], replicas)
    if window.count and obstacle:
        raise _unfinishable(obstacle)
    carried = checks.number("loss scale of the window", saved["window"]["scale"], above=True)
    optimizers = _fields(saved["optimizers"], "the checkpoint's 'optimizers'", set(map(str, optimizer_set.by_key)))

    installs: list[Callable[[], None]] = []
    plain: list[tuple[ManagedOptimizer, Any, progress.Progress]] = []
    for key, managed in optimizer_set.by_key.items():
        if isinstance(managed.given, Optimizer):
            installs.append(prepare_loading(managed.given, _as_fused(optimizers[str(key)])))
        else:
            own = _fields(optimizers[str(key)], f"the state of optimizer {key}", {"torch", "progress"})
            plain.append((managed, copy.deepcopy(own["torch"]), progress.read(own["progress"])))
    _load_plain(plain)
    for install in installs:
        install()
    scaler.restore(scale)
    if (ratio := (scaler.value() or 1.0) / carried) != 1:  # this Stepper was given another loss scale
        for values, scales in map(StoredSum.parts_of, totals.values()):
            (values if scales is None else scales).mul_(ratio)
    return window, totals


def _as_fused(saved: Any) -> Any:
    """The Stepper that saved it may have held torch's class, as it did for the specs "asgd" and "rprop"."""
    if not isinstance(saved, Mapping) or saved.keys() != {"torch", "progress"}:
        return saved
    own, record = _fields(saved["torch"], "torch's state dict", {"state", "param_groups"}), saved["progress"]
    return {**own, "param_groups": [{**group, progress.KEY: record} for group in own["param_groups"]]}


def _load_plain(plain: list[tuple[ManagedOptimizer, Any, progress.Progress]]) -> None:
    # torch's load puts new objects in place of these two, so keeping the old ones is enough to undo it.
    before = [(managed.given, managed.given.state, managed.given.param_groups) for managed, _, _ in plain]
    try:
        for managed, saved, _ in plain:
            managed.given.load_state_dict(saved)
    except BaseException:
        for optimizer, state, groups in before:
            optimizer.state, optimizer.param_groups = state, groups
        raise
    for managed, _, record in plain:
        if managed.zero is None:  # whose groups have brought it
            managed.engine.store.replace(record=record)


def _unfinishable(why: str) -> ValueError:
    return ValueError(
        f"the checkpoint has a half-filled window, which this Stepper cannot finish: {why}. "
        "Load it into a Stepper like the one that saved it, and flush() before saving again."
    )


def _window(optimizer_set: OptimizerSet, own: Sums, saved: Any, replicas: Replicas | None) -> tuple[Window, Totals]:
    if isinstance(saved, Mapping) and "rank" in saved:
        saved, here = dict(saved), replicas.rank_and_size if replicas else [0, 1]
        there = saved.pop("rank")
        if not isinstance(there, list | tuple) or list(map(type, there)) != [int, int]:
            raise ValueError("the window's 'rank' must be two integers")
        if list(there) != here:
            raise _unfinishable("it is the part of rank {} of {}, and this is rank {} of {}".format(*there, *here))
    keys = {"count", "weight", "loss_sum", "loss_weight", "scale", "names", "sums"}
    saved = _fields(saved, "the window", keys, optional={"scales", "dropped", "is_lost"})
    window = Window(checks.integer("count of micro-batches", saved["count"]), checks.number("weight", saved["weight"]))
    window.loss_weight = checks.number("loss_weight", saved["loss_weight"], high=window.weight)
    if not isinstance(saved["loss_sum"], float) or not isinstance(saved["names"], list | tuple):
        raise ValueError("the window's 'loss_sum' must be a float, and its 'names' a list")
    if window.loss_weight:
        window.loss_sum = saved["loss_sum"]
    sums, params = _fields(saved["sums"], "the window's 'sums'", set(map(str, saved["names"]))), _named(optimizer_set)
    all_scales = _fields(saved.get("scales", {}), "the window's 'scales'", set(), optional=sums.keys())
    if not isinstance(dropped := saved.get("dropped", ()), list | tuple):
        raise ValueError("the window's 'dropped' must be a list")
    window.dropped = tuple(checks.integer("dropped micro-batch", index) for index in dropped)
    if checks.flag("is_lost", saved.get("is_lost", False)):
        window.phase = "lost"
    if (sums and not (window.weight or window.dropped)) or (window.weight and not window.count):
        raise ValueError("the window has gradients but no weight, or weight but no micro-batch")
    bare = {checkpoint.unwrapped(name): param for name, param in params.items()}
    totals = {}
    for name, total in sums.items():
        if (param := params.get(name, bare.get(checkpoint.unwrapped(name)))) is None:
            raise ValueError(f"the window has a gradient for {name}, which is not among the parameters")
        dtypes = (torch.int8,) if name in all_scales else floats.DTYPES
        is_number = isinstance(total, torch.Tensor) and not total.is_meta and total.dtype.to_real() in dtypes
        if not is_number or total.shape != param.shape or total.is_complex() != param.is_complex():
            raise ValueError(f"the window's gradient for {name} is no floating-point tensor of {list(param.shape)}")
        is_placed_alike = shards.placing(total) == shards.placing(param)
        if is_placed_alike == bool(replicas and replicas.sums_whole(param)):
            raise _unfinishable(f"the gradient for {name} is sharded in another way, as with and without model=")
        if name in all_scales:
            _check_scales(name, all_scales[name], total)
        totals[id(param)] = own.adopt(param, total, all_scales.get(name))
    return window, totals


def _check_scales(name: str, scales: Any, codes: torch.Tensor) -> None:
    codes = shards.local(codes)
    shape = StoredSum.shape_of_scales(codes)
    is_dense = all(type(part) is torch.Tensor and part.layout is torch.strided for part in (scales, codes))
    if not is_dense or scales.is_meta or (scales.dtype, scales.shape) != (torch.float32, shape):
        raise ValueError(f"the scales of the window's gradient for {name} are no fp32 tensor of {list(shape)}")
