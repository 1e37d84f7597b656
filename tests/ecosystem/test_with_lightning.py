"""Lightning and Fabric with our optimizers unchanged, and FusedStepMixin."""

import math

import pytest
import torch
from toy_regression import (
    LIMIT,
    LR,
    STEPS,
    Net,
    assert_reaches,
    batches,
    by_norm,
    decay,
    oracle,
    rows,
    schedule_free,
    weights,
)

import fusedstep as fs
from fusedstep.engine.plan import Plan
from fusedstep.integrations import FusedStepMixin

pl = pytest.importorskip("lightning.pytorch")

from lightning import Fabric  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:fusedstep skipped", "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}


class Regression:
    def __init__(self, cls=fs.AdamW, schedule=None, **keywords):
        super().__init__()
        self.net, self.history = Net(), []
        self.make = lambda params: cls(params, LR, weight_decay=0, **keywords)
        self.schedule = schedule or {"interval": "step"}

    def training_step(self, batch, batch_idx):
        return self.net(**batch)["loss"]

    def configure_optimizers(self):
        optimizer = self.make(self.parameters())
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, decay), **self.schedule}]

    def on_train_batch_end(self, *args):  # no super(), as is usual
        self.history.append({key: value.item() for key, value in self.trainer.callback_metrics.items()})

    def logged(self, key):
        return [entry[key] if math.isfinite(entry[key]) else math.nan for entry in self.history]


class Plain(Regression, pl.LightningModule):
    pass


class Fused(Regression, FusedStepMixin, pl.LightningModule):
    pass


def fit(module, data=None, checkpoint=None, package=pl, **options):
    trainer = package.Trainer(**{"max_epochs": 1, "enable_checkpointing": False} | QUIET | options)
    trainer.fit(module, torch.utils.data.DataLoader(data or batches(), batch_size=None), ckpt_path=checkpoint)
    return trainer


def scaler_plugin():
    """What precision="16-mixed" gives on a GPU. Autocast is for another device, so the forward stays in fp32."""
    return pl.plugins.MixedPrecision("16-mixed", "xpu", torch.amp.GradScaler("cpu", init_scale=1024))


@pytest.mark.parametrize("cls", [Plain, Fused])
@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_lightning_reaches_torchs_weights_across_a_resume(tmp_path, cls, algorithm):
    options = {"gradient_clip_val": LIMIT, "gradient_clip_algorithm": algorithm}
    reference, whole, resumed = Plain(torch.optim.AdamW), cls(), cls()
    fit(reference, **options)
    fit(whole, **options)
    fit(cls(), batches()[:3], **options).save_checkpoint(tmp_path / "half.ckpt")
    fit(resumed, batches()[3:], tmp_path / "half.ckpt", max_epochs=2, **options)
    clip = by_norm(LIMIT) if algorithm == "norm" else lambda params: torch.nn.utils.clip_grad_value_(params, LIMIT)
    assert_reaches(whole, oracle(batches(), clip, decay).weights)
    assert_reaches(whole, weights(reference))
    assert weights(resumed).equal(weights(whole))


@pytest.mark.parametrize("cls", [Plain, Fused])
def test_gradient_clip_val_in_bf16_mixed(cls):
    reference, module = Plain(torch.optim.AdamW), cls()
    for each in (reference, module):
        fit(each, precision="bf16-mixed", gradient_clip_val=LIMIT)
    assert_reaches(module, weights(reference))


def test_an_unfrozen_backbone_is_routed_and_all_of_it_gets_the_callbacks_rate():
    class Finetuned(FusedStepMixin, pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = torch.nn.Linear(16, 16)
            self.rest = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Linear(16, 1))

        def training_step(self, batch, index):
            return self.rest(self.backbone(batch)).square().mean()

        def configure_optimizers(self):
            return fs.Muon.for_model(self, 0.01)

    model, unfreeze = Finetuned(), pl.callbacks.BackboneFinetuning(unfreeze_backbone_at_epoch=1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(max_epochs=3, callbacks=[unfreeze], enable_checkpointing=False, accelerator="cpu", **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(4, 16), 4))
    wrapper = model.optimizers()
    assert (wrapper.routing["backbone.weight"], wrapper.routing["backbone.bias"]) == ("muon", "adamw")
    assert "as its group says" not in str(wrapper.routing)
    assert wrapper.report.lr[-2:] == pytest.approx((0.002, 0.002))  # a tenth of the rate, and then doubled


def test_mixed_precision_takes_both_limits_only_with_the_mixin():
    options = {"precision": "bf16-mixed", "gradient_clip_val": LIMIT}
    with pytest.raises(RuntimeError, match="does not allow for gradient clipping"):
        fit(Plain(clip=LIMIT), **options)
    report = fit(Fused(clip=LIMIT), **options).optimizers[0].report
    assert report.clip_factor == pytest.approx(LIMIT / report.grad_norm, rel=1e-5)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_16_bit_weights_resume_bit_for_bit(tmp_path, precision):
    options = {"precision": precision, "gradient_clip_val": LIMIT}
    [whole] = fit(Fused(), **options).optimizers
    fit(Fused(), batches()[:3], **options).save_checkpoint(tmp_path / "half.ckpt")
    [resumed] = fit(Fused(), batches()[3:], tmp_path / "half.ckpt", max_epochs=2, **options).optimizers
    assert resumed.report.step == STEPS
    for name, param in whole.report.parameters.items():
        assert param.element_size() == 2
        assert resumed.master(resumed.report.parameters[name]).equal(whole.master(param))


@pytest.mark.parametrize("limit", [LIMIT, None])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.filterwarnings("ignore:.*autocast", "ignore:.*not available")
def test_a_skip_is_logged_and_holds_the_schedule(tmp_path, monkeypatch, limit, scaled):
    data, first, second = batches(bad=[1, 4]), Fused(), Fused()
    expected = oracle(data, limit and by_norm(limit), decay)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: pytest.fail("an extra pass"))

    def options():
        return {"gradient_clip_val": limit, "plugins": [scaler_plugin()] if scaled else None}

    fit(first, data[:3], **options()).save_checkpoint(tmp_path / "half.ckpt")
    trainer = fit(second, data[3:], tmp_path / "half.ckpt", max_epochs=2, **options())
    assert_reaches(second, expected.weights)
    assert first.logged("skipped_steps") + second.logged("skipped_steps") == [0, 1, 1, 1, 2, 2]
    assert first.logged("grad_norm") + second.logged("grad_norm") == pytest.approx(expected.norms, 1e-5, nan_ok=True)
    if scaled:
        assert trainer.precision_plugin.scaler.get_scale() == 256
        assert trainer.optimizers[0].report.loss_scale == (256 if limit else 1)  # the step did the unscaling


def test_handing_over_does_not_plan_each_step_anew(monkeypatch):
    made, build = [], Plan.__init__
    monkeypatch.setattr(Plan, "__init__", lambda *args, **kwargs: made.append(build(*args, **kwargs)))
    fit(Fused(), gradient_clip_val=LIMIT)
    handed_over = len(made)
    fit(Plain(clip=LIMIT))
    assert len(made) == 2 * handed_over < STEPS


def test_accumulation_and_a_logger(tmp_path):
    data = batches(bad=[2])
    halves = [{key: value.chunk(2)[k] for key, value in batch.items()} for batch in data for k in range(2)]
    module, logger = Fused(), pl.loggers.CSVLogger(tmp_path)
    fit(module, halves, accumulate_grad_batches=2, gradient_clip_val=LIMIT, logger=logger, log_every_n_steps=1)
    assert_reaches(module, oracle(data, by_norm(LIMIT), decay).weights)
    header, *lines = (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().splitlines()
    column = header.split(",").index("skipped_steps")
    assert [float(line.split(",")[column]) for line in lines] == [0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize(("schedule", "ticks"), [({"interval": "epoch"}, 1), ({"interval": "step", "frequency": 3}, 2)])
def test_slower_schedulers_are_not_held(schedule, ticks):
    trainer = fit(Fused(schedule=schedule), batches(bad=[2, 5]))
    assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == ticks


@pytest.mark.parametrize("limit", [None, LIMIT])
def test_the_optimizers_own_clip_stands(limit):
    module = Fused(clip=LIMIT)
    fit(module, gradient_clip_val=limit)
    assert_reaches(module, oracle(batches(), by_norm(LIMIT), decay).weights)


def test_two_different_limits_are_refused():
    module = Fused(clip=2.0)
    with pytest.raises(ValueError, match=rf"gradient_clip_val={LIMIT} .*AdamW has clip=GlobalNorm\(limit=2"):
        fit(module, gradient_clip_val=LIMIT)
    assert weights(module).equal(weights(Net()))


def test_a_torch_optimizer_is_left_to_lightning():
    module = Fused(torch.optim.AdamW)
    fit(module, gradient_clip_val=LIMIT)
    assert_reaches(module, oracle(batches(), by_norm(LIMIT), decay).weights)
    assert module.history[-1] == {}


def every_other_step():
    turns = iter(range(STEPS))
    return lambda params: next(turns) % 2 or by_norm(LIMIT)(params)


def test_a_request_to_clip_holds_for_one_step():
    class Sometimes(Fused):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
            if self.global_step % 2 == 0:
                self.clip_gradients(optimizer, LIMIT)

    module = Sometimes()
    fit(module)
    assert_reaches(module, oracle(batches(), every_other_step(), decay).weights)


def test_manual_optimization_with_several_optimizers():
    class Manual(Fused):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.nets = torch.nn.ModuleList([self.net, Net(), Net()])

        def configure_optimizers(self):
            classes = fs.AdamW, torch.optim.AdamW, fs.AdamW
            optimizers = [
                cls(net.parameters(), LR, weight_decay=0) for cls, net in zip(classes, self.nets, strict=True)
            ]
            return optimizers, [torch.optim.lr_scheduler.LambdaLR(optimizer, decay) for optimizer in optimizers]

        def training_step(self, batch, batch_idx):
            own = batch, batch, batches(bad=[1])[batch_idx]
            for k, (optimizer, scheduler) in enumerate(zip(self.optimizers(), self.lr_schedulers(), strict=True)):
                optimizer.zero_grad()
                self.manual_backward(self.nets[k](**own[k])["loss"])
                if k > 0 or batch_idx % 2 == 0:
                    self.clip_gradients(optimizer, gradient_clip_val=LIMIT, gradient_clip_algorithm="norm")
                optimizer.step()
                self.lr_scheduler_step(scheduler)

    module = Manual()
    fit(module)
    first = oracle(batches(), every_other_step(), decay)
    assert_reaches(module.nets[0], first.weights)
    assert_reaches(module.nets[1], oracle(batches(), by_norm(LIMIT), decay).weights)
    assert_reaches(module.nets[2], oracle(batches(bad=[1]), by_norm(LIMIT), decay).weights)
    assert module.logged("grad_norm/0") == pytest.approx(first.norms, rel=1e-5)
    assert [module.history[-1].get(f"skipped_steps/{k}") for k in range(3)] == [0, None, 1]


class ScheduleFree(Fused):
    def configure_optimizers(self):
        return fs.AdamWScheduleFree(self.parameters(), LR)

    def validation_step(self, batch, batch_idx):
        self.validated[self.global_step] = weights(self)

    def val_dataloader(self):
        self.validated = {}
        return torch.utils.data.DataLoader(batches(count=1), batch_size=None)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
def test_schedule_free_is_validated_saved_and_left_at_its_average(tmp_path):
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    whole, saved, resumed = ScheduleFree(), ScheduleFree(), ScheduleFree()
    fit(whole, val_check_interval=4, num_sanity_val_steps=0, callbacks=[saver], enable_checkpointing=True)
    torch.testing.assert_close(whole.validated, {4: weights(schedule_free(4))}, rtol=0, atol=2e-6)
    assert_reaches(whole, weights(schedule_free(STEPS)))
    saved.load_state_dict(torch.load(tmp_path / "step=3.ckpt", weights_only=True)["state_dict"])
    assert_reaches(saved, weights(schedule_free(3)))
    fit(resumed, batches()[3:], tmp_path / "step=3.ckpt", max_epochs=2, max_steps=STEPS)
    assert weights(resumed).equal(weights(whole))


def test_the_ema_callback_saves_its_average_of_a_schedule_free_run(tmp_path):
    def train(data, **options):
        module, ema = ScheduleFree(), pl.callbacks.EMAWeightAveraging(decay=0.9)
        saver = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        fit(module, data, callbacks=[ema, saver], enable_checkpointing=True, limit_val_batches=0, **options)
        assert weights(module).equal(weights(ema._average_model))
        return module

    whole, saved = train(batches()), ScheduleFree()
    checkpoint = torch.load(tmp_path / f"step={STEPS}.ckpt", weights_only=True)
    saved.load_state_dict(checkpoint["state_dict"])
    assert weights(saved).equal(weights(whole))
    saved.load_state_dict(checkpoint["current_model_state"])
    assert_reaches(saved, weights(schedule_free(STEPS)))
    resumed = train(batches()[3:], checkpoint=tmp_path / "step=3.ckpt", max_epochs=2, max_steps=STEPS)
    assert weights(resumed).equal(weights(whole))


@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_a_schedule_free_run_ends_on_the_swa_callbacks_average(has_batch_norm):
    module, swa = ScheduleFree(), pl.callbacks.StochasticWeightAveraging(LR, swa_epoch_start=2, device="cpu")
    if has_batch_norm:
        module.net.first = torch.nn.Sequential(module.net.first, torch.nn.BatchNorm1d(8))
    fit(module, callbacks=[swa], max_epochs=4, limit_val_batches=0)
    assert_reaches(module, weights(swa._average_model))
    if has_batch_norm:
        linear, norm = module.net.first
        torch.testing.assert_close(norm.running_mean, linear(torch.cat([batch["x"] for batch in batches()])).mean(0))


@pytest.mark.parametrize("cls", [fs.AdamW, fs.AdamWScheduleFree])
def test_the_rate_finder_leaves_no_trace(tmp_path, cls):
    tuned, untuned = Fused(cls), Fused(cls)
    options = {"max_epochs": 1, "gradient_clip_val": LIMIT, "enable_checkpointing": False}
    trainer = pl.Trainer(default_root_dir=tmp_path, **options, **QUIET)
    loader = torch.utils.data.DataLoader(batches(), batch_size=None)
    found = pl.tuner.Tuner(trainer).lr_find(tuned, loader, num_training=5, early_stop_threshold=None, update_attr=False)
    assert len(found.results["lr"]) == 5
    trainer.fit(tuned, loader)
    fit(untuned, **options)
    assert weights(tuned).equal(weights(untuned))


def test_the_batch_size_finder_runs(tmp_path):
    class Sized(Fused):
        batch_size = 2

        def train_dataloader(self):
            return torch.utils.data.DataLoader(rows(batches()), self.batch_size)

    trainer = pl.Trainer(default_root_dir=tmp_path, max_epochs=1, gradient_clip_val=LIMIT, **QUIET)
    assert pl.tuner.Tuner(trainer).scale_batch_size(Sized(), max_trials=2) > 2


def test_prodigys_estimate_is_logged():
    module = Fused(fs.Prodigy)
    assert fit(module).optimizers[0].param_groups[0]["d"] == pytest.approx(module.logged("d")[-1])


def test_the_mixin_serves_pytorch_lightning_too():
    package = pytest.importorskip("pytorch_lightning")
    module = type("Standalone", (Regression, FusedStepMixin, package.LightningModule), {})()
    fit(module, batches(bad=[1]), package=package, gradient_clip_val=LIMIT)
    assert_reaches(module, oracle(batches(bad=[1]), by_norm(LIMIT), decay).weights)
    assert module.logged("skipped_steps")[-1] == 1


def test_a_hidden_mixin_is_refused():
    with pytest.raises(TypeError, match="must list FusedStepMixin before LightningModule"):
        type("Backwards", (pl.LightningModule, FusedStepMixin), {})
    with pytest.raises(RuntimeError, match=r"super\(\).configure_callbacks"):
        fit(type("Forgetful", (Fused,), {"configure_callbacks": lambda self: []})())


@pytest.mark.parametrize("precision", ["32-true", "bf16-true"])
def test_fabric_across_a_resume(tmp_path, precision):
    def train(data, resume=False):
        fabric, net = Fabric(accelerator="cpu", precision=precision), Net()
        # The optimizer is built on fp32 weights, and setup changes their dtype.
        model, optimizer = fabric.setup(net, fs.AdamW(net.parameters(), LR, weight_decay=0, clip=LIMIT))
        state = {"model": model, "optimizer": optimizer}
        if resume:
            fabric.load(tmp_path / "state.ckpt", state)
        twin = Net().to(net.first.weight.dtype).double()
        reference = torch.optim.AdamW(twin.parameters(), LR, weight_decay=0)
        for batch in data:
            optimizer.zero_grad()
            fabric.backward(model(**batch)["loss"])
            optimizer.step()
            for param, other in zip(net.parameters(), twin.parameters(), strict=True):
                other.grad = param.grad.double()
            by_norm(LIMIT)(twin.parameters())
            reference.step()
        fabric.save(tmp_path / "state.ckpt", state)
        assert optimizer.report.applied
        return torch.cat([optimizer.master(param).double().flatten() for param in net.parameters()]), twin

    whole, twin = train(batches())
    assert_reaches(twin, whole)
    train(batches()[:3])
    assert train(batches()[3:], resume=True)[0].equal(whole)
