"""Says which matrices a hidden tensor holds: one, a batch of experts, or several that were fused for speed."""

from __future__ import annotations

import itertools
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from fusedstep.rules.routing.tree import CONVOLUTIONS, Node, Use

_QKV = ("qkv", "qkv_proj", "qkv_linear", "to_qkv", "wqkv", "w_pack", "c_attn", "query_key_value", "in_proj_weight")
_PAIRS = ("kv", "kv_proj", "to_kv", "qk")
_GATE_UP = ("gate_up_proj", "gate_up", "w12", "w13")
_PROJECTION = re.compile(r"(to_|w_?)?[qkv](_proj|_lin|_attn|_proj_weight)?|query|key|value|q_b_proj")
_OUTPUT = re.compile(r"(o|out|c)_proj|proj|dense|wo|o|out|to_out|output")
# These lay out their fused weight head by head, as every layer named query_key_value does.
_BY_HEAD = ("DisentangledSelfAttention", "FusedQKVLinear", "GPTBigCodeAttention", "MiniMaxLightningAttention")

_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_kv_head")
_HEAD_SIZE = ("qk_head_dim", "head_dim", "head_size", "attention_head_size", "dim_head", "d_head", "key_value_proj_dim")

THIN = 8  # rows or columns: with fewer, a matrix is more like a few vectors


@dataclass(frozen=True)
class Matrices:
    what: str
    batched: bool = False
    shares: tuple[int, ...] = (1,)
    dim: int = 0  # of each matrix, along which the parts lie
    repeats: int = 1  # of the pattern of `shares`
    attention: Node | None = None  # the module, if these are its queries, keys or values
    repeats_by_head: bool = False  # so the pieces of `shares` are one head's matrices, whatever their sizes

    def options(self) -> dict[str, Any]:
        """As options of a group."""
        options: dict[str, Any] = {"batched": True} if self.batched else {}
        if len(self.shares) > 1:
            common = math.gcd(*self.shares)
            ratio = tuple(share // common for share in self.shares)
            options["split"] = len(ratio) if set(ratio) == {1} else ratio
            options["split_dim"] = self.dim
        if self.repeats > 1:
            options["split_repeats"] = self.repeats
        return options


def of(use: Use, shape: tuple[int, ...]) -> Matrices:
    node = use.node
    is_kernel = isinstance(node.module, CONVOLUTIONS) or hasattr(node.module, "kernel_size") or len(shape) > 3
    if len(shape) == 3 and not is_kernel:
        return _three_dimensions(use, shape)
    if use.is_adapter:
        return _adapter(use, shape)
    plain = Matrices("a convolution's kernel" if len(shape) > 2 else "a hidden matrix", dim=int(node.is_transposed))
    is_layer = use.attribute == "weight" and node.parent is not None
    name = (node.name if is_layer else use.attribute).lower()
    owner = node.parent if is_layer and node.parent else node
    if not is_layer and len(shape) == 2 and name in _QKV and shape[1] == 3 * shape[0]:
        plain = replace(plain, dim=1)
    outputs, inputs = shape[plain.dim], shape[1 - plain.dim]

    if found := _latent(plain, name, owner, outputs) or _state_space(plain, name, owner, outputs):
        return found
    if name in _PAIRS or (name == "c_attn" and getattr(owner.module, "is_cross_attention", False)):
        if outputs % 2 == 0:
            return replace(plain, what="two fused projections of attention", shares=(1, 1), attention=owner)
    elif name in _QKV or (name == "in_proj" and "Attention" in owner.kind):
        return _qkv(plain, name, owner, outputs, inputs)
    elif _PROJECTION.fullmatch(name) and _has_heads(owner):
        return replace(plain, attention=owner)
    elif (name in _GATE_UP and outputs % 2 == 0) or _is_gated(node):
        return replace(plain, what="fused gate and up projections", shares=(1, 1))
    elif not is_layer and "Expert" in node.kind:
        experts = node.number("moe_num_experts", "num_experts")
        if experts and outputs % experts == 0 and outputs > experts:
            return replace(plain, what="experts, one below the other", shares=(1,) * experts)
    return plain


def by_head(matrices: Matrices, shape: tuple[int, ...]) -> Matrices | None:
    """One part for each head, if these are queries, keys or values and the module says how large a head is."""
    if (attention := matrices.attention) is None:
        return None
    outputs = math.prod(shape[1:]) if matrices.dim else shape[0]
    if matrices.repeats_by_head:
        return replace(matrices, what="a matrix for each head", shares=matrices.shares * matrices.repeats, repeats=1)
    size = attention.number(*_HEAD_SIZE)
    if size is None and (heads := attention.number(*_HEADS)):
        queries = _query_width(attention) or outputs * matrices.shares[0] // sum(matrices.shares)
        size = queries // heads
    if not size or outputs % size:
        return None
    return replace(matrices, what="a matrix for each head", shares=(1,) * (outputs // size), repeats=1)


def _adapter(use: Use, shape: tuple[int, ...]) -> Matrices:
    """LoRA's B has the rows of its layer, so it has their parts too. All parts share A."""
    plain, widths = Matrices("an adapter of a hidden layer"), use.node.widths
    if use.attribute != "lora_B" or len(shape) != 2 or widths is None or shape[0] != widths[1]:
        return plain
    layer = of(Use(use.node, "weight"), widths if use.node.is_transposed else widths[::-1])
    return replace(layer, what=f"an adapter of {layer.what}" if len(layer.shares) > 1 else plain.what, dim=0)


def _latent(plain: Matrices, name: str, attention: Node, outputs: int) -> Matrices | None:
    """Latent attention (arXiv 2405.04434) fuses its two projections down, and its two up head by head."""
    if name == "kv_a_proj_with_mqa" and THIN <= (rank := attention.number("kv_lora_rank") or 0) <= outputs - THIN:
        return replace(plain, what="a fused latent and rotary key", shares=(rank, outputs - rank))
    if name != "kv_b_proj":
        return None
    keys, values = attention.number("qk_nope_head_dim"), attention.number("v_head_dim")
    if not keys or not values or outputs % (keys + values):
        return None
    plain = replace(plain, what="fused keys and values", attention=attention, repeats_by_head=True)
    return replace(plain, shares=(keys, values), repeats=outputs // (keys + values))


def _state_space(plain: Matrices, name: str, mixer: Node, outputs: int) -> Matrices | None:
    """Mamba's projections of the input and its gate, and of Δ, B and C. Mamba-2 has all five in one, with Δ last."""
    rates, last = mixer.shapes.get("A_log"), mixer.children.get("out_proj")
    if not rates or last is None or last.widths is None:
        return None
    inner = last.widths[0]
    shares: tuple[int, ...] = (0,)
    if name == "in_proj" and len(rates) == 1:
        state = (outputs - 2 * inner - rates[0]) // 2
        shares = (inner, inner, state, state, rates[0])
    elif name == "in_proj":
        shares = (inner, inner)
    elif name == "x_proj":
        shares = (outputs - 2 * rates[-1], rates[-1], rates[-1])
    if sum(shares) != outputs or min(shares) < THIN:
        return None
    return replace(plain, what="fused projections of a state-space layer", shares=shares)


def _has_heads(owner: Node) -> bool:
    """RWKV's "key" and "value" have none, though its configuration may count some."""
    has_query = any(name.lower().removeprefix("to_").lstrip("w_").startswith("q") for name in owner.children)
    return has_query or isinstance(owner.module, nn.MultiheadAttention)


def _three_dimensions(use: Use, shape: tuple[int, ...]) -> Matrices:
    node = use.node
    if "Attention" in node.kind and shape[1:] == (node.number(*_HEADS), node.number(*_HEAD_SIZE)):
        attention = node if _PROJECTION.fullmatch(use.attribute) else None
        return Matrices("a matrix whose columns are grouped by head", dim=1, attention=attention)
    experts = Matrices("a batch of matrices, such as experts", batched=True)
    # A gated expert's first matrix has twice the outputs that its second has inputs.
    _, rows, columns = shape
    others = [other[1:] for other in node.shapes.values() if len(other) == 3]
    if use.attribute not in _GATE_UP or not {(columns, rows / 2), (columns / 2, rows)}.intersection(others):
        return experts
    dim = int((columns, rows / 2) not in others)
    alternates = getattr(node.module, "is_concatenated", True) is False
    repeats = shape[1 + dim] // 2 if alternates else 1
    return replace(experts, what="experts with fused gate and up projections", shares=(1, 1), dim=dim, repeats=repeats)


def _is_gated(layer: Node) -> bool:
    """Whether it is the first of a module's two layers, and has twice the outputs that the second takes."""
    siblings = layer.parent.children.values() if layer.parent else ()
    pair = list(itertools.islice((node for node in siblings if node.widths), 3))
    if len(pair) != 2 or pair[0] is not layer or layer.kind != pair[1].kind or not (widths := pair[1].widths):
        return False
    return layer.widths == (widths[1], 2 * widths[0])


def _query_width(attention: Node) -> int | None:
    """The output projection takes as many numbers as there are queries."""
    for name, child in attention.children.items():
        if _OUTPUT.fullmatch(name.lower()) and (layers := child.layers()) and (widths := layers[0].widths):
            return widths[0]
    return None


def _qkv(plain: Matrices, name: str, attention: Node, outputs: int, inputs: int) -> Matrices:
    heads, kv_heads = attention.number(*_HEADS), attention.number(*_KV_HEADS)
    if (sharing := attention.number("heads_per_kv")) and (size := attention.number("head_dim")):  # torchtitan's
        kv_heads = outputs // (size * (sharing + 2))
        heads = sharing * kv_heads
    by_heads = outputs * heads // (heads + 2 * kv_heads) if heads and kv_heads else None
    for queries in (_query_width(attention), by_heads, inputs, outputs // 3):
        keys, rest = divmod(outputs - (queries or 0), 2)
        if queries and keys > 0 and not rest and queries % keys == 0:
            break
    else:
        return plain
    repeats = attention.number("mp_num") if attention.kind == "CodeGenAttention" else 1
    if name == "query_key_value" or attention.kind in _BY_HEAD or getattr(attention.module, "head_first", False):
        repeats = heads and heads * keys // queries
    if not repeats or keys % repeats:
        return plain
    shares = (queries, keys, keys)
    return replace(plain, what="fused queries, keys and values", shares=shares, repeats=repeats, attention=attention)
