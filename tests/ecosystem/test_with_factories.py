"""Optimizers that timm's factory and Hydra build."""

import copy
import io

import pytest
import torch
from toy_regression import LIMIT, LR, Net, assert_reaches, batches, by_norm, oracle, weights

import fusedstep as fs
from fusedstep.integrations import register_with_timm


@pytest.fixture
def vit(timm):
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "num_classes": 3}
    return timm.create_model("vit_tiny_patch16_224", **sizes).double()


def train(model, optimizer, scheduler=None):
    generator = torch.Generator().manual_seed(0)
    for step in range(1, 4):
        optimizer.zero_grad()
        model(torch.randn(2, 3, 8, 8, generator=generator).double()).square().mean().backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step(step)
    return weights(model)


@pytest.mark.parametrize("name", ["adamw", "sgd", "lion", "lamb"])
def test_timm_builds_ours_with_layer_wise_decay(timm, vit, name):
    assert f"fs{name}" in register_with_timm()
    results = []
    for opt in (name, f"fs{name}"):
        model = copy.deepcopy(vit)
        optimizer = timm.optim.create_optimizer_v2(model, opt, lr=0.01, weight_decay=0.1, layer_decay=0.5, eps=1e-4)
        assert type(optimizer).__module__.startswith("fusedstep") == (opt != name)
        results.append(train(model, optimizer, timm.scheduler.CosineLRScheduler(optimizer, t_initial=4)))
    moved = (results[0] - weights(vit)).abs()
    # Lion takes the sign of rounding noise for the keys' bias, whose true gradient is zero.
    assert ((results[0] - results[1]).abs() > 1e-6).sum() <= (32 if name == "lion" else 0) < (moved > 1e-5).sum()


def test_our_schedule_keeps_timms_layer_wise_decay(timm, vit):
    register_with_timm()
    options = {"lr": 0.01, "layer_decay": 0.5, "schedule": lambda step: 0.1, "clip": 1.0}
    train(vit, optimizer := timm.optim.create_optimizer_v2(vit, "fsadamw", **options))
    assert sorted(set(optimizer.report.lr)) == pytest.approx([0.001 / 8, 0.001 / 4, 0.001 / 2, 0.001])


def test_timm_builds_every_class(timm, vit):
    names = register_with_timm()
    assert names == register_with_timm() == timm.optim.list_optimizers("fs*")
    built = {type(timm.optim.create_optimizer_v2(vit, name, lr=0.01, foreach=True)) for name in names}
    assert fs.Optimizer not in built
    assert built | {fs.Optimizer} == {
        cls for cls in vars(fs).values() if isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)
    }
    with pytest.raises(ValueError, match="Rprop has no weight decay"):
        timm.optim.create_optimizer_v2(vit, "fsrprop", weight_decay=0.1)


def test_timms_registry_holds_classes_that_take_a_lone_tensor(timm):
    for name in register_with_timm():
        cls, weight = timm.optim.get_optimizer_class(name, bind_defaults=False), torch.ones(4, 4, requires_grad=True)
        assert issubclass(cls, torch.optim.Optimizer)
        [group] = cls([{"params": weight}], 0.25).param_groups
        assert group["lr"] == 0.25 and len(group["params"]) == 1 and group["params"][0] is weight


def test_a_repeated_group_is_saved_as_torch_saves_it():
    """timm's own tests ask this of every optimizer in its registry."""
    saved = []
    for cls in (torch.optim.AdamW, fs.AdamW):
        model = Net()
        optimizer = cls([{"params": model.first.parameters()}, {"params": model.second.parameters()}])
        model(**batches()[0])["loss"].backward()
        optimizer.step()
        optimizer.param_groups.extend(optimizer.param_groups)
        state = optimizer.state_dict()
        saved.append((list(state["state"]), [group["params"] for group in state["param_groups"]]))
    assert saved[0] == saved[1]


def test_timms_one_eps_suits_adafactor(timm, vit):
    register_with_timm()
    assert timm.optim.create_optimizer_v2(vit, "fsadafactor", eps=1e-6).defaults["eps"] == (1e-6, 1e-3)


@pytest.mark.parametrize("rule", ["muon", "soap"])
def test_timms_routed_rules_leave_vectors_and_fallbacks_to_adamw(timm, vit, rule):
    register_with_timm()
    optimizer = timm.optim.create_optimizer_v2(vit, f"fs{rule}", 0.01, layer_decay=0.5, fallback_list=["head.*"])
    hidden = {
        id(param) for group in optimizer.param_groups if group.get(f"use_{rule}", True) for param in group["params"]
    }
    names = {name.split(".")[-2] for name, param in vit.named_parameters() if id(param) in hidden}
    assert names == {"proj", "qkv", "fc1", "fc2"}
    assert not weights(vit).equal(train(vit, optimizer))


CONFIGS = {
    "a class": f"""
        _target_: fusedstep.AdamW
        lr: {LR}
        betas: [0.8, 0.9]
        weight_decay: 0
        clip: {{_target_: fusedstep.clip.GlobalNorm, limit: {LIMIT}}}
        schedule: {{_target_: fusedstep.schedules.WarmupRsqrt, _args_: [1]}}
    """,
    "a spec": f"""
        _target_: fusedstep.from_spec
        spec: adamw,lr={LR},weight_decay=0,clip={LIMIT}
        betas: [0.8, 0.9]
        schedule: {{_target_: fusedstep.schedules.WarmupRsqrt, _args_: [1]}}
    """,
}


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("way", ["partial", "parameters", "groups"])
def test_a_hydra_config_trains_and_saves(config, way):
    hydra, model = pytest.importorskip("hydra"), Net()
    config = pytest.importorskip("omegaconf").OmegaConf.create(CONFIGS[config])
    if way == "partial":
        optimizer = hydra.utils.instantiate(config, _partial_=True)(model.named_parameters())
    else:
        params = model.parameters() if way == "parameters" else [{"params": list(model.parameters())}]
        optimizer = hydra.utils.instantiate(config, params=params, **{"_convert_": "all"} if way == "groups" else {})
    for batch in batches():
        fs.Stepper(optimizer).optimize(model(**batch)["loss"])
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))

    def make(params):
        return torch.optim.AdamW(params, LR, (0.8, 0.9), weight_decay=0)

    assert_reaches(model, oracle(batches(), by_norm(LIMIT), lambda step: (step + 1) ** -0.5, make).weights)
