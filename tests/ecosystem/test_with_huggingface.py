"""Accelerate and Trainer with our optimizers unchanged, and FusedTrainer."""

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

accelerate = pytest.importorskip("accelerate")
transformers = pytest.importorskip("transformers")

from fusedstep.integrations import FusedTrainer  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:fusedstep skipped")


@pytest.fixture
def build(tmp_path):
    def build(cls=FusedTrainer, optimizer=None, data=None, model=None, given=None, **options):
        model = model or Net()
        defaults = {"max_steps": STEPS, "learning_rate": LR, "max_grad_norm": LIMIT, "per_device_train_batch_size": 4}
        quiet = {"logging_steps": 1, "save_steps": 3, "use_cpu": True, "disable_tqdm": True, "report_to": "none"}
        args = transformers.TrainingArguments(
            tmp_path, train_sampling_strategy="sequential", **defaults | quiet | options
        )
        return cls(
            model=model,
            args=args,
            train_dataset=rows(data or batches()),
            eval_dataset=rows(batches(count=1)),
            optimizers=(optimizer and optimizer(model.parameters()), None),
            optimizer_cls_and_kwargs=given,
        )

    return build


def adamw(**keywords):
    return lambda params: fs.AdamW(params, LR, weight_decay=0, **keywords)


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if "loss" in entry]


def test_accelerate_with_accumulation_across_a_resume(tmp_path):
    def train(data, resume=False):
        accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), Net()
        optimizer = adamw(clip=LIMIT)(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, decay)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        if resume:
            accelerator.load_state(tmp_path)
        for batch in data:
            for x, labels in zip(batch["x"].chunk(2), batch["labels"].chunk(2), strict=True):
                with accelerator.accumulate(model):
                    accelerator.backward(model(x, labels)["loss"])
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return model, optimizer

    train(batches()[:3])
    resumed, optimizer = train(batches()[3:], resume=True)
    assert optimizer.optimizer.report.step == STEPS
    assert_reaches(resumed, oracle(batches(), by_norm(LIMIT), decay).weights)
    assert weights(resumed).equal(weights(train(batches())[0]))


WAYS = {
    "instance": {"optimizer": adamw()},
    "class": {"given": (fs.AdamW, {"lr": LR})},
}


@pytest.mark.parametrize("cls", [transformers.Trainer, FusedTrainer])
@pytest.mark.parametrize("way", WAYS)
def test_trainers_reach_torchs_weights_across_a_resume(build, tmp_path, cls, way):
    reference, whole, resumed = build(transformers.Trainer), build(cls, **WAYS[way]), build(cls, **WAYS[way])
    reference.train()
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_reaches(whole.model, weights(reference.model))
    assert_reaches(whole.model, oracle(batches(), by_norm(LIMIT), decay).weights)
    assert weights(resumed.model).equal(weights(whole.model))
    assert logged(whole, "grad_norm") == pytest.approx(logged(reference, "grad_norm"), rel=1e-5)


@pytest.mark.parametrize("cls", [transformers.Trainer, FusedTrainer])
def test_bf16_weights_resume_bit_for_bit(build, tmp_path, cls):
    whole, resumed = (build(cls, adamw(), model=Net().bfloat16()) for _ in range(2))
    whole.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    for ours, theirs in zip(resumed.model.parameters(), whole.model.parameters(), strict=True):
        assert resumed.optimizer.optimizer.master(ours).equal(whole.optimizer.optimizer.master(theirs))


def test_a_run_of_trainer_with_torch_resumes_in_fused_trainer(build, tmp_path):
    reference, resumed = build(transformers.Trainer), build()
    reference.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert_reaches(resumed.model, weights(reference.model))
    assert resumed.state.log_history[-2]["skipped_steps"] == 0


@pytest.mark.parametrize(
    ("options", "cls"),
    [
        (
            {"weight_decay": 0.1, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "warmup_steps": 2},
            fs.AdamW,
        ),
        ({"optim": "adamw_torch", "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}, fs.AdamW),
        ({"optim": "sgd", "optim_args": "momentum=0.9"}, fs.SGD),
        ({"optim": "adagrad"}, fs.Adagrad),
        ({"optim": "rmsprop", "learning_rate": 1e-3}, fs.RMSprop),
        ({"optim": "adafactor"}, transformers.Adafactor),
    ],
)
def test_fused_trainer_builds_the_optimizer_from_the_arguments(build, options, cls):
    reference, trainer = build(transformers.Trainer, **options), build(**options)
    reference.train()
    trainer.train()
    assert type(trainer.optimizer.optimizer) is cls
    assert_reaches(trainer.model, weights(reference.model))
    for key in ("grad_norm", "learning_rate"):
        assert logged(trainer, key) == pytest.approx(logged(reference, key), rel=1e-5)


def test_the_static_method_still_answers_without_a_trainer(build):
    assert FusedTrainer.get_optimizer_cls_and_kwargs(build().args)[0] is fs.AdamW
    assert FusedTrainer.get_optimizer_cls_and_kwargs(build(optim_args="lion").args) == (fs.Lion, {"lr": LR})


@pytest.mark.parametrize(
    ("options", "cls", "expected"),
    [
        ({"optim_args": "state_format=int8"}, fs.AdamW, {"state_format": "int8", "lr": LR, "weight_decay": 0.2}),
        ({"optim_args": " Beta1=0.5, lr=0.25", "adam_beta2": 0.75}, fs.AdamW, {"betas": (0.5, 0.75), "lr": 0.25}),
        ({"optim_args": "lion,weight_decay=0.5"}, fs.Lion, {"betas": (0.9, 0.99), "lr": LR, "weight_decay": 0.5}),
        ({"optim_args": "adam"}, fs.AdamW, {"eps_hat": True, "weight_decay": 0.2}),
        ({"optim_args": "adafactor", "optim": "adafactor"}, fs.Adafactor, {"lr": LR}),
        ({"optim_args": "momentum=0.5,state_format=bf16", "optim": "sgd"}, fs.SGD, {"state_format": "bf16"}),
        ({"optim_args": "amsgrad=true", "given": (fs.Adam, {"eps": 0.5})}, fs.Adam, {"amsgrad": True, "eps": 0.5}),
        ({"optim_args": "muon,master_weights=compact"}, fs.Muon, {"master_weights": "compact", "weight_decay": 0.2}),
        ({"given": (fs.Muon, {"momentum": 0.5})}, fs.Muon, {"momentum": 0.5, "lr": LR}),
        ({"optim_args": "rank=4", "optim": "adafactor"}, transformers.Adafactor, {"lr": LR}),
    ],
)
@pytest.mark.filterwarnings("error:optim_args")
def test_optim_args_is_a_spec(build, options, cls, expected):
    trainer = build(weight_decay=0.2, **options)
    optimizer = trainer.create_optimizer()
    assert type(optimizer) is cls and trainer.create_optimizer() is optimizer
    assert {key: optimizer.param_groups[0][key] for key in expected} == expected
    assert (optimizer.param_groups[-1]["weight_decay"], trainer.args.weight_decay) == (0, 0.2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"optim_args": "state_fromat=int8"}, "optim_args.*did you mean 'state_format'"),
        ({"optim_args": "muno"}, "did you mean 'muon'"),
        ({"optim_args": "state_format=int9"}, "invalid state_format"),
        ({"optim_args": "lr=1,amsgrad"}, "must be key=value"),
        ({"optim_args": "weight_decay=much"}, "invalid weight_decay"),
        ({"optim_args": "state_format=int8", "optim": "adafactor"}, "optim='adafactor' would ignore"),
        ({"optim_args": "spike_guard.sigmas=4", "optim": "adafactor"}, "optim='adafactor' would ignore"),
        ({"optim_args": "lion", "given": (fs.AdamW, {})}, "names Lion, but"),
    ],
)
def test_a_bad_spec_is_refused(build, options, words):
    with pytest.raises(ValueError, match=words):
        build(**options).train()


def test_a_spec_beside_a_ready_optimizer_warns(build):
    with pytest.warns(UserWarning, match="optim_args has no effect"):
        build(optimizer=adamw(), optim_args="state_format=int8").create_optimizer()


def deeper():
    torch.manual_seed(0)
    model = Net()
    model.first = torch.nn.Sequential(model.first, torch.nn.Tanh(), torch.nn.Linear(8, 8))
    return model


def options_by_name(trainer, *keys):
    groups = {id(param): group for group in trainer.create_optimizer().param_groups for param in group["params"]}
    named = [(name, groups[id(param)]) for name, param in trainer.model.named_parameters() if id(param) in groups]
    return {name: tuple(map(group.get, keys)) for name, group in named}


@pytest.mark.parametrize(("key", "rule"), [("params", "muon"), ("optimizer_dict", "muon"), ("params", "soap")])
def test_a_routed_rule_keeps_a_subclasss_groups(build, key, rule):
    class Grouped(transformers.Trainer):
        def get_optimizer_cls_and_kwargs(self, args, model=None):
            cls, keywords = super().get_optimizer_cls_and_kwargs(args, model)
            hidden = {"params": model.first[2].parameters(), "weight_decay": 0.3, "eps": 1e-3}
            return cls, keywords | {key: [hidden, {"params": model.second.weight, "lr": 0.5}]}

    trainer = build(type("Mine", (FusedTrainer, Grouped), {}), model=deeper(), optim_args=rule, weight_decay=0.1)
    found = options_by_name(trainer, f"use_{rule}", "lr", "weight_decay")
    assert found == {
        "first.2.weight": (True, LR, 0.3),
        "first.2.bias": (False, LR, 0.3),
        "second.weight": (False, 0.5, 0.1),
    }
    eps = options_by_name(trainer, "eps")
    assert eps["first.2.bias"] == (1e-3,) != eps["first.2.weight"]
    assert all(param.requires_grad for param in trainer.model.parameters())


def test_muon_decays_what_a_subclass_says(build):
    mine = type("Mine", (FusedTrainer,), {"get_decay_parameter_names": lambda self, model: ["second.bias"]})
    found = options_by_name(build(mine, model=deeper(), optim_args="muon", weight_decay=0.1), "weight_decay")
    assert len(found) == 6 and [name for name, (decay,) in found.items() if decay] == ["second.bias"]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("muon,beta2=0.99", "turns on NorMuon.*adamw.beta2"),
        ("muon,eps=1e-6", "Newton-Schulz.*adamw.eps"),
        ("prodigy", "at 0.05 it will barely move"),
        ("adafactor", "moves far less than transformers'"),
    ],
)
def test_a_spec_that_is_not_what_it_seems_warns(build, spec, words):
    with pytest.warns(UserWarning, match=words):
        build(model=deeper(), optim_args=spec).create_optimizer()


@pytest.mark.filterwarnings("error::UserWarning:fusedstep")
def test_optim_args_reaches_muons_adamw_groups(build):
    spec = "muon,beta2=0.5,adamw.beta2=0.75,adamw.lr=0.5,overrides[second.bias].lr=2"
    found = options_by_name(build(model=deeper(), optim_args=spec, adam_beta1=0.25), "lr", "betas")
    assert (found["second.weight"], found["second.bias"]) == ((0.5, (0.25, 0.75)), (2, (0.25, 0.75)))
    assert found["first.2.weight"][0] == LR


def test_adafactor_with_eps2_of_one_moves_as_far_as_transformers(build):
    ours, theirs = build(optim_args="adafactor,eps2=1"), build(optim="adafactor")
    ours.train()
    theirs.train()
    assert_reaches(ours.model, weights(theirs.model))


def test_prodigy_takes_a_rate_of_one_for_the_default_and_logs_its_estimate(build):
    trainer = build(optim_args="prodigy", learning_rate=transformers.TrainingArguments.learning_rate)
    trainer.train()
    assert logged(trainer, "learning_rate")[0] == 1
    assert logged(trainer, "d")[-1] == trainer.optimizer.param_groups[0]["d"] > 1e-6


@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_average_is_saved_as_a_model(build, tmp_path, save_only_model):
    from safetensors.torch import load_file

    trainer = build(optim_args="ema=0.9", save_only_model=save_only_model)
    trainer.train()
    trainer.save_model()
    for folder, averaged in (("", False), ("ema", True)):
        expected = trainer.optimizer.optimizer.export(trainer.model, averaged=averaged)
        torch.testing.assert_close(load_file(tmp_path / folder / "model.safetensors"), dict(expected), rtol=0, atol=0)
    assert (tmp_path / "checkpoint-3" / "ema").exists() == save_only_model


@pytest.mark.parametrize("cls", [fs.Muon, fs.SOAP])
def test_a_routed_rule_is_routed_and_resumes(build, tmp_path, cls):
    whole, resumed = (build(model=deeper(), optim_args=cls.rule_name) for _ in range(2))
    whole.train()
    assert [name for name, kind in whole.optimizer.optimizer.routing.items() if kind != "adamw"] == ["first.2.weight"]
    model = deeper()
    stepper = fs.Stepper(cls.for_model(model, LR, weight_decay=0, clip=LIMIT, schedule=lambda k: decay(k - 1)))
    for batch in batches():
        stepper.optimize(model(**batch)["loss"])
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert weights(whole.model).equal(weights(model)) and weights(resumed.model).equal(weights(model))


def test_schedule_free_is_evaluated_saved_and_left_at_its_average(build, tmp_path):
    from safetensors.torch import load_file

    options = {"optim_args": "adamwschedulefree", "lr_scheduler_type": "constant", "max_grad_norm": 0}
    whole = build(**options, eval_strategy="steps", eval_steps=2)
    whole.train()
    saved = Net()
    saved.load_state_dict(load_file(tmp_path / "checkpoint-3" / "model.safetensors"))
    assert_reaches(saved, weights(schedule_free(3)))
    assert_reaches(whole.model, weights(schedule_free(STEPS)))
    losses = [entry["eval_loss"] for entry in whole.state.log_history if "eval_loss" in entry]
    assert losses == pytest.approx([schedule_free(k)(**batches()[0])["loss"].item() for k in (2, 4, 6)], rel=1e-5)
    resumed = build(**options, save_strategy="no")
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert weights(resumed.model).equal(weights(whole.model))


def test_a_class_takes_its_missing_rate_from_the_arguments(build):
    given = fs.AdamW, {"eps": 1e-3}
    optimizer = build(given=given, adam_beta2=0.9).create_optimizer()
    assert [optimizer.defaults[key] for key in ("lr", "betas", "eps")] == [LR, (0.9, 0.9), 1e-3]
    assert given[1] == {"eps": 1e-3}


@pytest.mark.parametrize("limit", [LIMIT, 0])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_skip_is_logged_and_holds_the_schedule(build, tmp_path, monkeypatch, limit, scaled):
    data = batches(bad=[1, 4])
    expected = oracle(data, by_norm(limit) if limit else None, decay)
    monkeypatch.setattr(accelerate.Accelerator, "clip_grad_norm_", lambda *_: pytest.fail("an extra pass"))
    for checkpoint in (None, str(tmp_path / "checkpoint-3")):
        trainer = build(data=data, max_grad_norm=limit)
        if scaled:  # what fp16=True does on a GPU
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert_reaches(trainer.model, expected.weights)
        assert logged(trainer, "skipped_steps") == [0, 1, 1, 1, 2, 2]
        assert logged(trainer, "learning_rate") == pytest.approx(expected.rates)
        norms = [norm if math.isfinite(norm) else math.nan for norm in logged(trainer, "grad_norm")]
        assert norms == pytest.approx(expected.norms, rel=1e-5, nan_ok=True)
        assert not scaled or trainer.accelerator.scaler.get_scale() == 256


def test_the_optimizers_own_schedule_shows_in_the_log(build):
    trainer = build(optimizer=adamw(schedule=lambda step: decay(step - 1)), lr_scheduler_type="constant")
    trainer.train()
    assert logged(trainer, "learning_rate") == pytest.approx(oracle(batches(), schedule=decay).rates)


@pytest.mark.parametrize("limit", [0, 1.0, 2.0])
def test_the_optimizers_own_clip_stands_if_nothing_else_was_asked(build, limit):
    trainer = build(optimizer=adamw(clip=2.0), max_grad_norm=limit)
    trainer.train()
    assert_reaches(trainer.model, oracle(batches(), by_norm(2.0), decay).weights)


@pytest.mark.parametrize(
    ("optimizer", "own"),
    [(adamw(clip=2.0), r"AdamW has clip=GlobalNorm\(limit=2"), (lambda p: fs.BertAdam(p, LR), "has max_grad_norm=1.0")],
)
def test_two_different_limits_are_refused(build, optimizer, own):
    trainer = build(optimizer=optimizer)
    with pytest.raises(ValueError, match=rf"max_grad_norm={LIMIT}\).*{own}"):
        trainer.train()
    assert weights(trainer.model).equal(weights(Net()))
    trainer.args.max_grad_norm = 1.0
    trainer.train()
    assert trainer.optimizer.optimizer.report.step == STEPS


def test_the_limit_may_change_between_runs(build):
    trainer = build(data=batches(bad=[1]))
    callbacks = list(trainer.callback_handler.callbacks)
    for limit in (LIMIT, 0.3, 0):
        trainer.args.max_grad_norm = limit
        trainer.train()
        report = trainer.optimizer.optimizer.report
        assert report.clip_factor == pytest.approx(limit / report.grad_norm if limit else 1, rel=1e-5)
        assert logged(trainer, "skipped_steps")[-1] == 1
        assert logged(trainer, "learning_rate") == pytest.approx([LR * decay(k) for k in (0, 1, 1, 2, 3, 4)])
    assert trainer.callback_handler.callbacks == callbacks


def test_an_empty_group_and_frozen_weights(build):
    def biases_only():
        model = Net()
        model.first.weight.requires_grad = model.second.weight.requires_grad = False
        return model

    reference, trainer = build(transformers.Trainer, model=biases_only()), build(model=biases_only())
    reference.train()
    trainer.train()
    assert [len(group["params"]) for group in trainer.optimizer.param_groups] == [0, 2]
    assert_reaches(trainer.model, weights(reference.model))


def test_divergence_names_the_models_tensors(build):
    with pytest.raises(fs.DivergedError, match=r"first\.weight"):
        build(given=(fs.AdamW, {"max_skips": 2}), data=batches(bad=[1, 2])).train()


def test_suspects_go_by_the_models_order_under_the_optimizers_names(build):
    def backwards(params):
        return fs.AdamW(list(zip("abcd", params, strict=True))[::-1])

    trainer = build(optimizer=backwards, data=batches(bad=[0]), max_steps=1)
    trainer.train()
    assert trainer.optimizer.optimizer.report.suspects == tuple("dcba")


def test_a_torch_optimizer_is_left_to_trainer(build):
    trainer = build(optimizer=lambda params: torch.optim.AdamW(params, LR, weight_decay=0))
    trainer.train()
    expected = oracle(batches(), by_norm(LIMIT), decay)
    assert_reaches(trainer.model, expected.weights)
    assert logged(trainer, "grad_norm") == pytest.approx(expected.norms, rel=1e-5)


@pytest.mark.parametrize("flag", ["is_deepspeed_enabled", "is_fsdp_enabled"])
def test_flat_shards_are_refused(build, flag):
    trainer = build()
    setattr(trainer, flag, True)
    with pytest.raises(ValueError, match="DeepSpeed or FSDP1"):
        trainer.train()
