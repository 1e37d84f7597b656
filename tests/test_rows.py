"""Embedding rows with their own counts, and sparse gradients."""

import math

import pytest
import torch
from oracle import wide
from twin import (
    RULES,
    Twin,
    assert_near,
    bits,
    clones,
    every_dtype,
    gradients_for,
    on_cpu_backends,
    parameter,
    skips_quietly,
    snapshot,
    step_with,
    through_a_file,
)

import fusedstep as fs

ADAM_FAMILY = ["BertAdam", "Adam", "AdamW"]
SPARSE = [*ADAM_FAMILY, "SGD", "Adagrad"]
VISITS = [[1, 4, 1, 1], [4, 0], [], [6, 4, 1, 6]]  # rows 2, 3 and 5 never come


def sparse(table, rows):
    values = torch.randn(len(rows), *table.shape[1:]).to(table.device, table.dtype)
    indices = torch.tensor([rows], dtype=torch.int64, device=table.device)
    return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)


def embedding(name, table, backend, **options):
    return Twin(name, [{"params": [table], "is_embedding": True}], backend, **RULES[name] | options)


@on_cpu_backends
@every_dtype
@pytest.mark.parametrize("name", ADAM_FAMILY)
def test_only_rows_with_a_gradient_move_each_by_its_own_count(name, dtype, backend):
    table = parameter(7, 19, dtype=dtype)
    twin, before = embedding(name, table, backend, clip=2.0), bits(table[[2, 3, 5]])
    for rows in VISITS:
        twin.step([sparse(table, rows).to_dense()])
    assert bits(table[[2, 3, 5]]) == before


@pytest.mark.parametrize("shape", [(7,), (7, 2, 3), (7, 0)], ids=str)
def test_rows_of_any_shape(shape, backend, device):
    table = parameter(*shape, device=device)
    twin = embedding("BertAdam", table, backend, t_total=10, max_grad_norm=1.0)
    for rows in VISITS[:2]:
        twin.step([sparse(table, rows).to_dense()])


def test_one_nonzero_entry_moves_its_whole_row(backend, device):
    table = parameter(3, 40, device=device)
    twin, gradient = embedding("BertAdam", table, backend), torch.zeros_like(table)
    gradient[0, 39], gradient[1], gradient[2, 0] = 1e-30, -0.0, -1
    twin.step([gradient])
    assert twin.oracle.row_counts[0].flatten().tolist() == [1, 0, 1]


def test_a_rare_words_first_update_is_the_size_of_anyones():
    table = torch.nn.Parameter(torch.zeros(2, 4))
    optimizer = fs.BertAdam([{"params": [table], "is_embedding": True}], lr=0.1, e=1e-9, weight_decay=0)
    for row in [0] * 30 + [1]:
        step_with(optimizer, [torch.zeros(2, 4).index_fill_(0, torch.tensor(row), 0.1)])
    torch.testing.assert_close(table[1], torch.full((4,), -0.1))


@on_cpu_backends
@every_dtype
@pytest.mark.parametrize("name", SPARSE)
def test_sparse_gradients_touch_only_their_rows(name, dtype, backend):
    table, dense = params = [parameter(7, 19, dtype=dtype), parameter(5, dtype=dtype)]
    twin, before = Twin(name, params, backend, {"stats": True}, **RULES[name], clip=2.0), bits(table[[2, 3, 5]])
    for rows in VISITS:
        stats = twin.step([sparse(table, rows), *gradients_for([dense])]).tensors["group0.0"]
        grad_norm, _, update_norm = twin.outcome.tensors[0]
        assert (stats.grad_norm, stats.update_norm) == pytest.approx((grad_norm, update_norm), rel=1e-4)
    assert bits(table[[2, 3, 5]]) == before


def test_tables_of_different_widths_step_together(backend, device):
    tables = [parameter(7, width, device=device) for width in (5, 130, 64)]
    twin = Twin("SGD", tables, backend, lr=0.1, clip=("tensor", 1.0))
    for rows in VISITS:
        twin.step([sparse(table, rows) for table in tables])


@on_cpu_backends
def test_the_weight_norm_of_a_sparse_step_is_the_whole_tables(backend):
    table = parameter(7, 19)
    twin = Twin("Adam", [table], backend, {"stats": True}, lr=0.1)
    stats = twin.step([sparse(table, [1, 4])]).tensors["group0.0"]
    assert stats.weight_norm == pytest.approx(twin.outcome.tensors[0][1], rel=1e-6)


@pytest.mark.parametrize("clip", [("value", 0.5), ("tensor", 1.0), ("global", 3.0, 1)], ids=str)
def test_duplicates_are_summed_before_clipping(clip, backend, device):
    table = parameter(7, 5, device=device)
    twin = Twin("SGD", [table], backend, lr=0.1, clip=clip)
    twin.step([sparse(table, [3, 3, 0, 3])])
    twin.step([sparse(table, [3, 3, 0, 3]).coalesce()])


@on_cpu_backends
@pytest.mark.parametrize("name", ADAM_FAMILY)
@pytest.mark.parametrize("is_embedding", [False, True])
@pytest.mark.parametrize("kinds", ["dsds", "sdsd"])
def test_dense_and_sparse_gradients_in_turn(kinds, is_embedding, name, backend):
    table = parameter(7, 5)
    twin = Twin(name, [{"params": [table], "is_embedding": is_embedding}], backend, **RULES[name])
    for kind, rows in zip(kinds, VISITS, strict=True):
        twin.step([sparse(table, rows) if kind == "s" else sparse(table, rows).to_dense()])


@on_cpu_backends
@pytest.mark.parametrize("view", [lambda t: t.t(), lambda t: t[:, 2:7]], ids=["transposed", "columns"])
def test_a_strided_table(view, backend):
    table = torch.nn.Parameter(view(torch.randn(8, 8)))
    twin = Twin("AdamW", [table], backend, **RULES["AdamW"])
    for rows in VISITS:
        twin.step([sparse(table, rows)])


def test_sparse_adam_is_torchs_while_every_row_comes_every_time():
    ours, theirs = tables = [torch.nn.Embedding(5, 8, sparse=True, dtype=torch.float64) for _ in range(2)]
    theirs.load_state_dict(ours.state_dict())
    optimizers = fs.Adam(ours.parameters(), lr=0.1, eps_hat=True), torch.optim.SparseAdam(theirs.parameters(), lr=0.1)
    for _ in range(4):
        for table, optimizer in zip(tables, optimizers, strict=True):
            optimizer.zero_grad()
            table(torch.tensor([1, 3, 1])).square().sum().backward()
            optimizer.step()
    assert_near(ours.weight, wide(theirs.weight), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sparse_gradients_accumulate_and_resume_in_mid_window(dtype):
    table = torch.nn.Embedding(7, 4, sparse=True, dtype=dtype)
    twin = Twin("Adam", table.parameters(), "auto", **RULES["Adam"])
    stepper = fs.Stepper(twin.optimizer, accumulate=2, loss_scale=4)
    stepper.optimize(table(torch.tensor([1, 1, 4])).sum(), weight=1)
    stepper.load_state_dict(through_a_file(stepper.state_dict()))
    stepper.optimize(table(torch.tensor([4, 6])).sum(), weight=3)
    mean = torch.tensor([0, 0.5, 0, 0, 1, 0, 0.75])[:, None].expand(7, 4)
    twin.oracle.step([mean.to_sparse(1)])
    twin.check()


@skips_quietly
@pytest.mark.parametrize("kind", ["sparse", "embedding"])
def test_a_skip_and_a_resume_keep_the_row_counts(kind, backend, device):
    table = parameter(7, 5, dtype=torch.bfloat16, device=device)
    twin = Twin("AdamW", [table], backend, {"stats": True}, **RULES["AdamW"])
    twin.optimizer.param_groups[0]["is_embedding"] = twin.oracle.groups[0]["is_embedding"] = kind == "embedding"
    form = torch.Tensor.to_dense if kind == "embedding" else torch.clone
    twin.step([form(sparse(table, [1, 4]))])
    before = snapshot(twin.optimizer)
    assert twin.step([form(sparse(table, [4, 2]) * math.inf)]).reason == "nonfinite"
    assert snapshot(twin.optimizer) == before
    checkpoint = through_a_file(twin.optimizer.state_dict())
    twin.optimizer = twin.build(clones([table]))
    twin.optimizer.load_state_dict(checkpoint)
    twin.step([form(sparse(table, [4, 2]))])


@pytest.mark.parametrize("row", [7, -1, 2**40])
def test_a_row_outside_the_table_is_refused_by_name(row):
    table = parameter(7, 5)
    optimizer, before = fs.Adam([("words", table)]), bits(table)
    with pytest.raises(ValueError, match="words"):
        optimizer.apply_gradients([(sparse(table, [1, row]), table)])
    assert bits(table) == before


@pytest.mark.parametrize("name", [name for name in RULES if name not in SPARSE])
def test_other_rules_refuse_sparse_gradients_by_name(name):
    table = parameter(7, 5)
    with pytest.raises(ValueError, match=r"words.*sparse"):
        step_with(getattr(fs, name)([("words", table)]), [sparse(table, [1])])


def legacy_checkpoint(entry, **group):
    options = {"lr": 0.05, "schedule": "warmup_linear", "warmup": 0.1, "t_total": 9000, "b1": 0.9, "b2": 0.999}
    options |= {"e": 1e-6, "weight_decay": 0.1, "max_grad_norm": 1.0} | group
    return {"state": {140_000_000: entry}, "param_groups": [options | {"params": [140_000_000]}]}, options


def resume_from_legacy(entry, table, backend, **group):
    checkpoint, options = legacy_checkpoint(entry, **group)
    twin = Twin("BertAdam", [{"params": [table], **group}], backend, lr=1.0)
    twin.optimizer.load_state_dict(checkpoint)
    twin.oracle.groups[0].update(options)
    twin.oracle.state[0] = {key: wide(entry[key]) for key in ("next_m", "next_v")}
    twin.oracle.steps = twin.oracle.counts[0] = entry["step"]
    return twin


def test_bert_adams_saved_state_loads(backend, device):
    entry = {"step": 500, "next_m": torch.randn(4, 5), "next_v": torch.rand(4, 5)}
    report = resume_from_legacy(entry, parameter(4, 5, device=device), backend).step()
    assert report.lr[0] == pytest.approx(0.05 * (500 / 9000) / 0.1)


@on_cpu_backends
def test_row_counts_are_recovered_from_the_originals_corrections(backend):
    counts = torch.tensor([0, 1, 7, 600, 900, 4000], dtype=torch.float64)  # 0.9^n underflows in the last two
    entry = {"step": 4000, "next_m": torch.randn(6, 5), "next_v": torch.rand(6, 5), "ones": torch.ones(6)}
    entry |= {"b1_correction": (0.9 ** (counts + 1)).float(), "b2_correction": (0.999 ** (counts + 1)).float()}
    twin = resume_from_legacy(entry, parameter(6, 5), backend, is_embedding=True)
    twin.oracle.row_counts[0] = counts[:, None]
    twin.step()
    state = twin.optimizer.state[twin.params[0]]
    [row_counts] = [value for value in state.values() if value.shape == (6,)]
    assert not row_counts.is_floating_point()
    assert row_counts.tolist() == (counts + 1).tolist()
