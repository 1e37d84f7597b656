"""Parts of torch that programs expect of a CUDA device."""

import copy
import io
import pickle

import pytest
import simulator
import torch
from small_kernels import ones
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fusedstep as fs


def assert_like_cpu(function, *inputs):
    found = function(*(x.cuda() for x in inputs))
    assert all(x.is_cuda for x in (found if isinstance(found, list | tuple) else [found]))
    torch.testing.assert_close(found, function(*(x.clone() for x in inputs)), check_device=False)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a[0] @ b[0].T,
        lambda a, b: torch.mm(a[0], b[0], out=a.new_empty(0)),
        lambda a, b: torch.bmm(a.bfloat16(), b.mT.bfloat16(), out=torch.empty_like(a, dtype=torch.bfloat16)),
        lambda a, b: torch.baddbmm(a, a, b, beta=0.5, alpha=2, out=a.new_empty(2, 4, 4).mT),
        lambda a, b: torch._foreach_norm(torch._foreach_lerp([a, b], [b, a], 0.25)),
        lambda a, b: torch._foreach_mul([a, b.double()], a[0, 0, 0]),
        lambda a, b: torch.sort(a.half() * 0.1, dim=1),
        lambda a, b: (a * 100).long() // (b.abs().long() + 1),
        lambda a, b: a[a > b],
        lambda a, b: a.index_put_((b[:, 0, :1].argmax(0),), b[:1], accumulate=True),
        lambda a, b: torch.unique(a.round(), return_counts=True),
        lambda a, b: nn.functional.conv1d(a, b),
        lambda a, b: nn.functional.scaled_dot_product_attention(a, b, b, is_causal=True),
    ],
)
def test_operations_give_what_the_cpu_gives(function):
    assert_like_cpu(function, torch.randn(2, 4, 4), torch.randn(2, 4, 4))


def test_a_product_can_widen_its_result():
    x = torch.randn(4, 4).bfloat16()
    found = torch.mm(x.cuda(), x.cuda(), out_dtype=torch.float32)
    torch.testing.assert_close(found.cpu(), x.float() @ x.float())


def test_square_roots_are_correctly_rounded():
    x = torch.rand(100_000)
    expected, there = torch.from_numpy(x.numpy() ** 0.5), x.cuda()
    assert there.sqrt().cpu().equal(expected)
    torch._foreach_sqrt_([there])
    assert there.cpu().equal(expected)


def test_wrong_arguments_raise_at_once():
    for other, message in ((torch.ones(8), "same device"), (ones().cuda(1), "same device"), (ones(3), "must match")):
        with pytest.raises(RuntimeError, match=message):
            ones() + other
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:2")


def test_random_numbers_come_from_cuda_generators():
    def draw():
        return nn.functional.dropout(torch.randn(100, device="cuda"))

    torch.manual_seed(1)
    host_state, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = draw(), draw()
    torch.cuda.set_rng_state(state)
    assert draw().equal(first)
    assert not second.equal(first)
    assert torch.get_rng_state().equal(host_state)
    a, b = (torch.rand(8, device="cuda", generator=torch.Generator("cuda").manual_seed(5)) for _ in range(2))
    assert a.equal(b)


def test_a_dispatch_mode_sees_only_the_program():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **(kwargs or {}))

    x = ones()
    with Recorder():
        x.mul(2)
        torch.cuda.synchronize()
    assert seen == ["mul.Tensor"]


def test_a_storage_can_be_resized():
    x = ones(1000)
    with simulator.count() as counts:
        x.untyped_storage().resize_(8000)
        total = x.sum()
        x.untyped_storage().resize_(0)
    assert (total.item(), counts.allocated_bytes) == (1000, 512 - 4096)
    with pytest.raises(RuntimeError, match="storage was freed"):
        x.sum()
    x.untyped_storage().resize_(4000)
    assert x.isnan().all()


def through_a_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file, lambda x: pickle.loads(pickle.dumps(x))])
def test_tensors_can_be_saved_and_copied(duplicate):
    x = torch.randn(3, 4, device="cuda:1")
    values = [x.T, x[1].bfloat16(), nn.Parameter(ones()), ones(0), x.relu().to_sparse()]
    torch.testing.assert_close(duplicate(values), values, rtol=0, atol=0)


def test_loading_can_change_the_device():
    assert through_a_file(ones(), map_location="cpu").equal(torch.ones(8))
    assert through_a_file(torch.ones(8), map_location="cuda").equal(ones())


@pytest.mark.parametrize(
    "function",
    [
        lambda s: (s._indices(), s._values()),
        lambda s: s.coalesce().values(),
        lambda s: s.to_dense(),
        lambda s: s + s * 2,
        lambda s: s.clone().add_(s).div_(3),
        lambda s: torch.ones(4, 2, device=s.device).add_(s, alpha=2),
        lambda s: s.to_dense().sparse_mask(s.coalesce()),
        lambda s: s.to_dense().to_sparse(1).half(),
    ],
)
def test_sparse_tensors(function):
    def on_sparse(indices, values):
        return function(torch.sparse_coo_tensor(indices, values, (4, 2), check_invariants=False))

    assert_like_cpu(on_sparse, torch.tensor([[3, 0, 3]]), torch.randn(3, 2))


def test_an_embedding_accumulates_sparse_gradients():
    def gradient(weight, tokens):
        embedding = nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
        for _ in range(2):
            embedding(tokens).square().sum().backward()
        return embedding.weight.grad

    assert_like_cpu(gradient, torch.randn(5, 3), torch.tensor([4, 1, 4]))


@pytest.mark.parametrize("fused", [False, True])
def test_autocast_and_the_gradient_scaler(fused):
    model, scaler = nn.Linear(8, 8).cuda(), torch.amp.GradScaler("cuda", init_scale=2.0**17)
    optimizer, moved = torch.optim.AdamW(model.parameters(), fused=fused), []
    for _ in range(3):
        before = model.bias.clone()
        with torch.autocast("cuda"):
            output = model(ones())
            loss = -output.log_softmax(0)[0]
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not model.bias.equal(before))
    assert (output.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert (moved, scaler.get_scale()) == ([False, True, True], 2.0**16)


def test_a_step_of_fusedstep_matches_torch():
    ours = nn.Parameter(torch.randn(1000, device="cuda"))
    theirs = nn.Parameter(ours.detach().cpu())
    ours.grad = torch.randn_like(ours)
    theirs.grad = ours.grad.cpu()
    with simulator.count() as counts:
        fs.AdamW([ours]).step()
    torch.optim.AdamW([theirs]).step()
    assert counts.launches
    torch.testing.assert_close(ours.cpu(), theirs)
