"""Sorts a model's parameters into the groups of `Muon.for_model`."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fusedstep.state.names import unwrapped
from fusedstep.util import checks

_THIN = 8  # rows or columns: with fewer, a matrix is more like a few vectors
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (nn.LayerNorm, nn.RMSNorm)  # which may have several dimensions
_HEADS = re.compile(r"(^|\.)(\w*_)?(head|classifier|score|output|qa_outputs|embed_out)$|^fc$")
_TABLES = re.compile(r"(embed|embedding|embeddings|_emb|token|tokens|table|positions?)(_[AB](\.\w+)?)?$|bias")
_QKV = re.compile(r"(^|\.)(qkv|qkv_proj|to_qkv|Wqkv|c_attn)\.weight$|(^|\.)in_proj_weight$")


def groups(
    model: nn.Module, overrides: Mapping[str, str | Mapping[str, Any]], adamw: Mapping[str, Any]
) -> list[dict[str, Any]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"for_model takes the model itself, not a {type(model).__name__}")
    everywhere = [(unwrapped(name), param) for name, param in model.named_parameters(remove_duplicate=False)]
    if any(isinstance(param, nn.parameter.UninitializedParameter) for _, param in everywhere):
        raise ValueError("for_model goes by the parameters' shapes, so run a batch through a lazy model first")
    chosen = _overridden(overrides, everywhere)
    modules = {unwrapped(f"{name}.")[:-1]: module for name, module in model.named_modules(remove_duplicate=False)}
    outer = {id(param) for module in _ends(modules) for param in module.parameters()}
    by_options: dict[str, dict[str, Any]] = {}
    for full_name, param in model.named_parameters():
        if not param.requires_grad:
            continue
        name = unwrapped(full_name)
        shaping = _shaping(name, param, modules[name.rpartition(".")[0]])
        sides = param.shape[-2:] if shaping.get("batched") else (*param.shape[:1], math.prod(param.shape[1:]))
        is_vector = sum(size > 1 for size in param.shape) < 2
        is_hidden = not is_vector and min(sides) >= _THIN and id(param) not in outer and not _TABLES.search(name)
        given = chosen.get(id(param), {})
        options = {"use_muon": True, **shaping} if given.get("use_muon", is_hidden) else {"use_muon": False, **adamw}
        options |= {"weight_decay": 0.0} if is_vector else {}
        options |= given
        by_options.setdefault(repr(sorted(options.items())), options | {"params": []})["params"].append((name, param))
    if not by_options:
        raise ValueError("the model has no parameter that requires a gradient")
    return sorted(by_options.values(), key=lambda group: not group["use_muon"])


def _overridden(
    overrides: Mapping[str, str | Mapping[str, Any]], named: list[tuple[str, nn.Parameter]]
) -> dict[int, dict[str, Any]]:
    """By the parameter's `id`. A later pattern wins."""
    chosen: dict[int, dict[str, Any]] = {}
    for pattern, value in overrides.items():
        if not isinstance(value, Mapping):
            value = {"use_muon": checks.choice(f"override of {pattern!r}", value, ("muon", "adamw")) == "muon"}
        matched = [param for name, param in named if fnmatch.fnmatchcase(name, unwrapped(pattern))]
        if not matched:
            hint = checks.nearest(pattern, [name for name, _ in named])
            raise ValueError(f"the override {pattern!r} matches no parameter; did you mean {hint!r}?")
        for param in matched:
            chosen.setdefault(id(param), {}).update(value)
    return chosen


def _ends(modules: dict[str, nn.Module]) -> list[nn.Module]:
    """Embeddings, norms and the output head. A model that does not name its head has it in its last layer."""
    model = modules[""]
    layers = {name: module for name, module in modules.items() if isinstance(module, (nn.Linear, *_CONVOLUTIONS))}
    # Inside a numbered block, "output" or "head" is a hidden layer.
    heads: list[nn.Module] = [
        layer
        for name, layer in layers.items()
        if _HEADS.search(re.sub(r"\.\d+$", "", name)) and not re.search(r"(^|\.)\d+\.", name)
    ]
    askable = [module for module in modules.values() if hasattr(module, "get_output_embeddings")]
    asked: list[Any] = [getattr(module, "get_output_embeddings")() for module in askable]  # noqa: B009
    heads = heads[-1:] + [head for head in asked if isinstance(head, nn.Module)]
    if not heads and not askable and not isinstance(model, nn.Linear):
        heads.extend(list(layers.values())[-1:])
    return heads + [
        module for module in modules.values() if isinstance(module, (nn.Embedding, nn.EmbeddingBag, *_NORMS))
    ]


def _shaping(name: str, param: torch.Tensor, owner: nn.Module) -> dict[str, Any]:
    """How the tensor is seen as matrices."""
    if param.dim() > 2:
        is_kernel = isinstance(owner, _CONVOLUTIONS) or hasattr(owner, "kernel_size") or param.dim() > 3
        return {} if is_kernel else {"batched": True}
    if param.dim() == 2 and _QKV.search(name):
        dim = int(param.shape[1] > param.shape[0])  # GPT-2 keeps its matrices transposed
        if param.shape[dim] == 3 * param.shape[1 - dim]:
            return {"split": 3, "split_dim": dim}
    return {}
