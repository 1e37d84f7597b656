"""`fusedstep plot` draws what `JsonLines` wrote."""

import json
import math
import sys

import numpy as np
import pytest
import torch

import fusedstep as fs
from fusedstep.cli import log_file, main, plot

pytest.importorskip("matplotlib")
pytestmark = pytest.mark.filterwarnings("error", "ignore:fusedstep skipped an update")
ODD = "_$\\frac{$ 天\x1b\udce9"


@pytest.fixture
def log(tmp_path):
    """Three updates with a skip after the second. The gradients are 3 and 4 times the step's factor."""
    a, b = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    optimizer = fs.SGD([("a", a), (ODD, b)], lr=1 / 64, schedule=lambda step: step, stats=True)
    stepper = fs.Stepper(optimizer, loggers=[fs.loggers.JsonLines(tmp_path / "$x^$.jsonl")])
    for factor in (1, 2, math.nan, 3):
        stepper.optimize((3 * a + 4 * b).sum() * factor)
    return tmp_path / "$x^$.jsonl"


def test_the_panels_hold_the_runs_figures(log):
    loss, rate, norm, tensors, _ = plot.draw(plot.read(log), "title").axes
    losses = [line["loss"] for line in map(json.loads, log.read_text().splitlines()) if line["applied"]]
    for axes, expected in [(loss, losses), (rate, [1 / 64, 2 / 64, 3 / 64]), (norm, [5, 10, 15])]:
        np.testing.assert_allclose(axes.lines[0].get_data(), [[1, 2, 3], expected])
    assert [segment[0, 0] for segment in loss.collections[0].get_segments()] == [2.5]
    np.testing.assert_allclose(tensors.images[0].get_array(), [[3, 6, 9], [4, 8, 12]])


def test_damaged_lines_are_passed_over_with_a_note(log, capsys):
    first, *rest = log.read_bytes().splitlines(keepends=True)
    wrong = [json.dumps(json.loads(first) | fields).encode() for fields in ({"step": "x"}, {"lr": 3}, {"tensors": [1]})]
    damage = [first[:40], b"\xff\x00", b"[]", b"{}", b"[" * 100_000, *wrong, b""]
    log.write_bytes(b"\xef\xbb\xbf" + first + b"\r\n".join(damage) + b"\n" + b"".join(rest))
    assert main(["plot", str(log)]) == 0
    out, err = capsys.readouterr()
    assert "(updates: 3, skips: 1)" in out and "damaged lines 2, 3, 4, 5, 6, 7, 8, 9\n" in err
    assert log.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_a_resumed_run_replaces_the_steps_that_it_repeats(log, capsys):
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join([*lines, lines[1].replace('"grad_norm": 10.0', '"grad_norm": 11.0')]))
    assert [(record.step, record.grad_norm) for record in plot.read(log)] == [(1, 5), (2, 11)]
    assert "replace 3" in capsys.readouterr().err


def test_a_run_that_never_made_an_update(log, tmp_path):
    log.write_text(log.read_text().splitlines()[2])
    assert main(["plot", str(log), "-o", str(tmp_path / "new" / "run.svg")]) == 0
    assert "<svg" in (tmp_path / "new" / "run.svg").read_text(encoding="utf-8")


def test_bad_input_gets_one_line(log, tmp_path, capsys, monkeypatch):
    (tmp_path / "empty").touch()
    (tmp_path / "log.png").write_bytes(log.read_bytes())
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    for arguments, words in [
        ([tmp_path / "none"], "cannot read"),
        ([tmp_path / "empty"], "has no record"),
        ([log, "-o", "a.txt"], "must end in"),
        ([log, "-o", log / "a.png"], "cannot write"),
        ([tmp_path / "log.png"], "is the log itself"),
        ([log], "pip install matplotlib"),
    ]:
        assert main(["plot", *map(str, arguments)]) == 1
        [line] = capsys.readouterr().err.splitlines()
        assert words in line


def write(path, *records):
    usual = {"step": 1, "applied": True, "grad_norm": 1.0, "lr": [1e-3], "loss": 1.0}
    path.write_text("".join(f"{json.dumps(usual | record)}\n" for record in records))
    return path


def test_a_step_may_be_spelt_as_a_float_and_a_refusal_says_why(tmp_path, capsys):
    assert [record.step for record in plot.read(write(tmp_path / "a", {"step": 1.0}, {"step": 2e0}))] == [1, 2]
    assert main(["plot", str(write(tmp_path / "b", {"step": 1.5}))]) == 1
    assert "line 1 is no record of a step (invalid step: 1.5" in capsys.readouterr().err


@pytest.mark.parametrize("sizes", [(1e-320, 1e308), (5e-324, 5e-324), (1e308, 1e308), (-1e308, 0)])
def test_extreme_numbers_are_drawn(tmp_path, sizes):
    records = [
        {"step": step, "loss": x, "lr": [x], "grad_norm": x, "tensors": {"w": {"grad_norm": x}}}
        for step, x in enumerate(sizes, 1)
    ]
    assert main(["plot", str(write(tmp_path / "log", *records))]) == 0


def test_a_figure_does_not_grow_with_the_tensors_groups_or_reasons(tmp_path):
    tensors = {f"expert{k}": {"grad_norm": 7.0 if k == 44_999 else 1.0} for k in range(45_000)}
    skips = [{"applied": False, "reason": f"reason{k}"} for k in range(50)]
    log = write(tmp_path / "log", {"tensors": tensors, "lr": [1.0] * 5000}, *skips, {"step": 5000})
    loss, rate, _, norms, _ = plot.draw(plot.read(log), "title").axes
    grid = norms.images[0].get_array()
    assert grid.shape == (1000, 1000) and grid[:, 0].tolist() == [1] * 999 + [7]
    assert len(rate.lines) == 100
    assert loss.get_legend().get_texts()[-1].get_text() == "skipped: other (42)"


@pytest.mark.parametrize(
    ("size", "words"), [(2**31, "line 1 of .* longer than the limit, 16 MiB"), (2**35, "larger than 16 GiB")]
)
def test_a_huge_file_of_zeros_is_refused(tmp_path, size, words):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(size)
    with pytest.raises(ValueError, match=words):
        plot.read(tmp_path / "log")


@pytest.mark.parametrize(
    ("limit", "words"), [("LINES", "over 1 lines"), ("DAMAGED", "damaged lines: line 2 is not"), ("TENSORS", "tensors")]
)
def test_the_other_limits(log, monkeypatch, limit, words):
    log.write_text(log.read_text().replace("\n", "\nx\n"))
    monkeypatch.setattr(log_file, f"_MOST_{limit}", 1)
    with pytest.raises(ValueError, match=words):
        plot.read(log)
