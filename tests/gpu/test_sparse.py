"""Sparse gradients in Triton's kernels. tests/test_rows.py compares them with the oracle."""

import pytest
import torch
from twin import RULES, Twin, clones, parameter, skips_quietly, snapshot, step_with, weights_and_state

import fusedstep as fs

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow


def sparse(table, rows):
    """A third of the entries are zeros, which do not count as a visit to an embedding's row."""
    values = torch.randn(len(rows), *table.shape[1:]).to(table.dtype)
    values[::3] = 0
    indices = torch.as_tensor(rows, dtype=torch.int64)[None]
    return torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False).cuda()


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("Adam", torch.float32, {}),
        pytest.param("SGD", torch.complex64, {"momentum": 0.9}, marks=slow),
        pytest.param("Adagrad", torch.float16, {"state_format": "int8"}, marks=slow),
        pytest.param("AdamW", torch.bfloat16, {"master_weights": "stochastic", "state_format": "int4"}, marks=slow),
    ],
)
def test_the_bits_are_those_of_the_torch_back_end(name, dtype, options):
    """Tables of several widths share a launch. Some steps have no rows, and some have more than the table."""
    tables = [parameter(*shape, dtype=dtype, device="cuda") for shape in [(70, 64), (50,), (40, 144), (60, 75)]]
    group = {"is_embedding": True} if name == "AdamW" else {}
    ours = getattr(fs, name)([{"params": clones(tables)} | group], lr=0.1, **options)
    theirs = getattr(fs, name)([{"params": clones(tables)} | group], lr=0.1, backend="torch", **options)
    for count, idle in [(30, None), (0, None), (200, 2), (1, 0)]:
        gradients = [sparse(x, torch.randint(len(x), (count,))) if k != idle else None for k, x in enumerate(tables)]
        report, expected = step_with(ours, gradients), step_with(theirs, gradients)
        assert report.backends == ("triton",)
        assert report.grad_norm == pytest.approx(expected.grad_norm, rel=1e-6)
        assert weights_and_state(ours) == weights_and_state(theirs)


@slow
def test_many_rows_and_long_ones():
    tables = [parameter(*shape, dtype=torch.float64, device="cuda") for shape in [(3000, 2), (5, 2, 1100)]]
    twin = Twin("Adam", tables, "auto", **RULES["Adam"], clip=1.0)
    for count in (2500, 40):
        gradients = [sparse(table, torch.randint(len(table), (min(count, 9 * len(table)),))) for table in tables]
        assert twin.step(gradients).backends == ("triton",)


@skips_quietly
@pytest.mark.parametrize("row", [7, -1, 2**40])
def test_a_row_outside_the_table_skips_the_step_and_names_the_table(row):
    table = parameter(7, 5, device="cuda")
    optimizer = fs.Adam([("words", table)])
    step_with(optimizer, [sparse(table, [0, 1, 6])])
    before = snapshot(optimizer)
    report = step_with(optimizer, [sparse(table, [2, 1, row, 3])])
    assert (report.reason, report.nonfinite) == ("nonfinite", ("words",))
    assert snapshot(optimizer) == before
    with pytest.raises(ValueError, match="words has an index outside"):
        step_with(fs.Adam([("words", table)], backend="torch"), [sparse(table, [1, row])])


def test_a_capture_is_refused_by_name():
    table = parameter(7, 5, device="cuda")
    optimizer = fs.Adam([("words", table)], capturable=True)
    step_with(optimizer, [sparse(table, [1, 1])])
    with pytest.raises(RuntimeError, match="words is sparse"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
