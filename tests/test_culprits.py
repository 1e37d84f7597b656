"""A skip names the layer where the trouble began, and `find_nonfinite` does so where the gradients cannot."""

import io
import math
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedstep as fs
from fusedstep.diagnose import suspects

pytestmark = pytest.mark.filterwarnings("ignore:fusedstep skipped an update")
WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def layers(names=None):
    return nn.Sequential(OrderedDict((name, nn.Linear(4, 4)) for name in names or map(str, range(12))))


def spoil_backward(layer, factor=math.nan):
    layer.register_forward_hook(lambda module, x, y: y.register_hook(lambda gradient: gradient * factor) and None)


def loss_of(model):
    return model(torch.ones(2, 4)).square().mean()


def by_kind(named):
    return [{"params": [item for item in named if item[0].endswith(kind)]} for kind in ("bias", "weight")]


ARRANGEMENTS = {
    "one group": lambda named: named,
    "by kind": by_kind,
    "a group each, backwards": lambda named: [{"params": [item]} for item in reversed(named)],
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_the_layer_where_a_nan_was_born_comes_first(arrangement, backend, device):
    model = layers().to(device)
    spoil_backward(model[10])
    optimizer = fs.AdamW(ARRANGEMENTS[arrangement](list(model.named_parameters())), backend=backend)
    model(torch.ones(4, device=device)).sum().backward()
    optimizer.step()
    report = optimizer.report
    assert [name.partition(".")[0] for name in report.suspects] == [str(k // 2) for k in range(21, -1, -1)]
    assert sorted(report.suspects) == sorted(report.nonfinite)
    assert pickle.loads(pickle.dumps(report)).suspects == report.suspects


def test_groups_that_keep_the_models_order_are_merged():
    model = layers(WORDS)
    model.three.bias = model.nine.bias = None
    spoil_backward(model.nine)
    report = fs.Stepper(fs.SGD(by_kind(list(model.named_parameters())))).optimize(loss_of(model))
    assert list(dict.fromkeys(name.partition(".")[0] for name in report.suspects)) == WORDS[8::-1]


def test_groups_that_leave_the_order_open_are_settled_by_how_far_the_nan_came():
    model = nn.Sequential(OrderedDict(embed=nn.Linear(4, 4), blocks=layers(), head=nn.Linear(4, 4)))
    spoil_backward(model.blocks[8])
    named = list(model.named_parameters())
    optimizer = fs.SGD([{"params": named[2:-2]}, {"params": named[:2] + named[-2:]}])
    assert fs.Stepper(optimizer).optimize(loss_of(model)).suspects[0] == "blocks.8.weight"


def test_muon_remembers_its_models_order():
    model = nn.Sequential(OrderedDict(embed=nn.Embedding(4, 8), hidden=nn.Linear(8, 8, False), head=nn.Linear(8, 4)))
    spoil_backward(model.hidden)
    report = fs.Stepper(fs.Muon.for_model(model)).optimize(model(torch.arange(4)).sum())
    assert report.suspects == ("hidden.weight", "embed.weight")


def test_a_stepper_goes_by_its_model_over_all_optimizers():
    model, file = layers(WORDS), io.StringIO()
    spoil_backward(model.eight)
    params = list(model.parameters())[::-1]
    optimizers = [fs.SGD(params[:10], max_skips=2), torch.optim.SGD(params[10:14]), fs.SGD(params[14:], max_skips=2)]
    stepper = fs.Stepper(optimizers, model=model, loggers=[fs.loggers.Console(file=file)])
    with pytest.warns(RuntimeWarning, match=r"in eight\.weight, eight\.bias, seven\.weight.* toward the input"):
        report = stepper.optimize(loss_of(model))
    assert report.suspects == tuple(f"{word}.{kind}" for word in WORDS[7::-1] for kind in ("weight", "bias"))
    assert file.getvalue().endswith("skipped: nonfinite in eight.weight, eight.bias, seven.weight and 13 more\n")
    with pytest.raises(fs.DivergedError, match=r"in eight\.weight") as caught:
        stepper.optimize(loss_of(model))
    assert caught.value.tensors == report.suspects


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.filterwarnings("ignore:Complex modules")
def test_a_nonfinite_weight_comes_first_even_if_it_is_mended_before_the_report_is_read(value, dtype, frozen):
    model = layers().to(dtype)
    model[3].weight.requires_grad_(not frozen).data[1, 2] = value
    stepper = fs.Stepper(fs.SGD(model.named_parameters()))
    with pytest.warns(RuntimeWarning, match=r"weights themselves are non-finite in 3\.weight\."):
        report = stepper.optimize(model(torch.ones(4, dtype=dtype)).abs().square().sum())
    model[3].weight.data.zero_()
    assert (report.suspects[0], report.cause) == ("3.weight", "nonfinite weights in 3.weight")


def test_a_nonfinite_loss_is_not_blamed_on_a_layer():
    model = layers()
    model.insert(8, Apply(lambda x: x * math.nan))
    with pytest.warns(RuntimeWarning, match="loss itself is nan.*cannot tell.*find_nonfinite"):
        report = fs.Stepper(fs.SGD(model.named_parameters())).optimize(loss_of(model))
    assert "cannot tell" in report.cause and "weight" not in report.cause
    loss_of(model).backward()
    with pytest.warns(RuntimeWarning, match="If the loss is not finite.*find_nonfinite"):
        fs.SGD(model.named_parameters()).step()


def test_a_spike_names_the_tensors_that_carry_it():
    params = {name: torch.zeros(1, requires_grad=True) for name in "abcd"}
    guard = fs.SpikeGuard(warmup=3)
    optimizers = [fs.SGD(list(params.items())[k : k + 2], spike_guard=guard, max_skips=2) for k in (0, 2)]
    stepper = fs.Stepper(optimizers)

    def step(*sizes):
        return stepper.optimize(sum(size * param.sum() for size, param in zip(sizes, params.values(), strict=True)))

    assert [step(1, 1, 900, 1).suspects for _ in range(3)] == [()] * 3
    report = step(1, 50, 900, 1)
    assert (report.suspects, report.cause, report.optimizers[1].suspects) == (("b",), "spike in b", ())
    with pytest.raises(fs.DivergedError, match=r"spike, most of it in b, a$") as caught:
        step(40, 50, 900, 1)
    assert caught.value.tensors == ("b", "a")


def test_inside_backward_a_partly_skipped_step_has_suspects(capsys):
    model = layers()
    spoil_backward(model[2])
    stepper = fs.Stepper(fs.SGD(model.named_parameters()), in_backward=True, loggers=[fs.loggers.Console(every=5)])
    assert stepper.optimize(loss_of(model)).applied
    assert "partly skipped: nonfinite in 2.weight, 2.bias" in capsys.readouterr().out


def test_a_healthy_step_looks_for_no_culprit(monkeypatch):
    for name in ("bad_weights", "diagnose"):
        monkeypatch.setattr(suspects, name, lambda *_: pytest.fail("a healthy step paid"))
    model = layers()
    report = fs.Stepper(fs.SGD(model.parameters())).optimize(loss_of(model))
    assert (report.suspects, report.cause) == ((), "")


class Block(nn.Module):
    def __init__(self, before=None, after=None):
        super().__init__()
        self.inner, self.before, self.after = nn.Linear(4, 4), before or torch.clone, after or torch.clone

    def forward(self, x):
        return self.after(self.inner(self.before(x)).relu_())


def root_of_zero(x):
    return x + (x * 0).sqrt()


def with_nan_weight():
    block = Block()
    block.inner.bias.data[0] = math.nan
    return block


@pytest.mark.parametrize(
    ("make", "module", "stage", "words"),
    [
        (lambda: Apply(lambda x: x * math.nan), "2", "forward", "output of 2 (Apply)"),
        (lambda: Apply(lambda x: (x * 0).log()), "2", "forward", "output of 2 (Apply)"),
        (lambda: Block(before=lambda x: x * math.nan), "2", "forward", "2 (Block) passes 2.inner (Linear)"),
        (lambda: Block(after=lambda x: x + math.inf), "2", "forward", "output of 2 (Block)"),
        (with_nan_weight, "2.inner", "forward", "neither is its bias"),
        (lambda: Apply(root_of_zero), "2", "backward", "SqrtBackward0 in 2 (Apply)"),
        (lambda: Block(before=root_of_zero), "2", "backward", "SqrtBackward0 in 2 (Block)"),
        (lambda: Apply(lambda x: checkpoint(Block(root_of_zero), x, use_reentrant=False)), "2", "backward", "Sqrt"),
        (lambda: Apply(lambda x: x.where(x < 99, (x - 99).sqrt())), "2", "backward", "Sqrt"),
    ],
)
def test_a_rerun_names_the_module(make, module, stage, words):
    model = nn.Sequential(Block(), Block(), make(), nn.Linear(4, 4), nn.Linear(4, 4))
    culprit = fs.find_nonfinite(model, lambda: loss_of(model))
    assert (culprit.module, culprit.stage) == (module, stage)
    assert words in str(culprit)


def test_a_rerun_blames_no_module_for_the_batch_or_the_loss():
    model, x = layers(), torch.ones(4)
    for compute, stage in [
        (lambda: model(x * math.nan).sum(), "input"),
        (lambda: (model(x) - math.nan).sum(), "forward"),
        (lambda: root_of_zero(model(x)).sum(), "backward"),
    ]:
        culprit = fs.find_nonfinite(model, compute)
        assert (culprit.module, culprit.stage) == (None, stage)
    with pytest.raises(TypeError, match="must be a function"):
        fs.find_nonfinite(model, model(x).sum())
    with pytest.raises(TypeError, match="must return the loss"):
        fs.find_nonfinite(model, lambda: model(x))


def test_a_mask_of_minus_infinity_is_no_culprit():
    mask = torch.tensor([0, 0, 0, -math.inf])
    model = nn.Sequential(nn.Linear(4, 4), Apply(mask.add), nn.Softmax(-1), nn.Linear(4, 4))
    assert fs.find_nonfinite(model, lambda: loss_of(model)) is None
    model.append(Apply(lambda x: x * math.nan))
    assert fs.find_nonfinite(model, lambda: loss_of(model)).module == "4"


@pytest.mark.parametrize("last", [root_of_zero, lambda x: x * math.nan, lambda x: x[99]])
def test_a_rerun_leaves_no_trace(last):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), Apply(last))
    model[0].weight.grad = torch.ones(4, 4)
    before, generator = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    try:
        with torch.no_grad():
            assert fs.find_nonfinite(model, lambda: loss_of(model)).module == "3"
    except IndexError as error:
        assert "99" in str(error)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert torch.get_rng_state().equal(generator)
    assert model[0].weight.grad.equal(torch.ones(4, 4)) and model[0].bias.grad is None
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
