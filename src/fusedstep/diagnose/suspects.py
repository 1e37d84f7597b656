"""Why a step was skipped, and which tensors are to blame. Nothing here runs for a healthy step."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch

from fusedstep.engine.params import ParamList
from fusedstep.parallel import shards
from fusedstep.util import overlap, text

_SHARE = 0.9  # of a spike's squared norm, which the tensors named for it carry together
_RERUN = "fusedstep.find_nonfinite reruns the batch and names the module"


class Evidence(NamedTuple):
    """What one optimizer knows of a skip. Tensors go by their index in `param_list`."""

    param_list: ParamList
    model_order: Iterable[int]  # the parameters' `id`s; empty if the model is not known
    norms: Sequence[float]  # of the gradients; negative where there is none
    faults: Sequence[int]
    bad_weights: Sequence[int]
    overflowed: bool
    sums_overflowed: bool  # the rule's sums over all tensors did, though the gradients are finite
    spike: float | None  # the L2 norm over all ranks, if this optimizer's guard refused it


class Diagnosis(NamedTuple):
    suspects: tuple[str, ...] = ()
    cause: str = ""  # in a few words, for a line of a log
    explanation: str = ""  # for a warning or an error


class _Tensor(NamedTuple):
    name: str
    path: tuple[str, ...]  # its own name, split at the dots
    group: tuple[Hashable, int]
    rank: int | None  # in the model's order
    norm: float
    is_faulty: bool
    is_bad: bool


def namer(names: Iterable[Iterable[str]]) -> Callable[[Hashable, str], str]:
    """Takes each optimizer's names. One that two of them use gets the optimizer's key in front."""
    uses = Counter(name for own in names for name in own)
    return lambda key, name: name if uses[name] == 1 else f"{key}/{name}"


def diagnose(parts: Mapping[Hashable, Evidence], loss: float | None) -> Diagnosis:
    tensors = _tensors(parts)
    if not any(part.overflowed for part in parts.values()):
        spikes = {key: part.spike for key, part in parts.items() if part.spike is not None}
        return _spike([tensor for tensor in tensors if tensor.group[0] in spikes], math.hypot(*spikes.values()))
    if any(part.sums_overflowed for part in parts.values()):
        explanation = (
            "the gradients are finite, but a sum that the rule takes over all tensors is not. "
            "In Prodigy, that means that its estimate `d` has run away"
        )
        return Diagnosis((), "nonfinite sums over all tensors", explanation)
    return _nonfinite(_in_model_order(tensors), loss)


def _tensors(parts: Mapping[Hashable, Evidence]) -> list[_Tensor]:
    unique, tensors = namer(part.param_list.names for part in parts.values()), []
    for key, part in parts.items():
        param_list, faults, bad = part.param_list, set(part.faults), set(part.bad_weights)
        ranks = {param_id: rank for rank, param_id in enumerate(part.model_order)}
        for index, (name, group) in enumerate(zip(param_list.names, param_list.groups, strict=True)):
            shown, rank = unique(key, name), ranks.get(id(param_list.params[index]))
            path = (*name.split("."),) if shown == name else (str(key), *name.split("."))
            tensors.append(_Tensor(shown, path, (key, group), rank, part.norms[index], index in faults, index in bad))
    return tensors


def _spike(tensors: list[_Tensor], norm: float) -> Diagnosis:
    shares = {tensor.name: (tensor.norm / norm) ** 2 for tensor in tensors if tensor.norm > 0}
    if sum(shares.values()) < 1 - _SHARE:
        return Diagnosis((), "spike", "the gradient norm of another optimizer or rank is a spike")
    names, carried = [], 0.0
    for name in sorted(shares, key=shares.__getitem__, reverse=True):
        if carried < _SHARE:
            names.append(name)
            carried += shares[name]
    explanation = f"the gradient norm ({norm:.3g} here) is a spike, most of it in {text.listed(names, 10)}"
    return Diagnosis(tuple(names), f"spike in {text.listed(names)}", explanation)


def _nonfinite(tensors: list[_Tensor], loss: float | None) -> Diagnosis:
    """Forward spreads a bad weight toward the output, and backward spreads a bad gradient toward the input."""
    weights = [tensor.name for tensor in sorted(tensors, key=lambda tensor: not tensor.is_faulty) if tensor.is_bad]
    faulty = [tensor for tensor in tensors if tensor.is_faulty and not tensor.is_bad]
    layers = [list(layer) for _, layer in groupby(faulty, lambda tensor: tensor.path[:-1] or tensor.path)]
    suspects = (*weights, *(tensor.name for layer in reversed(layers) for tensor in layer))
    if weights:
        explanation = f"the weights themselves are non-finite in {text.listed(weights, 10)}"
        return Diagnosis(suspects, f"nonfinite weights in {text.listed(weights)}", explanation)
    if not suspects:
        return Diagnosis((), "nonfinite", "a gradient of another optimizer or rank is non-finite")
    cause = f"nonfinite in {text.listed(suspects)}"
    explanation = f"the gradient is non-finite, or too large to square, in {text.listed(suspects, 10)}"
    if loss is not None and not math.isfinite(loss):
        if len(suspects) > 1:
            cause = "nonfinite loss, so the gradients cannot tell where it began (try fusedstep.find_nonfinite)"
        explanation += f". The loss itself is {loss}, so the gradients cannot tell where that began: {_RERUN}"
    elif loss is None and [tensor for tensor in tensors if not tensor.norm < 0][-1].path[:-1] == faulty[-1].path[:-1]:
        explanation += f". If the loss is not finite either, the gradients cannot tell where that began: {_RERUN}"
    elif len(layers) > 1:
        explanation += ". Backward spreads that toward the input, so the first of these is nearest to where it began"
    return Diagnosis(suspects, cause, explanation)


def _in_model_order(tensors: list[_Tensor]) -> list[_Tensor]:
    """Without the model, its order is pieced together from the names, one level of its tree at a time."""
    seen: defaultdict[tuple[str, ...], defaultdict[object, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))
    for tensor in tensors:
        for depth, child in enumerate(tensor.path):
            seen[tensor.path[:depth]][tensor.group][child] = None
    indices = {parent: _merged(map(list, by_group.values())) for parent, by_group in seen.items()}

    # Groups may leave open which of two siblings is first. A NaN has passed through all of the earlier one.
    unsure = {parent for parent, by_group in seen.items() if len(by_group) > 1}
    healthy = [tensor.path for tensor in tensors if tensor.norm >= 0 and not tensor.is_faulty]
    spared = {path[: depth + 1] for path in healthy for depth in range(len(path)) if not path[depth].isdigit()}

    def position(tensor: _Tensor) -> tuple[int, list[tuple[bool, int]]]:
        levels = [(tensor.path[:depth], child) for depth, child in enumerate(tensor.path)]
        guess = [(parent in unsure and (*parent, child) in spared, indices[parent][child]) for parent, child in levels]
        return -1 if tensor.rank is None else tensor.rank, guess

    return sorted(tensors, key=position)


def _merged(sequences: Iterable[list[str]]) -> dict[str, int]:
    """Each sibling's place. A group mostly keeps the model's order, and numbered siblings go by their numbers."""
    merged: list[str] = []
    for sequence in sequences:
        known = set(merged)
        at = next((merged.index(child) for child in sequence if child in known), len(merged))
        for child in sequence:
            if child in known:
                at = merged.index(child)
            else:
                merged.insert(at, child)
            at += 1
    series = defaultdict(list)
    for index, child in enumerate(merged):
        series[re.sub(r"\d+$", "", child)].append(index)
    order: dict[str, int] = {}
    for indices in series.values():
        by_number = sorted((merged[index] for index in indices), key=lambda name: (len(name), name))
        order.update(zip(by_number, indices, strict=True))
    return order


def bad_weights(param_list: ParamList) -> list[int]:
    """Of the elements that this rank holds."""
    return [index for index, param in enumerate(param_list.params) if not _is_finite(param)]


def _is_finite(param: torch.Tensor) -> bool:
    """By its extremes, which a NaN takes over, so that no array of the weight's size is made."""
    try:
        values = shards.real(param.detach().resolve_conj())
        overlap.check_storage("it", values)
        return not values.numel() or bool(torch.stack(values.aminmax()).isfinite().all())
    except (RuntimeError, TypeError, ValueError):  # a frozen weight that cannot be read, such as a quantised one
        return True
