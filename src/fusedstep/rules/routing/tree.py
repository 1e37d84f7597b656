"""A model as its author wrote it: without the wrappers, parametrisations and adapters that were put around its layers.

Nothing here reads a layer's `weight` attribute, as that would run its parametrisation, which may have side effects.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)

# The names under which torch, Lightning and PEFT keep the module that they wrap.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_forward_module"}
_WRAPPED |= {"base_layer", "original_module", "token_adapter"}
# The older weight_norm, spectral_norm and pruning rename a tensor, and compute it in a hook.
_RENAMED = re.compile(r"(?<=weight)_(v|orig)$")


@dataclass(eq=False)
class Node:
    """One module of the model. Its wrappers and PEFT's trainable copies of it are the same node."""

    name: str
    parent: Node | None
    modules: list[nn.Module] = field(default_factory=list)  # from the outermost wrapper to the module itself
    children: dict[str, Node] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of its own parameters

    @property
    def module(self) -> nn.Module:
        return self.modules[-1]

    @property
    def kind(self) -> str:
        """The name of its class, without what a parametrisation or FSDP2 has put in front."""
        return re.sub(r"^(FSDP|Parametrized)+", "", type(self.module).__name__)

    @property
    def is_transposed(self) -> bool:
        """Whether it keeps its weight as (inputs, outputs), as GPT-2's linear layers do."""
        return self.kind == "Conv1D" and hasattr(self.module, "nf")

    @property
    def widths(self) -> tuple[int, int] | None:
        """The numbers of inputs and of outputs of a linear or convolutional layer; None for any other module."""
        module, shape = self.module, self.shapes.get("weight", ())
        if isinstance(module, nn.Linear):
            return module.in_features, module.out_features
        if isinstance(module, CONVOLUTIONS):
            return module.in_channels, module.out_channels
        if len(shape) != 2 or isinstance(module, EMBEDDINGS) or self.is_norm:
            return None
        return (shape[0], shape[1]) if self.is_transposed else (shape[1], shape[0])

    @property
    def is_norm(self) -> bool:
        if isinstance(self.module, (nn.Linear, *CONVOLUTIONS)):
            return False
        return isinstance(self.module, nn.LayerNorm | nn.RMSNorm) or bool(re.search(r"Norm(\dd)?$", self.kind))

    def ancestors(self) -> Iterator[Node]:
        """From this node up to the model."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def descendants(self) -> Iterator[Node]:
        """This node and all below it, in the order in which they were registered."""
        yield self
        for child in self.children.values():
            yield from child.descendants()

    def layers(self) -> list[Node]:
        return [node for node in self.descendants() if node.widths is not None]

    def hint(self, method: str) -> Any:
        """What a method such as `get_output_embeddings` returns; None if the module does not offer it."""
        if not callable(getattr(type(self.module), method, None)):
            return None
        try:
            return getattr(self.module, method)()
        except (AttributeError, NotImplementedError):
            return None

    def number(self, *names: str) -> int | None:
        """A size that the module has under one of these names, or else the nearest configuration above it."""
        configs = (vars(node.module).get("config") for node in self.ancestors())
        config = next((config for config in configs if config is not None), None)
        found = (getattr(holder, name, None) for holder in (self.module, config) for name in names)
        return next((size for size in found if type(size) is int and size > 0), None)


@dataclass(frozen=True)
class Use:
    """One place at which the model has a parameter. A tied one has several."""

    node: Node
    attribute: str  # such as "weight", or for an adapter "lora_A"
    is_adapter: bool = False


class Tree:
    def __init__(self, model: nn.Module) -> None:
        self.root = Node("", None)
        self.uses: defaultdict[int, list[Use]] = defaultdict(list)  # by the parameter's `id`
        self._visit(model, self.root)

    def _visit(self, module: nn.Module, node: Node) -> None:
        node.modules.append(module)
        for attribute, param in module.named_parameters(recurse=False):
            self._note(param, node, _RENAMED.sub("", attribute))
        children = dict(module.named_children())
        for name, child in children.items():
            if name in _WRAPPED or list(children) == ["module"]:
                self._visit(child, node)
            elif name == "modules_to_save":
                for copy in child.children():
                    self._visit(copy, node)
            elif name == "parametrizations" and parametrize.is_parametrized(module):
                self._visit_parametrisations(child, node)
            elif "base_layer" in children:
                self._note_adapter(child, node, name)
            elif isinstance(child, nn.ParameterDict | nn.ParameterList):
                for key, param in child.named_parameters():
                    self._note(param, node, f"{name}.{key}")
            else:
                self._visit(child, node.children.setdefault(name, Node(name, node)))

    def _visit_parametrisations(self, by_attribute: nn.Module, node: Node) -> None:
        for attribute, chain in by_attribute.named_children():
            for original in chain.parameters(recurse=False):
                self._note(original, node, attribute)
            for parametrisation in chain.children():
                self._note_adapter(parametrisation, node, attribute)

    def _note(self, param: nn.Parameter, node: Node, attribute: str) -> None:
        node.shapes[attribute] = tuple(param.shape)
        self.uses[id(param)].append(Use(node, attribute))

    def _note_adapter(self, adapter: nn.Module, node: Node, attribute: str) -> None:
        for param in adapter.parameters():
            self.uses[id(param)].append(Use(node, attribute, is_adapter=True))
