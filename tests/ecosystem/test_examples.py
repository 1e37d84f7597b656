"""The examples run as written, at their tiny size, and the adapters need only their own library."""

import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from distributed.world import on_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name, steps):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, "--tiny", "--steps", str(steps)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    with mock.patch.dict(os.environ):  # seed_everything writes to it
        yield run


def test_plain_loop(run, capsys):
    run("plain_loop.py", 30)
    first, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first - 1


def test_trainer_finetune(run):
    pytest.importorskip("accelerate")
    trainer = run("trainer_finetune.py", 15)["trainer"]
    first, *_, last = (entry["loss"] for entry in trainer.state.log_history if "loss" in entry)
    assert last < first - 0.5
    assert trainer.optimizer.optimizer.report.step == 15
    assert trainer.model.dtype is torch.bfloat16


def test_lora(run, tmp_path):
    pytest.importorskip("trl")
    trainer = run("lora.py", 5)["trainer"]
    optimizer = trainer.optimizer.optimizer
    assert (optimizer.report.step, optimizer.defaults["state_format"]) == (5, "bf16")
    assert [len(group["params"]) for group in optimizer.param_groups] == [2, 0]
    [started_at_zero] = (param for name, param in trainer.model.named_parameters() if "lora_B" in name)
    assert started_at_zero.count_nonzero() == started_at_zero.numel()
    assert (tmp_path / "runs/lora/adapter_model.safetensors").exists()


def test_timm_finetune(run, timm, capsys):
    report = run("timm_finetune.py", 40)["optimizer"].report
    first, last = map(float, re.findall(r"loss ([\d.]+)", capsys.readouterr().out))
    assert last < first / 2 and min(report.lr) < max(report.lr)


def test_the_recipes_quote_the_examples():
    page = (EXAMPLES.parent / "docs" / "recipes.md").read_text(encoding="utf-8")
    quotes = re.findall(r"<!-- from: (\S+) -->\n```python\n(.*?)```", page, re.DOTALL)
    assert [name for name, _ in quotes] == ["lora.py", "timm_finetune.py"]
    for name, quote in quotes:
        assert quote in (EXAMPLES / name).read_text(encoding="utf-8")


def test_lightning_module(run):
    pytest.importorskip("lightning")
    metrics = run("lightning_module.py", 30)["trainer"].callback_metrics
    assert metrics["loss"] < 4.5  # guessing gives log(256) = 5.5
    assert metrics["skipped_steps"] == 0 < metrics["grad_norm"]


def import_without_the_libraries():
    libraries = ["transformers", "accelerate", "lightning", "pytorch_lightning", "timm"]
    assert sys.modules.keys().isdisjoint([*libraries, "fusedstep.integrations"])
    sys.modules.update(dict.fromkeys(libraries))
    from fusedstep.integrations import FusedStepMixin, register_with_timm  # noqa: F401

    with pytest.raises(ImportError, match="pip install transformers accelerate"):
        from fusedstep.integrations import FusedTrainer  # noqa: F401


def test_the_adapters_need_only_their_own_library():
    on_ranks(1, import_without_the_libraries)
