"""`Muon.for_model` on models of a user's own. ecosystem/test_routing_table.py has the published architectures."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from twin import gradients_for, parameter, parameters_of, snapshot, step_with, through_a_file

import fusedstep as fs


def module(**parts):
    made = nn.Module()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def mlp(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def group_of(optimizer, name):
    return next(group for group in optimizer.param_groups if name in group["param_names"])


def hidden(model, **options):
    routing = fs.Muon.for_model(model, **options).routing
    return {name.removesuffix(".weight") for name, rule in routing.items() if rule == "muon"}


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ({"actor": mlp(12, 32, 18), "critic": mlp(12, 32, 1)}, {"actor.0", "critic.0"}),
        ({"trunk": mlp(12, 32), "mean": nn.Linear(32, 10), "spread": nn.Linear(32, 10)}, {"trunk.0"}),
        ({"trunk": mlp(12, 32), "policy_head": nn.Linear(32, 32), "value_head": nn.Linear(32, 1)}, {"trunk.0"}),
        ({"trunk": mlp(12, 32), "heads": nn.ModuleList([mlp(32, 16, 9), mlp(32, 9)])}, {"trunk.0", "heads.0.0"}),
        ({"classifier": nn.Linear(32, 10), "blocks": nn.ModuleList([mlp(32, 32)])}, {"blocks.0.0"}),
        ({"encoder": mlp(20, 16, 8), "decoder": mlp(8, 16, 20)}, {"encoder.0", "encoder.1", "decoder.0"}),
        ({"fc": nn.Linear(16, 32), "last": nn.Linear(32, 10)}, {"fc"}),
        ({"bias_proj": nn.Linear(16, 16), "to_token": nn.Linear(16, 16), "out": mlp(16, 9)}, {"bias_proj", "to_token"}),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_every_head_and_nothing_else_is_found(parts, expected):
    assert hidden(module(**parts)) == expected


def test_tables_and_gains_are_no_matrices():
    marked = parameter(16, 16)
    marked._no_weight_decay = True
    tables = {"codebook": parameter(16, 16), "latents": parameter(16, 16), "anything": parameter(1, 16, 16)}
    gains = {"gain": parameter(16, 16), "pair_bias": parameter(8, 16, 16), "marked": marked}
    model = module(**tables, **gains, mixing=parameter(16, 16), norm=nn.LayerNorm((16, 16)), body=mlp(16, 16, 9))
    model.body[0].weight._no_weight_decay = True
    optimizer = fs.Muon.for_model(model, 1.0, embedding_lr=2.0, head_lr=3.0, vector_lr=4.0, adamw={"lr": 5.0})
    expected = dict.fromkeys(tables, (False, 2, 0.1)) | {"mixing": (True, 1, 0.1), "body.0.weight": (True, 1, 0)}
    expected |= dict.fromkeys([*gains, "norm.weight", "norm.bias", "body.0.bias", "body.1.bias"], (False, 4, 0))
    expected["body.1.weight"] = (False, 3, 0.1)
    groups = {name: group_of(optimizer, name) for name in optimizer.routing}
    assert {name: (g["use_muon"], g["lr"], g["weight_decay"]) for name, g in groups.items()} == expected


@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.identity(layer, "weight"),
    ],
)
def test_a_parametrised_layer_is_routed_as_the_plain_one(wrap):
    def splits(model):
        optimizer = fs.Muon.for_model(model)
        matrices = [(g, p) for g in optimizer.param_groups for p in g["params"] if p.squeeze().dim() > 1]
        return [(g["use_muon"], g["batched"], g["split"], p.shape) for g, p in matrices]

    model = module(conv=nn.Conv1d(16, 16, 11), qkv=nn.Linear(16, 48), proj=nn.Linear(16, 16), head=nn.Linear(16, 9))
    expected = splits(model)
    for layer in model.children():
        wrap(layer)
    before = copy.deepcopy(model.state_dict())
    assert splits(model) == expected and len(expected) == 4
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)  # no power iteration has run


@pytest.mark.parametrize("scale", ["match_rms_adamw", "original", "spectral_unclamped"])
@pytest.mark.parametrize("name", ["qkv_proj", "query_key_value"])
def test_fused_weights_move_as_their_unfused_twins(name, scale):
    """Four heads of 8 numbers share two of keys and values. query_key_value has each such group's rows together."""

    def fuse(q, k, v):
        groups = 2 if name == "query_key_value" else 1
        return torch.cat([part.unflatten(0, (groups, -1)) for part in (q, k, v)], dim=1).flatten(0, 1)

    attention = module(**{name: nn.Linear(32, 64, bias=False)}, o_proj=nn.Linear(32, 32), num_heads=4)
    fused = getattr(attention, name).weight
    twins = [parameter(rows, 32) for rows in (32, 16, 16)]
    fused.data = fuse(*twins).detach()
    ours = fs.Muon.for_model(attention, 0.1, adjust_lr_fn=scale, ns_dtype="float64")
    reference = fs.Muon(twins, 0.1, adjust_lr_fn=scale, ns_dtype="float64")
    for _ in range(2):
        step_with(reference, gradients := gradients_for(twins))
        fused.grad = fuse(*gradients)
        ours.step()
    torch.testing.assert_close(fused, fuse(*twins), rtol=0, atol=1e-6)


def test_the_routing_prints_as_a_table_and_is_a_mapping():
    attention = module(qkv=nn.Linear(16, 32, bias=False), proj=nn.Linear(16, 16))
    model = module(words=nn.Embedding(50, 16), attention=attention, head=nn.Linear(16, 50, bias=False))
    routing = fs.Muon.for_model(model, overrides={"*.proj.weight": "adamw"}).routing
    assert str(routing).splitlines() == [
        "tensor                 shape    rule   split          decay  reason",
        "attention.qkv.weight   32 x 16  muon   2:1:1 by rows  0.1    fused queries, keys and values",
        "words.weight           50 x 16  adamw  -              0.1    an embedding",
        "attention.proj.weight  16 x 16  adamw  -              0.1    overridden; a hidden matrix",
        "head.weight            50 x 16  adamw  -              0.1    an output layer: it ends 'head'",
        "attention.proj.bias    16       adamw  -              0      a vector",
    ]
    plain = {name: "muon" if "qkv" in name else "adamw" for name, _ in model.named_parameters()}
    assert isinstance(routing, dict) and routing == plain == through_a_file(routing)


def test_a_copy_keeps_its_reasons_and_names_no_internal_class():
    optimizer = fs.Muon.for_model(mlp(16, 16, 9), head_lr=0.5)
    assert str(copy.deepcopy(optimizer).routing) == str(optimizer.routing)
    assert b"routing" not in pickle.dumps(optimizer)


def test_a_spec_sets_the_rates():
    optimizer = fs.from_spec(mlp(16, 16, 9), "muon, lr=1, head_lr=2, vector_lr=3, normuon=longer_side")
    assert [group_of(optimizer, name)["lr"] for name in ("0.weight", "1.weight", "0.bias")] == [1, 2, 3]
    assert group_of(optimizer, "0.weight")["normuon"] == "longer_side"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adamw": {"beta2": 0.5}}, "'beta2' in adamw= has no effect.*did you mean 'betas'"),
        ({"adamw": {"learning_rate": 0.5}}, "'learning_rate' in adamw= has no effect"),
        ({"overrides": {"1.weight": {"momentum": 0.5}}}, "'momentum' in the override '1.weight' has no effect.*AdamW"),
        ({"overrides": {"0.weight": {"betas": (0.5, 0.5)}}}, "'betas' in the override '0.weight' has no effect.*Muon"),
        ({"overrides": {"*": "adamw"}}, "AdamW trains everything"),
        ({"embedding_lr": 0.1}, "embedding_lr has no effect"),
        ({"split_heads": True}, "split_heads has no effect"),
    ],
)
@pytest.mark.filterwarnings("ignore:the group key")
def test_an_option_without_effect_warns(options, message):
    with pytest.warns(UserWarning, match=message) as caught:
        fs.Muon.for_model(mlp(16, 16, 9), **options)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("options", [{"head_lr": -1}, {"vector_lr": "fast"}, {"split_heads": 2}], ids=str)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fs.Muon.for_model(mlp(16, 16, 9), **options)


def unfrozen(**group):
    model = module(body=mlp(16, 16, 16), head=nn.Linear(16, 9))
    model.body[0].requires_grad_(False)
    optimizer = fs.Muon.for_model(model, 0.02, vector_lr=0.01)
    optimizer.add_param_group({"params": model.body[0].requires_grad_().parameters(), **group})
    return model, optimizer


def test_a_later_group_is_routed_and_follows_the_last_groups_rate():
    model, optimizer = unfrozen(lr=0.002, weight_decay=0.5)
    matrix, vector = group_of(optimizer, "body.0.weight"), group_of(optimizer, "body.0.bias")
    assert (matrix["use_muon"], matrix["lr"], matrix["weight_decay"]) == (True, 0.002, 0.5)
    assert (vector["use_muon"], vector["lr"], vector["weight_decay"]) == (False, 0.001, 0)
    resumed = unfrozen()[1]
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    for each in (optimizer, copy.deepcopy(optimizer), resumed):
        each.param_groups[-1]["lr"] = 0.5
        assert step_with(each, gradients_for(parameters_of(each))).lr[-2:] == (0.25, 0.5)
    assert optimizer.routing.keys() == dict(model.named_parameters()).keys()


def test_a_later_group_from_outside_the_model():
    optimizer = fs.Muon.for_model(mlp(16, 16, 9))
    optimizer.add_param_group({"params": [parameter(16, 16), parameter(3)]})
    optimizer.add_param_group({"params": parameter(16, 16), "use_muon": False})
    assert list(optimizer.routing.items())[4:] == [("group3.1", "adamw"), ("group3.0", "muon"), ("group5.0", "adamw")]
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="momentum"):
        optimizer.add_param_group({"params": [parameter(16, 16), parameter(3)], "momentum": 7})
    assert snapshot(optimizer) == before
