"""Times the demo's step beside torch's, on copies of its model."""

from __future__ import annotations

import inspect
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import fusedstep as fs
from fusedstep.cli.bench.torch_peers import masters_of
from fusedstep.cli.demo.corpus import Corpus
from fusedstep.cli.demo.model import next_byte_loss
from fusedstep.cli.demo.ranks import Ranks
from fusedstep.cli.demo.recipe import CLIP, Recipe
from fusedstep.state.names import unwrapped

_WARM_UP = 2  # rounds


@dataclass(frozen=True)
class Timing:
    """Medians, in seconds."""

    ours: float
    theirs: float
    gradients: float  # forward and backward
    peer: str
    backends: tuple[str, ...]


def measure(recipe: Recipe, corpus: Corpus, ranks: Ranks, rounds: int) -> Timing:
    """The two take turns, and each step follows a backward, so it finds the caches as it does in training."""
    models = [ranks.wrap(recipe.model()) for _ in range(2)]
    optimizer = recipe.build_optimizer(models[0])
    peer, peer_step = _peer(models[1], optimizer)
    steps: list[Callable[[], object]] = [optimizer.step, peer_step]
    gradients: list[float] = []
    times: list[list[float]] = [[], []]
    for index in range(_WARM_UP + rounds):
        rows = ranks.share(corpus.batch(recipe.seed, index))
        for model, step, seconds in zip(models, steps, times, strict=True):
            model.zero_grad()
            start = ranks.clock()
            next_byte_loss(model, rows).backward()
            middle = ranks.clock()
            step()
            if index >= _WARM_UP:
                seconds.append(ranks.clock() - middle)
                gradients.append(middle - start)
    ours, theirs = map(statistics.median, times)
    backends = () if optimizer.report is None else optimizer.report.backends
    return Timing(ours, theirs, statistics.median(gradients), peer, backends)


def _peer(model: nn.Module, ours: torch.optim.Optimizer) -> tuple[str, Callable[[], None]]:
    """Clipping and torch's class of the same name, or else AdamW: fused where it can be, and on fp32 masters."""
    params: list[Any] = list(model.parameters())
    masters: list[Any] = params if params[0].dtype is torch.float32 else masters_of(params)
    if isinstance(ours, fs.Muon):  # torch's takes only matrices
        names = [unwrapped(name) for name, _ in model.named_parameters()]
        parts: dict[str, list[Any]] = {"muon": [], "adamw": []}
        for name, master in zip(names, masters, strict=True):
            parts[ours.routing[name]].append(master)
        optimizers = [torch.optim.Muon(parts["muon"]), torch.optim.AdamW(parts["adamw"], fused=True)]
        name = "clip_grad_norm_ + Muon + AdamW(fused=True)"
    else:
        cls: Any = getattr(torch.optim, type(ours).__name__, torch.optim.AdamW)
        arguments = inspect.signature(cls).parameters
        shared = (arguments.keys() & ours.defaults.keys()) - {"fused", "foreach", "capturable"}
        options = {key: ours.defaults[key] for key in shared} if cls.__name__ == type(ours).__name__ else {}
        form = "fused" if "fused" in arguments else "foreach"
        optimizers, name = [cls(masters, **options, **{form: True})], f"clip_grad_norm_ + {cls.__name__}({form}=True)"

    def update() -> None:
        nn.utils.clip_grad_norm_(masters, CLIP)
        for optimizer in optimizers:
            optimizer.step()

    @torch.no_grad()
    def through_masters() -> None:
        """A tensor at a time: DTensors do not take `_foreach_copy_`."""
        for master, param in zip(masters, params, strict=True):
            master.grad.copy_(param.grad)
        update()
        for master, param in zip(masters, params, strict=True):
            param.copy_(master)

    return (name, update) if masters is params else (f"{name} on fp32 masters", through_masters)
