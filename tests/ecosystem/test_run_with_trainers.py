"""`fusedstep run` on TRL's own SFT script, configured by a YAML file, and on scripts with trainers of their own."""

import json
import sys
from pathlib import Path

import pytest
import torch
from test_run import RUN, call, write
from test_with_trainer_subclasses import TEXTS, language_model, tokenizer

from fusedstep.cli import main

trl = pytest.importorskip("trl")
transformers = pytest.importorskip("transformers")

SFT = str(Path(trl.__file__).parent / "scripts" / "sft.py")
LAUNCHERS = {
    "torchrun": [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *RUN[1:]],
    "accelerate": [sys.executable, "-m", "accelerate.commands.launch", "--cpu", *RUN[1:]],
    "python": RUN,
}
RESUME = ["--output_dir", "resumed", "--resume_from_checkpoint", "whole/checkpoint-2"]
REPLACED = "fusedstep: replaced SFTTrainer's optimizer with fusedstep.Muon (muon,state_format=bf16,ema=0.5)"


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    language_model().bfloat16().save_pretrained("model")
    tokenizer().save_pretrained("model")
    Path("data").mkdir()
    Path("data/train.jsonl").write_text("".join(f"{json.dumps({'text': text})}\n" for text in TEXTS))
    source = """
        model_name_or_path: model
        dataset_name: data
        dtype: bfloat16
        output_dir: whole
        optim_args: muon,state_format=bf16,ema=0.5
        learning_rate: 1.0e-3
        max_steps: 4
        save_steps: 2
        logging_steps: 1
        per_device_train_batch_size: 2
        use_cpu: true
        bf16: false
        report_to: none
    """
    return ["--config", write(tmp_path / "sft.yaml", source)]


def said(result):
    assert result.returncode == 0, result.stderr
    return [line[line.index("fusedstep: ") :] for line in result.stderr.splitlines() if "fusedstep: " in line]


def exported(checkpoint):
    assert main(["export", checkpoint, f"{checkpoint}-fp32"]) == 0
    return transformers.AutoModelForCausalLM.from_pretrained(f"{checkpoint}-fp32").state_dict()


def test_trls_script_trains_and_resumes(config, tmp_path):
    """Both runs are in one process, as importing TRL takes far longer than they do."""
    script = f"""
        import gc, runpy, sys
        gc.disable()
        for more in ([], {RESUME}):
            sys.argv += more
            runpy.run_module("trl.scripts.sft", run_name="__main__")
    """
    assert said(call(*RUN, write(tmp_path / "twice.py", script), *config)) == [REPLACED]
    assert_it_has_resumed_exactly()


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_trls_script_under_each_launcher(config, launcher):
    config += ["--ddp_backend", "gloo"] if launcher == "torchrun" else []
    assert said(call(*LAUNCHERS[launcher], SFT, *config)) == [REPLACED]
    assert said(call(*LAUNCHERS[launcher], "-m", "trl.scripts.sft", *config, *RESUME)) == [REPLACED]
    assert_it_has_resumed_exactly()


def assert_it_has_resumed_exactly():
    assert not Path("resumed/checkpoint-2").exists()  # it has not begun anew
    half, whole, resumed = map(exported, ["whole/checkpoint-2", "whole/checkpoint-4", "resumed/checkpoint-4"])
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    key = "model.layers.0.mlp.up_proj.weight"
    assert not whole[key].equal(half[key]) and not whole[key].equal(whole[key].bfloat16().float())
    assert json.loads(Path("whole/checkpoint-4/trainer_state.json").read_text())["log_history"][0]["skipped_steps"] == 0
    assert Path("whole/ema/model.safetensors").exists()


@pytest.mark.slow
def test_every_way_to_make_a_trainer(tmp_path):
    script = """
        import inspect, torch
        from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer
        import fusedstep as fs
        from fusedstep.integrations import FusedTrainer

        class Edited(FusedTrainer, Seq2SeqTrainer):
            pass

        class Grouped(Trainer):
            def create_optimizer(self, model=None):
                cls, keywords = Trainer.get_optimizer_cls_and_kwargs(self.args)
                self.optimizer = cls([{"params": self.model.parameters(), "weight_decay": 0.5}], **keywords)
                return self.optimizer

        def build(cls, ready=False, **options):
            model = torch.nn.Linear(2, 2)
            args = Seq2SeqTrainingArguments("out", use_cpu=True, learning_rate=0.25, report_to="none", **options)
            optimizer = torch.optim.SGD(model.parameters(), 0.25) if ready else None
            trainer = cls(model=model, args=args, optimizers=(optimizer, None))
            assert isinstance(trainer, cls) and isinstance(trainer, FusedTrainer)
            optimizer = trainer.create_optimizer()
            assert type(optimizer) is fs.Lion and optimizer.defaults["lr"] == 0.25

        assert "args" in inspect.signature(Trainer).parameters
        build(Trainer, optim="adafactor")
        build(Seq2SeqTrainer, optim_args="muon")
        build(Edited)
        build(Grouped)
        build(FusedTrainer, ready=True)
    """
    result = call(*RUN, "--optimizer", "lion", write(tmp_path / "train.py", script), cwd=tmp_path)
    assert said(result) == [
        "fusedstep: replaced Trainer's optimizer with fusedstep.Lion (lion)",
        "fusedstep: replaced Seq2SeqTrainer's optimizer with fusedstep.Lion (lion), and left out optim_args (muon)",
        "fusedstep: replaced Edited's optimizer with fusedstep.Lion (lion)",
        "fusedstep: replaced Grouped's optimizer with fusedstep.Lion (lion)",
        "fusedstep: replaced torch.optim.SGD with fusedstep.Lion (lion)",
    ]
    assert "no effect" not in result.stderr
