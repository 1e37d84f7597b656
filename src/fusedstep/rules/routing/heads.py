"""Finds a model's output layers: by what the model declares, by its configuration and structure, and last by names."""

from __future__ import annotations

import re

from torch import nn

from fusedstep.rules.routing.tree import Node

_HEAD = re.compile(r"(?!pre_)((\w+_)?(head|classifier|score)s?|head_\w+|qa_outputs|embed_out)")
_MAYBE_HEAD = ("output", "fc")  # hidden layers have these names too
_KEYS = re.compile(r"k(_proj)?|wk|key|\w*qkv\w*|query_key_value|c_attn", re.IGNORECASE)


def find(root: Node) -> dict[Node, str]:
    """Each output layer, with the reason to think so."""
    layers = root.layers()
    heads = _declared(root)
    sized = [layer for layer in layers if _has_configured_size(layer)]
    named = _named(root, layers)
    sure = heads.keys() | {layer for layer in sized if layer in named}
    for k, layer in enumerate(layers):
        next_head = [other for other in layers[k + 1 : k + 2] if other in sure or other in sized]
        if layer not in sure and _feeds(layer, next_head):
            continue
        if layer in sized:
            heads.setdefault(layer, "it has an output for each label or token")
        elif layer in named:
            heads.setdefault(layer, f"it ends {named[layer]!r}")
    if layers and _ends_the_model(layers, bool(heads)):
        heads.setdefault(layers[-1], "it is the last layer")
    for head in list(heads):
        for layer in _beside(head, layers):
            heads.setdefault(layer, "no later layer takes its output")
    return heads


def _declared(root: Node) -> dict[Node, str]:
    """By transformers' method, and by timm's."""
    nodes = {id(module): node for node in root.descendants() for module in node.modules}
    heads = {}
    for node in root.descendants():
        for method in ("get_output_embeddings", "get_classifier"):
            given = node.hint(method)
            for module in given if isinstance(given, tuple | list | nn.ModuleList) else [given]:
                if id(module) in nodes and (layers := nodes[id(module)].layers()):
                    heads[layers[-1]] = f"{method}() gives it"
    return heads


def _is_in_block(node: Node) -> bool:
    """Inside a numbered block, "output" or "head" is a hidden layer."""
    return any(above.name.isdigit() for above in node.ancestors() if above is not node)


def _is_in_attention(layer: Node) -> bool:
    """There a "head" or a "value" is something else."""
    return layer.parent is not None and any(map(_KEYS.fullmatch, layer.parent.children))


def _is_in_body(node: Node) -> bool:
    """Whether it is part of a model that would have declared it if it were a head: timm's, or a bare transformer."""
    for above in node.ancestors():
        kind = type(above.module)
        if hasattr(kind, "get_classifier"):
            return True
        if hasattr(kind, "get_output_embeddings") and getattr(kind, "base_model_prefix", "") not in above.children:
            return True
    return False


def _has_configured_size(layer: Node) -> bool:
    if _is_in_block(layer) or _is_in_body(layer) or layer.parent is None:
        return False
    return _outputs(layer) in (layer.parent.number("num_labels"), layer.parent.number("vocab_size"))


def _named(root: Node, layers: list[Node]) -> dict[Node, str]:
    """The last layer of each module that has a head's name, with that name."""
    named = {}
    for node in root.descendants():
        if _is_in_block(node):
            continue
        if _HEAD.fullmatch(node.name):
            is_collection = node.name.endswith("s") and isinstance(node.module, nn.ModuleList | nn.ModuleDict)
            for part in node.children.values() if is_collection else [node]:
                if (inner := part.layers()) and (part.widths or not _is_in_attention(inner[-1])):
                    named[inner[-1]] = node.name
        elif node.name in _MAYBE_HEAD and node.widths and not _feeds(node, layers[layers.index(node) + 1 :]):
            named[node] = node.name
    return named


def _ends_the_model(layers: list[Node], has_heads: bool) -> bool:
    """A model that has other heads may have registered a hidden layer last."""
    last = layers[-1]
    if last.parent is None or _is_in_body(last):
        return False
    return not has_heads or not (_is_in_block(last) or _feeds(last, layers))


def _beside(head: Node, layers: list[Node]) -> list[Node]:
    """The ends of the branches that come just before this head's and run beside it, as an actor's beside a critic's."""
    found = []
    for branch in head.ancestors():
        if branch.parent is None or isinstance(branch.parent.module, nn.Sequential):
            continue
        siblings = list(branch.parent.children.values())
        for sibling in reversed(siblings[: siblings.index(branch)]):
            if not (inner := sibling.layers()):
                continue
            end = inner[-1]
            shares_input = _inputs(end) == _inputs(head) or _inputs(inner[0]) == _inputs(branch.layers()[0])
            is_parallel = shares_input or _outputs(end) == _outputs(head)
            is_hidden = _is_in_block(end) or _is_in_body(end) or _is_in_attention(end)
            is_alike = isinstance(end.module, nn.Linear) == isinstance(head.module, nn.Linear)
            if is_hidden or not (is_parallel and is_alike) or _feeds(end, layers[layers.index(end) + 1 :]):
                break
            found.append(end)
    return found


def _feeds(layer: Node, others: list[Node]) -> bool:
    return any(_inputs(other) == _outputs(layer) for other in others)


def _inputs(layer: Node) -> int:
    return (layer.widths or (0, 0))[0]


def _outputs(layer: Node) -> int:
    return (layer.widths or (0, 0))[1]
