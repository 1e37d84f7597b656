"""`sum_format`, `offload_sums` and `offload` under Trainer and Lightning."""

from unittest import mock

import pytest
import torch
from toy_regression import LIMIT, LR, Net, assert_reaches, batches, by_norm, decay, oracle, weights

import fusedstep as fs

transformers, pl = pytest.importorskip("transformers"), pytest.importorskip("lightning.pytorch")

from test_with_huggingface import adamw, build, logged  # noqa: E402, F401 (a fixture)
from test_with_lightning import Fused, fit, scaler_plugin  # noqa: E402

from fusedstep.integrations import FusedTrainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:fusedstep skipped", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning", "error:sum_format"
)
HALVES = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}


class NoGradients(transformers.TrainerCallback):
    def on_substep_end(self, *args, model, **kwargs):
        assert all(param.grad is None for param in model.parameters())

    on_pre_optimizer_step = on_substep_end


class ByAttribute(FusedTrainer):
    sum_format = "fp32"


WAYS = {
    "optim_args": {"optim_args": "sum_format=fp32"},
    "class": {"given": (fs.AdamW, {"offload_sums": True})},
    "from_spec": {"optimizer": lambda params: fs.from_spec(params, f"adamw,lr={LR},weight_decay=0,sum_format=fp32")},
    "attribute": {"cls": ByAttribute, "optimizer": adamw()},
}


@pytest.mark.parametrize("way", WAYS)
def test_trainer_frees_the_gradients_and_clips_and_skips_as_before(build, way):  # noqa: F811
    trainer, expected = build(data=batches(bad=[1]), **HALVES, **WAYS[way]), oracle(batches([1]), by_norm(LIMIT), decay)
    trainer.add_callback(NoGradients)
    trainer.train()
    assert_reaches(trainer.model, expected.weights)
    assert logged(trainer, "grad_norm") == pytest.approx(expected.norms, rel=1e-5, nan_ok=True)


def test_rounded_sums_resume_bit_for_bit_in_trainer(build, tmp_path):  # noqa: F811
    whole, resumed = (build(optim_args="sum_format=bf16", **HALVES) for _ in range(2))
    exact = build(**HALVES)
    exact.train()
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert weights(resumed.model).equal(weights(whole.model))
    assert 0 < (weights(whole.model) - weights(exact.model)).abs().max() < LR / 10


def test_a_subclass_that_runs_backward_itself_loses_no_gradient(build):  # noqa: F811
    class Own(ByAttribute):
        training_step = transformers.Trainer.training_step

    trainer = build(Own, **HALVES)
    trainer.train()
    assert_reaches(trainer.model, oracle(batches(), by_norm(LIMIT), decay).weights)


def test_after_training_the_optimizer_reads_grad_again(build):  # noqa: F811
    trainer = build(ByAttribute, adamw())
    trainer.train()
    optimizer = trainer.optimizer.optimizer
    trainer.model(**batches()[0])["loss"].backward()
    optimizer.step()
    assert optimizer.report.applied and trainer.model.first.weight.grad is not None


def test_trainer_refuses_by_name(build):  # noqa: F811
    with pytest.raises(ValueError, match="invalid sum_format: 'int4'"):
        build(optim_args="sum_format=int4").train()
    with pytest.raises(ValueError, match=r"sum_format cannot .* another library's optimizer"):
        build(ByAttribute, torch.optim.AdamW).train()
    scaled, spread = build(ByAttribute), build(optim_args="offload_sums=true")
    scaled.accelerator.scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(ValueError, match=r"sum_format cannot .* GradScaler"):
        scaled.train()
    with mock.patch.object(type(spread.args), "world_size", 2), pytest.raises(ValueError, match="several ranks"):
        spread.train()


class Summed(Fused):
    sum_format = "fp32"

    def on_after_backward(self):
        assert all(param.grad is None for param in self.parameters())


def halves(data):
    return [{key: value.chunk(2)[k] for key, value in batch.items()} for batch in data for k in range(2)]


def test_lightning_frees_the_gradients_across_a_skip_and_a_resume(tmp_path):
    data, options, resumed = batches(bad=[1]), {"gradient_clip_val": LIMIT, "accumulate_grad_batches": 2}, Summed()
    fit(Summed(), halves(data[:3]), **options).save_checkpoint(tmp_path / "half.ckpt")
    resumed.sum_format = None
    resumed.make = lambda params: fs.from_spec(params, f"adamw,lr={LR},weight_decay=0,offload_sums=true")
    fit(resumed, halves(data[3:]), tmp_path / "half.ckpt", max_epochs=2, **options)
    assert_reaches(resumed, oracle(data, by_norm(LIMIT), decay).weights)


def test_lightning_refuses_by_name():
    with pytest.raises(ValueError, match=r"sum_format cannot .* GradScaler"):
        fit(Summed(), plugins=[scaler_plugin()])
    manual = Summed()
    manual.automatic_optimization = False
    manual.configure_optimizers = lambda: manual.make(manual.parameters())
    with pytest.raises(ValueError, match=r"sum_format cannot .* manual optimization"):
        fit(manual)


def test_a_backward_that_raises_in_lightning_leaves_no_hook():
    module = Summed()
    with module.net.first.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        fit(module)
    module.net(**batches()[0])["loss"].backward()
    assert not any(param._post_accumulate_grad_hooks for param in module.parameters())


class Wide(Net):
    """Its state outweighs all that the step keeps on the GPU for itself."""

    def __init__(self):
        super().__init__()
        self.extra = torch.nn.ParameterList(torch.ones(64, 128) for _ in range(24))
        self.size = sum(param.nbytes for param in self.extra)

    def forward(self, x, labels):
        return {"loss": super().forward(x, labels)["loss"] + sum(param.sum() for param in self.extra)}


def peak_of(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.slow
def test_lightning_keeps_offloaded_state_and_sums_on_the_host(tmp_path):
    def train(data, **options):
        module = Summed(offload=True)
        module.net, module.offload_sums = Wide().cuda(), True
        peak = peak_of(lambda: fit(module, data, accelerator="cuda", devices=1, **options))
        assert peak < module.net.size / 2  # the state has twice that size, and the sums have it once
        return module

    train(batches()[:2]).trainer.save_checkpoint(tmp_path / "half.ckpt")
    resumed = train(batches()[2:4], checkpoint=tmp_path / "half.ckpt", max_epochs=2)
    assert_reaches(resumed, oracle(batches()[:4], schedule=decay, model=Wide()).weights)


@pytest.mark.gpu
@pytest.mark.slow
def test_trainer_on_several_ranks_loads_offloaded_state_on_the_host(build, tmp_path):  # noqa: F811
    first, second = (build(model=Wide(), optim_args="offload=true", use_cpu=False, max_steps=3) for _ in range(2))
    first.train()
    second.create_optimizer_and_scheduler(3)
    with mock.patch.object(type(second.args), "world_size", 2):
        assert peak_of(lambda: second._load_optimizer_and_scheduler(str(tmp_path / "checkpoint-3"))) < Wide().size / 2
    torch.testing.assert_close(second.optimizer.state_dict()["state"], first.optimizer.state_dict()["state"])
    assert second.lr_scheduler.last_epoch == 3
