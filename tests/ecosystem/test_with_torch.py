"""What torch's own tools expect of an optimizer."""

import copy

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from toy_regression import LIMIT, LR, STEPS, Net, assert_reaches, batches, by_norm, decay, oracle, weights

import fusedstep as fs


def adamw(model, **keywords):
    return fs.AdamW(model.parameters(), **{"lr": LR, "weight_decay": 0} | keywords)


@pytest.mark.parametrize("clip", [None, LIMIT])
@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler_unscales_skips_and_backs_off(clip, unscale):
    model, data, scaler = Net(), batches(bad=[2]), torch.amp.GradScaler("cpu", init_scale=1024)
    optimizer = adamw(model, clip=clip)
    expected = oracle(data, clip and by_norm(clip))
    for batch in data:
        optimizer.zero_grad()
        scaler.scale(model(**batch)["loss"]).backward()
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_reaches(model, expected.weights)
    assert optimizer.report.grad_norm == pytest.approx(expected.norms[-1], rel=1e-5)
    assert (optimizer.report.step, scaler.get_scale()) == (STEPS - 1, 512)


def test_grad_scaler_with_fp16_gradients():
    param = torch.nn.Parameter(torch.ones(300, dtype=torch.float16))
    twin = torch.nn.Parameter(param.detach().double())
    optimizer, reference = fs.AdamW([param], lr=1e-5), torch.optim.AdamW([twin], lr=1e-5)
    scaler, applied = torch.amp.GradScaler("cpu", init_scale=2**16), []
    for _ in range(STEPS):
        slope = torch.randn(300).half().float() / 4
        slope[0] = 3  # overflows at 2**16 and 2**15
        optimizer.zero_grad()
        scaler.scale((param.float() * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        applied.append(optimizer.report.applied)
        if applied[-1]:
            twin.grad = slope.double()
            reference.step()
    assert applied == [False, False, True, True, True, True]
    assert optimizer.report.loss_scale == scaler.get_scale() == 2**14
    assert optimizer.report.grad_norm == pytest.approx(twin.grad.norm().item(), rel=1e-6)
    torch.testing.assert_close(optimizer.master(param).double(), twin.detach(), rtol=0, atol=5e-7)


SCHEDULERS = {
    "one cycle": lambda o: torch.optim.lr_scheduler.OneCycleLR(o, LR, total_steps=STEPS + 1),
    "cyclic": lambda o: torch.optim.lr_scheduler.CyclicLR(o, LR / 10, LR, step_size_up=2),
    "cosine": lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, STEPS),
    "lambda": lambda o: torch.optim.lr_scheduler.LambdaLR(o, decay),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9})])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_schedulers_across_a_resume(kind, name, options, tensor_lr):
    def build(library, model, lr):
        optimizer = getattr(library, name)(model.parameters(), lr=lr, **options)
        return optimizer, SCHEDULERS[kind](optimizer)

    def train(model, optimizer, scheduler, data):
        for batch in data:
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            scheduler.step()

    twin, model = Net().double(), Net()
    train(twin, *build(torch.optim, twin, LR), batches())
    first, second = (build(fs, model, torch.tensor(LR) if tensor_lr else LR) for _ in range(2))
    train(model, *first, batches()[:3])
    for old, new in zip(first, second, strict=True):
        new.load_state_dict(copy.deepcopy(old.state_dict()))
    train(model, *second, batches()[3:])
    assert_reaches(model, weights(twin))


class Subclass(fs.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("cls", [fs.AdamW, Subclass])
@pytest.mark.parametrize("way", ["step", "apply_gradients", "stepper"])
def test_step_hooks_fire_once_around_the_update(cls, way):
    model, seen = Net(), []
    fs.AdamW(model.parameters())  # torch wraps a class's step when the class is first used
    optimizer, start = cls(model.parameters()), weights(model)

    def hook(name):
        return lambda who, args, kwargs: seen.append((name, who is optimizer, weights(model).equal(start)))

    optimizer.register_step_pre_hook(hook("pre"))
    optimizer.register_step_post_hook(hook("post"))
    with register_optimizer_step_post_hook(hook("global")):
        loss, params = model(**batches()[0])["loss"], list(model.parameters())
        if way == "step":
            loss.backward()
            optimizer.step()
        elif way == "apply_gradients":
            optimizer.apply_gradients(zip(torch.autograd.grad(loss, params), params, strict=True))
        else:
            fs.Stepper(optimizer).optimize(loss)
    assert seen == [("pre", True, True), ("post", True, False), ("global", True, False)]


@pytest.mark.filterwarnings("error")
def test_a_scheduler_sees_the_steppers_steps():
    model = Net()
    optimizer = adamw(model)
    stepper, scheduler = fs.Stepper(optimizer), torch.optim.lr_scheduler.LambdaLR(optimizer, decay)
    for batch in batches():
        stepper.optimize(model(**batch)["loss"])
        scheduler.step()
    assert_reaches(model, oracle(batches(), schedule=decay).weights)


def test_state_dict_hooks():
    model, seen = Net(), []
    optimizer = adamw(model)
    model(**batches()[0])["loss"].backward()
    optimizer.step()
    optimizer.register_state_dict_pre_hook(lambda who: seen.append("saving"))
    optimizer.register_state_dict_post_hook(lambda who, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda who, saved: saved["wrapped"])
    optimizer.register_load_state_dict_post_hook(lambda who: seen.append(who.param_groups[0]["lr"]))
    saved = optimizer.state_dict()
    assert list(saved) == ["wrapped"]
    saved["wrapped"]["param_groups"][0]["lr"] = 0.25
    optimizer.load_state_dict(saved)
    assert seen == ["saving", 0.25]


def test_a_closure_runs_once_with_gradients_on():
    model, losses = Net(), []
    optimizer = adamw(model, clip=LIMIT)
    for batch in batches():

        def closure(batch=batch):
            optimizer.zero_grad()
            losses.append(model(**batch)["loss"])
            losses[-1].backward()
            return losses[-1]

        with torch.no_grad():
            assert optimizer.step(closure) is losses[-1]
    assert len(losses) == STEPS
    assert_reaches(model, oracle(batches(), by_norm(LIMIT)).weights)


@pytest.mark.filterwarnings("ignore:fusedstep skipped")
@pytest.mark.parametrize("with_stepper", [False, True])
def test_a_compiled_training_step(with_stepper):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    model, data, compiler = Net(), batches(bad=[2]), CompileCounterWithBackend("aot_eager")
    optimizer = adamw(model, clip=LIMIT, schedule=lambda step: decay(step - 1))
    stepper = fs.Stepper(optimizer) if with_stepper else None

    @torch.compile(backend=compiler)
    def train_step(batch):
        loss = model(**batch)["loss"]
        if stepper is not None:
            return stepper.optimize(loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for batch in data:
        train_step(batch)
    assert compiler.frame_count == 1  # the model, once
    assert_reaches(model, oracle(data, by_norm(LIMIT), decay).weights)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_a_loop_inside_one_autocast_sees_each_update(backend):
    # Autocast keeps its casts of the weights until it is left, so torch's optimizer needs that cache off.
    def train(model, optimizer, cache):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache):
            for batch in batches():
                optimizer.zero_grad()
                model(**batch)["loss"].backward()
                optimizer.step()

    model, twin = Net(), Net()
    train(model, adamw(model, backend=backend), cache=True)
    train(twin, torch.optim.AdamW(twin.parameters(), LR, weight_decay=0), cache=False)
    assert_reaches(model, weights(twin))
