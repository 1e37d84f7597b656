"""`fusedstep export` gives the masters and the averages that the live optimizer had when its checkpoint was saved."""

import json
import os
import shutil
import sys

import pytest
import torch
import torch.distributed as dist
from distributed.world import on_ranks
from test_trainers_on_ranks import as_under_torchrun, let_accelerate_shard
from test_with_trainer_subclasses import tokenizer
from toy_regression import Net, batches, rows

import fusedstep as fs
from fusedstep.cli import main

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

from safetensors.torch import load_file  # noqa: E402

from fusedstep.integrations import FusedTrainer  # noqa: E402

# Most matrices have one shape, so a wrong order would not show in the shapes.
SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def llama(dtype=torch.bfloat16):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)).to(dtype)


def mixtral():
    """Its files have a tensor for each expert, where the model has one for all."""
    config = transformers.MixtralConfig(**SIZES, num_local_experts=2, experts_implementation="eager")
    return transformers.MixtralForCausalLM(config).bfloat16()


def lora(**options):
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj"], modules_to_save=["model.norm"], **options)
    return peft.get_peft_model(llama(), config, autocast_adapter_dtype=False)


def train(folder, model, spec="ema=0.5", data=None, optimizer=None, **options):
    """Returns the checkpoint, and what the optimizer exports for each value of `averaged`."""
    tokens = torch.randint(16, (8, 4), generator=torch.Generator().manual_seed(0))
    options |= {"max_steps": 2, "per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
    args = transformers.TrainingArguments(folder, optim_args=spec, learning_rate=1e-2, report_to="none", **options)
    trainer = FusedTrainer(
        model=model,
        args=args,
        train_dataset=data or [{"input_ids": row, "labels": row} for row in tokens],
        data_collator=transformers.default_data_collator,
        processing_class=tokenizer(),
        optimizers=(optimizer, None),
    )
    trainer.train()
    ours = trainer.optimizer.optimizer
    views = [False, True] if optimizer or "ema" in spec else [False]
    return folder / "checkpoint-2", {averaged: ours.export(trainer.model, averaged) for averaged in views}


def export(checkpoint, averaged=False, *flags):
    out = checkpoint.with_name(f"averaged-{averaged}")
    assert main(["export", str(checkpoint), str(out), *["--averaged"] * averaged, *flags]) == 0
    return out


def assert_same(found, expected):
    assert all(tensor.dtype in (torch.float32, torch.int64) for tensor in found.values())
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0, check_dtype=False)


def assert_loads_as(out, expected):
    assert_same(transformers.AutoModelForCausalLM.from_pretrained(out).state_dict(), expected)


def assert_loads_as_adapter(out, expected):
    found = peft.PeftModel.from_pretrained(llama(torch.float32), out).state_dict()
    trained = [key for key in expected if ".default" in key]
    assert any(not found[key].equal(found[key].bfloat16().float()) for key in trained)
    assert_same({key: found[key] for key in trained}, {key: expected[key] for key in trained})


@pytest.mark.parametrize(
    ("make", "spec"),
    [
        (llama, "ema=0.5"),
        (llama, "muon,master_weights=compact,state_format=int8"),
        (llama, "master_weights=stochastic"),
        (llama, "adamwschedulefree"),
        (lambda: llama(torch.float16), "adamw"),
        (lambda: llama(torch.float32), "ema=0.5"),
        (mixtral, "ema=0.5"),
    ],
)
def test_a_full_model(tmp_path, make, spec):
    checkpoint, views = train(tmp_path, make(), spec)
    before = (checkpoint / "model.safetensors").read_bytes()
    for averaged, expected in views.items():
        assert_loads_as(out := export(checkpoint, averaged), expected)
    assert (checkpoint / "model.safetensors").read_bytes() == before
    names = "config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json"
    assert sorted(os.listdir(out)) == names.split()


@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter(tmp_path, use_dora):
    checkpoint, views = train(tmp_path, lora(use_dora=use_dora))
    for averaged, expected in views.items():
        assert_loads_as_adapter(export(checkpoint, averaged), expected)


def test_a_model_of_the_users_with_its_own_order_and_averaged_buffers(tmp_path):
    model = Net()
    model.first = torch.nn.Sequential(model.first, torch.nn.BatchNorm1d(8))
    params = [*model.bfloat16().parameters(), torch.ones(1, requires_grad=True)][::-1]
    optimizer = fs.AdamW(params, ema=0.5, ema_buffers=model)
    checkpoint, views = train(tmp_path, model, None, rows(batches()), optimizer)
    for averaged, expected in views.items():
        assert_same(load_file(export(checkpoint, averaged) / "model.safetensors"), expected)


@pytest.mark.parametrize("spec", ["adamw", "muon"])
def test_a_checkpoint_without_the_file_of_names_has_its_order_rebuilt(tmp_path, spec):
    checkpoint, views = train(tmp_path, llama(), spec)
    (checkpoint / "optimizer_names.json").unlink()
    assert_loads_as(export(checkpoint), views[False])


def refusal(capsys, checkpoint, out, *flags):
    capsys.readouterr()
    before = sorted(out.parent.rglob("*"))
    assert main(["export", str(checkpoint), str(out), *flags]) == 1
    assert sorted(out.parent.rglob("*")) == before
    return capsys.readouterr().err.splitlines()[-1]


def partly_frozen():
    model = llama()
    model.model.layers[0].self_attn.q_proj.requires_grad_(False)
    return model


@pytest.mark.parametrize("make", [partly_frozen, lora])
def test_an_order_that_cannot_be_rebuilt_is_refused(tmp_path, capsys, make):
    checkpoint, _ = train(tmp_path, make())
    (checkpoint / "optimizer_names.json").unlink()
    assert "does not name its parameters" in refusal(capsys, checkpoint, tmp_path / "out")


def test_bad_input_and_a_failed_write_leave_nothing(tmp_path, capsys, monkeypatch):
    checkpoint, _ = train(tmp_path, llama(), "adamw")
    out, config = tmp_path / "out", json.loads((checkpoint / "config.json").read_text())
    assert "exists already" in refusal(capsys, checkpoint, checkpoint)
    assert "is not a folder" in refusal(capsys, tmp_path / "none", out)
    assert f"did you mean {checkpoint}?" in refusal(capsys, tmp_path, out)
    assert "has no moving average" in refusal(capsys, checkpoint, out, "--averaged")
    for name, content, words in [
        ("optimizer.pt", "x", "cannot read"),
        ("model.safetensors", "x", "cannot read"),
        ("optimizer_names.json", '{"param_names": [1]}', "are damaged"),
        ("config.json", json.dumps(config | {"num_hidden_layers": 3}), "they differ in model.layers.2"),
        ("config.json", json.dumps(config | {"num_hidden_layers": 10**9}), "above the limit, 4,096"),
    ]:
        damaged = shutil.copytree(checkpoint, tmp_path / "damaged", dirs_exist_ok=True)
        (damaged / name).write_text(content)
        assert words in refusal(capsys, damaged, out)

    def fill_the_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", fill_the_disk)
    assert "No space left" in refusal(capsys, checkpoint, out)


KINDS = [(make, kind) for make in (llama, lora) for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT")]


def train_sharded(folder):
    as_under_torchrun()
    for make, kind in KINDS:
        with let_accelerate_shard(kind):
            checkpoint, views = train(folder / f"{make.__name__}-{kind}", make(), ddp_backend="gloo")
        assert all(hasattr(tensor, "full_tensor") for tensor in views[False].values())
        whole = {key: {name: tensor.full_tensor() for name, tensor in view.items()} for key, view in views.items()}
        if dist.get_rank() == 0:
            torch.save(whole, checkpoint.with_name("expected.pt"))
        sys.modules["accelerate"].state.AcceleratorState._reset_state()


@pytest.mark.slow
def test_checkpoints_of_fsdp2(tmp_path, capsys):
    on_ranks(2, train_sharded, tmp_path)
    for make, kind in KINDS:
        checkpoint = tmp_path / f"{make.__name__}-{kind}" / "checkpoint-2"
        assert (checkpoint / "optimizer_0").is_dir() == ("SHARDED" in kind)
        for averaged, expected in torch.load(checkpoint.with_name("expected.pt")).items():
            (assert_loads_as if make is llama else assert_loads_as_adapter)(export(checkpoint, averaged), expected)

    older = shutil.copytree(tmp_path / "llama-SHARDED_STATE_DICT" / "checkpoint-2", tmp_path / "older" / "checkpoint")
    (older / "optimizer_names.json").unlink()
    config = (older / "config.json").rename(tmp_path / "config.json")
    assert "pass --config" in refusal(capsys, older, tmp_path / "older" / "out")
    expected = torch.load(tmp_path / "llama-SHARDED_STATE_DICT" / "expected.pt")[False]
    assert_loads_as(export(older, False, "--config", str(config)), expected)
    next((older / "optimizer_0").glob("*.distcp")).unlink()
    assert "cannot read" in refusal(capsys, older, tmp_path / "older" / "out", "--config", str(config))
