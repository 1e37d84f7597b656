"""The optimizer's parameters, each once, with their names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import is_
from typing import Any

import torch


@dataclass(frozen=True, eq=False)
class Roster:
    params: list[torch.Tensor]
    names: list[str]
    groups: list[int]  # each parameter's group
    places: list[int]  # each parameter's place in the whole optimizer
    source: list[tuple[list[Any], list[Any]]] = field(default_factory=list)  # each group's parameters and names

    @classmethod
    def of(cls, groups: Sequence[dict[str, Any]], model_names: Mapping[int, str]) -> Roster:
        """A parameter that a group lists twice is taken once. `model_names` are by `id`."""
        roster = cls([], [], [], [])
        seen: dict[int, int] = {}
        taken = set()
        for g, group in enumerate(groups):
            given = list(group.get("param_names") or ())
            roster.source.append((list(group["params"]), given))
            for i, param in enumerate(group["params"]):
                place = f"group{g}.{i}"
                name = model_names.get(id(param)) or (str(given[i]) if len(given) == len(group["params"]) else place)
                if not isinstance(param, torch.Tensor):
                    raise TypeError(f"{name} is a {type(param).__name__}, not a tensor")
                if (first := seen.get(id(param))) is not None:
                    if roster.groups[first] != g:
                        raise ValueError(
                            f"some parameters appear in more than one parameter group: {roster.names[first]} is {name}"
                        )
                    continue
                seen[id(param)] = len(roster.params)
                roster.places.append(len(roster.params))
                roster.params.append(param)
                roster.names.append(f"{name} ({place})" if name in taken else name)
                roster.groups.append(g)
                taken.add(name)
        return roster

    def describes(self, groups: Sequence[dict[str, Any]]) -> bool:
        return len(groups) == len(self.source) and all(
            len(group["params"]) == len(params)
            and all(map(is_, group["params"], params))
            and list(group.get("param_names") or ()) == names
            for group, (params, names) in zip(groups, self.source, strict=True)
        )

    @cached_property
    def singles(self) -> list[Roster]:
        """A roster for each parameter alone."""
        rows = zip(self.params, self.names, self.groups, self.places, strict=True)
        return [Roster([param], [name], [group], [place]) for param, name, group, place in rows]

    @cached_property
    def is_plain(self) -> bool:
        return set(map(type, self.params)) <= {torch.Tensor, torch.nn.Parameter}

    @cached_property
    def by_name(self) -> dict[str, torch.Tensor]:
        return dict(zip(self.names, self.params, strict=True))

    @cached_property
    def by_id(self) -> dict[int, int]:
        return {id(param): i for i, param in enumerate(self.params)}


def read_pairs(pairs: Iterable[Any], known: Mapping[int, object]) -> dict[int, torch.Tensor]:
    """The gradients in `(gradient, parameter)` or `(gradient, (name, parameter))` pairs, by the parameter's `id`."""
    gradients: dict[int, torch.Tensor] = {}
    for k, pair in enumerate(pairs):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"pair {k} is not a (gradient, parameter) pair")
        gradient, param = pair
        name, param = param if isinstance(param, tuple | list) and len(param) == 2 else (f"pair {k}", param)
        if gradient is None:
            continue
        if not isinstance(gradient, torch.Tensor) or not isinstance(param, torch.Tensor):
            raise TypeError(f"{name}: expected two tensors, got {type(gradient).__name__} and {type(param).__name__}")
        if id(param) not in known:
            raise ValueError(f"{name}: the parameter is not in the optimizer (a pair is gradient first)")
        if gradient.shape != param.shape:
            raise ValueError(f"{name}: the gradient has shape {list(gradient.shape)}, not {list(param.shape)}")
        # A tied weight may be listed under each of its names, and autograd.grad then gives the whole gradient twice.
        first = gradients.setdefault(id(param), gradient)
        if first is not gradient and not torch.allclose(first.to_dense(), gradient.to_dense(), 0, 0, equal_nan=True):
            raise ValueError(f"{name}: the parameter is given twice, with different gradients")
    return {key: gradient.detach() for key, gradient in gradients.items()}
