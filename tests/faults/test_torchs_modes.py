"""Whatever mode of torch's is on, a public method does what it does without it, or refuses with nothing changed."""

import contextlib
import copy
import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fusedstep as fs
from fusedstep.rules.routing import Router


def trained(cls):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, dtype=torch.bfloat16), torch.nn.BatchNorm1d(8))
    optimizer = cls(model.named_parameters(), lr=0.1, ema=0.5, ema_buffers=model, state_format="int8")
    for _ in range(2):
        step(model, optimizer)
    return model, optimizer


def step(model, optimizer):
    model[1].running_mean += 1
    optimizer.apply_gradients((torch.linspace(-1, 2, p.numel()).view_as(p).to(p), p) for p in model.parameters())


def inside(view, model, optimizer):
    with view:
        return optimizer.export(model)


def prepare(entry):
    """The model, its optimizer, and a call that uses nothing but fusedstep."""
    model, optimizer = trained(fs.AdamWScheduleFree if entry in ("eval", "train") else fs.AdamW)
    weight, value, saved = model[0].weight, torch.full((8, 8), 1 / 3), copy.deepcopy(optimizer.state_dict())
    step(model, optimizer)
    if entry == "train":
        optimizer.eval()
    calls = {
        "eval": lambda: optimizer.eval(),
        "train": lambda: optimizer.train(),
        "predicted": lambda: inside(optimizer.predicted(2), model, optimizer),
        "averaged": lambda: inside(optimizer.averaged(model), model, optimizer),
        "set_master": lambda: optimizer.set_master(weight, value),
        "load_state_dict": lambda: optimizer.load_state_dict(saved),
        "share_memory": lambda: optimizer.share_memory(),
        "master": lambda: optimizer.master(weight),
        "export": lambda: optimizer.export(model, averaged=True),
        "state_dict": lambda: optimizer.state_dict()["state"],
    }
    return model, optimizer, calls[entry]


WRITING = ["eval", "train", "predicted", "averaged", "set_master", "load_state_dict", "share_memory"]
READING = ["master", "export", "state_dict"]


def within(make_context):
    def run(call):
        with make_context():
            return call()

    return run


def around(transform):
    def run(call):
        results = []

        def function(x):
            results.append(call())
            return x.sum()

        transform(function)(torch.ones(2))
        return results[0]

    return run


def compiled(call):
    torch.compiler.reset()
    return torch.compile(lambda x: (x + 1, call()), backend="eager")(torch.ones(2))[1]


MODES = {
    "compile": compiled,
    "inference": within(torch.inference_mode),
    "autocast": within(lambda: torch.autocast("cpu")),
    "meta": within(lambda: torch.device("meta")),
    "grad": around(torch.func.grad),
    "vmap": around(torch.func.vmap),
    "functionalize": around(torch.func.functionalize),
}
FAKE = {"fake": within(FakeTensorMode), "lenient fake": within(lambda: FakeTensorMode(allow_non_fake_inputs=True))}


def outcome(entry, run):
    """The call's result, and where one more step leads."""
    model, optimizer, call = prepare(entry)
    result = copy.deepcopy(found := run(call))
    tensors = torch.utils._pytree.tree_leaves((found, list(optimizer.state.values())))
    assert all(type(tensor) is torch.Tensor and not tensor.is_inference() for tensor in tensors if tensor is not None)
    if entry == "eval":
        result = optimizer.export(model)
        optimizer.train()
    step(model, optimizer)
    return {} if result is None else result, optimizer.export(model), optimizer.state_dict()["state"]


@functools.cache
def ordinary(entry):
    return outcome(entry, within(contextlib.nullcontext))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("entry", WRITING + READING)
def test_a_mode_changes_nothing(entry, mode):
    torch.testing.assert_close(outcome(entry, MODES[mode]), ordinary(entry), rtol=0, atol=0)


@pytest.mark.parametrize("mode", FAKE)
@pytest.mark.parametrize("entry", READING)
def test_reading_under_a_fake_mode_gives_real_values(entry, mode):
    torch.testing.assert_close(outcome(entry, FAKE[mode]), ordinary(entry), rtol=0, atol=0)


@pytest.mark.parametrize("mode", FAKE)
@pytest.mark.parametrize("entry", WRITING)
def test_writing_under_a_fake_mode_is_refused_by_name(entry, mode):
    model, optimizer, call = prepare(entry)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    modes = [group.get("train_mode") for group in optimizer.param_groups]
    with pytest.raises(RuntimeError, match=rf"^{entry}\(\) cannot run under FakeTensorMode"):
        FAKE[mode](call)
    torch.testing.assert_close((model.state_dict(), optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert modes == [group.get("train_mode") for group in optimizer.param_groups]
    assert not optimizer.state[model[0].weight]["step"].is_shared()


def test_the_callers_modes_hold_inside_a_view_and_after_it():
    model, optimizer = trained(fs.AdamW)
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        with optimizer.averaged(model):
            assert torch.empty(1).is_meta and torch.is_autocast_enabled("cpu") and torch.is_inference_mode_enabled()
        assert torch.empty(1).is_meta and torch.is_autocast_enabled("cpu") and torch.is_inference_mode_enabled()
    with FakeTensorMode():
        optimizer.master(model[0].weight)
        assert type(torch.empty(1)) is not torch.Tensor


def test_a_compiled_forward_sees_a_view_at_every_call():
    model, optimizer = trained(fs.AdamW)

    def forward(x):
        with optimizer.predicted(2):
            ahead = model[0](x)
        return ahead, model[0](x)

    function, x = torch.compile(forward, backend="eager"), torch.ones(8, dtype=torch.bfloat16)
    for _ in range(2):
        found = function(x)
        assert not torch.equal(*found)
        torch.testing.assert_close(found, forward(x), rtol=0, atol=0)
        step(model, optimizer)


def test_an_optimizer_can_be_made_and_copied_in_a_compiled_function(monkeypatch):
    def route_model(*args, original=Router.route_model):
        assert not torch.compiler.is_compiling()  # tracing it can overflow the stack
        return original(*args)

    monkeypatch.setattr(Router, "route_model", route_model)
    model = torch.nn.Linear(8, 8)
    optimizer = compiled(lambda: copy.deepcopy(fs.Muon.for_model(model, clip=1.0)))
    params = [param for group in optimizer.param_groups for param in group["params"]]
    assert optimizer.apply_gradients((torch.ones_like(param), param) for param in params).applied


def test_a_view_can_decorate_a_function():
    model, optimizer = trained(fs.AdamW)
    read = optimizer.averaged(model)(lambda: optimizer.master(model[0].weight))
    assert torch.equal(read(), read()) and torch.equal(read(), optimizer.export(model, averaged=True)["0.weight"])


def test_a_tensor_without_values_is_refused_by_name():
    model, optimizer = trained(fs.AdamW)
    weight, before = model[0].weight, optimizer.export(model)
    with FakeTensorMode():
        fake = torch.nn.Parameter(torch.ones(8, 8))
        of_fakes = fs.AdamW([("w", fake)])
        assert of_fakes.state_dict()["state"] == {}
        with pytest.raises(ValueError, match="w is a fake tensor"):
            of_fakes.master(fake)
    with pytest.raises(ValueError, match=r"the value for 0\.weight is a fake tensor"):
        optimizer.set_master(weight, fake)
    for transform in (torch.func.vmap, torch.func.grad, torch.func.functionalize):
        value = torch.ones(2, 8, 8) if transform is torch.func.vmap else torch.ones(8, 8)
        with pytest.raises(ValueError, match=r"the value for 0\.weight belongs to a torch\.func transform"):
            transform(lambda x: optimizer.set_master(weight, x))(value)
    torch.testing.assert_close(optimizer.export(model), before, rtol=0, atol=0)
