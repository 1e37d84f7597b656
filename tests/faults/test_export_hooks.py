"""`export` gives what the model's state-dict hooks would make of the masters, or says by name why it cannot."""

import copy

import pytest
import torch
from torch import nn

import fusedstep as fs


def split(module, saved, prefix, _):
    for name, part in zip("qk", saved.pop(prefix + "a.weight").chunk(2), strict=True):
        saved[prefix + name] = part.contiguous()


def rename(module, saved, prefix, _):
    saved[prefix + "other"] = saved.pop(prefix + "a.weight").detach()


def transpose(module, saved, prefix, _):
    saved[prefix + "a.weight"] = saved[prefix + "a.weight"].T.contiguous()


def concatenate(module, saved, prefix, _):
    saved[prefix + "all"] = torch.cat([saved.pop(prefix + name) for name in ("a.weight", "b.weight", "level")])


def merge_from_the_module(module, saved, prefix, _):
    merged = torch.empty(4, 4, dtype=module.a.weight.dtype)
    saved[prefix + "merged"] = nn.Parameter(merged.copy_(module.a.weight.data @ module.b.weight.mT))


def nest(module, saved, prefix, _):
    saved[prefix + "nested"] = {"weights": [module.a.weight], "size": 4}


def keep_the_trained(module, saved, prefix, _):
    for name, param in module.named_parameters():
        if not param.requires_grad:
            del saved[prefix + name]


def use_an_earlier_view(module, saved, prefix, _):
    saved[prefix + "rows"] = module.rows
    saved[prefix + "doubled"] = 2 * module.rows


class Block(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.a = nn.Linear(4, 4, dtype=dtype)
        self.b = nn.Linear(4, 4, bias=False, dtype=dtype)
        self.a.bias.requires_grad_(False)
        self.rows = self.a.weight.data[1:3].T
        self.register_buffer("level", torch.zeros(1, 4))


def train(model, **options):
    optimizer = fs.AdamW(model.named_parameters(), lr=0.01, ema=0.9, **options)
    for _ in range(3):
        for buffer in model.buffers():
            buffer += 1
        optimizer.apply_gradients((torch.randn_like(p), p) for p in model.parameters() if p.requires_grad)
    return optimizer


HOOKS = [split, rename, transpose, concatenate, merge_from_the_module, nest, keep_the_trained, use_an_earlier_view]


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize(
    ("dtype", "averaged"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, True)]
)
def test_a_hook_sees_the_masters(hook, dtype, averaged):
    model, reference = nn.Sequential(Block(dtype)), nn.Sequential(Block(torch.float32))
    optimizer = train(model, ema_buffers=model)
    reference.load_state_dict(optimizer.export(model, averaged))
    before, params = copy.deepcopy(model.state_dict()), list(model.parameters())
    assert not torch.equal(reference[0].a.weight, model[0].a.weight.float())

    reference[0].register_state_dict_post_hook(hook)
    with model[0].register_state_dict_post_hook(hook):
        found = optimizer.export(model, averaged)
    torch.testing.assert_close(found, reference.state_dict(), rtol=0, atol=0)

    for value in found.values():  # the export is a copy, and the model is as it was
        if isinstance(value, torch.Tensor):
            value.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))


def test_a_model_whose_only_weight_is_split_is_exported():
    model = nn.ModuleDict({"a": nn.Linear(4, 4, bias=False, dtype=torch.bfloat16)})
    optimizer = train(model)
    model.register_state_dict_post_hook(split)
    assert torch.equal(optimizer.export(model)["k"], optimizer.master(model.a.weight)[2:])


def test_tied_weights_stay_tied_and_parts_get_memory_of_their_own():
    model = Block(torch.bfloat16)
    model.c = model.b
    optimizer = train(model)
    model.register_state_dict_post_hook(split)
    found = optimizer.export(model)
    assert found["b.weight"] is found["c.weight"]
    assert found["q"].untyped_storage().nbytes() == found["q"].nbytes


def test_a_flat_buffer_under_the_weights_shows_their_masters():
    model, flat = nn.Module(), torch.randn(10).bfloat16()
    model.a, model.b = nn.Parameter(flat[:4].view(2, 2).T), nn.Parameter(flat[6:])
    optimizer = train(model)
    model.register_buffer("flat", flat)
    model.register_buffer("gap", flat[4:6])
    found = optimizer.export(model)
    parts = [optimizer.master(model.a).T.flatten(), flat[4:6], optimizer.master(model.b)]
    assert torch.equal(found["flat"], torch.cat(parts)) and found["gap"].dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda module: module.a.weight.view(torch.uint8), "cannot give made in full precision"),
        (lambda module: module.bits, r"cannot give a\.weight in full precision"),
        (lambda module: module.a.weight @ module.a.bias.new_ones(4), None),
        (lambda module: module.a.weight @ torch.ones(4).bfloat16(), r"cannot pass a\.weight through"),
    ],
    ids=["as bytes", "an earlier view as integers", "a product", "a product with bf16"],
)
def test_what_cannot_be_done_in_full_precision_is_refused_by_name(make, message):
    model = Block(torch.bfloat16)
    model.bits = model.a.weight.data.view(torch.int16)
    optimizer = train(model)
    model.register_state_dict_post_hook(lambda module, saved, *_: saved.update(made=make(module)))
    if message is None:
        assert torch.equal(optimizer.export(model)["made"], optimizer.master(model.a.weight) @ torch.ones(4))
    else:
        with pytest.raises(ValueError, match=message):
            optimizer.export(model)
