"""Low-bit state and masters, through the optimizers."""

import copy

import pytest
import torch
from oracle import Oracle
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

import fusedstep as fs

BF16 = torch.bfloat16
ROWS = [("exact", "fp32", 12), ("exact", "bf16", 8), ("compact", "int8", 5.3), ("stochastic", "int8", 4.3)]
FORMATS = [{"master_weights": master, "state_format": state} for master, state, _ in ROWS]
RULES = {
    "AdamW": {"amsgrad": True},
    "SGD": {"momentum": 0.9},
    "Adadelta": {"lr": 1.0},
    "Adagrad": {"initial_accumulator_value": 0.5},
    "Adamax": {},
    "RMSprop": {"momentum": 0.5},
    "Lion": {},
    "NovoGrad": {"lr": 0.5},
    "BertAdam": {},
}


def weights(*shapes, dtype=BF16, device="cpu"):
    torch.manual_seed(1)
    return [Parameter((0.1 * torch.randn(shape)).to(device, dtype)) for shape in shapes]


def run(optimizer, steps, oracle=None):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        torch.manual_seed(step)
        for p in params:
            p.grad = torch.randn(p.shape).to(p)
        optimizer.step()
        if oracle:
            oracle.step([p.grad for p in params])
    return [optimizer.master(p) for p in params]


def size(tensors):
    return sum(t.nbytes for t in tensors)


def assert_unbiased(error, exact):
    """The mean error is within 5 standard errors of 0. Rounding acts on sizes, so it is also taken away from zero."""
    for signed in (error, error * exact.sign()):
        assert signed.mean().abs() < 5 * signed.std() / signed.numel() ** 0.5


@pytest.mark.parametrize(("master", "state", "limit"), ROWS)
def test_bytes_a_parameter(master, state, limit):
    params = weights((503, 768), (768,), (768, 3072), (3072,), (300, 100), (64, 32, 3, 3))
    optimizer = fs.AdamW(params, master_weights=master, state_format=state)
    run(optimizer, [0])
    for entries in (optimizer.state_dict()["state"], optimizer.state):
        arrays = [value for entry in entries.values() for value in entry.values() if value.dim()]
        assert size(params + arrays) / sum(p.numel() for p in params) <= limit


@pytest.mark.parametrize("formats", FORMATS, ids=str)
def test_state_is_made_in_its_final_format_and_a_step_allocates_little(formats):
    class Largest(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                made[result.dtype] = max(made.get(result.dtype, 0), result.numel())
            return result

    [p] = weights((2048, 1024))
    p.grad = torch.ones_like(p)
    optimizer, made = fs.AdamW([p], clip=1.0, **formats), {}
    with Largest():
        optimizer.step()
        assert (made.get(torch.float32, 0) == p.numel()) == (formats["state_format"] == "fp32")
        made.clear()
        optimizer.step()
    assert max(made.values(), default=0) < 100


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize(("dtype", "state"), [(BF16, "int8"), (torch.float16, "bf16")])
def test_every_rule_follows_the_oracle_in_low_bits(name, dtype, state, backend, device):
    params = weights((41, 100), (9,), dtype=dtype, device=device)
    start = params[0].detach().double().cpu()
    options = {"lr": 0.01} | RULES[name]
    optimizer = getattr(fs, name)(params, master_weights="compact", state_format=state, backend=backend, **options)
    oracle = Oracle(name, params, **options)
    found = run(optimizer, range(3), oracle)[0].double().cpu()
    assert optimizer.report.backends == (backend,)
    assert any(
        value.dtype is (torch.int8 if state == "int8" else BF16) for value in optimizer.state[params[0]].values()
    )
    assert (found - oracle.weights[0]).norm() < (0.06 if name == "Lion" else 0.02) * (oracle.weights[0] - start).norm()


@pytest.mark.parametrize("master", ["compact", "stochastic"])
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_updates_far_below_the_last_bit_add_up(master, dtype):
    p = Parameter(torch.full((20000,), 1.5, dtype=dtype))
    p.grad = torch.ones_like(p)
    rate = torch.finfo(dtype).eps / 1024
    optimizer = fs.SGD([p], lr=rate, master_weights=master)
    for _ in range(1000):
        optimizer.step()
    assert (1.5 - optimizer.master(p).double().mean()) / (1000 * rate) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    ("dtype", "master", "state"),
    [
        (BF16, "compact", "int8"),
        (BF16, "stochastic", "int4"),
        (torch.float16, "compact", "int8"),
        (torch.float16, "stochastic", "bf16"),
    ],
    ids=str,
)
def test_rounding_has_no_bias(dtype, master, state):
    """With this many elements, a bias of 1% of the last place shows. All sizes are within every format's reach."""
    start, gradient = ((1 + torch.rand(512, 512)) * torch.randn(512, 512).sign() for _ in range(2))
    exact, rounded = Parameter(start.to(dtype).float()), Parameter(start.to(dtype))
    exact.grad, rounded.grad = gradient.to(dtype).float(), gradient.to(dtype)
    reference = fs.AdamW([exact], lr=0.01, eps=1.0)
    optimizer = fs.AdamW([rounded], lr=0.01, eps=1.0, master_weights=master, state_format=state)
    reference.step()
    optimizer.step()
    assert_unbiased(optimizer.master(rounded).double() - exact.detach(), exact.detach())
    decoded = fs.AdamW([rounded])
    decoded.load_state_dict(optimizer.state_dict())
    for key in ("exp_avg", "exp_avg_sq"):
        moment = reference.state[exact][key]
        assert_unbiased(decoded.state[rounded][key].double() - moment, moment)


@pytest.mark.parametrize("name", ["Adam", "Adamax"])
@pytest.mark.parametrize("scale", [1.0, 1e-15, 1e-30])
@pytest.mark.parametrize("state", ["bf16", "int8"])
def test_an_outlier_throws_no_neighbour(name, scale, state):
    p = Parameter(torch.zeros(64, 128))
    optimizer = getattr(fs, name)([p], lr=1e-3, eps=1e-20, state_format=state)
    for step in range(60):
        p.grad = scale * torch.randn_like(p) * (step < 40)
        p.grad[:32, 0] = scale * 1e6 * (step < 20)
        p.grad[-1] = 0
        before = p.detach().clone()
        optimizer.step()
        assert (p - before).abs().max() < 4e-3
    assert not p[-1].any()


@pytest.mark.parametrize("formats", FORMATS[1:], ids=str)
@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_threads_and_resuming_change_no_bit_but_the_seed_does(formats, dtype):
    def make(seed=0):
        return fs.AdamW(weights((300, 333), (5001,), (600, 8), dtype=dtype), seed=seed, **formats)

    first, threads = make(7), torch.get_num_threads()
    run(first, range(2))
    second = make()
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for p, q in zip(first.param_groups[0]["params"], second.param_groups[0]["params"], strict=True):
        q.data.copy_(p)
    expected = run(first, range(2, 4))
    try:
        torch.set_num_threads(3)
        torch.testing.assert_close(run(second, range(2, 4)), expected, rtol=0, atol=0)
    finally:
        torch.set_num_threads(threads)
    assert not torch.equal(run(make(8), range(4))[0], expected[0])


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("target", FORMATS, ids=str)
@pytest.mark.parametrize("source", [*FORMATS, None], ids=str)
def test_a_checkpoint_loads_into_any_format(source, target, dtype):
    shapes = (50, 100), (4100,)
    params = weights(*shapes, dtype=dtype if source else torch.float32)
    old = fs.AdamW(params, lr=0.01, **source) if source else torch.optim.AdamW(params, lr=0.01)
    for step in range(3):
        torch.manual_seed(step)
        for p in params:
            p.grad = torch.randn_like(p)
        old.step()
    fresh = weights(*shapes, dtype=dtype)
    new = fs.AdamW(fresh, **target)
    new.load_state_dict(old.state_dict())
    for p, q in zip(params, fresh, strict=True):
        q.data.copy_(p)
        before = old.master(p) if source else q.float()
        assert torch.equal(new.master(q), before)
    for p, q in zip(params, fresh, strict=True):
        p.grad = torch.randn_like(q).to(p)
        q.grad = p.grad.to(q)
    old.step()
    new.step()
    assert {key: new.param_groups[0][key] for key in target} == target
    assert ("exp_avg_codes" in new.state[fresh[0]]) == (target["state_format"] == "int8")
    for p, q in zip(params, fresh, strict=True):
        assert (new.master(q) - (old.master(p) if source else p)).abs().mean() < 3e-4  # an update is 4e-3


def test_formats_are_set_by_group_and_may_change_between_steps():
    a, b = weights((64, 64), (64, 64))
    optimizer = fs.AdamW([{"params": [a], "state_format": "int8", "master_weights": "stochastic"}, {"params": [b]}])
    a.grad, b.grad = torch.ones_like(a), torch.ones_like(b)
    optimizer.step()
    assert "exp_avg_codes" in optimizer.state[a]
    assert optimizer.state[b]["exp_avg"].dtype is torch.float32
    master = optimizer.master(b)
    optimizer.param_groups[1].update(state_format="bf16", master_weights="compact", lr=0.0)
    optimizer.step()
    assert optimizer.state[b]["exp_avg"].float().mean() == pytest.approx(0.19, rel=0.01)
    torch.testing.assert_close(optimizer.master(b), master, rtol=2**-15, atol=0)


def test_int8_state_pairs_by_index_in_any_layout_and_with_sparse_gradients():
    plain, turned = (weights((16, 32, 3, 3))[0] for _ in range(2))
    turned.data = turned.data.contiguous(memory_format=torch.channels_last)
    results = [run(fs.AdamW([p], state_format="int8"), range(3))[0] for p in (plain, turned)]
    assert (results[0] - results[1]).abs().mean() < 1e-7

    for backend in ("numba", "torch"):
        [table] = weights((100, 70), dtype=torch.float32)
        optimizer, oracle = fs.Adam([table], state_format="int8", backend=backend), Oracle("Adam", [table])
        for rows in ([3, 99, 3], [0, 3], [99]):
            table.grad = torch.sparse_coo_tensor([rows], torch.randn(len(rows), 70), table.shape, check_invariants=True)
            optimizer.step()
            oracle.step([table.grad])
        torch.testing.assert_close(table.detach().double(), oracle.weights[0], rtol=0, atol=1e-4)


def spread_gradients(kind, step):
    generator = torch.Generator().manual_seed(0)
    mean, unit = 0.3 * torch.randn(64, 64, generator=generator).sign(), torch.rand(64, 64, generator=generator)
    noisy = torch.randn(64, 64) + mean
    if isinstance(kind, float):
        return noisy * kind**-unit
    return {
        "heavy tails": lambda: noisy / torch.rand(64, 64) ** 2,
        "rare rows": lambda: noisy * 1e4**-unit * (torch.rand(64, 1) < 0.01),
        "stopping": lambda: noisy * 1e6**-unit * (unit > step / 1000),
        "constant": lambda: mean * 1e6**-unit,
    }[kind]()


@pytest.mark.parametrize("name", ["Adam", "Adamax"])
@pytest.mark.parametrize("kind", [1e3, 1e4, 1e6, 1e8, "heavy tails", "rare rows", "stopping", "constant"])
def test_no_int8_step_is_twice_fp32s_largest(kind, name):
    params, largest = [Parameter(torch.zeros(64, 64)) for _ in range(2)], torch.zeros(2)
    groups = [{"params": params[:1]}, {"params": params[1:], "state_format": "int8"}]
    optimizer = getattr(fs, name)(groups, eps=1e-20)
    for step in range(1200):
        params[0].grad = params[1].grad = spread_gradients(kind, step)
        optimizer.step()
        largest = largest.maximum(torch.stack([p.detach().abs().max() for p in params]))
        for p in params:
            p.data.zero_()
    assert largest[1] < 2 * largest[0]


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_int4_is_small_follows_the_oracle_and_resumes(name, backend, device):
    options = {"master_weights": "stochastic", "state_format": "int4", "backend": backend, "lr": 0.02}
    params = weights((64, 256), (43, 100), device=device)
    start, oracle = params[0].detach().double().cpu(), Oracle(name, params, lr=0.02)
    found = run(optimizer := getattr(fs, name)(params, **options), range(3), oracle)
    assert optimizer.report.backends == (backend,)
    assert size([params[0], *optimizer.state[params[0]].values()]) / params[0].numel() <= 3.3
    for master, expected in zip(found, oracle.weights, strict=True):
        error = master.double().cpu() - expected
        assert error.square().mean().sqrt() < 0.3 * (oracle.weights[0] - start).std()
        assert_unbiased(error, expected)

    resumed = getattr(fs, name)([Parameter(p.detach().clone()) for p in params], **options)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(run(resumed, [3]), run(optimizer, [3]), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("before", "after"), [("int4", "int8"), ("int8", "int4"), ("int4", "int4"), ("int4", "fp32")])
def test_int4_follows_a_change_of_format_and_layout(before, after, layout):
    [p] = weights((16, 32, 3, 3), dtype=torch.float32)
    gradient = torch.randn_like(p) * torch.logspace(0, 1, 32).view(32, 1, 1)
    optimizer = fs.Adam([p], lr=0.0, betas=(0.5, 0.5), state_format=before)
    for state_format in (before, after, "fp32"):
        optimizer.param_groups[0]["state_format"] = state_format
        p.grad = torch.empty_like(p).copy_(gradient)
        optimizer.step()
        p.data = p.data.contiguous(memory_format=layout)
    assert (optimizer.state[p]["exp_avg"] - 0.875 * gradient).norm() < 0.08 * gradient.norm()


@pytest.mark.parametrize("name", ["Lion", "Muon"])
def test_int4_is_refused_where_it_is_not_known_to_work(name):
    with pytest.raises(ValueError, match=rf"'int4' is refused for {name}.*use 'int8'"):
        getattr(fs, name)(weights((2, 2)), state_format="int4")


def test_saved_int8_state_has_the_same_shapes_in_any_layout():
    """Or a distributed checkpoint of one layout would not load into another."""
    plain, turned = (weights((16, 32, 3, 3))[0] for _ in range(2))
    turned.data = turned.data.contiguous(memory_format=torch.channels_last)
    shapes = []
    for p in (plain, turned):
        run(optimizer := fs.AdamW([p], state_format="int8"), [0])
        shapes.append({key: value.shape for key, value in optimizer.state_dict()["state"][0].items()})
    assert shapes[0] == shapes[1]
