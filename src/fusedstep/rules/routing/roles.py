"""Tells what each tensor of a model is."""

from __future__ import annotations

import enum
import fnmatch
import math
import re
from dataclasses import dataclass

import torch
from torch import nn

from fusedstep.compat import internals
from fusedstep.rules.routing import fusion, heads
from fusedstep.rules.routing.fusion import THIN, Matrices
from fusedstep.rules.routing.tree import EMBEDDINGS, Node, Tree, Use

# These are asked only of a tensor that is no layer's weight, and are matched against each word of its name.
_GAIN = re.compile(r"bias(es)?|gains?|scales?|gamma|beta|alpha|lambdas?|log|logits|decay|temperature|rpb")
_TABLE = re.compile(
    r"emb|\w*embed(s|dings?)?|wte|wpe|tokens?|table|pos|positions?|positional|latents?|queries|prompts?"
    r"|code(book|vector)s?|prototypes|centroids|bank|memory|slots|registers?"
)
_MATRIX = re.compile(r"proj|projection|kernel")
_TABLE_MODULE = re.compile(r"(Embeddings?|Codebook|Quantizer?)$")


class Role(enum.IntEnum):
    """A tied tensor has the first of the roles in which it is used."""

    VECTOR = enum.auto()  # or any other tensor whose elements act one by one
    EMBEDDING = enum.auto()
    HEAD = enum.auto()
    THIN = enum.auto()
    HIDDEN = enum.auto()


@dataclass(frozen=True)
class Finding:
    role: Role
    reason: str
    matrices: Matrices  # how Muon sees it, if it goes to Muon
    decays: bool


class Roles:
    def __init__(self, model: nn.Module) -> None:
        self._tree = Tree(model)
        self._heads = heads.find(self._tree.root)
        self._undecayed = _undecayed(self._tree.root)

    def of(self, param: torch.Tensor) -> Finding:
        """A tensor from outside the model is judged by its shape."""
        outside = Use(Node("", None, [nn.Module()]), "")
        findings = [self._of_use(param, use) for use in self._tree.uses.get(id(param), [outside])]
        return min(findings, key=lambda finding: finding.role)

    def _of_use(self, param: torch.Tensor, use: Use) -> Finding:
        shape = tuple(param.shape)
        is_vector = sum(size > 1 for size in shape) < 2
        is_exempt = id(param) in self._undecayed or internals.is_exempt_from_decay(param)
        seen = Matrices("a vector") if len(shape) < 2 else fusion.of(use, shape)
        sides = shape[-2:] if seen.batched else (*shape[:1], math.prod(shape[1:]))
        if use.node in self._heads and len(shape) > 1 and (use.is_adapter or use.attribute == "weight"):
            role, reason = Role.HEAD, f"an output layer: {self._heads[use.node]}"
        elif is_vector:
            role, reason = Role.VECTOR, "a vector"
        elif found := _table(use, shape, is_exempt):
            role, reason = found
        elif min(sides) < THIN:
            role, reason = Role.THIN, f"a matrix with a side below {THIN}"
        else:
            role, reason = Role.HIDDEN, seen.what
        return Finding(role, reason, seen, decays=not (is_vector or is_exempt or role is Role.VECTOR))


def _table(use: Use, shape: tuple[int, ...], is_exempt: bool) -> tuple[Role, str] | None:
    """For a tensor whose elements are looked up, added or multiplied one by one, and so is no linear map."""
    node = use.node
    words = re.split(r"[._]", (node.name if use.attribute == "weight" else use.attribute).lower())
    if isinstance(node.module, EMBEDDINGS):
        return (Role.VECTOR, "a table of biases") if "bias" in words else (Role.EMBEDDING, "an embedding")
    if node.is_norm:
        return Role.VECTOR, "a norm's gains"
    is_layer = node.widths is not None and not _TABLE_MODULE.search(node.kind)
    if is_layer and use.attribute == "weight":
        return None
    if _MATRIX.fullmatch(words[-1]):
        return None
    if any(map(_GAIN.fullmatch, words)):
        return Role.VECTOR, "gains or biases, by its name"
    if _TABLE_MODULE.search(node.kind) and not isinstance(node.module, nn.Linear):
        return Role.EMBEDDING, f"a table of a {node.kind}"
    if any(map(_TABLE.fullmatch, words)):
        return Role.EMBEDDING, "a table, by its name"
    if shape[0] == 1 and "Expert" not in node.kind:
        return Role.EMBEDDING, "a table that all samples share"
    if is_exempt and len(shape) == 2 and not use.is_adapter and words[-1] != "weight":
        return Role.VECTOR, "no layer's weight, and the model exempts it from decay"
    return None


def _undecayed(root: Node) -> set[int]:
    """The `id` of each parameter that a `no_weight_decay()` lists, as timm's do: by name, by module or by pattern."""
    found = set()
    for node in root.descendants():
        if patterns := node.hint("no_weight_decay"):
            patterns = [*patterns, *(f"{pattern}.*" for pattern in patterns)]
            for name, param in node.module.named_parameters():
                if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns):
                    found.add(id(param))
    return found
