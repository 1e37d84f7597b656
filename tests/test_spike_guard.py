import io
import math
import random

import pytest
import torch

import fusedstep as fs

pytestmark = pytest.mark.filterwarnings("ignore:fusedstep skipped an update")


def guarded(**options):
    return fs.SGD([torch.zeros(1, requires_grad=True)], spike_guard=fs.SpikeGuard(**options))


def reasons(optimizer, norms):
    [weight] = optimizer.param_groups[0]["params"]
    return [optimizer.apply_gradients([(torch.tensor([float(norm)]), weight)]).reason for norm in norms]


def noise(steps, level=1.0):
    generator = random.Random(0)
    return [level * generator.lognormvariate(0, 0.3) for _ in range(steps)]


def held_out_loss(corrupt_at, guard):
    """A small network learns a fixed function. The corrupt batch has its targets in the wrong unit."""
    torch.manual_seed(0)
    truth, inputs = torch.randn(8, 1), torch.randn(151, 64, 8)
    targets = torch.tanh(inputs @ truth / 3) + 0.05 * torch.randn(151, 64, 1)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    stepper = fs.Stepper(fs.Adam(model.parameters(), lr=0.01, spike_guard=guard))
    skipped = []
    for i in range(150):
        loss = torch.nn.functional.mse_loss(model(inputs[i]), targets[i] * (1e4 if i == corrupt_at else 1))
        skipped += [] if stepper.optimize(loss).applied else [i]
    return torch.nn.functional.mse_loss(model(inputs[-1]), targets[-1]).item(), skipped


def test_saves_a_run_from_one_corrupt_batch():
    clean, _ = held_out_loss(None, None)
    harmed, _ = held_out_loss(60, None)
    saved, skipped = held_out_loss(60, fs.SpikeGuard())
    assert skipped == [60]
    assert harmed > 10 * clean
    assert saved < 1.1 * clean
    assert held_out_loss(None, fs.SpikeGuard()) == (clean, [])


def test_a_spike_changes_nothing(backend, device):
    weight = torch.ones(5, device=device, requires_grad=True)
    guard, schedule = fs.SpikeGuard(warmup=3), fs.schedules.WarmupConstant(10)
    optimizer = fs.Adam([weight], lr=1.0, clip=1.0, schedule=schedule, spike_guard=guard, backend=backend)
    for _ in range(3):
        optimizer.apply_gradients([(torch.ones_like(weight), weight)])
    before = [tensor.clone() for tensor in (weight, *optimizer.state[weight].values())]
    report = optimizer.apply_gradients([(torch.full_like(weight, 1e3), weight)])
    assert (report.applied, report.reason, report.step) == (False, "spike", 3)
    torch.testing.assert_close([weight, *optimizer.state[weight].values()], before, rtol=0, atol=0)
    assert optimizer.apply_gradients([(torch.ones_like(weight), weight)]).lr == (0.4,)


def test_the_threshold_is_sigmas_above_the_mean_of_the_window():
    history = [1e-3, 1e-3] + [math.e, 1 / math.e] * 5  # the last ten logs have mean 0 and deviation 1
    for norm, reason in [(math.exp(2.95), None), (math.exp(3.05), "spike"), (1e-9, None)]:
        assert reasons(guarded(sigmas=3, window=10, warmup=12), [*history, norm])[-1] == reason


def test_accepts_everything_in_its_warm_up():
    assert reasons(guarded(warmup=10), [*noise(9), 1e6]) == [None] * 10
    assert reasons(guarded(warmup=10), [*noise(10), 1e6]) == [None] * 10 + ["spike"]


def test_jitter_after_equal_norms_is_no_spike():
    assert reasons(guarded(), [1] * 30 + [1.01]) == [None] * 31


@pytest.mark.parametrize(("norm", "reason"), [(math.nan, "nonfinite"), (math.inf, "nonfinite"), (0, None)])
def test_cannot_be_poisoned(norm, reason):
    norms = [norm, *noise(25), norm, 1.0, 1e3, 1.0]
    assert reasons(guarded(), norms) == [reason, *[None] * 25, reason, None, "spike", None]


def test_spikes_do_not_raise_the_threshold():
    assert reasons(guarded(), noise(25) + [1e3, 1] * 20)[25:] == ["spike", None] * 20


def test_adapts_to_a_lasting_change_and_guards_the_new_level():
    seen = reasons(guarded(), [*noise(30), *noise(40, level=1e3), 1e6])
    assert seen[30:] == ["spike"] * 8 + [None] * 32 + ["spike"]


@pytest.mark.parametrize("cut", [10, 25, 30])  # in the warm-up, after it, amid a run of spikes
def test_resumes_where_it_was(cut):
    norms = [*noise(22), 1e3, *noise(3), *noise(14, level=1e3)]
    first, second, file = guarded(), guarded(), io.BytesIO()
    seen = reasons(first, norms[:cut])
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert seen + reasons(second, norms[cut:]) == reasons(guarded(), norms)


@pytest.mark.parametrize(("key", "value"), [("sigmas", 0), ("sigmas", math.nan), ("window", 1), ("warmup", -1)])
def test_a_bad_option_is_named(key, value):
    with pytest.raises(ValueError, match=f"{key}: {value}"):
        fs.SpikeGuard(**{key: value})
